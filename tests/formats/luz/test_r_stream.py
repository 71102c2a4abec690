import contextlib
import gzip
import math
import random
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
from support import FIXTURES

import ckpttool
from ckpttool.containers.compressed import unpacked
from ckpttool.containers.cursor import Budget
from ckpttool.containers.r import stream as r_stream
from ckpttool.containers.r.values import Values
from ckpttool.storage.files import open_file

LUZ = FIXTURES / "luz"


def ints(*values):
    return struct.pack(f">{len(values)}i", *values)


HEADER = b"X\n" + ints(2, 0x40200, 0x20300)


def plain(path, max_memory=1 << 28):
    budget = Budget(path, max_memory)
    return Values(budget).plain(r_stream.read(unpacked(open_file(path), max_memory), budget))


def cause_of(path, data, **limits):
    path.write_bytes(data)
    with pytest.raises(ckpttool.CheckpointError) as caught:
        plain(path, **limits)
    return caught.value.cause


def test_values_that_r_wrote():
    assert plain(LUZ / "values.rds") == {
        "integers": [1, None], "sequence": [3, 4, 5, 6], "text": ["1", "2", "3"], "flag": True, "nothing": None,
        "z": 1j, "named": {"a": 1.5, "b": math.inf}, "accent": "\u00e9", "cjk": "\u91cd", "missing": None,
        "kind": ["b", "a"], "sorted": [1.0, 2.0], "twice": {"a": 1.0, "a#2": 2.0, "3": 3.0}, "call": "<R object>",
        "builtin": "<R object>", "environment": "<R environment>",
    }  # fmt: skip


def test_text_in_the_writers_native_encoding(tmp_path):
    header = b"X\n" + ints(3, 0x40200, 0x30500, 6) + b"CP1251"
    (tmp_path / "a").write_bytes(header + ints(16, 1, 9, 1) + b"\xe6")
    assert plain(tmp_path / "a") == "\u0436"


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (ints(19, 2**31 - 1), "truncated"),
        (ints(14, -1, 2**30, 0), "truncated"),
        (ints(24, -5), "corrupt"),
        (ints(16, 1, 9, 2**31 - 1), "truncated"),
        (ints(0x5FF), "corrupt"),
        (ints(99), "corrupt"),
        (ints(254, 0), "corrupt"),
        (ints(19, 1) * 5000 + ints(254), "limit_exceeded"),
    ],
    ids=["list", "long vector", "negative", "string", "reference", "type", "trailing", "nesting"],
)
def test_false_sizes_and_types(tmp_path, item, cause):
    assert cause_of(tmp_path / "a", HEADER + item) == cause


def test_many_small_values_count_against_the_memory_cap(tmp_path):
    data = HEADER + ints(19, 100_000) + ints(254) * 100_000
    assert cause_of(tmp_path / "a", gzip.compress(data), max_memory=1 << 20) == "memory_limit"


def test_code_may_nest_deeper_than_python_recurses(tmp_path):
    (tmp_path / "a").write_bytes(HEADER + ints(6) * 20_000 + ints(254) * 20_001)
    assert plain(tmp_path / "a") == "<R object>"


def uncompressed(name):
    data = (LUZ / name).read_bytes()
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


@pytest.mark.parametrize("name", ["module-v1.pt", "fitted-v3.rds", "state-v3.pt"])
def test_every_cut_is_noticed(tmp_path, name):
    for data in (uncompressed(name), (LUZ / name).read_bytes()):
        for size in (*range(300, len(data), len(data) // 12), len(data) - 1):
            (tmp_path / "cut.pt").write_bytes(data[:size])
            with pytest.raises(ckpttool.DamagedError):
                ckpttool.open(tmp_path / "cut.pt")


@pytest.mark.parametrize("name", ["view-v1.pt", "view-v2.pt", "fitted-v3.rds", "script.pt", "state-v3.pt"])
def test_mutations_give_a_result_or_one_of_our_errors(tmp_path, name):
    original, chance = uncompressed(name), random.Random(name)
    for trial in range(120):
        data = bytearray(original)
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.choice([0, 1, 2, 19, 238, 254, 255, chance.randrange(256)])
        (path := tmp_path / f"{trial}.pt").write_bytes(data)
        with contextlib.suppress(ckpttool.CheckpointError):
            ckpttool.inspect(path, hash=True, state=True).to_json()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed")
def test_walks_the_compiled_code_of_whole_packages_as_r_saves_it(tmp_path):
    script = 'saveRDS(list(code = as.list(asNamespace("stats")), model = lm(mpg ~ wt, mtcars), last = 7L), "a.rds")'
    subprocess.run(["Rscript", "-e", script], cwd=tmp_path, check=True)
    value = plain(Path(tmp_path, "a.rds"), 1 << 32)
    assert (value["code"]["lm"], value["last"]) == ("<R function>", 7)
    assert value["model"]["coefficients"]["wt"] == pytest.approx(-5.344472)
