"""Reading the examples out of the manual, so that tests run them as they are printed."""

import difflib
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from ckpttool.cli.main import run
from support import ROOT

SKIPPED = "..."
# Their examples run in the folder that scripts/practice.py makes.
PRACTICE_PAGES = [ROOT / "README.md", *sorted((ROOT / "docs/guides").glob("*.md"))]


def fenced_blocks(page):
    """Each block of a page, as its language and its text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def examples(page, language):
    return [text for found, text in fenced_blocks(page) if found == language]


def command_lines(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]


def exchanges(block):
    """Each command of a console block, with the output that is shown under it."""
    return re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE)


def fits(shown, printed):
    """Whether the manual shows what was printed. `...` stands for any lines, or for any text within a line."""
    pattern = "".join(
        r"(?:.*\n)*?" if line.strip() == SKIPPED else f"{_line_pattern(line)}\n" for line in _lines(shown)
    )
    return re.fullmatch(pattern, "".join(f"{line}\n" for line in _lines(printed))) is not None


def refreshed(shown, printed):
    """What the manual should show now. What it left out stays left out, as far as that can be told."""
    real = _lines(printed)

    def current(line):
        if line.strip() in ("", SKIPPED) or any(re.fullmatch(_line_pattern(line), each) for each in real):
            return line
        return next(iter(difflib.get_close_matches(line, real, n=1)), SKIPPED)

    mended = "".join(f"{current(line)}\n" for line in shown.splitlines())
    return mended if SKIPPED in shown and fits(mended, printed) else printed


def _lines(text):
    return [line.rstrip() for line in text.splitlines() if line.strip()]


def _line_pattern(line):
    return ".*".join(map(re.escape, line.split(SKIPPED)))


def _run_script(words):
    """As a shell runs `NAME=value python script.py arguments`. An error in the script fails the test."""
    at = words.index("python")
    variables = dict(word.split("=", 1) for word in words[:at])
    with mock.patch.dict(os.environ, variables), mock.patch.object(sys, "argv", words[at + 1 :]):
        runpy.run_path(words[at + 1], run_name="__main__")
    return 0


class Terminal:
    """Runs command lines in the current folder, and gives stdout and stderr together, as a reader sees them."""

    def __init__(self):
        self.code = 0

    def enter(self, command):
        words = shlex.split(command.replace("\\\n", " "), comments=True)
        needs_shell = re.search(r"[|;&<>$*`]", re.sub(r"'[^']*'", "", command))
        if words[0] == "ckpttool" and not needs_shell:
            return self._in_this_process(run, words[1:])
        if not needs_shell and re.match(r"(\w+=\S+ )*python \w+\.py", command):  # Here torch is imported only once.
            return self._in_this_process(_run_script, words)
        return self._in_a_shell(command)

    def _in_this_process(self, program, arguments):
        screen = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
        with redirect_stdout(screen), redirect_stderr(screen):
            self.code = program(arguments)
        return screen.buffer.getvalue().decode()

    def _in_a_shell(self, command):
        environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        script = f"(exit {self.code})\n{command}"  # For `echo $?`.
        done = subprocess.run(
            ["bash", "-c", script], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        self.code = done.returncode
        return done.stdout


def check_console(page, block, terminal):
    for command, shown in exchanges(block):
        printed = terminal.enter(command)
        assert terminal.code in (0, 1) or "error:" in shown, f"{page.name}: {command}\n{printed}"
        if os.environ.get("UPDATE_MANUAL") and not fits(shown, printed):
            old, new = (f"$ {command}\n{output}" for output in (shown, refreshed(shown, printed)))
            text = re.sub(rf"{re.escape(old)}(?=\$ |```)", new.replace("\\", r"\\"), page.read_text("utf-8"), count=1)
            page.write_text(text, "utf-8")
        else:
            assert fits(shown, printed), f"{page.name} shows\n$ {command}\n{shown}\nbut it prints\n{printed}"
