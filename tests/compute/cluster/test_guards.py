"""A late unit creates nothing, and a fault of the cluster is never taken for damage to a checkpoint."""

import os
from pathlib import Path

import pytest
import torch

from ckpttool.compute.spans import Row, Span
from ckpttool.storage.blobs import MemoryBlob
from ckpttool.writers.filling import _Place, _write_span
from ckpttool.writers.plan import as_tensor


def test_a_late_unit_does_not_create_its_file_again(tmp_path):
    row = Row((as_tensor(MemoryBlob(Path("x"), b"1234"), "x"),), _Place(tmp_path / "committed", 0, 0, None))
    with pytest.raises(FileNotFoundError):
        _write_span(Span(row, 0, 4))
    assert os.listdir(tmp_path) == []


def test_workers_sync_what_they_write(cli, address, on_workers, pair, tmp_path):
    mark = tmp_path / "synced"
    on_workers(lambda patch: patch.setattr(os, "fsync", lambda descriptor: mark.touch()))
    assert cli("convert", pair[0], tmp_path / "out.pt", "--cluster", address).code == 0
    assert mark.exists()


@pytest.mark.parametrize("command", [["validate"], ["prune", "--keep", "1", "--dry-run"]])
def test_a_fault_of_the_cluster_is_no_verdict(cli, address, on_workers, tmp_path, command):
    for epoch in (1, 2, 3):
        torch.save({"weight": torch.ones(3)}, tmp_path / f"epoch_{epoch}.pt")
        os.utime(tmp_path / f"epoch_{epoch}.pt", (epoch, epoch))
    on_workers(lambda patch: patch.setattr("ckpttool.compute.cluster.wire.__version__", "0.0.0"))
    outcome = cli(*command, tmp_path, "--cluster", address)
    assert outcome.code == 2 and "error: a worker of the cluster has ckpttool 0.0.0" in outcome.err
