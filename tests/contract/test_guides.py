"""The README and the guides, followed from top to bottom in a new practice folder, as a reader would."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest
import yaml
from support import ROOT, cut_in_half
from support.manual import PRACTICE_PAGES, Terminal, check_console, examples, fenced_blocks

GUIDES = ROOT / "docs/guides"
PRACTICE_SCRIPT = ROOT / "scripts/practice.py"
STARTS_RANKS = re.compile(r"^\$ .*\btorchrun ", re.MULTILINE)  # The launcher and each rank import torch anew.
PAGES_WITH_RANKS = [page for page in PRACTICE_PAGES if STARTS_RANKS.search(page.read_text(encoding="utf-8"))]


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    runpy.run_path(str(PRACTICE_SCRIPT))["make"](tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    yield Terminal()
    sys.modules.pop("net", None)


@pytest.mark.parametrize("page", PRACTICE_PAGES, ids=lambda page: page.name)
def test_a_guide_shows_real_output(terminal, page):
    follow(page, takewhile(lambda each: not STARTS_RANKS.search(each[1]), fenced_blocks(page)), terminal)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES_WITH_RANKS, ids=lambda page: page.name)
def test_a_guide_that_starts_ranks_shows_real_output_to_its_end(terminal, page):
    follow(page, fenced_blocks(page), terminal)


def follow(page, blocks, terminal):
    namespace = {}
    for language, block in blocks:
        if language == "console":
            check_console(page, block, terminal)
        elif script := language == "python" and re.match(r"# (\w+\.py)\n", block):
            Path(script[1]).write_text(block)
        elif language == "python":
            exec(block, namespace)


@pytest.fixture
def model(terminal):
    terminal.enter("mkdir models && cp -r base models/my-model")
    return Path("models/my-model")


def test_the_gates_of_the_ci_guide_pass(terminal, model):
    gates = re.findall(r"\| `(ckpttool .*)` \|", (GUIDES / "ci.md").read_text(encoding="utf-8"))
    assert len(gates) >= 5
    for gate in gates:
        printed = terminal.enter(gate)
        assert terminal.code == 0, printed


def test_the_ci_job_fails_on_a_damaged_model(terminal, model, monkeypatch):
    (job,) = examples(GUIDES / "ci.md", "yaml")
    (step,) = (step for step in yaml.safe_load(job)["jobs"]["validate"]["steps"] if step.get("shell") == "bash")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    for expected in (0, 1):
        terminal.enter(f"set -o pipefail; {step['run']}")
        assert terminal.code == expected
        cut_in_half(model / "model.safetensors")
    assert "truncated" in Path("summary.md").read_text() and "<failure" in Path("checkpoints.xml").read_text()


@pytest.mark.parametrize(
    ("run", "code", "arguments"),
    [("runs/nan", 0, "--resume runs/nan/step_200.pt\n"), ("runs/new", 0, "\n"), ("runs", 2, "")],
)
def test_the_launch_script_resumes_starts_or_stops(terminal, run, code, arguments):
    (script,) = examples(GUIDES / "preemption.md", "bash")
    Path("train.py").write_text("import sys; print(*sys.argv[1:])")
    printed = terminal.enter(f"bash -c {shlex.quote(script.replace('runs/mine', run))} 2>{os.devnull}")
    assert (terminal.code, printed) == (code, arguments)


def test_the_practice_script_writes_over_nothing(tmp_path):
    command = [sys.executable, "-S", PRACTICE_SCRIPT, tmp_path / "practice"]  # -S: without any installed package.
    assert subprocess.run(command, capture_output=True).returncode == 0
    (tmp_path / "practice/net.py").write_text("mine")
    assert subprocess.run(command, capture_output=True).returncode == 1
    assert (tmp_path / "practice/net.py").read_text() == "mine"
