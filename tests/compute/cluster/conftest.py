import numpy as np
import pytest
from safetensors.numpy import save_file


def _local_cluster(workers):
    distributed = pytest.importorskip("distributed")
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )


@pytest.fixture(scope="session")
def dask_client():
    with _local_cluster(2) as cluster, cluster.get_client() as client:
        yield client


@pytest.fixture
def address(dask_client):
    dask_client.wait_for_workers(2, timeout=60)
    return dask_client.scheduler.address


@pytest.fixture
def empty_cluster():
    with _local_cluster(0) as cluster:
        yield cluster


@pytest.fixture
def on_workers(dask_client, address):
    """Calls a function in each worker with a MonkeyPatch, which is undone after the test."""

    def install(change, dask_worker):
        dask_worker.patch = pytest.MonkeyPatch()
        change(dask_worker.patch)

    def undo(dask_worker):
        if hasattr(dask_worker, "patch"):
            dask_worker.patch.undo()

    yield lambda change: dask_client.run(install, change)
    dask_client.run(undo, on_error="ignore")


@pytest.fixture
def impatient():
    with pytest.importorskip("dask.config").set({"distributed.comm.timeouts.connect": "1s"}):
        yield


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """Two models of several units each, with one tensor that is split between units."""
    folder, random = tmp_path_factory.mktemp("pair"), np.random.default_rng(0)
    sizes = {"embed.weight": 9_000_001, "head.weight": 4_500_000, "norm.weight": 7, "empty.weight": 0}
    a = {name: random.standard_normal(size, np.float32) for name, size in sizes.items()}
    b = {name: values.copy() for name, values in a.items()}
    b["embed.weight"][-1000:] += 1
    b["norm.weight"] *= 2
    for name, tensors in (("a", a), ("b", b)):
        save_file(tensors, folder / f"{name}.safetensors")
    (folder / "config.json").write_text("{}")
    yield folder / "a.safetensors", folder / "b.safetensors"
    for file in folder.iterdir():
        file.unlink()
