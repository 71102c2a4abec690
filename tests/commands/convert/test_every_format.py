"""Every checkpoint in fixtures/, into every target."""

import pytest
from support import FIXTURES, samples

import ckpttool
from ckpttool.compute.selection import Selection
from ckpttool.compute.transforms import Transform
from ckpttool.model.errors import RefusedError
from ckpttool.ops.convert.operation import convert
from ckpttool.ops.diff import diff
from ckpttool.writers.bundle import Packaging

NAMES = {"safetensors": "out.safetensors", "torch": "out.pt", "nnabla": "out.h5", "hf": "out"}
SAMPLES = [sample["path"].relative_to(FIXTURES).as_posix() for sample in samples()]


@pytest.mark.parametrize("sample", SAMPLES)
def test_the_model_is_identical_in_every_target(sample, tmp_path):
    source = ckpttool.open(FIXTURES / sample)
    kind = "peft_type" if "peft_type" in (source.config or {}) else "model_type"
    (tmp_path / "config.json").write_text(f'{{"{kind}": "custom"}}')
    for target, name in NAMES.items():
        packaging = Packaging(config=tmp_path / "config.json" if target == "hf" else None)
        allowed = "equivalent" if (source.format, target) == ("gguf", "hf") else "identical"  # Under its first names.
        try:
            result = convert(source, tmp_path / name, to=target, packaging=packaging, verify=True)
        except RefusedError as error:
            assert (target, error.cause) == ("nnabla", "cannot_hold")
            assert "--dtype" in error.remedy
            if "complex" in error.detail:
                continue
            result, allowed = convert(source, tmp_path / name, transform=Transform(dtype="float32")), "equivalent"
        assert diff(source, result.path).verdict == allowed, target
        assert result.bytes == sum(path.stat().st_size for path in result.outputs)


@pytest.mark.parametrize("sample", SAMPLES)
def test_the_whole_state_survives_safetensors_and_torch(sample, tmp_path):
    source, everything = ckpttool.open(FIXTURES / sample), Selection(include="all")
    previous = source
    for name in ("a.safetensors", "b.pt", "c.safetensors"):
        previous = ckpttool.open(convert(previous, tmp_path / name, selection=everything, verify=True).path)
        assert diff(source, previous, selection=everything).verdict == "identical", name
        assert (previous.step, previous.epoch) == (source.step, source.epoch)
