import contextlib
import gzip
import random

import cbor2
import msgpack
import numpy as np
import pytest
from support import FIXTURES, MEMORY_BOUND, peak_memory
from support.burn_records import adam, burnpack, id_text, metadata, param, write

import ckpttool

RANDOM = np.random.default_rng(0)
WEIGHT = param("weight", RANDOM.normal(size=(20, 15)).astype("<f4"))
BIAS = param("bias", np.array([0, -0.0, 1e-6, 300], "<f4"))
MODEL = {"layers": [{"weight": WEIGHT, "bias": BIAS, "stride": [None, None]}], "activation": None}
NAMES = ["layers.0.weight", "layers.0.bias"]
FORMS = [
    *((ending, version, half) for ending in ("mpk", "mpk.gz", "json", "json.gz", "bin", "bin.gz")
      for version in ("0.9.0", "0.16.1", "0.20.0-pre.6") for half in (False, True)),
    ("bpk", "0.22.0", False),
]  # fmt: skip


def contents(path, role="model"):
    return {name: (t.dtype, t.shape, t.read()) for name, t in ckpttool.open(path).by_role(role).items()}


def stored(values, half=False):
    values = values.astype("<f2") if half else values
    return values.dtype.name, values.shape, values.tobytes()


def error_of(path, **resources):
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.open(path, resources=ckpttool.Resources(**resources))
    return caught.value


def mpk(path, item, version="0.18.0"):
    path.write_bytes(msgpack.packb({"metadata": metadata(version, False), "item": item}))
    return path


@pytest.mark.parametrize(("ending", "version", "half"), FORMS)
def test_an_epoch_in_every_encoding(tmp_path, ending, version, half):
    moments = [(each, each.values * 2, each.values / 2) for each in (BIAS, WEIGHT)]
    for kind, item in {"model": MODEL, "optim": adam(moments, 9400), "scheduler": 13}.items():
        write(tmp_path / f"{kind}-7.{ending}", item, version, half)
    nameless = ending.startswith("bin")
    names = [id_text(each.number, version) for each in (WEIGHT, BIAS)] if nameless else NAMES
    path = tmp_path / f"model-7.{ending}"
    assert contents(path) == {names[0]: stored(WEIGHT.values, half), names[1]: stored(BIAS.values, half)}
    fields = ("0", "1") if nameless else ("momentum/moment_1", "momentum/moment_2")
    assert contents(path, "optimizer") == {
        f"{name}/{field}": stored(values, half)
        for name, (_, *both) in zip(reversed(names), moments, strict=True)
        for field, values in zip(fields, both, strict=True)
    }
    checkpoint = ckpttool.open(path)
    assert (checkpoint.epoch, len(checkpoint.files), checkpoint.resume_obstacle) == (7, 3, None)


@pytest.mark.parametrize(
    ("ending", "version"),
    [("mpk", "0.9.0"), ("json", "0.9.0"), *((e, "0.18.0") for e in ("mpk", "json", "bin", "bpk"))],
)
def test_integers_booleans_and_empty_tensors(tmp_path, ending, version):
    arrays = [np.array([3, -70000], "<i4"), np.array([True, False]), np.zeros((0, 2), "<f4")]
    path = write(tmp_path / f"a.{ending}", [param(str(index), each) for index, each in enumerate(arrays)], version)
    assert list(contents(path).values()) == list(map(stored, arrays))


def test_the_content_decides_and_not_the_name(tmp_path):
    write(tmp_path / "a.mpk.gz", MODEL).rename(tmp_path / "weights.pt")
    assert list(contents(tmp_path / "weights.pt")) == NAMES
    (tmp_path / "b.mpk").write_bytes((FIXTURES / "torch/training.pt").read_bytes())
    assert ckpttool.open(tmp_path / "b.mpk").format == "torch"


def test_fields_named_as_a_tensors_are(tmp_path):
    path = write(tmp_path / "a.mpk", {"value": [{"weight": BIAS}], "shape": None, "sizes": {"value": [1, 2]}})
    assert list(contents(path)) == ["value.0.weight"]
    assert ckpttool.open(path).state["model"]["sizes"] == {"value": [1, 2]}


def test_a_model_and_its_optimizer_in_one_record(tmp_path):
    path = write(tmp_path / "a.mpk", {"optimizer": adam([(BIAS, BIAS.values, BIAS.values)], 1), "net": MODEL})
    assert list(contents(path)) == [f"net.{name}" for name in NAMES]
    assert "optimizer/net.layers.0.bias/momentum/moment_1" in contents(path, "optimizer")


def test_quantized_tensors_are_listed_without_values(tmp_path, cli):
    tensor = {"bytes": bytes(12), "shape": [2, 4], "dtype": {"QFloat": {"value": "Q8S"}}}
    path = mpk(tmp_path / "a.mpk", {"weight": {"id": "a", "param": tensor}})
    assert [(t.shape, t.has_data) for t in ckpttool.open(path).tensors] == [((2, 4), False)]
    assert "QFloat" in cli("inspect", path).out


def test_nothing_passes_for_the_unread_values_of_a_quantized_tensor(tmp_path, cli):
    def record(name, byte):
        tensor = {"bytes": bytes([byte]) * 12, "shape": [2, 4], "dtype": {"QFloat": {"value": "Q8S"}}}
        plain = {"bytes": bytes(8), "shape": [2], "dtype": "F32"}
        return mpk(tmp_path / name, {"weight": {"id": "a", "param": tensor}, "bias": {"id": "b", "param": plain}})

    path, other = record("a.mpk", 0), record("b.mpk", 1)
    [check] = [check for check in ckpttool.validate(path).checks if check.check == "nonfinite"]
    assert (check.status, check.cause, check.details) == ("skipped", "unreadable", ("weight",))
    assert "the values of weight cannot be read" in cli("validate", path).out
    assert cli("validate", path, "--strict").code == 1
    assert cli("inspect", path, "--hash", "--json").json["fingerprint"] is None
    assert cli("diff", path, other).code == 2


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        ({"bytes": bytes(7), "shape": [2], "dtype": "F32"}, "corrupt"),
        ({"bytes": bytes(8), "shapf": [2], "dtype": "F32"}, "corrupt"),
        ({"bytes": bytes(8), "shape": [2], "dtype": "F31"}, "unsupported"),
        ({"bytes": [0, 256], "shape": [2], "dtype": "U8"}, "corrupt"),
        ({"value": [1.0, 2.0], "shape": [2**40]}, "corrupt"),
        ({"value": [1.0, [2.0]], "shape": [2]}, "corrupt"),
        (None, "corrupt"),
    ],
)
def test_a_malformed_tensor_is_never_left_out(tmp_path, tensor, cause):
    assert error_of(mpk(tmp_path / "a.mpk", {"weight": {"id": "a", "param": tensor}})).cause == cause


@pytest.mark.parametrize("alignment", [1, 256])
@pytest.mark.parametrize("item", [MODEL, {"weight": WEIGHT}], ids=["two", "one"])
def test_burnpack_with_and_without_padding(tmp_path, alignment, item):
    (tmp_path / "a.bpk").write_bytes(burnpack(item, alignment))
    assert stored(WEIGHT.values) in contents(tmp_path / "a.bpk").values()


def test_a_cut_burnpack_does_not_pass_for_one_without_padding(tmp_path):
    item, zeros = {"weight": WEIGHT}, {"bias": param("", np.zeros(100, "<f4"))}
    (tmp_path / "a.bpk").write_bytes(burnpack(item)[: len(burnpack(item, 1))])
    assert error_of(tmp_path / "a.bpk").cause == "truncated"
    (tmp_path / "b.bpk").write_bytes(burnpack(zeros, 1, {"version": "0.19.1"}))
    assert contents(tmp_path / "b.bpk") == {"bias": stored(np.zeros(100, "<f4"))}


def test_burnpack_tables_are_plain_cbor(tmp_path):
    def pack(table):
        (tmp_path / "a.bpk").write_bytes(b"NRUB\x01\0" + len(table).to_bytes(4, "little") + table)
        return tmp_path / "a.bpk"

    assert error_of(pack(cbor2.dumps({"tensors": {}, "x": cbor2.CBORTag(35, "a+")}))).cause == "corrupt"
    assert error_of(pack(b"\x81" * 5000 + b"\0")).cause == "corrupt"
    assert not ckpttool.open(pack(b"\xbf\x67tensors\xbf\xff\xff")).tensors


@pytest.mark.parametrize("ending", ["mpk", "json"])
def test_nesting_is_bounded(tmp_path, ending):
    head, _, tail = (
        write(path := tmp_path / f"a.{ending}", "@").read_bytes().partition(b'"@"' if ending == "json" else b"\xa1@")
    )
    for depth in (300, 100_000):
        path.write_bytes(head + (b"[" * depth + b"]" * depth if ending == "json" else b"\x91" * depth + b"\0") + tail)
        assert error_of(path).cause == "limit_exceeded"


@pytest.mark.parametrize(("ending", "version"), [("json", "0.18.0"), ("mpk.gz", "0.18.0"), ("mpk", "0.9.0")])
def test_what_has_no_ranged_reads_is_capped(tmp_path, ending, version):
    path = write(tmp_path / f"a.{ending}", {"weight": param("", np.zeros(50_000, "<f4"))}, version)
    assert error_of(path, max_memory=100_000).cause == "memory_limit"


def test_bincode_with_bytes_that_are_no_tensor_is_refused(tmp_path):
    path = write(tmp_path / "a.bin", MODEL)
    path.write_bytes(path.read_bytes() + b"\xff" * 2000)
    assert error_of(path).cause == "unsupported"


@pytest.mark.parametrize("name", ["net.mpk", "net.json", "net.json.gz", "net.bpk", "old.mpk.gz"])
def test_every_cut_is_noticed(tmp_path, name):
    data = (FIXTURES / "burn/records" / name).read_bytes()
    for size in (*range(200 if "json" in name or "gz" in name else 1, len(data), 13), len(data) - 1):
        (tmp_path / name).write_bytes(data[:size])
        assert error_of(tmp_path / name).cause == "truncated", size


@pytest.mark.parametrize(("version", "half"), [("0.9.0", True), ("0.9.0", False), ("0.18.0", False)])
def test_bincode_cut_inside_a_parameter_is_noticed(tmp_path, version, half):
    optimizer = adam([(each, each.values, each.values) for each in (BIAS, WEIGHT)], 5)
    for item, last in ((MODEL, BIAS), (optimizer, WEIGHT)):
        data = write(tmp_path / "a.bin", item, version, half).read_bytes()
        start = data.index(id_text(last.number, version).encode())
        for size in range(start, len(data) - 1, 1 if last is BIAS else 97):
            (tmp_path / "a.bin").write_bytes(data[:size])
            assert error_of(tmp_path / "a.bin").cause == "truncated", size


@pytest.mark.parametrize(
    "name",
    [
        *(f"records/{name}" for name in ("net.mpk", "net.json", "net.bin", "net.bpk", "old.mpk.gz", "old.bin")),
        "run/checkpoint/optim-9.mpk",
    ],
)
def test_mutations_give_a_result_or_one_of_our_errors(tmp_path, name):
    original, chance = (FIXTURES / "burn" / name).read_bytes(), random.Random(name)
    original = gzip.decompress(original) if name.endswith(".gz") else original
    for trial in range(120):
        data = bytearray(original)
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.choice(
                [*b"\0\x81\x91\xc4\xdd\xfb\xff[{0", chance.randrange(256)]
            )
        (path := tmp_path / f"{trial}.mpk").write_bytes(data)
        with contextlib.suppress(ckpttool.CheckpointError):
            ckpttool.inspect(path, hash=True, state=True).to_json()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["mpk", "mpk.gz", "bin", "bpk"])
def test_memory_does_not_grow_with_the_record(tmp_path, ending):
    path = write(tmp_path / f"a.{ending}", {"weight": param("", np.ones(100_000_000, "<f4"))})
    assert peak_memory("inspect", path, "--hash", "--stats") < MEMORY_BOUND
    path.unlink()
