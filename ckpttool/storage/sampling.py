"""Telling a store that only a few scattered values are wanted, so that it does not read ahead."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_sampling = ContextVar("is_sampling", default=False)


@contextmanager
def sampling() -> Iterator[None]:
    token = _is_sampling.set(True)
    try:
        yield
    finally:
        _is_sampling.reset(token)


def is_sampling() -> bool:
    return _is_sampling.get()
