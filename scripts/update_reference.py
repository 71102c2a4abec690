"""Write docs/commands.md from each command's --help. A test fails when that file is out of date."""

from pathlib import Path

import click

from ckpttool.cli.main import cli

PAGE = Path(__file__).resolve().parent.parent / "docs" / "commands.md"
HEAD = """# Commands

This page is made from `--help` by `scripts/update_reference.py`. Results go to stdout; progress, notes and errors to
stderr. [Guarantees and limits](guarantees.md) has the exit codes.

On a terminal, output is fitted to the width and no name is cut: the start that neighbouring names share becomes a
heading, and the least needed columns are left out. In a pipe, each row is one whole line with every column, unless
`COLUMNS` sets a width. `NO_COLOR` turns colour off. What the locale cannot show is written as `\\u4e2d`.

For shell completion, add the line for your shell to its start-up file:

```bash
eval "$(_CKPTTOOL_COMPLETE=bash_source ckpttool)"    # ~/.bashrc
eval "$(_CKPTTOOL_COMPLETE=zsh_source ckpttool)"     # ~/.zshrc
_CKPTTOOL_COMPLETE=fish_source ckpttool | source     # ~/.config/fish/config.fish
```
"""


def reference():
    top = click.Context(cli, info_name="ckpttool", terminal_width=116, help_option_names=["-h", "--help"])
    sections = [HEAD]
    for name in cli.list_commands(top):
        command = cli.get_command(top, name)
        sections.append(f"## {name}\n\n```text\n{command.get_help(click.Context(command, top, name))}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
