"""The entry point: it finds the command, and turns every failure into one message and an exit code."""

from __future__ import annotations

import gc
import importlib
import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from ckpttool._version import __version__
from ckpttool.cli import commands
from ckpttool.model.errors import CheckpointError, usage
from ckpttool.render import strict_json
from ckpttool.render.screen import Screen, Styled
from ckpttool.storage.failures import DISK_FULL
from ckpttool.storage.outages import stops_at_outage
from ckpttool.storage.termination import cleaning_up_when_terminated

EXIT_FAILED = 2
EXIT_INTERRUPTED = 130
EXIT_PIPE_CLOSED = 141


class _PipeClosed(BaseException):
    """Carries a broken pipe past click, which would exit 1: that code is an answer here."""


@contextmanager
def _carrying_a_closed_pipe() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError as error:
        raise _PipeClosed from error


class _Commands(click.Group):
    """Imports only the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        names = self.list_commands(ctx)
        if args[0] not in names and not ctx.resilient_parsing:
            from difflib import get_close_matches

            near = get_close_matches(args[0], names, n=1)
            remedy = f"Did you mean {near[0]}?" if near else f"Choose from {', '.join(names)}, or see `ckpttool --help`"
            raise usage(f"{_without_secrets(args[0])} is not a command", remedy)
        return super().resolve_command(ctx, args)

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from ckpttool.cli.help import write_overview

        write_overview(self, ctx, formatter)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _carrying_a_closed_pipe():  # --help and --version print here.
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _carrying_a_closed_pipe():
            return super().invoke(ctx)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ckpttool", message="%(prog)s %(version)s")
@click.option("--debug", is_flag=True, expose_value=False, help="Show the traceback of an error.")
def cli() -> None:
    """Look inside, compare, check, convert and clean up model checkpoints. It needs no framework to read a file, and
    runs no code from it.
    """


def run(arguments: Sequence[str]) -> int:
    """Run one command line and give its exit code. A command returns its own code, or None for 0."""
    try:
        return _run(arguments)
    except (_PipeClosed, OSError) as error:  # Not even a failure can be printed.
        for stream in sys.stdout, sys.stderr:  # Python flushes them once more on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return EXIT_PIPE_CLOSED if isinstance(error, (_PipeClosed, BrokenPipeError)) else EXIT_FAILED


def _run(arguments: Sequence[str]) -> int:
    flags = arguments[: arguments.index("--")] if "--" in arguments else arguments
    try:
        return stops_at_outage(cli.main)(list(arguments), "ckpttool", standalone_mode=False) or 0
    except (click.Abort, KeyboardInterrupt):
        return EXIT_INTERRUPTED
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return EXIT_FAILED
    except Exception as error:
        if "--debug" in flags:
            import traceback

            traceback.print_exc()
        failure = _as_failure(error)
        Screen(sys.stderr).labelled(Styled("error:", "bad"), str(failure))
        if "--json" in flags:
            strict_json.write(strict_json.error_fields(failure), sys.stdout)
        return EXIT_FAILED


def _as_failure(error: Exception) -> CheckpointError:
    if isinstance(error, CheckpointError):
        return error
    if isinstance(error, click.ClickException):
        detail = _without_secrets(" ".join(error.format_message().split()))
        return usage(detail.rstrip("."), _usage_remedy(error))
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return CheckpointError(None, "no_space", "the disk that the output goes to is full", "Send it somewhere else")
    if isinstance(error, MemoryError):
        return CheckpointError(None, "out_of_memory", "the memory ran out", "Lower --jobs or --max-memory")
    detail = f"ckpttool itself failed ({type(error).__name__}: {_without_secrets(str(error))})"
    return CheckpointError(None, "internal_error", detail, "Run it again with --debug, and report what that prints")


def _usage_remedy(error: click.ClickException) -> str:
    """Unless just one value is wrong, the command's form shows what is missing or extra."""
    context: click.Context | None = getattr(error, "ctx", None)
    if context is None or type(error) is click.BadParameter:
        return f"See `{context.command_path if context else 'ckpttool'} --help`"
    form = " ".join([context.command_path, *context.command.collect_usage_pieces(context)]).strip()
    return f"Write `{form}`, or see `{context.command_path} --help`"


def _without_secrets(text: str) -> str:
    """Click repeats a stray argument, which may be a URL with a password or a signature."""
    return re.sub(r"(://[^\s?]*)\?[^\s)]*", r"\1", re.sub(r"://[^\s/]*@", "://", text))


def main() -> NoReturn:
    # The pool is the only source of threads: a BLAS pool beside it would take its cores and add to start-up.
    for variable in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
        os.environ.setdefault(variable, "1")
    # Reading makes millions of small records and next to no cycles, so frequent collections would only rescan them.
    gc.set_threshold(200_000, 50, 100)
    with cleaning_up_when_terminated():
        code = run(sys.argv[1:])
    gc.freeze()  # Spares the exit a last walk over everything.
    sys.exit(code)
