"""A URL with the part of `pathlib.Path`'s interface that reading needs."""

from __future__ import annotations

import errno
import importlib
import os
import re
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar
from urllib.parse import quote, unquote, urlsplit

from ckpttool.model.errors import CheckpointError, RefusedError, UnreadableError, usage
from ckpttool.model.installing import install_command
from ckpttool.storage.outages import raising_outages
from ckpttool.storage.remote.answers import FOLDER, Info

# It is no Path when it runs, so that no method of Path can reach the local disk with a URL.
if TYPE_CHECKING:
    _PathInterface = Path
else:
    _PathInterface = object

Result = TypeVar("Result")

_STORES = {  # Our module and class, and the package that they need.
    "s3": ("s3.store", "S3Store", "s3fs"),
    "gs": ("google", "GoogleStore", "gcsfs"),
    "hf": ("hub", "HubStore", "huggingface_hub"),
    "http": ("web", "WebStore", "aiohttp"),
    "https": ("web", "WebStore", "aiohttp"),
}


# An access point's ARN stands where a bucket does, though it has colons and slashes.
_ACCESS_POINT = re.compile(r"arn:[\w-]+:s3[\w-]*:[\w-]*:\d+:(outpost[/:][\w-]+[/:])?accesspoint[/:][^/]+")


class _Server(Protocol):
    """What a path asks of its `RemoteStore`."""

    def info(self, path: RemotePath) -> Info | None: ...

    def children(self, folder: RemotePath) -> dict[str, Info | None]: ...

    def fetch(self, path: RemotePath, info: Info, start: int, stop: int) -> bytes | bytearray: ...

    def attempt(self, path: RemotePath, call: Callable[[], Result]) -> Result: ...


@dataclass(frozen=True)
class Origin:
    scheme: str
    host: str  # Or the bucket.
    login: str = field(default="", repr=False)
    query: str = field(default="", repr=False)  # Often a signature.
    slashed: tuple[str, ...] | None = field(default=None, compare=False)  # The URL's names, if a slash closed them.


class View:
    """What one operation has seen of a store, so that it asks each thing once. Each URL given starts a new one."""

    def __init__(self) -> None:
        self.infos: dict[tuple[str, ...], Info | None] = {}
        self.listings: dict[tuple[str, ...], dict[str, Info | None]] = {}
        self.commits: dict[tuple[str, ...], str] = {}  # Of the Hub's repositories.
        self.failure: CheckpointError | None = None  # The last time that the store could not be reached.
        self.retry_from = 0.0
        self.store: _Server | None = None
        self.process = 0  # The one that `store` was made in.
        self.token = os.urandom(8)

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (), {"commits": self.commits, "token": self.token}


@cache
def _store(scheme: str, _settings: tuple[Any, ...]) -> _Server:
    module, name, package = _STORES[scheme]
    for needed in ("fsspec", package):
        try:
            importlib.import_module(needed)
        except ImportError:
            detail = f"{scheme}:// paths need the package {needed}, which is missing"
            remedy = f"Install it with {install_command(package, 'fsspec')}"
            raise UnreadableError(None, "missing_dependency", detail, remedy) from None
    store: _Server = getattr(importlib.import_module(f"{__package__}.{module}"), name)()
    return store


def parse(text: str) -> RemotePath:
    scheme = text.partition("://")[0].lower()
    if scheme not in _STORES:
        remedy = f"Give a local path, or a URL that starts with {', '.join(f'{each}://' for each in _STORES)}"
        raise usage(f"{scheme}:// URLs are not supported", remedy)
    origin, key = _split_web(scheme, text) if scheme.startswith("http") else _split_bucket(scheme, text)
    if not origin.host:
        raise usage(f"{scheme}:// is followed by no bucket or host", "Check that the variable is set")
    names = tuple(key.removesuffix("/").split("/"))
    names = names if any(names) else ()
    path = RemotePath(replace(origin, slashed=names if key.endswith("/") else None), names, View())
    if not {"", ".", ".."}.isdisjoint(names):  # A store takes them literally, so tidying would name another key.
        raise usage("the URL has an empty, . or .. part", "Check that each variable in it is set", path)
    _ = path.store
    return path


def _split_web(scheme: str, text: str) -> tuple[Origin, str]:
    try:
        url = urlsplit(text)
        _ = url.port
    except ValueError:
        raise usage("the URL's host or port is not valid", "Check it; percent-encode any password") from None
    login, _, host = url.netloc.rpartition("@")
    return Origin(scheme, host, login, url.query), url.path.removeprefix("/")


def _split_bucket(scheme: str, text: str) -> tuple[Origin, str]:
    rest = text.partition("://")[2]
    access_point = _ACCESS_POINT.match(rest) if scheme == "s3" else None
    bucket = access_point[0] if access_point else rest.partition("/")[0]
    key = rest[len(bucket) + 1 :]
    has_password = ":" in bucket and not access_point and not re.fullmatch(r"[\w.-]+@(best|epoch|step):[^@]*", bucket)
    if has_password or "Signature=" in key:
        raise usage(f"{scheme}:// URLs cannot carry credentials", "Give them in the environment")
    return Origin(scheme, bucket), key


def remote(path: Path) -> RemotePath:
    assert isinstance(path, RemotePath)
    return path


class RemotePath(_PathInterface):
    """Its text never has the URL's password or query. Anything that would open it as a local file is refused."""

    def __init__(self, origin: Origin, names: tuple[str, ...], view: View) -> None:
        self.origin, self.names, self.view = origin, names, view  # Over HTTP, the names stay percent-encoded.

    def __str__(self) -> str:
        return "/".join((f"{self.origin.scheme}://{self.origin.host}", *self.names))

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and (self.origin, self._plain) == (other.origin, other._plain)

    def __hash__(self) -> int:
        return hash((self.origin, self._plain))

    def __lt__(self, other: object) -> bool:
        return str(self) < str(other)

    def __fspath__(self) -> NoReturn:
        raise RefusedError(self, "local_only", "only a local path can be used here", "Give a local path")

    def open(self, *_: Any, **__: Any) -> NoReturn:
        self.__fspath__()

    mkdir = touch = write_bytes = write_text = unlink = open

    @property
    def store(self) -> _Server:
        view = self.view
        if view.store is None or view.process != os.getpid():
            # A client keeps the endpoint and credentials that it was made with, and does not survive a fork.
            settings = sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "HF_", "GOOGLE_")))
            view.store, view.process = _store(self.origin.scheme, (os.getpid(), *settings)), os.getpid()
        return view.store

    @property
    def key(self) -> str:
        return "/".join(self.names)

    @property
    def has_closing_slash(self) -> bool:
        """Whether this is the URL that was given, and that ended in a slash."""
        return self.names == self.origin.slashed

    @property
    def _is_web(self) -> bool:
        return self.origin.scheme.startswith("http")

    @property
    def _plain(self) -> tuple[str, ...]:
        return tuple(map(unquote, self.names)) if self._is_web else self.names

    def _at(self, names: tuple[str, ...]) -> RemotePath:
        return RemotePath(self.origin, names, self.view)

    def __truediv__(self, relative: str | os.PathLike[str]) -> RemotePath:
        names = self.names
        for name in os.fspath(relative).split("/"):
            if name not in ("", "."):
                names = names[:-1] if name == ".." else (*names, quote(name, "=@:,+") if self._is_web else name)
        return self._at(names)

    @property
    def parts(self) -> tuple[str, ...]:
        return (f"{self.origin.scheme}://{self.origin.host}", *self._plain)

    @property
    def name(self) -> str:
        return self._plain[-1] if self.names else self.origin.host

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> RemotePath:
        return self._at(self.names[:-1])

    @property
    def parents(self) -> tuple[RemotePath, ...]:
        return tuple(self._at(self.names[:count]) for count in reversed(range(len(self.names))))

    def with_name(self, name: str) -> RemotePath:
        return self.parent / name

    def with_suffix(self, suffix: str) -> RemotePath:
        return self.with_name(self.stem + suffix)

    def is_relative_to(self, other: object, *_: Any) -> bool:
        return self == other or other in self.parents

    def relative_to(self, *others: Any, **_: Any) -> Any:
        (other,) = others
        if not self.is_relative_to(other):
            raise ValueError(f"{self} is not in {other}")
        return PurePosixPath(*self._plain[len(other.names) :])

    def as_posix(self) -> str:
        return str(self)

    def resolve(self, strict: bool = False) -> RemotePath:
        return self

    def absolute(self) -> RemotePath:
        return self

    def splits_at(self, mark: str) -> Iterator[tuple[RemotePath, str]]:
        """The path before each place where `mark` stands, and the text after it."""
        parts = (self.origin.host, *self.names)
        for index, part in enumerate(parts):
            for at in (at for at, character in enumerate(part) if character == mark and at):
                host, *names = *parts[:index], part[:at]
                after = "/".join((part[at + 1 :], *parts[index + 1 :]))
                yield RemotePath(replace(self.origin, host=host), tuple(names), View()), after

    def afresh(self) -> RemotePath:
        """The same place, with nothing remembered of it."""
        return RemotePath(self.origin, self.names, View())

    def forget(self) -> None:
        self.view.infos.clear()
        self.view.listings.clear()

    def _ask(self, question: Callable[[RemotePath], Result]) -> Result:
        with raising_outages():
            return self.store.attempt(self, lambda: question(self))

    def info(self) -> Info | None:
        """None only if the store says that nothing is there. If it cannot be asked, that is an error."""
        view, names = self.view, self.names
        if names not in view.infos:
            beside = view.listings.get(names[:-1]) if names else None
            found = beside.get(self.name) if beside else None
            if found is None and (beside is None or self._is_web):  # A web server need not list all that it has.
                found = self._ask(self.store.info)
            view.infos[names] = found
            if found is not None:
                for parent in self.parents:
                    view.infos.setdefault(parent.names, FOLDER)
        return view.infos[names]

    def children(self) -> dict[str, Info | None]:
        if self.names not in self.view.listings:
            if not stat.S_ISDIR(self.stat().st_mode):
                raise NotADirectoryError(errno.ENOTDIR, "not a folder")
            found = self._ask(self.store.children)
            self.view.listings[self.names] = {name: info for name, info in found.items() if name not in ("", ".", "..")}
        return self.view.listings[self.names]

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        info = self.info()
        if info is None:
            raise FileNotFoundError(errno.ENOENT, "no such file or folder")
        mode, number = stat.S_IFDIR if info.is_folder else stat.S_IFREG, hash(self)
        times = {"st_mtime": float(info.modified), "st_mtime_ns": info.modified_ns}
        return os.stat_result((mode, number, 0, 1, 0, 0, info.size, 0, info.modified, 0), times)

    def lstat(self) -> os.stat_result:
        return self.stat()

    def exists(self, **_: Any) -> bool:
        return self.info() is not None

    def is_dir(self, **_: Any) -> bool:
        return (info := self.info()) is not None and info.is_folder

    def is_file(self, **_: Any) -> bool:
        return (info := self.info()) is not None and not info.is_folder

    def is_symlink(self) -> bool:
        return False
