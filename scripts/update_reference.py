"""Write docs/commands.md from each command's --help. A test fails when that file is out of date."""

import inspect
import re
from collections import Counter
from pathlib import Path

import click

from ckpttool.cli.help import JOBS, flag_groups
from ckpttool.cli.main import cli

PAGE = Path(__file__).resolve().parent.parent / "docs" / "commands.md"
HEAD = """# Commands

Every command and flag, as `ckpttool COMMAND --help` shows them. It also has examples. Flags that several commands take
are given once, under [shared flags](#shared-flags).
`scripts/update_reference.py` writes this page.
"""
TAIL = """## Output

Results go to stdout. Progress, notes and errors go to stderr. [Guarantees](guarantees.md) has the exit codes.

- On a terminal, output is fitted to the width and no name is cut. The start that neighbouring names share becomes a
  heading, and the least needed columns are left out.
- In a pipe, each row is one whole line with every column, unless `COLUMNS` sets a width.
- `NO_COLOR` turns colour off.
- A character that the locale cannot show is written as `\\u4e2d`.

## Shell completion

Add the line for your shell to its start-up file:

```bash
eval "$(_CKPTTOOL_COMPLETE=bash_source ckpttool)"    # ~/.bashrc
eval "$(_CKPTTOOL_COMPLETE=zsh_source ckpttool)"     # ~/.zshrc
_CKPTTOOL_COMPLETE=fish_source ckpttool | source     # ~/.config/fish/config.fish
```
"""


def table(header, rows):
    lines = [header, ["---"] * len(header), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def prose(text):
    """Flags and quoted patterns become code, so that Markdown leaves their stars and dashes alone."""
    code = r"`[^`]*`|(?<!\w)'[^']*'|--[a-z][a-z0-9-]*|\{\w+\}|\*|_orig_mod\."
    return re.sub(code, lambda match: f"`{match[0].strip('`')}`", text)


def link(heading):
    return f"[{heading}](#{re.sub(r'[^a-z -]', '', heading.lower()).replace(' ', '-')})"


def flag_table(rows):
    return table(["flag", "meaning"], [(f"`{flag}`", prose(text)) for flag, text in rows])


def own_flags(groups, shared):
    """One table of the flags that only this command has. Where they are of several groups, each has a heading row."""
    own = {heading: [row for row in rows if row not in shared.get(heading, ())] for heading, rows in groups.items()}
    own = {heading: rows for heading, rows in own.items() if rows}
    lines = []
    for heading, rows in own.items():
        lines += [(f"**{heading}**", "")] if len(own) > 1 else []
        lines += [(f"`{flag}`", prose(text)) for flag, text in rows]
    return [table(["flag", "meaning"], lines)] if lines else []


def shared_flags(groups, shared):
    """A link to each shared group. A command that takes only some of a group's flags names them."""
    for heading, rows in groups.items():
        if taken := [row for row in rows if row in shared.get(heading, ())]:
            names = ", ".join(f"`{re.search('--[^ ]+', flag)[0]}`" for flag, _ in taken)
            yield link(heading) if len(taken) == len(shared[heading]) else f"{link(heading)} ({names})"


def command_section(context, groups, shared):
    command = context.command
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)]).strip()
    return [
        f"## {command.name}\n",
        f"`{usage}`\n",
        prose(inspect.cleandoc(command.help)) + "\n",
        *own_flags(groups, shared),
        f"Shared flags: {', '.join(shared_flags(groups, shared))}.\n",
    ]


def reference():
    top = click.Context(cli, info_name="ckpttool", help_option_names=["-h", "--help"])
    contexts = {name: click.Context(cli.get_command(top, name), top, name) for job in JOBS.values() for name in job}
    groups = {name: flag_groups(context.command, context) for name, context in contexts.items()}
    uses = Counter((heading, row) for each in groups.values() for heading, rows in each.items() for row in rows)
    universal = [row for (_, row), count in uses.items() if count == len(contexts)]
    shared = {}
    for (heading, row), count in uses.items():
        if 1 < count < len(contexts):
            shared.setdefault(heading, []).append(row)

    sections = [HEAD, table(["job", "commands"], [(job, ", ".join(map(link, names))) for job, names in JOBS.items()])]
    for name, context in contexts.items():
        rest = {heading: [row for row in rows if row not in universal] for heading, rows in groups[name].items()}
        sections += command_section(context, rest, shared)
    sections += ["## Shared flags\n", "Every command takes these:\n", flag_table(universal)]
    for heading, rows in shared.items():
        sections += [f"### {heading}\n", flag_table(rows)]
    return "\n".join([*sections, TAIL])


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
