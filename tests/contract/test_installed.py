"""The tool as users get it: built, installed away from the checkout, with no torch, on real models."""

import glob
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, ROOT, real_model, samples

pytestmark = pytest.mark.slow


def run(*command, cwd=None, exits=(0,)):
    done = subprocess.run([str(part) for part in command], cwd=cwd, capture_output=True, text=True)
    assert done.returncode in exits, done.stderr[-2000:]
    return done.stdout


def set_up(*command):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if done.returncode and any(sign in done.stdout + done.stderr for sign in ("ConnectionError", "No matching dist")):
        pytest.skip("packages cannot be downloaded")
    assert done.returncode == 0, done.stderr[-2000:]


def interpreter(version):
    found = [
        shutil.which(f"python{version}"),
        *glob.glob(os.path.expanduser(f"~/.pyenv/versions/{version}*/bin/python")),
    ]
    for python in filter(None, found):
        if subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    pytest.skip(f"Python {version} is not installed")


@pytest.fixture(scope="module", params=[("3.10", "wheel"), ("3.13", "git")], ids="-".join)
def tool(request, tmp_path_factory):
    version, source = request.param
    place, python = tmp_path_factory.mktemp("installed"), interpreter(version)
    if source == "wheel":
        set_up(sys.executable, "-m", "build", "--wheel", "--outdir", place, ROOT)
        (package,) = place.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this copy is not a git checkout")
    run(python, "-m", "venv", place / "venv")
    set_up(place / "venv/bin/pip", "install", "--quiet", "--only-binary", ":all:", "--no-binary", "ckpttool", package)
    run(place / "venv/bin/python", "-c", "import torch", cwd=place, exits=(1,))
    assert list(place.glob("venv/lib/*/site-packages/ckpttool/py.typed"))
    return lambda *arguments, **options: run(place / "venv/bin/ckpttool", *arguments, cwd=place, **options)


def test_every_format_and_command(tool, tmp_path):
    for sample in {each["format"]: each for each in samples()}.values():
        assert json.loads(tool("inspect", sample["path"], "--hash", "--json"))["parameters"] == sample["parameters"]
    run_folder = FIXTURES / "lightning/version_0"
    tool("average", run_folder, "--last", 2, "-o", tmp_path / "mean.h5", "--verify")
    tool("best", run_folder, "-o", tmp_path / "best.pt")
    tool("validate", run_folder, tmp_path / "mean.h5")
    tool("diff", f"{run_folder}@best", tmp_path / "best.pt")
    assert "keep" in tool("prune", run_folder, "--keep", 1, "--dry-run")


def test_real_models(tool, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    gpt2 = real_model("distilbert/distilgpt2")
    assert "h.{0..5}.mlp.c_fc.weight" in tool("inspect", gpt2)

    base, tuned = (real_model(f"distilbert/distilbert-base-uncased{end}") for end in ("", "-finetuned-sst-2-english"))
    statuses = {t["name"]: t["status"] for t in json.loads(tool("diff", base, tuned, "--json", exits=(1,)))["tensors"]}
    assert (statuses["classifier.weight"], statuses["vocab_transform.weight"]) == ("added", "removed")

    model, tokens = AutoModelForCausalLM.from_pretrained(gpt2).eval(), torch.arange(12)[None]
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}, tmp_path / "step_1.pt")
    assert "optimizer" in tool("convert", tmp_path / "step_1.pt", "--to", "safetensors")
    fresh = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(gpt2)).eval()
    fresh.load_state_dict(load_file(tmp_path / "step_1.safetensors"), strict=True)
    assert torch.equal(fresh(tokens).logits, model(tokens).logits)
    shutil.rmtree(tmp_path)
