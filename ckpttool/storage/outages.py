"""A store that gives no usable answer stops the job.

Readers pass over many a `CheckpointError`: a log that cannot be parsed, a file that has gone. An outage says nothing of
the file, and to pass over it could hide the newest checkpoint. So while a job runs it travels as an `Outage`, which is
no `CheckpointError`, and it becomes the `UnreadableError` that callers know as it leaves the job.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar

from ckpttool.model.errors import CheckpointError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_OUTAGE_CAUSES = ("network_error", "store_error", "range_ignored")
_in_job = ContextVar("in_job", default=False)


class Outage(Exception):
    def __init__(self, error: CheckpointError) -> None:
        super().__init__(error)
        self.error = error


def stops_at_outage(job: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Marks a public function. Where one calls another, only the outermost turns the outage into an error."""

    @wraps(job)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if _in_job.get():
            return job(*args, **kwargs)
        token = _in_job.set(True)
        try:
            return job(*args, **kwargs)
        except Outage as outage:
            raise outage.error from None
        finally:
            _in_job.reset(token)

    return run


@contextmanager
def raising_outages() -> Iterator[None]:
    """Goes around a store's reads. Outside a job, as in a caller's own `Tensor.read`, the error stays as it is."""
    try:
        yield
    except CheckpointError as error:
        if error.cause in _OUTAGE_CAUSES and _in_job.get():
            raise Outage(error) from None
        raise
