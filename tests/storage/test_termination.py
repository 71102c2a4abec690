import os
import signal
import subprocess
import sys

import pytest
from support import FIXTURES

TERMINATED_WHILE_WRITING = """
import os, signal, sys
from ckpttool.cli.main import main
from ckpttool.storage.local import staging
number, fsync, dismantle = int(sys.argv.pop(1)), os.fsync, staging._dismantle
if sys.argv.pop(1) == "nohup":
    signal.signal(number, signal.SIG_IGN)
os.fsync = lambda descriptor: os.kill(os.getpid(), number) or fsync(descriptor)
staging._dismantle = lambda root: os.kill(os.getpid(), number) or dismantle(root)
main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it needs signals")
@pytest.mark.parametrize(("name", "how"), [("SIGTERM", "plain"), ("SIGHUP", "nohup")])
def test_a_terminated_command_leaves_no_stage_even_if_told_twice(tmp_path, name, how):
    number = getattr(signal, name).value
    command = [str(number), how, "convert", FIXTURES / "hf/gpt2", tmp_path / "out.pt"]
    done = subprocess.run([sys.executable, "-c", TERMINATED_WHILE_WRITING, *command], capture_output=True)
    assert (done.returncode, os.listdir(tmp_path)) == ((0, ["out.pt"]) if how == "nohup" else (-number, []))
