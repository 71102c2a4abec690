"""torch's own quantized layers, against the model that they were made from."""

import pytest
import torch

import ckpttool

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture
def plain():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.Linear(16, 4, bias=False))


@pytest.fixture
def quantized(plain):
    return torch.ao.quantization.quantize_dynamic(plain, {torch.nn.Linear})


def test_packed_weights_are_compared_with_the_plain_ones(compare, plain, quantized):
    result = compare(plain.state_dict(), quantized.state_dict())
    errors = {entry.name: entry.rel_l2 for entry in result.tensors if entry.status != "same"}
    weights = {f"{index}.weight": (plain[index].weight, quantized[index].weight().dequantize()) for index in (0, 2)}
    assert errors == pytest.approx({name: ((a - b).norm() / a.norm()).item() for name, (a, b) in weights.items()}, 1e-4)
    assert compare(quantized.state_dict(), plain.state_dict(), max_rel_l2=0.02)


def test_two_quantized_models_still_differ_by_the_scale_of_an_output(compare, quantized):
    state = quantized.state_dict()
    assert not compare(state, state | {"0.scale": torch.tensor(2.0)})


def test_inspect_says_where_packed_weights_are_listed(save, quantized):
    notes = ckpttool.inspect(save(quantized.state_dict())).checkpoint.notes
    assert any(f"{8 * 16 + 16 + 16 * 4} parameters packed" in note for note in notes)


def test_packed_weights_count_as_parameters(tmp_path, plain, quantized):
    state = quantized.state_dict()
    torch.save({"model": state, "ema": state}, path := tmp_path / "quantized.pt")
    of_outputs = sum(name.endswith(("scale", "zero_point")) for name in state)
    assert ckpttool.inspect(path).parameters == sum(each.numel() for each in plain.parameters()) + of_outputs
    assert ckpttool.inspect(path, selection=ckpttool.Selection(select=["1.*"])).parameters == 32
