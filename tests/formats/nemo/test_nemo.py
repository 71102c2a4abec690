"""`.nemo` archives."""

import gzip
import tarfile

import pytest
from support.trainers import TRAINERS, TRUTH, short_digests

import ckpttool

NAME = "nemo/checkpoints/Conformer.nemo"
DATA = (TRAINERS / NAME).read_bytes()
CONFIG = {"sample_rate": 16000}


def test_older_archives_are_compressed(tmp_path):
    (tmp_path / "old.nemo").write_bytes(gzip.compress(DATA))
    assert short_digests(tmp_path / "old.nemo") == TRUTH[NAME]
    assert ckpttool.open(tmp_path / "old.nemo").config == CONFIG


@pytest.mark.parametrize("size", [300, 512, 1024, 1100, 2048, 4608])
def test_a_cut_archive_is_truncated(tmp_path, size):
    (tmp_path / "cut.nemo").write_bytes(DATA[:size])
    with pytest.raises(ckpttool.DamagedError, match="truncated"):
        ckpttool.open(tmp_path / "cut.nemo")


def test_distributed_weights_are_refused_with_a_remedy(tmp_path):
    with tarfile.open(tmp_path / "big.nemo", "w") as archive:
        archive.add(TRAINERS / "megatron_dist/iter_0000500", "model_weights")
    with pytest.raises(ckpttool.UnreadableError, match="tar xf"):
        ckpttool.open(tmp_path / "big.nemo")
