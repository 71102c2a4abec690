"""--help is whole and true: each flag and command has its place, and each example can be typed as it stands."""

import re
import shlex
import subprocess
import sys

import click
import pytest

from ckpttool.cli.help import JOBS
from ckpttool.cli.main import cli as group
from ckpttool.cli.options import Flag

TOP = click.Context(group, info_name="ckpttool")
NAMES = group.list_commands(TOP)
PAGES = [pytest.param([], id="overview"), *(pytest.param([name], id=name) for name in NAMES)]


def test_every_command_is_under_one_job(cli):
    assert sorted(name for names in JOBS.values() for name in names) == NAMES
    assert set(NAMES) <= set(re.findall(r"^  (\w+)  ", cli("--help").out, re.MULTILINE))


@pytest.mark.parametrize("name", NAMES)
def test_every_flag_is_in_a_group_and_is_shown_once(cli, name):
    options = [each for each in group.get_command(TOP, name).params if isinstance(each, click.Option)]
    assert all(isinstance(each, Flag) and each.help.endswith(".") for each in options)
    flags = cli(name, "--help").out.split(":\n  -", 1)[1]
    shown = re.findall(r"^  (?:-\w, )?(--\S+)", f"  -{flags}", re.MULTILINE)
    assert sorted(shown) == sorted(["--help", *(max(each.opts, key=len) for each in options)])


@pytest.mark.parametrize("page", PAGES)
def test_help_ends_with_two_or_three_examples_that_parse(cli, page):
    examples = cli(*page, "--help").out.split("\nExamples:\n")[1].split("\n\n")
    assert len(examples) in (2, 3)
    for example in examples:
        comment, line = example.splitlines()
        assert comment.startswith("  # ")
        name, *arguments = shlex.split(re.search(r"ckpttool ([^)]*)", line)[1])
        assert page in ([], [name])
        group.get_command(TOP, name).make_context(name, [each for each in arguments if each != "--help"], TOP)


@pytest.mark.parametrize("page", PAGES)
def test_help_fits_80_columns_and_breaks_no_flag(cli, monkeypatch, page):
    monkeypatch.setenv("COLUMNS", "200")
    lines = cli(*page, "--help").out.splitlines()
    assert max(map(len, lines)) <= 80
    assert not [line for line in lines if line.endswith("-")]


@pytest.mark.parametrize(
    ("arguments", "absent"), [(["--help"], {"numpy", "rich", "h5py"}), (["ls", "."], {"ckpttool.cli.help"})]
)
def test_help_and_work_do_not_import_each_other(tmp_path, arguments, absent):
    script = "import sys; from ckpttool.cli.main import run; run(sys.argv[1:]); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True)
    imported = set(done.stdout.splitlines()[-1].split())
    assert "click" in imported
    assert not imported & absent


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("insepct model.pt", "insepct is not a command. Did you mean inspect?\n"),
        ("model.pt", "model.pt is not a command. Choose from average, best,"),
        ("https://me:secret@host/model.pt", "https://host/model.pt is not a command"),
        ("convert a.pt -o b.pt", "Write `ckpttool convert [OPTIONS] [SRC [DST]]`"),
        ("diff a.pt", "Write `ckpttool diff [OPTIONS] A B`"),
        ("ls --jobs many", "See `ckpttool ls --help`"),
    ],
)
def test_a_mistyped_command_line_is_shown_the_right_form(cli, line, said):
    outcome = cli(*line.split(), "--json")
    assert (outcome.code, outcome.json["error"]["cause"]) == (2, "usage")
    assert said in outcome.err
