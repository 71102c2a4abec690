import multiprocessing
import os

import pytest

from ckpttool.storage.local.claims import take_lock
from ckpttool.storage.locking import locked

pytest.importorskip("fcntl")


def is_free(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return take_lock(descriptor, wait=False)
    finally:
        os.close(descriptor)


def test_a_worker_forked_meanwhile_does_not_keep_the_lock(tmp_path):
    context = multiprocessing.get_context("fork")
    may_end = context.Event()
    worker = context.Process(target=may_end.wait)
    try:
        with locked(tmp_path):
            worker.start()
            assert is_free(tmp_path) is False
        assert is_free(tmp_path) is True and worker.is_alive()
    finally:
        may_end.set()
        worker.join()
