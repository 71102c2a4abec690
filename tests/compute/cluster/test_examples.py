"""The examples of docs/cluster.md, on the workers of this machine."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from support import FIXTURES, ROOT, copy_of
from support.manual import command_lines, examples


@pytest.fixture
def example(tmp_path, address):
    run = copy_of(FIXTURES / "hf/trainer", tmp_path / "run")
    for name, step in ("step-1000", 6), ("step-2000", 18):
        (run / f"checkpoint-{step}").rename(run / name)

    def find(language):
        (block,) = examples(ROOT / "docs/cluster.md", language)
        return block.replace("/shared/", f"{tmp_path}/").replace("tcp://head:8786", address)

    return find


def test_the_shell_examples(cli, example, address):
    lines = [arguments for program, *arguments in command_lines(example("sh")) if program != "pip"]
    assert all(word == address for arguments in lines for word in arguments if "://" in word)
    compared, converted = (cli(*arguments, "--json").json for arguments in lines)
    assert compared["verdict"] == "different" and converted["verified"]


def test_the_slurm_example_with_a_local_cluster_in_place_of_slurm(example, address, monkeypatch):
    cluster = SimpleNamespace(scale=lambda jobs: None, wait_for_workers=lambda count: None, scheduler_address=address)
    monkeypatch.setitem(sys.modules, "dask_jobqueue", SimpleNamespace(SLURMCluster=lambda **_: nullcontext(cluster)))
    namespace = {}
    exec(example("python"), namespace)
    assert namespace["resources"].cluster == address and namespace["result"].verdict == "different"
