"""A cluster gives what threads give, and little travels."""

import pickle
from pathlib import Path

import pytest
import torch
from support import flip_bit_in, raw_bytes, samples

import ckpttool
from ckpttool import Resources
from ckpttool.compute.cluster import client as cluster
from ckpttool.compute.cluster import wire as cluster_wire
from ckpttool.compute.hashing import hash_tensors
from ckpttool.compute.pool import run_units
from ckpttool.compute.scan import scan
from ckpttool.sources.dense import Contiguous
from ckpttool.storage.blobs import MemoryBlob


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def traffic(monkeypatch):
    """The size of each request and of its answer."""
    sizes, reply = [], cluster_wire.Request.reply

    def measured(request, answer):
        sizes.append(len(request.message) + len(answer))
        return reply(request, answer)

    monkeypatch.setattr(cluster_wire.Request, "reply", measured)
    return sizes


@pytest.mark.parametrize(
    "line", ["diff A B", "diff A A", "diff A B --quick", "diff A B --atol 2", "validate A", "inspect A --hash"]
)
def test_reading_commands_answer_as_they_do_locally(cli, address, pair, traffic, monkeypatch, line):
    monkeypatch.chdir(pair[0].parent)  # The workers are in another folder.
    arguments = [{"A": pair[0].name, "B": pair[1].name}.get(word, word) for word in line.split()]
    local, shared = cli(*arguments, "--json"), cli(*arguments, "--json", "--cluster", address)
    assert (shared.code, shared.json) == (local.code, local.json)
    assert local.code != 2
    assert traffic and max(traffic) < 8000


@pytest.mark.parametrize(
    "line",
    [
        "convert A out --to hf --config CONFIG --max-shard-size 20MB --verify",
        "convert A out.pt --dtype bfloat16",
        "average A B -o out.safetensors --weights 1,3",
    ],
)
def test_writing_commands_write_the_same_bytes(cli, address, pair, traffic, monkeypatch, tmp_path, line):
    names = {"A": pair[0], "B": pair[1], "CONFIG": pair[0].parent / "config.json"}
    for folder, flags in (("local", []), ("shared", ["--cluster", address])):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        outcome = cli(*(names.get(word, word) for word in line.split()), *flags)
        assert outcome.code == 0, outcome.err
    assert contents(tmp_path / "shared") == contents(tmp_path / "local") != {}
    assert traffic and max(traffic) < 8000


@pytest.mark.parametrize("sample", samples(), ids=lambda sample: "/".join(sample["path"].parts[-3:]))
def test_every_format_reads_the_same_through_the_wire(sample, monkeypatch):
    def through_bytes(work, units, *_, **__):
        for unit in units:
            request = cluster_wire.request_for(work, unit)
            reply = request.reply(pickle.loads(request.message)) if request else cluster_wire.Reply(work(unit))
            assert reply.error is None, reply.trace
            yield reply.result

    monkeypatch.setattr(cluster, "run_on_cluster", through_bytes)
    checkpoint, shared = ckpttool.open(sample["path"]), Resources(cluster="in this process")
    tensors = checkpoint.tensors
    assert hash_tensors(tensors, shared) == hash_tensors(tensors, Resources())
    assert scan(checkpoint, tensors, shared) == scan(checkpoint, tensors, Resources())


@pytest.mark.parametrize("zipped", [True, False])
def test_views_and_lazy_transforms_travel(cli, address, tmp_path, zipped):
    base = torch.arange(24.0).reshape(4, 6)
    state = {
        "turned.weight": base.t(),
        "sliced.weight": base[1:, ::2],
        "conjugate.weight": torch.complex(base, base).conj(),
        "sparse.weight": base.to_sparse(),
        "quantized.weight": torch.quantize_per_tensor(base, 0.5, 0, torch.qint8),
    }
    torch.save(state, tmp_path / "in.pt", _use_new_zipfile_serialization=zipped)
    flags = ["--densify", "--transpose", "[qs]*", "--dtype", "float16", "--verify"]
    assert cli("convert", tmp_path / "in.pt", tmp_path / "local.pt", *flags).code == 0
    assert cli("convert", tmp_path / "in.pt", tmp_path / "shared.pt", *flags, "--cluster", address).code == 0
    local, shared = torch.load(tmp_path / "local.pt"), torch.load(tmp_path / "shared.pt")
    assert list(shared) == list(state)
    assert all(torch.equal(shared[name], local[name]) for name in state)


def test_crcs_from_workers_find_damage_with_no_second_read(address, tmp_path):
    weight, labels = torch.arange(5000.0), set()
    torch.save({"weight": weight}, tmp_path / "model.pt")
    resources = Resources(cluster=address, progress=lambda label, done, total: labels.add(label))
    ckpttool.convert(tmp_path / "model.pt", tmp_path / "sound.safetensors", resources=resources)
    assert labels == {"writing"}
    flip_bit_in(tmp_path / "model.pt", raw_bytes(weight[100:104]))
    with pytest.raises(ckpttool.DamagedError, match="CRC-32"):
        ckpttool.convert(tmp_path / "model.pt", tmp_path / "damaged.safetensors", resources=resources)
    assert not (tmp_path / "damaged.safetensors").exists()


def test_a_blob_comes_back_as_the_same_object():
    blob = MemoryBlob(Path("x"), b"1234")
    request = cluster_wire.request_for(list, [blob])
    assert request.reply(pickle.loads(request.message)).result[0] is blob


def test_data_decoded_in_memory_is_not_sent(address, traffic):
    blob = MemoryBlob(Path("x"), bytes(range(256)) * 8192)
    tensors = [ckpttool.Tensor(ckpttool.DType.UINT8, (blob.size,), Contiguous(blob, 0, 1))]
    assert hash_tensors(tensors, Resources(cluster=address)) == hash_tensors(tensors, Resources())
    assert traffic == []


def test_many_units_share_tasks_and_keep_their_order(address, traffic):
    results = run_units(
        abs, range(0, -41, -1), Resources(cluster=address), label="", total_bytes=0, memory_per_thread=1
    )
    assert list(results) == list(range(41))
    assert 1 < len(traffic) < 41


def test_progress_rises_to_the_total(address, pair):
    calls = []
    ckpttool.diff(pair[0], pair[0], resources=Resources(cluster=address, progress=lambda *call: calls.append(call)))
    done = [call[1] for call in calls]
    assert done == sorted(done) and len(set(done)) > 2 and done[-1] == calls[-1][2]


def test_no_work_reports_no_progress():
    calls = []
    assert hash_tensors([], Resources(progress=lambda *call: calls.append(call))) == []
    assert calls == []
