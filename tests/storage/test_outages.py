import inspect
from contextlib import suppress

import pytest
import torch
from safetensors.torch import save_file

import ckpttool
from ckpttool.compute.pool import run_units
from ckpttool.storage.files import as_path, exists, open_file
from ckpttool.storage.outages import stops_at_outage


@pytest.fixture
def failing(web):
    """A file of which only the beginning can be fetched."""
    save_file({"a": torch.ones(1 << 16), "b": torch.ones(1 << 16)}, web.folder / "model.safetensors")
    web.fault = lambda path, start: 503 if start or "other" in path else None
    return f"{web.url}/model.safetensors"


@pytest.mark.parametrize("ask", [lambda path: open_file(path).read(100_000, 9), lambda path: exists(path / "other")])
def test_no_reader_passes_over_an_outage_on_any_thread(failing, ask):
    @stops_at_outage
    def inner_job(path):
        ask(path)

    def reader(path):
        with suppress(ckpttool.CheckpointError):
            inner_job(path)

    @stops_at_outage
    def job():
        list(run_units(reader, [as_path(failing)], ckpttool.Resources(), label="", total_bytes=0, memory_per_thread=1))

    with pytest.raises(ckpttool.UnreadableError) as caught:
        job()
    assert caught.value.cause == "network_error"


def test_a_callers_own_read_gets_the_public_error(failing):
    with pytest.raises(ckpttool.UnreadableError) as caught:
        ckpttool.open(failing).tensors[1].read(0, 100)
    assert caught.value.cause == "network_error"


def test_every_public_function_stops_at_an_outage():
    functions = filter(inspect.isfunction, (getattr(ckpttool, name) for name in ckpttool.__all__))
    assert [each.__name__ for each in functions if each.__code__ is not stops_at_outage(print).__code__] == []
