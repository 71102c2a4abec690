"""Running the pool's units on Dask workers, which read and write shared storage themselves.

Dask runs a unit again when its worker is lost, and a worker that was only cut off may still finish it later. So a unit
must give the same result and write the same bytes each time, and must never create a file.
"""

from __future__ import annotations

import importlib
import logging
import pickle
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, Generic

from ckpttool.compute.cluster.wire import Reply, Request, other_version, request_for
from ckpttool.compute.meter import Result, Unit, run_counted
from ckpttool.model.errors import RefusedError, UnreadableError, usage
from ckpttool.model.installing import install_command
from ckpttool.model.resources import Progress

_TASKS_PER_THREAD = 4
_MAX_UNITS_PER_TASK = 16
_REPORT_SECONDS = 0.1
_CENSUS_SECONDS = 1.0
_CLOSING_SECONDS = 2.0


def require_ready(address: str, *, silence_dask: bool = False) -> None:
    """Raise unless a scheduler answers there and has workers."""
    with closing(_Connection(address, silence_dask=silence_dask)) as connection:
        connection.wait_for_workers()


def run_on_cluster(
    work: Callable[[Unit], Result],
    units: Iterable[Unit],
    address: str,
    progress: Progress | None,
    *,
    label: str,
    total_bytes: int,
) -> Generator[Result, None, None]:
    """Each unit's result, in order."""

    def report(done: int) -> None:
        if progress is not None:
            progress(label, min(done, total_bytes), total_bytes)

    with closing(_Connection(address)) as connection:
        job = _Job(partial(_run_each, work), connection, report)
        for task in _tasks(list(units), connection):
            job.start(task)
            while len(job.pending) > _TASKS_PER_THREAD * max(connection.threads, 1):
                yield from job.oldest()
        while job.pending:
            yield from job.oldest()
    report(total_bytes)


def _tasks(units: list[Unit], connection: _Connection) -> Iterator[list[Unit]]:
    """A scheduler takes milliseconds for each task, so the more threads it must feed, the more units go in one."""
    start = 0
    while start < len(units):
        threads = max(connection.threads, 1)
        count = max(1, min(len(units) // (_TASKS_PER_THREAD * threads), threads, _MAX_UNITS_PER_TASK))
        yield units[start : start + count]
        start += count


def _run_each(work: Callable[[Unit], Result], units: list[Unit]) -> list[Result]:
    return [work(unit) for unit in units]


class _Job(Generic[Unit, Result]):
    def __init__(self, work: Callable[[Unit], Result], connection: _Connection, report: Callable[[int], None]) -> None:
        self._work, self._connection, self._report, self._done = work, connection, report, 0
        self.pending: deque[tuple[Unit, tuple[Request, Future[Any]] | None]] = deque()

    def start(self, unit: Unit) -> None:
        request = request_for(self._work, unit)
        self.pending.append((unit, None if request is None else (request, self._connection.submit(request.message))))

    def oldest(self) -> Result:
        unit, sent = self.pending.popleft()
        self._report(self._done)
        reply = Reply(*run_counted(self._work, unit)) if sent is None else self._await(*sent)
        if isinstance(reply.error, (OSError, UnreadableError)):
            # Only a try from here tells a file that is at fault from a worker that does not see it as we do.
            self._work(unit)
            raise _not_shared(reply.error)
        if reply.error is not None:
            raise reply.error from RuntimeError(f"on a worker:\n{reply.trace}")
        self._done += reply.counted
        result: Result = reply.result
        return result

    def _await(self, request: Request, future: Future[Any]) -> Reply:
        self._connection.count_threads()
        while not wait([future], _REPORT_SECONDS).done:
            self._report(self._done)
            self._connection.count_threads()
        try:
            answer = future.result()
        except (ImportError, AttributeError) as error:  # The worker did not get as far as `serve`.
            raise other_version(f"cannot load ckpttool ({error})") from error
        except (Exception, CancelledError) as error:
            raise self._connection.lost(error) from error
        return request.reply(answer)


def _not_shared(error: OSError | UnreadableError) -> RefusedError:
    if isinstance(error, OSError):
        path, problem = Path(error.filename) if error.filename else None, error.strerror or str(error)
    else:
        path, problem = error.path, "its size or time differs there" if error.cause == "file_changed" else error.detail
    detail = f"this machine can use the file and a worker of the cluster cannot ({problem})"
    remedy = "Keep inputs and output on storage that every worker has at the same path, or leave out --cluster"
    return RefusedError(path, "cluster_storage", detail, remedy)


class _Connection:
    """A Dask client. It never waits longer than Dask's connect timeout for a scheduler, or for a first worker."""

    def __init__(self, address: str, *, silence_dask: bool = False) -> None:
        if not isinstance(address, str) or not address.strip():  # Given nothing, Dask would start a cluster itself.
            raise usage(
                "the cluster's address is empty or not text", "Give a Dask scheduler's address, such as tcp://HOST:8786"
            )
        try:
            distributed, dask = importlib.import_module("distributed"), importlib.import_module("dask")
        except ImportError as error:
            remedy = f"Install it with {install_command('distributed')}"
            raise RefusedError(None, "missing_dependency", "--cluster needs Dask's distributed", remedy) from error
        if silence_dask:  # It logs a traceback for each unit of a lost connection, which is then reported once.
            for name in ("distributed", "distributed.client", "tornado", "tornado.application"):
                logging.getLogger(name).setLevel(logging.CRITICAL + 1)
        self._address = address
        self._patience: float = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        try:
            self._client = distributed.Client(address, timeout=self._patience, set_as_default=False, name="ckpttool")
        except Exception as error:
            detail = f"no Dask scheduler answers at {address} ({error})"
            remedy = "Give the address that the scheduler printed, such as tcp://HOST:8786"
            raise RefusedError(None, "cluster_unreachable", detail, remedy) from error
        self._executor = self._client.get_executor(pure=False)
        self._running: set[Future[Any]] = set()
        self.threads, self._counted_at, self._staffed_at = 0, -_CENSUS_SECONDS, time.monotonic()

    def submit(self, message: bytes) -> Future[Any]:
        self.count_threads()
        try:
            future: Future[Any] = self._executor.submit(pickle.loads, message)
        except Exception as error:
            raise self.lost(error) from error
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future

    def count_threads(self) -> None:
        """Workers come and go. With none, Dask would wait for ever."""
        now = time.monotonic()
        if now - self._counted_at < _CENSUS_SECONDS:
            return
        try:
            self.threads = sum(self._client.nthreads(callback_timeout=self._patience).values())
        except (Exception, CancelledError) as error:
            raise self.lost(error) from error
        self._counted_at = now
        if self.threads:
            self._staffed_at = now
        elif now - self._staffed_at >= self._patience:
            detail = f"the cluster at {self._address} has had no workers for {self._patience:g} s"
            raise RefusedError(None, "cluster_no_workers", detail, "Start workers, or wait until their jobs start")

    def wait_for_workers(self) -> None:
        self.count_threads()
        while not self.threads:
            time.sleep(_REPORT_SECONDS)
            self.count_threads()

    def lost(self, error: BaseException) -> RefusedError:
        problem = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(":. ")
        detail = f"the cluster at {self._address} failed before the work was done ({problem})"
        return RefusedError(None, "cluster_failed", detail, "See the scheduler's log, and run the command again")

    def close(self) -> None:
        """Dask cannot stop a unit that has begun, so those get a moment to end before their files are cleared away."""
        try:
            wait(self._running.copy(), _CLOSING_SECONDS)
        finally:
            with suppress(Exception):  # What is left is dropped by the scheduler once the client has gone.
                self._client.close(timeout=_CLOSING_SECONDS)
