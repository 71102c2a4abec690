"""A unit of work as bytes: what is sent to a worker, what the worker does with it, and what comes back."""

from __future__ import annotations

import io
import pickle
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ckpttool._version import __version__
from ckpttool.compute.meter import run_counted
from ckpttool.containers.compressed import Gunzipped
from ckpttool.model.blob import Blob
from ckpttool.model.errors import RefusedError
from ckpttool.model.limits import MIB
from ckpttool.model.tensor import Tensor
from ckpttool.storage.blobs import MemoryBlob

_PROTOCOL = 5
_MAX_CARRIED_BYTES = MIB // 4
_local = threading.local()


@dataclass(frozen=True)
class Reply:
    result: Any = None
    counted: int = 0  # The bytes read, for the progress bar.
    error: Exception | None = None
    trace: str = ""


@dataclass(frozen=True)
class Request:
    """`pickle.loads(message)` runs the unit, so a scheduler handles only bytes and needs no ckpttool."""

    message: bytes
    blobs: list[Blob]

    def reply(self, answer: bytes | str) -> Reply:
        """What a worker answered, with this process's own blobs in it: the CRC ledger knows some by identity."""
        if isinstance(answer, str):
            raise other_version(f"has ckpttool {answer}")
        reply: Reply = _ReplyReader(answer, self.blobs).load()
        return reply


def other_version(what: str) -> RefusedError:
    detail = f"a worker of the cluster {what}, and this is ckpttool {__version__}"
    return RefusedError(None, "cluster_version", detail, "Start the workers from the same environment as this command")


def request_for(work: Callable[[Any], Any], unit: Any) -> Request | None:
    """None for a unit whose data was decoded in this process: it is less work to run it than to send it."""
    body = io.BytesIO()
    writer = _RequestWriter(body)
    try:
        writer.dump((work, unit))
    except _StaysHere:
        return None
    writer.dump(writer.blobs)
    return Request(pickle.dumps(_Call(body.getvalue()), _PROTOCOL), writer.blobs)


def on_worker() -> bool:
    """Whether this thread runs a unit for another process, whose fsync may not reach what is written here."""
    return getattr(_local, "serving", False)


def serve(version: str, body: bytes) -> bytes | str:
    """A worker's side. Other versions call this too, so its name, its arguments and the first test must stay."""
    if version != __version__:
        return __version__
    blobs: list[Blob] = []
    _local.serving = True
    try:
        reader = pickle.Unpickler(io.BytesIO(body))
        work, unit = reader.load()
        blobs = reader.load()
        reply = Reply(*run_counted(work, unit))
    except Exception as error:
        reply = Reply(error=error, trace=traceback.format_exc())
    finally:
        _local.serving = False
    answer = io.BytesIO()
    _ReplyWriter(answer, blobs).dump(reply)
    return answer.getvalue()


@dataclass(frozen=True)
class _Call:
    body: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return serve, (__version__, self.body)


class _StaysHere(Exception):
    pass


class _RequestWriter(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.blobs: list[Blob] = []
        self._carried = 0

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):  # Its keys and attributes can be anything that a file held, of any size.
            return Tensor, (value.dtype, value.shape, value.source, value.layout, value.role, value.name)
        if isinstance(value, Blob):
            self._carried += value.size if isinstance(value, MemoryBlob) else 0
            # Each worker would have to inflate all of a gzip file to find its place in it.
            if self._carried > _MAX_CARRIED_BYTES or isinstance(value, Gunzipped):
                raise _StaysHere
            self.blobs.append(value)
        return NotImplemented


class _ReplyWriter(pickle.Pickler):
    def __init__(self, file: io.BytesIO, blobs: list[Blob]) -> None:
        super().__init__(file, _PROTOCOL)
        self._numbers = {id(blob): number for number, blob in enumerate(blobs)}

    def persistent_id(self, value: Any) -> int | None:
        return self._numbers.get(id(value))


class _ReplyReader(pickle.Unpickler):
    def __init__(self, answer: bytes, blobs: list[Blob]) -> None:
        super().__init__(io.BytesIO(answer))
        self._blobs = blobs

    def persistent_load(self, number: int) -> Blob:
        return self._blobs[number]
