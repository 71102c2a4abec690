"""Workers that die, differ or cannot see the files, and schedulers that are not there."""

import errno
import os
import signal
import socket
import subprocess
import sys

import pytest
import torch

import ckpttool
from ckpttool import Resources


@pytest.mark.parametrize("command", ["convert", "diff"])
def test_a_worker_killed_in_mid_unit_changes_nothing(cli, address, on_workers, pair, tmp_path, command):
    mark = tmp_path / "killed"

    def die_once_after_a_chunk(patch):
        from ckpttool.compute.spans import Span

        chunks = Span.chunks

        def fatal(span, *arguments):
            for number, chunk in enumerate(chunks(span, *arguments)):
                if number == 1 and not mark.exists():
                    mark.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                yield chunk

        patch.setattr(Span, "chunks", fatal)

    def outcome_of(folder, *flags):
        if command == "diff":
            return cli("diff", *pair, "--json", *flags).json
        sharded = ["--to", "hf", "--config", pair[0].parent / "config.json", "--max-shard-size", "20MB"]
        assert cli("convert", pair[0], tmp_path / folder, *sharded, *flags).code == 0
        return {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()}

    on_workers(die_once_after_a_chunk)
    assert outcome_of("shared", "--cluster", address) == outcome_of("local")
    assert mark.exists()
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("hidden", ["input", "output"])
def test_a_worker_that_cannot_see_the_files_is_an_error(cli, address, on_workers, pair, tmp_path, hidden):
    folder = str(pair[0].parent if hidden == "input" else tmp_path)

    def unmount(patch):
        real = os.open

        def blind(path, *arguments, **options):
            if str(path).startswith(folder):
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
            return real(path, *arguments, **options)

        patch.setattr(os, "open", blind)

    on_workers(unmount)
    outcome = cli("convert", pair[0], tmp_path / "out.safetensors", "--cluster", address)
    assert outcome.code == 2 and folder in outcome.err and "every worker has at the same path" in outcome.err
    assert os.listdir(tmp_path) == []


def test_errors_from_workers_arrive_as_themselves(address, tmp_path):
    path, errors = tmp_path / "model.pt", []
    torch.save({"weight": torch.full((4,), 1e30)}, path)
    for resources in (Resources(), Resources(cluster=address)):
        with pytest.raises(ckpttool.RefusedError) as caught:
            transform = ckpttool.Transform(dtype="float16")
            ckpttool.convert(path, tmp_path / "out.safetensors", transform=transform, resources=resources)
        errors.append((type(caught.value), caught.value.cause, str(caught.value)))
    assert errors[0] == errors[1] and errors[0][1] == "overflow"

    checkpoint = ckpttool.open(path)
    os.utime(path, (1, 1))
    with pytest.raises(ckpttool.UnreadableError, match="changed while it was being read"):
        ckpttool.convert(checkpoint, tmp_path / "out.safetensors", resources=Resources(cluster=address))


@pytest.mark.parametrize("installed", ["0.0.0", None])
def test_workers_with_another_ckpttool_or_none(address, on_workers, pair, installed):
    def reinstall(patch):
        if installed:
            patch.setattr("ckpttool.compute.cluster.wire.__version__", installed)
        else:
            patch.setitem(sys.modules, "ckpttool.compute.cluster.wire", None)

    on_workers(reinstall)
    with pytest.raises(ckpttool.RefusedError, match=installed or "cannot load ckpttool") as caught:
        ckpttool.diff(*pair, resources=Resources(cluster=address))
    assert caught.value.cause == "cluster_version"


def test_ctrl_c_leaves_nothing_behind(address, pair, tmp_path):
    def interrupt(label, done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ckpttool.convert(pair[0], tmp_path / "out.pt", resources=Resources(cluster=address, progress=interrupt))
    assert os.listdir(tmp_path) == []


def test_no_scheduler(cli, pair, impatient):
    with socket.socket() as held:  # Bound and not listening, so nothing else can answer there.
        held.bind(("127.0.0.1", 0))
        outcome = cli("diff", *pair, "--cluster", f"tcp://127.0.0.1:{held.getsockname()[1]}")
    assert outcome.code == 2 and "no Dask scheduler answers at tcp://127.0.0.1:" in outcome.err


@pytest.mark.parametrize("given", ["", " "])
def test_an_empty_address_starts_no_cluster(cli, pair, given):
    outcome = cli("diff", *pair, "--cluster", given)
    assert outcome.code == 2 and "address is empty" in outcome.err


def test_no_workers(cli, pair, empty_cluster, impatient):
    outcome = cli("validate", pair[0], "--cluster", empty_cluster.scheduler_address)
    assert outcome.code == 2 and "no workers for 1 s" in outcome.err
    with pytest.raises(ckpttool.RefusedError) as caught:
        ckpttool.diff(*pair, resources=Resources(cluster=empty_cluster.scheduler_address))
    assert caught.value.cause == "cluster_no_workers"


def test_a_scheduler_lost_in_mid_job(pair, empty_cluster, impatient, tmp_path):
    resources = Resources(cluster=empty_cluster.scheduler_address, progress=lambda *_: empty_cluster.close())
    with pytest.raises(ckpttool.RefusedError) as caught:
        ckpttool.convert(pair[0], tmp_path / "out.pt", resources=resources)
    assert caught.value.cause == "cluster_failed"
    assert os.listdir(tmp_path) == []


def test_a_missing_package_names_the_extra(cli, pair, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    outcome = cli("diff", *pair, "--cluster", "tcp://scheduler.invalid:8786")
    assert outcome.code == 2 and " distributed`" in outcome.err


def test_a_local_command_does_not_import_dask(pair):
    script = (
        "import sys; from ckpttool.cli.main import run; assert run(sys.argv[1:]) == 1;"
        "assert not {'dask', 'distributed', 'ckpttool.compute.cluster.client'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, "diff", *pair], check=True, stdout=subprocess.DEVNULL)
