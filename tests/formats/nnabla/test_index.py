"""nnabla's index files."""

import json

import pytest
from support import FIXTURES, copy_of

import ckpttool


def test_nnabla_reads_beside_its_index_and_never_through_a_stale_path(tmp_path):
    folder = copy_of(FIXTURES / "nnabla/adam", tmp_path / "run")
    index = json.loads((folder / "checkpoint_5.json").read_text())
    index["params_path"] = str(FIXTURES / "nnabla/adam/params_5.h5")
    index[""]["states_path"] = "C:\\old\\run\\states_5.h5"
    (folder / "checkpoint_5.json").write_text(json.dumps(index))
    assert {file.parent for file in ckpttool.open(folder / "checkpoint_5.json").files} == {folder}
    (folder / "params_5.h5").unlink()
    with pytest.raises(ckpttool.DamagedError, match="missing"):
        ckpttool.open(folder / "checkpoint_5.json")
