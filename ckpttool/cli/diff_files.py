"""The `--files` flag of `diff`, which makes it another comparison."""

from __future__ import annotations

from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from ckpttool.cli.options import Command, flag_group, with_options
from ckpttool.model.errors import usage

comparing = flag_group("How to compare")
_SHARED = {"a", "b", "files", "everything", "as_json", "jobs", "max_memory", "cluster", "debug"}


def files_option(command: Command) -> Command:
    """It goes directly above the function, whose place it takes when the flag is given."""

    def wrapper(files: bool, **arguments: Any) -> Any:
        return _compare_files(arguments) if files else command(**arguments)

    text = "Check a copy: compare two folders byte for byte, logs and tokenizers too."
    return with_options(command, wrapper, comparing("--files", is_flag=True, help=text))


def _compare_files(arguments: dict[str, Any]) -> int:
    from ckpttool.ops.diff_files import diff_files
    from ckpttool.render.diff_files import show_files_diff

    context = click.get_current_context()
    for each in context.command.params:
        if each.name not in _SHARED and context.get_parameter_source(each.name or "") is ParameterSource.COMMANDLINE:
            raise usage(f"{each.opts[0]} does not go with --files, which compares bytes", "Leave one of them out")
    result = diff_files(arguments["a"], arguments["b"], resources=arguments["resources"])
    arguments["output"].result(result, partial(show_files_diff, everything=arguments["everything"]))
    arguments["output"].notes(result.notes)
    return 0 if result.ok else 1
