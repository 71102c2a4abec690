"""Running units of work on threads, in bounded memory, with progress and a prompt stop."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from contextvars import copy_context

from ckpttool.compute.cores import usable_cores
from ckpttool.compute.meter import Meter, Result, Unit
from ckpttool.compute.meter import advance as advance
from ckpttool.model.limits import MIB
from ckpttool.model.resources import Resources
from ckpttool.storage.scratch import keep_at_most
from ckpttool.storage.threads import LastingPool

# What all threads' buffers may take together. The interpreter and numpy need the rest of the 200 MiB.
_BUFFER_BUDGET = 112 * MIB
_REPORT_SECONDS = 0.1


def run_units(
    work: Callable[[Unit], Result],
    units: Iterable[Unit],
    resources: Resources,
    *,
    label: str,
    total_bytes: int,
    memory_per_thread: int,
) -> Generator[Result, None, None]:
    """Each unit's result, in order. No unit is still running once this ends, however it ends.

    On a cluster that last promise cannot be kept, and a unit may run twice: `compute.cluster` says what follows.
    """
    progress = resources.progress if total_bytes else None
    if resources.cluster is not None:
        from ckpttool.compute.cluster.client import run_on_cluster

        yield from run_on_cluster(work, units, resources.cluster, progress, label=label, total_bytes=total_bytes)
        return
    threads = max(1, min(resources.jobs or usable_cores(), _BUFFER_BUDGET // memory_per_thread))
    meter = Meter()
    pending: deque[Future[Result]] = deque()

    def oldest() -> Result:
        while progress is not None:
            progress(label, min(meter.done, total_bytes), total_bytes)
            if wait([pending[0]], _REPORT_SECONDS).done:
                break
        return pending.popleft().result()

    def start_thread() -> None:
        meter.count_this_thread()
        keep_at_most(_BUFFER_BUDGET // threads)

    executor = LastingPool(threads, initializer=start_thread)
    try:
        for unit in units:
            pending.append(executor.submit(copy_context().run, work, unit))  # The stores read the context.
            if len(pending) > 2 * threads:
                yield oldest()
        while pending:
            yield oldest()
        if progress is not None:
            progress(label, total_bytes, total_bytes)
    finally:
        meter.stopped = True
        executor.shutdown(cancel_futures=True)
