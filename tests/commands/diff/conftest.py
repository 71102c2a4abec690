import itertools
import json

import pytest
import torch
from safetensors.torch import save_file

from ckpttool.ops.diff import diff


@pytest.fixture
def save(tmp_path):
    """Writes with torch.save, with safetensors, or as a save_pretrained folder if there is a config."""
    numbers = itertools.count()

    def write(tree, suffix=".pt", *, config=None, metadata=None):
        path = tmp_path / f"{chr(97 + next(numbers))}{suffix}"
        if config is not None:
            path = path.with_suffix("")
            path.mkdir()
            (path / "config.json").write_text(json.dumps(config))
            save_file(tree, path / "model.safetensors")
        elif suffix == ".safetensors":
            save_file(tree, path, metadata)
        else:
            torch.save(tree, path)
        return path

    return write


@pytest.fixture
def compare(save):
    return lambda a, b, **options: diff(save(a), save(b), **options)


@pytest.fixture
def model():
    generator = torch.Generator().manual_seed(0)
    shapes = {"body.embeddings.word.weight": (20, 4), "body.embeddings.norm.weight": (4,)}
    for layer in range(6):
        shapes |= {f"body.encoder.layer.{layer}.{name}.weight": (4, 4) for name in ("attention.query", "mlp.up")}
    shapes["head.weight"] = (2, 4)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
