"""Files on a web server, through the session that fsspec sets up."""

from __future__ import annotations

import hashlib
import html
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import aiohttp
import fsspec
import yarl
from fsspec.asyn import sync

from ckpttool.model.errors import CheckpointError, UnreadableError
from ckpttool.model.limits import MIB
from ckpttool.model.usual_files import USUAL_OTHERS, USUAL_WEIGHTS
from ckpttool.storage.failures import file_changed
from ckpttool.storage.remote import answers, store
from ckpttool.storage.remote.answers import ARCHIVED_CODES, FOLDER, Info, Transient
from ckpttool.storage.remote.path import RemotePath
from ckpttool.storage.remote.store import RemoteStore

_PAGE_BYTES = 16 * MIB
_WHOLE_FILE_BYTES = 48 * MIB  # Enough for the largest tokenizers.
_ERROR_BYTES = 4096
_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"']*)["']""", re.IGNORECASE)
_FILE_ENDING = re.compile(r".*\.[A-Za-z]\w{0,10}")
_ABSENT = (404, 410)
_DENIED = (400, 401, 403)  # What a bucket says of a name that it lacks, or that the URL is not signed for.


@dataclass(frozen=True)
class _Answer:
    status: int
    headers: Any
    path: str  # After any redirects.
    body: bytearray

    @property
    def is_page(self) -> bool:
        return self.status in (200, 206) and "html" in self.headers.get("Content-Type", "")

    @property
    def version(self) -> str:
        return str(self.headers.get("ETag") or self.headers.get("Last-Modified") or "")

    @property
    def encoding(self) -> str:
        return str(self.headers.get("Content-Encoding") or "identity").lower()

    @property
    def code(self) -> str:
        """A bucket's word for an error. Nothing else is taken from the page, which may repeat a signature."""
        match = re.search(rb"<Code>([A-Za-z.]{1,60})</Code>", self.body[:_ERROR_BYTES])
        return match[1].decode() if match else ""

    def failure(self, path: RemotePath) -> Exception:
        return answers.for_status(path, self.status, self.code, headers=self.headers)


class WebStore(RemoteStore):
    def __init__(self) -> None:
        timeout = aiohttp.ClientTimeout(sock_connect=store.CONNECT_SECONDS, sock_read=store.SILENCE_SECONDS)
        ours = {"trust_env": True, "timeout": timeout, "requote_redirect_url": False}
        given = fsspec.config.conf.get("http", {}).get("client_kwargs", {})
        self._files = fsspec.filesystem("http", skip_instance_cache=True, client_kwargs=ours | given)
        self._last_whole = "", bytearray()

    def _get(self, path: RemotePath, span: str | None, limit: int, *, as_folder: bool = False) -> _Answer:
        """No more than `limit` bytes of the body are read, whatever the server sends. A whole body is decompressed."""
        origin = path.origin
        ending = "/" if path.names and (as_folder or (path.has_closing_slash and origin.query)) else ""
        address = f"{origin.scheme}://{origin.login}{'@' * bool(origin.login)}{origin.host}/{path.key}{ending}"
        # A signature covers the URL as it is spelt, so only what cannot be sent is encoded.
        address += f"?{origin.query}" if origin.query else ""
        url = yarl.URL(address, encoded=address.isascii() and " " not in address)
        headers = {**self._files.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        headers |= {"Range": f"bytes={span}"} if span else {}

        async def request() -> _Answer:
            session = await self._files.set_session()
            async with session.get(url, headers=headers, auto_decompress=span is None) as response:
                body, most = bytearray(), limit if response.ok else _ERROR_BYTES
                while len(body) <= most and (piece := await response.content.read(1 << 18)):
                    body += piece
                return _Answer(response.status, response.headers, response.url.raw_path, body)

        answer: _Answer = sync(self._files.loop, request)
        return answer

    def info(self, path: RemotePath) -> Info | None:
        if not path.names and not path.origin.query:
            return FOLDER
        try:
            found = self._file(path)
        except CheckpointError as error:  # A server that hides its folders may deny them.
            if error.cause == "permission_denied" and self._is_folder(path):
                return FOLDER
            raise
        may_be_folder = found is None or (path.has_closing_slash and not found.size)
        return FOLDER if may_be_folder and self._is_folder(path) else found

    def _is_folder(self, path: RemotePath) -> bool:
        if not path.names or _FILE_ENDING.fullmatch(path.name):
            return not path.names
        return bool(self._index(path) or self._present(path, USUAL_WEIGHTS))

    def _file(self, path: RemotePath, absent: tuple[int, ...] = _ABSENT) -> Info | None:
        """By GET, as a URL that is signed for it is not valid for HEAD."""
        answer = self._get(path, "0-0", 1)
        if answer.status in absent and answer.code not in ARCHIVED_CODES:
            return None
        if answer.status not in (200, 206, 416):
            raise answer.failure(path)
        if answer.is_page and answer.path.endswith("/".join(("", *path.names[-1:], ""))):
            return FOLDER
        modified = answers.seconds_of(answer.headers.get("Last-Modified", ""))
        if answer.status == 416:
            return Info(0, modified, answer.version)
        size = answer.headers.get("Content-Length" if answer.status == 200 else "Content-Range", "").rpartition("/")[2]
        if size.isdigit() and answer.encoding == "identity":
            return Info(int(size), modified, answer.version)
        version, body = self._whole(path)
        return Info(len(body), modified, version, comes_whole=True)

    def _whole(self, path: RemotePath) -> tuple[str, bytearray]:
        """A small file that the server sends in chunks or compressed, and a digest to serve as its version."""
        answer = self._get(path, None, _WHOLE_FILE_BYTES)
        if answer.status != 200:
            raise answer.failure(path)
        if len(answer.body) > _WHOLE_FILE_BYTES or answer.encoding not in ("identity", "gzip", "deflate", "br", "zstd"):
            raise answers.range_ignored(path)
        whole = self._last_whole = hashlib.sha256(answer.body).hexdigest(), answer.body
        return whole

    def children(self, folder: RemotePath) -> dict[str, Info | None]:
        """HTTP has no listing. Without an index page, a folder is taken to hold the usual files that answer."""
        return self._index(folder) or self._present(folder, USUAL_WEIGHTS + USUAL_OTHERS)

    def _index(self, folder: RemotePath) -> dict[str, Info | None]:
        answer = self._get(folder, None, _PAGE_BYTES, as_folder=True)
        if isinstance(failure := answer.failure(folder), Transient):
            raise failure
        if len(answer.body) > _PAGE_BYTES and answer.is_page:
            raise UnreadableError(folder, "limit_exceeded", "its index page is too long", "Give a file's own URL")
        found: dict[str, Info | None] = {}
        base = "/".join(("", *folder.names, ""))
        for link in _LINK.findall(answer.body.decode(errors="replace")) if answer.is_page else ():
            with suppress(ValueError):
                url = urlsplit(urljoin(base, html.unescape(link)))
                name = unquote(url.path).removeprefix(unquote(base))
                if url.netloc in ("", folder.origin.host) and name and "/" not in name[:-1] and name != "/":
                    found[name.removesuffix("/")] = FOLDER if name.endswith("/") else None
        return found

    def _present(self, folder: RemotePath, names: tuple[str, ...]) -> dict[str, Info | None]:
        def look(name: str) -> Info | None:
            return self.attempt(folder / name, lambda: self._file(folder / name, _ABSENT + _DENIED))

        with ThreadPoolExecutor(8) as pool:
            return {name: info for name, info in zip(names, pool.map(look, names), strict=True) if info}

    def fetch(self, path: RemotePath, info: Info, start: int, stop: int) -> bytes | bytearray:
        if info.comes_whole:
            last = self._last_whole
            version, body = last if last[0] == info.version else self._whole(path)
            if version != info.version:
                raise file_changed(path)
            return body[start:stop]
        answer = self._get(path, f"{start}-{stop - 1}", stop - start)
        if answer.status not in (200, 206, 416):
            raise answer.failure(path)
        if answer.encoding != "identity":
            raise answers.range_ignored(path)
        if answer.status == 416 or answer.version != info.version:
            raise file_changed(path)
        answers.require_range(path, info, start, stop, answer.headers.get("Content-Range"))
        return answer.body

    def explain(self, path: RemotePath, error: Exception) -> Exception:
        is_lasting = isinstance(error, (aiohttp.ClientSSLError, aiohttp.InvalidURL, aiohttp.TooManyRedirects))
        if isinstance(error, (aiohttp.ClientError, fsspec.FSTimeoutError, OSError)) and not is_lasting:
            return Transient(type(error).__name__)
        return answers.refused_by_store(path, type(error).__name__)
