"""The tool as users get it: built, installed away from the checkout, with no torch, on real models."""

import glob
import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, ROOT, real_model, samples

pytestmark = pytest.mark.slow


def run(*command, exits=(0,), **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode in exits, done.stderr[-2000:]
    return done.stdout


def set_up(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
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


class Installation:
    """A folder away from the checkout, with a venv, and with the homes of pipx and uv inside it."""

    def __init__(self, place, python_version):
        self.place, self.python = place, interpreter(python_version)
        homes = {"PIPX_HOME": "pipx", "PIPX_BIN_DIR": "bin", "UV_TOOL_DIR": "uv", "UV_TOOL_BIN_DIR": "bin"}
        self.environment = {
            **{name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            **{name: str(place / folder) for name, folder in homes.items()},
            "PATH": os.pathsep.join([str(place / "bin"), str(place / "venv/bin"), os.environ["PATH"]]),
        }
        run(self.python, "-m", "venv", place / "venv")

    def install(self, *command):
        set_up(*command, cwd=self.place, env=self.environment)

    def __call__(self, *arguments, **options):
        (program,) = (path for path in (self.place / "bin/ckpttool", self.place / "venv/bin/ckpttool") if path.exists())
        return run(program, *arguments, cwd=self.place, env=self.environment, **options)


def wheel_with_pip(place):
    tool = Installation(place, "3.10")
    set_up(sys.executable, "-m", "build", "--wheel", "--outdir", place, ROOT)
    tool.install("pip", "install", "--only-binary", ":all:", *place.glob("*.whl"))
    return tool


def git_url_with_pipx(place):
    if not (ROOT / ".git").exists():
        pytest.skip("this copy is not a git checkout")
    tool = Installation(place, "3.13")
    tool.install("pip", "install", "pipx")
    tool.install("pipx", "install", f"git+{ROOT.as_uri()}", "--pip-args=--only-binary=:all: --no-binary=ckpttool")
    return tool


def clone_with_uv(place):
    tool = Installation(place, "3.12")
    tool.install("pip", "install", "uv")
    tool.install("uv", "tool", "install", "--python", tool.python, ROOT)
    return tool


@pytest.fixture(scope="module", params=[wheel_with_pip, git_url_with_pipx, clone_with_uv])
def tool(request, tmp_path_factory):
    place = tmp_path_factory.mktemp("installed")
    installed = request.param(place)
    assert list(place.glob("**/site-packages/ckpttool/py.typed"))
    assert not list(place.glob("**/site-packages/torch"))
    return installed


@pytest.mark.parametrize("tool", [wheel_with_pip, git_url_with_pipx], indirect=True)
def test_every_format_and_command(tool, tmp_path):
    for sample in {each["format"]: each for each in samples()}.values():
        assert json.loads(tool("inspect", sample["path"], "--hash", "--json"))["parameters"] == sample["parameters"]
    run_folder = FIXTURES / "lightning/version_0"
    tool("average", run_folder, "--last", 2, "-o", tmp_path / "mean.h5", "--verify")
    tool("best", run_folder, "-o", tmp_path / "best.pt")
    tool("validate", run_folder, tmp_path / "mean.h5")
    tool("diff", f"{run_folder}@best", tmp_path / "best.pt")
    assert "keep" in tool("prune", run_folder, "--keep", 1, "--dry-run")


def test_the_remedy_for_a_missing_extra_works(tool, tmp_path):
    report = "report", FIXTURES / "practice/llama", "-o", tmp_path / "run.html", "--json"
    error = json.loads(tool(*report, exits=(2,)))["error"]
    assert error["cause"] == "missing_dependency"
    tool.install(*shlex.split(error["message"].split("`")[1]))
    assert "checkpoint-200" in json.loads(tool(*report))["summary"]


@pytest.mark.parametrize("tool", [wheel_with_pip], indirect=True)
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
