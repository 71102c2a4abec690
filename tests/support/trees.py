import os
from collections import OrderedDict

import numpy as np
import torch

from support import raw_bytes


def assert_same_tree(got, want, where="", seen=None):
    """The same types, key order and bits, all the way down."""
    seen = set() if seen is None else seen
    if (id(got), id(want)) in seen:
        return
    seen.add((id(got), id(want)))
    assert type(got) is type(want), where
    if isinstance(want, torch.Tensor):
        facts = [(t.dtype, t.shape, t.requires_grad, t.layout, t.is_meta) for t in (got, want)]
        assert facts[0] == facts[1], where
        if want.is_quantized:
            assert torch.equal(got.dequantize(), want.dequantize()), where
        elif not want.is_meta:
            assert raw_bytes(got.detach().to_dense()) == raw_bytes(want.detach().to_dense()), where
    elif isinstance(want, np.ndarray):
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes()), where
    elif isinstance(want, dict):
        assert [(type(key), key) for key in got] == [(type(key), key) for key in want], where
        for key in want:
            assert_same_tree(got[key], want[key], f"{where}/{key}", seen)
        if type(want) is OrderedDict:
            assert vars(got) == vars(want), where
    elif isinstance(want, (list, tuple)):
        assert len(got) == len(want), where
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_same_tree(*pair, f"{where}/{index}", seen)
    else:
        assert got == want or repr(got) == repr(want), where


def snapshot(folder, hidden=True):
    """Every file under a folder, with its bytes."""
    files = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if hidden or not name.startswith(".ckpttool-")]
        for name in names:
            with open(os.path.join(parent, name), "rb") as file:
                files[os.path.relpath(file.name, folder)] = file.read()
    return files


def saved(path, tree, **options):
    torch.save(tree, path, **options)
    return path


def safe_load(path):
    return torch.load(path, weights_only=True, mmap=True)


def refusal(outcome):
    assert outcome.code == 2, outcome.out
    return outcome.json["error"]["cause"], outcome.json["error"]["message"]
