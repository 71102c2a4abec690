"""The flags that several commands share. Each decorator hands the command one ready record in place of its flags."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Container
from typing import Any

import click
from click.core import ParameterSource

from ckpttool.cli.output import Output
from ckpttool.compute.renaming import Renaming
from ckpttool.compute.selection import Selection
from ckpttool.model.limits import DEFAULT_MAX_MEMORY
from ckpttool.model.resources import Resources
from ckpttool.render.progress import ProgressBar

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


class Subcommand(click.Command):
    """Its help shows the flags in their groups, then the examples that are its `epilog`."""

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from ckpttool.cli.help import write_command_help

        write_command_help(self, ctx, formatter)


class Flag(click.Option):
    """An option that knows under which heading of --help it stands."""

    def __init__(self, *names: Any, heading: str, **settings: Any) -> None:
        super().__init__(*names, **settings)
        self.heading = heading


def flag_group(heading: str) -> Callable[..., Decorator]:
    """A stand-in for `click.option`. Groups and flags appear in the order that a command declares them."""
    return functools.partial(click.option, cls=Flag, heading=heading)


printing = flag_group("Printing")
_general = flag_group("General")
_choosing = flag_group("Choosing tensors")
_renaming = flag_group("Renaming tensors")


class Size(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """Such as 500MB (powers of 1000) or 2GiB (powers of 1024)."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(value).strip().lower())
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")) if match else 0
        if size < 1:
            self.fail(f"{value} is not a size such as 500MB or 2GiB", param, ctx)
        return size


class Pair(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """Two texts joined by `=`. With `split_last`, the left one may hold `=` itself, as a regular expression can."""

    name = "pair"

    def __init__(self, split_last: bool = False) -> None:
        self.split_last = split_last

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str, str]:
        left, equals, right = value.rpartition("=") if self.split_last else value.partition("=")
        if not equals or not left:
            self.fail(f"{value} is not of the form {param.metavar if param else 'A=B'}", param, ctx)
        return left, right


def comma_separated(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    """The callback of a flag that takes a list, or is repeated."""
    return tuple(word.strip() for listed in values for word in listed.split(","))


def together(*options: Decorator) -> Decorator:
    """One decorator that adds these options in this order."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def with_options(command: Command, wrapper: Command, *options: Decorator) -> Command:
    """`wrapper` in the command's place, with these options."""
    return together(*options)(functools.wraps(command)(wrapper))


def typed_flag(except_for: Container[str]) -> str | None:
    """The first flag that is on the command line, if its parameter has none of these names."""
    context = click.get_current_context()
    for each in context.command.params:
        name = each.name or ""
        if name not in except_for and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            return each.opts[0]
    return None


def common_options(command: Command) -> Command:
    """Passes `output` and `resources`."""

    def wrapper(
        as_json: bool, debug: bool, jobs: int | None, max_memory: int | None, cluster: str | None, **rest: Any
    ) -> Any:
        if cluster is not None:
            _require_cluster(cluster, debug)
        bar = ProgressBar() if sys.stderr.isatty() else None
        resources = Resources(jobs=jobs, max_memory=max_memory or DEFAULT_MAX_MEMORY, progress=bar, cluster=cluster)
        try:
            return command(output=Output(as_json), resources=resources, **rest)
        finally:
            if bar is not None:
                bar.close()

    return with_options(
        command,
        wrapper,
        printing("--json", "as_json", is_flag=True, help="Print one JSON object, for a script to read."),
        _general("--jobs", type=click.IntRange(min=1), metavar="N", help="Use N threads (default: one for each core)."),
        _general(
            "--max-memory",
            type=Size(),
            help="The most memory for data that must be read whole, such as arrays inside a pickle (default: 4GiB).",
        ),
        _general(
            "--cluster",
            metavar="ADDRESS",
            help="Let the workers of this Dask scheduler read and write the values, as in tcp://head:8786.",
        ),
        _general("--debug", is_flag=True, help="Show the traceback of an error."),
    )


def _require_cluster(address: str, debug: bool) -> None:
    """A wrong address is said once and at the start, not for each checkpoint of a run."""
    from ckpttool.compute.cluster.client import require_ready

    require_ready(address, silence_dask=not debug)


def selection_options(command: Command) -> Command:
    """Passes `selection`."""

    def wrapper(include: Any, **rest: Any) -> Any:
        roles: Any = "all" if "all" in include else include or None
        flags = {name: rest.pop(name) for name in ("ema", "part", "select", "exclude", "join_ranks")}
        return command(selection=Selection(include=roles, **flags), **rest)

    return with_options(
        command,
        wrapper,
        _choosing(
            "--select", multiple=True, metavar="GLOB", help="Use only the tensors whose names match, as in '*.mlp.*'."
        ),
        _choosing("--exclude", multiple=True, metavar="GLOB", help="Leave out the tensors whose names match."),
        _choosing(
            "--include",
            multiple=True,
            callback=comma_separated,
            metavar="ROLE,...",
            help="Use these parts of the checkpoint: model, ema, optimizer, scheduler, rng, other, "
            "or all. The default is all for inspect and validate, and model elsewhere.",
        ),
        _choosing("--ema", is_flag=True, help="Use the EMA weights in place of the model's."),
        _choosing(
            "--part",
            metavar="KEY",
            help="If the checkpoint holds several models, use only this one, as in `--part generator`.",
        ),
        _choosing("--join-ranks", is_flag=True, help="Join the pieces that Megatron's ranks saved into whole tensors."),
    )


def renaming_options(command: Command) -> Command:
    """Passes `renaming`."""

    def wrapper(strip_prefix: Any, unwrap: bool, rename: Any, **rest: Any) -> Any:
        return command(renaming=Renaming(strip_prefix=strip_prefix, unwrap=unwrap, rename=rename), **rest)

    return with_options(
        command,
        wrapper,
        _renaming(
            "--unwrap",
            is_flag=True,
            help="Remove what wrappers such as DDP and torch.compile add to names: module., _orig_mod. and the like.",
        ),
        _renaming("--strip-prefix", multiple=True, metavar="PREFIX", help="Remove this from the start of names."),
        _renaming(
            "--rename",
            multiple=True,
            type=Pair(split_last=True),
            metavar="REGEX=TEXT",
            help="Replace REGEX with TEXT in names, as in 'gamma$=weight'.",
        ),
    )
