import pytest


@pytest.fixture
def make_state():
    """Builds a small model with its optimizer and scheduler, a few steps into training."""
    import torch

    def make(seed=0, width=4):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 2))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        for _ in range(seed + 1):
            model(torch.randn(5, 3)).square().mean().backward()
            optimizer.step()
            scheduler.step()
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    return make


@pytest.fixture
def state(make_state):
    return make_state()


@pytest.fixture
def steps_in():
    return lambda folder: sorted(int(path.name.removeprefix("step_")) for path in folder.glob("step_*"))


@pytest.fixture
def frozen():
    """The parts' state dicts as values that `==` compares by type and bit for bit."""
    import numpy as np
    import torch
    from support import raw_bytes

    def freeze(value):
        if hasattr(value, "state_dict"):
            return freeze(value.state_dict())
        if torch.is_tensor(value):
            return value.dtype, value.layout, value.shape, raw_bytes(value.to_dense())
        if isinstance(value, np.ndarray):
            return value.dtype, value.shape, value.tobytes()
        if isinstance(value, dict):
            return type(value), {key: freeze(each) for key, each in value.items()}
        if isinstance(value, (list, tuple)):
            return type(value), [freeze(each) for each in value]
        return type(value), value

    return freeze


@pytest.fixture
def holder():
    """The class of a part whose state is whatever it is given."""

    class Holder:
        def __init__(self, value=None):
            self.value = value

        def state_dict(self):
            return self.value

        def load_state_dict(self, value):
            self.value = value

    return Holder
