"""torch 0.3 and earlier made a tensor first, and gave it a state afterwards. Today's torch still loads that."""

import pytest
import torch

import ckpttool

VALUES = torch.arange(6.0).reshape(2, 3)


class Reduced:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize(
    "recipe",
    [
        lambda: (torch.nn.Parameter, (VALUES,), (True, False, None)),
        lambda: (torch.nn.Parameter, (), (VALUES, None, None, True, False)),
        lambda: (torch.nn.Parameter, (torch.zeros(1),), (VALUES, None, None, True, False)),
        lambda: (torch.FloatTensor, (), (VALUES.storage(), 0, (3, 2), (1, 3))),
    ],
    ids=["flags", "variable", "replaced", "storage"],
)
def test_each_state_gives_the_values_that_torch_loads(tmp_path, recipe):
    shared, path = Reduced(*recipe()), tmp_path / "old.pt"
    torch.save({"a.weight": shared, "b.weight": shared}, path, _use_new_zipfile_serialization=False)
    expected = torch.load(path, weights_only=False)
    found = {name: tensor.numpy().tolist() for name, tensor in ckpttool.open(path).by_role().items()}
    assert found == {name: value.tolist() for name, value in expected.items()}
