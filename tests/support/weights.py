"""The quantized, GGUF and LoRA fixtures, and ways to make variants of them."""

import json

import numpy as np

import ckpttool
from support import FIXTURES


def cases(family):
    return sorted(path.parent.name for path in (FIXTURES / family).glob("*/expected.json"))


def expected(family, case):
    return json.loads((FIXTURES / family / case / "expected.json").read_text())


def path_of(family, case):
    return FIXTURES / family / case / "data" / expected(family, case)["path"]


def truth(family, case):
    """Some of the case's weights, as the real library gave them."""
    from safetensors.numpy import load_file

    return load_file(FIXTURES / family / case / "truth.safetensors")


def values(path):
    return {tensor.name: tensor.numpy() for tensor in ckpttool.open(path).logical_tensors}


def assert_has(found, wanted, rtol=1e-6):
    assert wanted
    for name, array in wanted.items():
        assert found[name].shape == array.shape, name
        assert np.abs(found[name] - array).max() <= rtol * np.abs(array).max(), name


def edit_json(path, section=None, **changes):
    settings = json.loads(path.read_text())
    (settings[section] if section else settings).update(changes)
    path.write_text(json.dumps(settings))


def edit_tensors(path, edit):
    """`edit` changes a dict of torch tensors in place."""
    from safetensors.torch import load, save

    tensors = load(path.read_bytes())
    edit(tensors)
    path.write_bytes(save({name: tensor.contiguous() for name, tensor in tensors.items()}))


def use_tiny_tiles(monkeypatch):
    """So that a small tensor takes the paths of a large one: many tiles, and several bands of columns."""
    monkeypatch.setattr("ckpttool.sources.decoded.TILE_VALUES", 200)
    monkeypatch.setattr("ckpttool.sources.decoded._BAND_BYTES", 100)


def read_in_pieces(tensor, step=101):
    pieces = [tensor.read(start, min(start + step, tensor.numel)) for start in range(0, tensor.numel, step)]
    return np.frombuffer(b"".join(pieces), tensor.dtype.numpy).reshape(tensor.shape)


def check_named(validation, name):
    [check] = [check for check in validation.checks if check.check == name]
    return check
