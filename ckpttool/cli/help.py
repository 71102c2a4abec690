"""The layout of --help. It is imported only when help is asked for."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Iterable, Sequence

import click

JOBS = {
    "Look inside": ("inspect", "ls", "report"),
    "Compare and check": ("diff", "validate"),
    "Pick a checkpoint from a run": ("latest", "best"),
    "Write a new checkpoint": ("convert", "average"),
    "Free disk space": ("du", "prune"),
}
_RUN_SELECTORS = (
    ("RUN@latest", "The newest checkpoint in the folder RUN."),
    ("RUN@valid", "The newest one that has no NaN and no damage."),
    ("RUN@best", "The best one. RUN@best:val_loss names the metric."),
    ("RUN@500", "The one of step 500. RUN@epoch:3 is that of epoch 3."),
)
_EXIT_CODES = (
    ("0", "Done, and the answer is yes."),
    ("1", "The answer is no: they differ, a check failed, or none was found."),
    ("2", "The job could not be done. The message says why."),
)
_EXAMPLES = """
# What is in this file?
ckpttool inspect model.pt
# Export the best checkpoint of a run
ckpttool convert runs/a@best --to safetensors
# See a command's flags, and more examples
ckpttool prune --help
"""
_WIDEST_FLAG = 21  # A longer one has its text on the next line.

Row = tuple[str, str]


def write_overview(group: click.Group, context: click.Context, formatter: click.HelpFormatter) -> None:
    group.format_usage(context, formatter)
    group.format_help_text(context, formatter)
    longest = max(len(name) for names in JOBS.values() for name in names)
    for job, names in JOBS.items():
        commands = filter(None, (group.get_command(context, name) for name in names))
        write_rows(formatter, job, [(each.name or "", each.short_help or "") for each in commands], longest)
    write_rows(formatter, "In place of a checkpoint's path", _RUN_SELECTORS)
    write_rows(formatter, "Exit codes", _EXIT_CODES)
    write_rows(formatter, "Options", [_row(each, context) for each in _options(group.get_params(context))])
    write_examples(formatter, _EXAMPLES)


def write_command_help(command: click.Command, context: click.Context, formatter: click.HelpFormatter) -> None:
    command.format_usage(context, formatter)
    command.format_help_text(context, formatter)
    for heading, rows in flag_groups(command, context).items():
        write_rows(formatter, heading, rows, _WIDEST_FLAG)
    write_examples(formatter, command.epilog or "")


def flag_groups(command: click.Command, context: click.Context) -> dict[str, list[Row]]:
    """Each heading with its flags and their texts. Click's own --help joins the last group."""
    groups: dict[str, list[Row]] = {}
    for option in _options(command.get_params(context)):
        heading = getattr(option, "heading", None) or next(reversed(groups))
        groups.setdefault(heading, []).append(_row(option, context))
    return groups


def write_rows(formatter: click.HelpFormatter, heading: str, rows: Sequence[Row], first_column: int = 0) -> None:
    """Unlike click's own table, it lines up with the tables around it and never breaks a flag at its hyphen."""
    first_column = first_column or max(len(name) for name, _ in rows)
    margin = " " * (first_column + 4)
    with formatter.section(heading):
        for name, text in rows:
            lines = textwrap.wrap(text, max(formatter.width - len(margin), 20), break_on_hyphens=False)
            beside = lines.pop(0) if len(name) <= first_column else ""
            formatter.write(f"  {name:{first_column}}  {beside}".rstrip() + "\n")
            formatter.write("".join(f"{margin}{line}\n" for line in lines))


def write_examples(formatter: click.HelpFormatter, examples: str) -> None:
    """They are never wrapped, so that they can be copied."""
    with formatter.section("Examples"):
        formatter.write(textwrap.indent(inspect.cleandoc(examples).replace("\n#", "\n\n#"), "  ") + "\n")


def _options(parameters: Iterable[click.Parameter]) -> list[click.Option]:
    return [each for each in parameters if isinstance(each, click.Option)]


def _row(option: click.Option, context: click.Context) -> Row:
    names = ", ".join(sorted(option.opts, key=len))
    value = "" if option.is_flag else option.make_metavar(context).strip("[]")
    is_repeated = option.multiple and "," not in value
    remark = " Required." if option.required else " Repeatable." if is_repeated else ""
    return f"{names} {value}".rstrip(), f"{option.help}{remark}"
