"""The manual is true of the product: its examples run, its links lead somewhere and its reference is current.

test_guides.py runs the README and the guides. With UPDATE_MANUAL=1, both write output that has changed into the pages.
Read the result before you commit it.
"""

import re
import runpy

import pytest
from support import FIXTURES, ROOT, copy_of
from support.manual import PRACTICE_PAGES, Terminal, check_console, command_lines, examples, fits

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
REFERENCE = [page for page in PAGES if page not in PRACTICE_PAGES]
# Their examples need a model, a store or a cluster, and are run by the tests of those areas.
ELSEWHERE = {"training.md", "remote.md", "cluster.md"}
STAND_INS = {
    "last.pt": "torch/training.pt",
    "run": "torch/timm",
    "my-model": "hf/llama",
    "config.json": "hf/llama/config.json",
}


def blocks(language):
    for page in REFERENCE:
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


@pytest.mark.parametrize("page", [page for page in REFERENCE if examples(page, "console")], ids=lambda page: page.name)
def test_pages_show_real_output(workspace, page):
    terminal = Terminal()
    for block in examples(page, "console"):
        check_console(page, block, terminal)


@pytest.mark.parametrize(
    ("shown", "fitting"),
    [
        ("a 1\nb 2\nc 3\n", True),
        ("a ...\n...\nc 3\n", True),
        ("a 1\nc 3\n", False),
        ("a 1\nb 2\n", False),
        ("...\nc 3\n...\na 1\n", False),
        ("a 9\n...\n", False),
    ],
)
def test_shown_output_may_leave_out_only_what_it_marks(shown, fitting):
    assert fits(shown, "a 1\n\nb 2\nc 3\n") is fitting


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    pages = [
        page.relative_to(ROOT).as_posix() for glob in ("docs/*.md", "docs/guides/*.md") for page in ROOT.glob(glob)
    ]
    assert [page for page in pages if f"({page})" not in readme] == []


def test_the_command_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts/update_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["reference"](), "run scripts/update_reference.py"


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
