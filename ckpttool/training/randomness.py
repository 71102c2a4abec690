"""The global random state of Python, numpy and torch."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any


def _accelerators() -> dict[str, Any]:
    import torch

    modules = {name: getattr(torch, name, None) for name in ("cuda", "xpu")}
    return {name: module for name, module in modules.items() if module is not None and module.is_available()}


def random_state() -> dict[str, Any]:
    import numpy as np
    import torch

    version, words, gauss = random.getstate()
    python = {"version": version, "words": torch.tensor(words, dtype=torch.int64, device="cpu"), "gauss": gauss}
    state = {"python": python, "numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state()}
    # Asking a device that is not in use would start it up.
    state |= {name: each.get_rng_state_all() for name, each in _accelerators().items() if each.is_initialized()}
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def set_random_state(state: Mapping[str, Any]) -> None:
    """The states of devices that this machine lacks are left out."""
    import numpy as np
    import torch

    python = state["python"]
    random.setstate((python["version"], tuple(python["words"].tolist()), python["gauss"]))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for name, each in _accelerators().items():
        if name in state:
            each.init()  # Else the states are queued, and a seed that was queued earlier is applied after them.
            each.set_rng_state_all(state[name][: each.device_count()])
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])
