"""The manual is true of the product: its examples run, its links lead somewhere and its reference is current."""

import re
import runpy
import shlex

import click
import pytest
from support import FIXTURES, ROOT, copy_of
from support.manual import command_lines, examples

from ckpttool.cli.main import cli as group

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Their examples need a model, a store or a cluster, and are run by the tests of those areas.
ELSEWHERE = {"recipes.md", "training.md", "training-on-ranks.md", "remote.md", "cluster.md"}
STAND_INS = {
    "last.pt": "torch/training.pt",
    "run": "torch/timm",
    "my-model": "hf/llama",
    "config.json": "hf/llama/config.json",
}


def blocks(language):
    for page in PAGES:
        for number, block in enumerate(examples(page, language) if page.name not in ELSEWHERE else ()):
            yield pytest.param(block, id=f"{page.name}-{number}")


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    for name, fixture in STAND_INS.items():
        copy_of(FIXTURES / fixture, tmp_path / name)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("block", list(blocks("sh")))
def test_shell_examples(workspace, cli, block):
    for program, *arguments in command_lines(block):
        done = cli(*arguments)
        assert (program, done.code) in [("ckpttool", 0), ("ckpttool", int(arguments[0] == "diff"))], done.err


@pytest.mark.parametrize("block", list(blocks("python")))
def test_python_examples(workspace, block):
    namespace = {}
    exec(block, namespace)
    assert len(namespace) > 1


def test_the_readme_shows_real_output(workspace, cli):
    sessions = re.findall(r"^\$ ckpttool (.*)\n((?:[^$`].*\n|\n)*)", PAGES[0].read_text(encoding="utf-8"), re.MULTILINE)
    assert len(sessions) == 3
    for command, shown in sessions:
        assert set(shown.splitlines()) - {"", "..."} <= set(cli(*shlex.split(command)).out.splitlines())


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
    assert all(f"docs/{page.name}" in PAGES[0].read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))


def test_the_command_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts/update_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["reference"](), "run scripts/update_reference.py"


@pytest.mark.parametrize("name", group.list_commands(click.Context(group)))
def test_help_has_examples_with_flags_that_exist(cli, name):
    examples, options = cli(name, "--help").out.split("Example")[1].split("Options:")
    (line, *rest) = re.findall(rf"ckpttool {name}\b.*", examples)
    assert set(re.findall(r"--[a-z-]+", " ".join([line, *rest]))) <= set(re.findall(r"--[a-z-]+", options))


def test_shell_completion(cli, monkeypatch, capsys):
    for variable, value in {
        "_CKPTTOOL_COMPLETE": "bash_complete",
        "COMP_WORDS": "ckpttool pr",
        "COMP_CWORD": "1",
    }.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(SystemExit):
        cli()
    assert capsys.readouterr().out.split() == ["plain,prune"]
