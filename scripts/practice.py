"""Make a folder of toy checkpoints to try the guides on: python3 scripts/practice.py FOLDER

It needs nothing but Python, and copies from fixtures/, which it leaves as it is.
"""

import os
import shutil
import sys
import time
from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
COPIES = {
    "runs/llama": "practice/llama",
    "runs/lora": "practice/lora",
    "runs/nan": "practice/nan",
    "scratch/llama": "practice/llama",
    "scratch/lightning": "lightning/version_0/checkpoints",
    "scratch/nan": "practice/nan",
    "scratch/seeds": "practice/seeds",
    "scratch/export": "practice/base",
    "base": "practice/base",
    "net.py": "practice/net.py",
    "net.pt": "practice/net.pt",
    "net.onnx": "practice/net.onnx",
    "wrapped.pt": "practice/wrapped.pt",
    "stranger.pt": "practice/stranger.pt",
    "ported/model.keras": "ported/epoch-1.keras",
    "ported/model.pt": "ported/epoch-1.pt",
    "gguf/original": "gguf/split/original",
    "gguf": "gguf/split/data",
    "gptq/original": "quantized/gptq_4bit/original",
    "gptq/4bit": "quantized/gptq_4bit/data",
}
TWO_DAYS = 2 * 24 * 3600


def make(folder):
    for name, fixture in COPIES.items():
        source = FIXTURES / fixture
        for file in [source] if source.is_file() else filter(Path.is_file, source.rglob("*")):
            copy = folder / name / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)

    # What a job leaves when it is killed in the middle of a save.
    whole = (folder / "scratch/nan/step_500.pt").read_bytes()
    (folder / "scratch/nan/step_600.pt").write_bytes(whole[: len(whole) // 2])

    written = time.time() - TWO_DAYS
    for path in folder.rglob("*"):
        os.utime(path, (written, written))


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    destination = Path(sys.argv[1])
    if destination.exists():
        sys.exit(f"{destination} exists. Remove it, or name a new folder.")
    make(destination)
    print(f"Made {destination}. Go there with: cd {destination}")
