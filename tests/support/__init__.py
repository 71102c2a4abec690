"""What tests of every area share."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "fixtures"
CORPUS = ROOT.parent / "shared" / "corpus"
MEMORY_BOUND = 200 << 20


def copy_of(source, destination):
    """A writable copy of a file or folder."""
    if source.is_dir():
        shutil.copytree(source, destination, copy_function=shutil.copyfile)
        for folder in [destination, *filter(Path.is_dir, destination.rglob("*"))]:
            folder.chmod(0o755)
    else:
        shutil.copyfile(source, destination)
    return destination


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_bit_in(path, needle):
    """Change one bit of the first place where a file holds these bytes."""
    data = bytearray(path.read_bytes())
    data[data.index(needle)] ^= 1
    path.write_bytes(data)


def raw_bytes(tensor):
    """A torch tensor's elements in C order, according to torch."""
    import torch

    tensor = tensor.detach().resolve_conj().resolve_neg()
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def peak_memory(*arguments, exits=(0,)):
    """The most memory, in bytes, that a command takes as a process of its own."""
    if not Path("/proc/self/status").exists():
        pytest.skip("peak memory is read from /proc")
    # ru_maxrss would count the memory of the test process, which the child starts as a copy of.
    script = (
        "import atexit, sys; from ckpttool.cli.main import main;"
        "atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); main()"
    )
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    assert done.returncode in exits, done.stderr[:2000]
    return int(done.stderr.split("VmHWM:")[1].split()[0]) * 1024


def real_model(name):
    """The folder of a public Hugging Face model. Skips the test where it can be neither found nor downloaded."""
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "model.safetensors", "*.txt", "*.model"]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")


def samples():
    """The checkpoints that fixtures/*/samples.json describe, each with its `path` made whole."""
    files = sorted(FIXTURES.glob("*/samples.json"))
    return [
        {**sample, "path": file.parent / sample["path"]} for file in files for sample in json.loads(file.read_text())
    ]
