"""`prune --keep-optimizer` on a disk, and on mounts that cannot rename a file or keep its time."""

import pytest
from support import FIXTURES
from support.stripping import listed, resumable
from support.trees import snapshot

import ckpttool


@pytest.mark.parametrize("run", ["hf/trainer", "torch/timm"], ids=["files removed", "files written again"])
def test_saves_are_stripped_or_left_exactly_as_they_were(file_system, run, request):
    originals = snapshot(FIXTURES / run)
    for name, data in originals.items():
        file_system.put(f"run/{name}", data)
    folder = file_system.top / "run"
    before = listed(folder)
    plan = ckpttool.prune(folder, ckpttool.Policy(keep_optimizer=1, order="step"))

    try:
        plan.apply()
    except ckpttool.CheckpointError:
        assert request.node.callspec.params["file_system"] not in ("disk", "gcsfuse")
        assert snapshot(folder) == originals
    else:
        assert len(resumable(folder)) == 1 and listed(folder) == before
