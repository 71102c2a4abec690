import json

import pytest

import ckpttool

CASES = [
    "bin_v0_8", "bin_v0_21", "burnpack_v0_22", "json_gz_v0_18", "json_pretty_v0_18", "mpk_full_v0_16",
    "mpk_half_v0_17", "run_v0_9_mpk_gz", "run_v0_18_tiny", "run_v0_20_interrupted",
]  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_files_that_burn_wrote(corpus, case):
    folder = corpus / "burn" / case
    truth = json.loads((folder / "expected.json").read_text())["checkpoints"][-1]
    found = ckpttool.inspect(folder / "data" / truth["path"], hash=True).to_json()
    wanted = {name: tensor["sha256"] for name, tensor in truth["model"].items()}
    wanted |= {f"{t['param']}/{t['where'].split('/', 4)[4]}": t["sha256"] for t in truth["other"]}
    assert {tensor["name"]: tensor["sha256"] for tensor in found["tensors"]} == wanted
    assert (found["epoch"], found["metrics"]) == (truth["epoch"], pytest.approx(truth["metrics"]))
    assert (truth["config"] or {}).items() <= (found["config"] or {}).items()
