"""Every command on a terminal, in a pipe, in an ASCII locale, and with a reader that has gone."""

import io
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import FIXTURES

from ckpttool.cli.main import run
from ckpttool.render import progress

COMMANDS = [
    "inspect hf/lora --stats --hash",
    "inspect hf/lora --all",
    "diff hf/trainer@6 hf/trainer@latest --include all",
    "diff hf/llama hf/lora",
    "validate hf/trainer@6 --config hf/trainer@latest --all",
    "convert hf/lora unwritten.pt --dry-run",
    "average hf/trainer --last 2 -o unwritten/ --dry-run",
    "ls hf/trainer",
    "ls torch/timm --all",
    "best hf/trainer --top 3 --metric eval_loss --metric eval_accuracy",
    "prune torch/timm --keep 1 --keep-best 1 --dry-run",
]


class Stream(io.TextIOWrapper):
    def __init__(self, encoding, terminal):
        super().__init__(io.BytesIO(), encoding)
        self.terminal = terminal

    def isatty(self):
        return self.terminal


@pytest.fixture
def shown(monkeypatch):
    def invoke(command, encoding="utf-8", terminal=False, **environment):
        with monkeypatch.context() as patch:
            patch.chdir(FIXTURES)
            patch.setattr(sys, "stdout", stream := Stream(encoding, terminal))
            for name, value in {"TERM": "xterm", "NO_COLOR": "", **environment}.items():
                patch.setenv(name, value)
            assert run(command.split()) in (0, 1)
        stream.seek(0)
        return stream.read()

    return invoke


@pytest.mark.parametrize("command", COMMANDS)
def test_output_fits_80_columns_and_is_coloured_only_on_a_terminal(shown, command):
    plain = shown(command, "ascii", terminal=True, COLUMNS="80", NO_COLOR="1")
    assert max(map(len, plain.splitlines())) <= 80 and "\\u" not in plain
    assert "\x1b" not in plain + shown(command)
    assert "\x1b[" in shown(command, terminal=True, COLUMNS="200")


def test_a_pipe_gets_each_row_whole(shown):
    (row,) = [line for line in shown("inspect hf/lora --stats").splitlines() if "q_proj.lora_A" in line]
    assert row.startswith("base_model.model.model.layers.{0..1}.self_attn.q_proj.lora_A.weight  float32  [2, 16]")


def test_names_that_the_locale_lacks_are_spelled_out(shown, tmp_path):
    save_file({name: np.ones(1, "f4") for name in "重軽"}, path := tmp_path / "a.safetensors")
    assert {"\\u91cd", "\\u8efd"} <= set(shown(f"inspect {path}", "ascii").split())
    assert "&#37325;" in shown(f"diff {path} hf/lora --markdown", "ascii")


@pytest.mark.parametrize(
    "command",
    ["--help", "ls --help", "ls torch/timm", "latest torch/timm", "inspect hf/lora --json", "inspect absent --json"],
)
def test_a_closed_pipe_is_exit_141_and_no_traceback(command):
    reader, writer = os.pipe()
    os.close(reader)
    program = [sys.executable, "-c", "from ckpttool.cli.main import main; main()", *command.split()]
    done = subprocess.run(program, cwd=FIXTURES, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == 141 and "BrokenPipe" not in done.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs /dev/full")
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_output_to_a_full_disk_is_exit_2_and_says_so(flags):
    program = [sys.executable, "-m", "ckpttool", "inspect", FIXTURES / "hf/lora", *flags]
    with open("/dev/full", "w") as full:
        done = subprocess.run(program, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and "is full" in done.stderr and "Traceback" not in done.stderr


def test_a_ranking_says_what_it_is_by(shown):
    title, _, first, second = shown("best hf/trainer --top 2").splitlines()
    assert title == "eval_loss, lowest first"
    assert [row.split()[-1] for row in (first, second)] == ["hf/trainer/checkpoint-12", "hf/trainer/checkpoint-18"]


def test_a_callbacks_long_names_are_summed_up(shown):
    assert "): callbacks/...\n" in shown("convert lightning/version_0@best unwritten.pt --dry-run")


def test_only_a_long_task_of_a_long_command_gets_a_progress_bar(monkeypatch):
    clock, bars = SimpleNamespace(monotonic=lambda: now), MagicMock()
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr(progress, "_new_bar", bars)
    now = 0
    bar = progress.ProgressBar()
    for seconds, started in [(0.2, 0), (0.2, 0), *[(0.05, 0)] * 20, (0.2, 1)]:
        bar("comparing", 0, 2)
        now += seconds
        bar("comparing", 1, 2)
        bar("comparing", 2, 2)
        assert bars().start.call_count == bars().stop.call_count == started
