"""Reading needs no framework, and must not pay for one that happens to be installed."""

import subprocess
import sys

import pytest
from support import FIXTURES
from support.log_files import events
from support.run_folders import loop

pytest.importorskip("torch")

_SCRIPT = """
import sys
from ckpttool.cli.main import main
for line in sys.argv[1:]:
    sys.argv = ["ckpttool", *line.split("|")]
    try:
        main()
    except SystemExit as exit:
        assert exit.code in (None, 0), line
    heavy = {"torch", "tensorboardX", "tensorboard", "lightning", "google.protobuf"} & sys.modules.keys()
    assert not heavy, (line, heavy)
"""


def test_no_reading_command_imports_torch(tmp_path):
    run = loop(tmp_path / "run", [None, None])
    events(run / "logs", {"val_loss": {100: 0.5, 200: 0.25}})
    file = run / "step_100.pt"
    commands = [
        f"ls|{run}", f"latest|{run}", f"best|{run}", f"prune|{run}|--keep-best|1|--dry-run", f"validate|{run}",
        f"inspect|{file}|--stats|--hash", f"diff|{file}|{file}", f"convert|{run}@best|{tmp_path / 'best.safetensors'}",
        f"average|{run}|--best|2|-o|{tmp_path / 'mean.pt'}", f"ls|{FIXTURES / 'lightning'}",
    ]  # fmt: skip
    done = subprocess.run([sys.executable, "-c", _SCRIPT, *commands], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
