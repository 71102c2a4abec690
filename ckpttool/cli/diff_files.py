"""The `--files` flag of `diff`, which makes it another comparison."""

from __future__ import annotations

from functools import partial
from typing import Any

from ckpttool.cli.options import Command, flag_group, typed_flag, with_options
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

    if flag := typed_flag(except_for=_SHARED):
        raise usage(f"{flag} cannot be used with --files, which compares bytes", "Leave one of them out")
    result = diff_files(arguments["a"], arguments["b"], resources=arguments["resources"])
    arguments["output"].result(result, partial(show_files_diff, everything=arguments["everything"]))
    arguments["output"].notes(result.notes)
    return 0 if result.ok else 1
