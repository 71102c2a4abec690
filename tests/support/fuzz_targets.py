"""What the fuzzer and its quick, seeded version share: the seeds of each parser, and what is done with one input."""

import io
import zipfile

import ckpttool
from ckpttool.render import strict_json
from support import FIXTURES, fuzz_layouts

_RESOURCES = ckpttool.Resources(jobs=1, max_memory=64 << 20)
_READ_UP_TO = 1 << 22
_LARGEST_SEED = 30_000


def _files(*globs):
    found = [path for glob in globs for path in sorted(FIXTURES.glob(glob)) if path.is_file()]
    return [path.read_bytes() for path in found if path.stat().st_size <= _LARGEST_SEED]


def _members(*globs):
    archives = [zipfile.ZipFile(io.BytesIO(data)) for data in _files(*globs)]
    return [each.read(name) for each in archives for name in each.namelist()]


def _torch_pickles():
    """Bare, as a changed pickle inside a zip would only ever meet the checksum."""
    archives = [zipfile.ZipFile(io.BytesIO(data)) for data in _files("torch/training.pt", "torch/scripted.pt")]
    return [each.read(name) for each in archives for name in each.namelist() if name.endswith("/data.pkl")]


def _in_archive(pickle):
    """A pickle that asks for storages gets the training checkpoint's."""
    out = io.BytesIO()
    with zipfile.ZipFile(FIXTURES / "torch/training.pt") as old, zipfile.ZipFile(out, "w") as new:
        for name in old.namelist():
            new.writestr(name, pickle if name.endswith("/data.pkl") else old.read(name))
    return out.getvalue()


def _unpacked(seeds):
    import gzip

    return [gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data for data in seeds]


SEEDS = {
    "pickle": lambda: _torch_pickles() + _files("torch/legacy.pth", "fuzz/kinds.pth", "emmental/one-file/*_4.pth"),
    "zip": lambda: _files("torch/scripted.pt", "torch/epochs/epoch_1.pt", "torch/timm/last.pth.tar"),
    "safetensors": lambda: _files(
        "hf/lora/*.safetensors", "hf/accelerate/*_9/*.safetensors", "stored/**/*.safetensors"
    ),
    "protobuf": lambda: _files("nnabla/model.protobuf"),
    "r": lambda: _unpacked(_files("luz/*.pt", "luz/*.rds", "luz/*/*.pt")),
    "burn": lambda: _unpacked(_files(*(f"burn/**/model*.{end}" for end in ("mpk", "gz", "json", "bin", "bpk")))),
    "npy": lambda: _members("numpy/weights.npz", "numpy/objects.npz"),
    "npz": lambda: _files("numpy/*.npz"),
    "flax": lambda: _files("flax/run/checkpoint_5", "flax/*.msgpack", "flax/hf/*3-of*"),
    "ocdbt-manifest": fuzz_layouts.manifest_seeds,
    "ocdbt-node": fuzz_layouts.node_seeds,
    "orbax-tree": fuzz_layouts.plain_tree_seeds,
    "tensorflow-index": fuzz_layouts.index_seeds,
    "tensorflow-graph": fuzz_layouts.object_graph_seeds,
    "onnx": lambda: _files("onnx/**/*.onnx"),
    "gguf": lambda: _files("**/*.gguf"),
}
_LAYOUTS = {
    "ocdbt-manifest": fuzz_layouts.as_manifest,
    "ocdbt-node": fuzz_layouts.as_node,
    "orbax-tree": fuzz_layouts.in_plain_tree,
    "tensorflow-index": fuzz_layouts.as_index,
    "tensorflow-graph": fuzz_layouts.as_object_graph,
}


def attempt(parser, data, path):
    """Whether the input could be read. Anything but a result or one of our errors is raised."""
    is_bare = parser == "pickle" and b"\x6c\xfc\x9c\x46" not in data[:32] and b"storage" in data
    if parser in _LAYOUTS:
        path = _LAYOUTS[parser](data, path)
    else:
        path.write_bytes(_in_archive(data) if is_bare else data)
    try:
        checkpoint = ckpttool.open(path, resources=_RESOURCES)
        values = sum(tensor.nbytes for tensor in (*checkpoint.tensors, *checkpoint.logical_tensors)) <= _READ_UP_TO
        found = ckpttool.inspect(checkpoint, hash=values, stats=values, state=True, resources=_RESOURCES)
        strict_json.write(found.to_json(), io.StringIO())
    except ckpttool.CheckpointError as error:
        assert str(error)
        return False
    return True
