"""The single requests to S3, through the client that s3fs sets up."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import aiohttp
import fsspec
from botocore import exceptions
from botocore.config import Config
from fsspec.asyn import sync

from ckpttool.model.errors import CheckpointError, RefusedError, UnreadableError
from ckpttool.storage.failures import file_changed
from ckpttool.storage.remote import answers, store
from ckpttool.storage.remote.answers import FOLDER, TRANSIENT_CODES, Info, Transient
from ckpttool.storage.remote.path import RemotePath
from ckpttool.storage.remote.store import RemoteStore

_BROKEN_CONNECTION = (
    exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError, aiohttp.ClientError,
    fsspec.FSTimeoutError, TimeoutError, ConnectionError,
)  # fmt: skip
_KEYS_PER_REQUEST = 1000


class S3Client(RemoteStore):
    def __init__(self) -> None:
        ours = {
            "retries": {"total_max_attempts": 1},  # `attempt` does the retrying.
            "connect_timeout": store.CONNECT_SECONDS,
            "read_timeout": store.SILENCE_SECONDS,
            "max_pool_connections": 32,
        }
        if "request_checksum_calculation" in Config.OPTION_DEFAULTS:  # We send an MD5, and some stores take only one.
            ours["request_checksum_calculation"] = "when_required"
        given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        self._files = fsspec.filesystem("s3", skip_instance_cache=True, config_kwargs=ours | given)

    def call(self, method: str, path: RemotePath, **arguments: Any) -> Any:
        """One request. s3fs's own methods hide a response's version and a deletion's errors, so they are not used."""

        async def request() -> Any:
            client = await self._files.set_session()
            client.meta.events.register("before-sign.s3.DeleteObjects", _check_by_md5, unique_id="ckpttool-md5")
            return await getattr(client, method)(Bucket=path.origin.host, **self._files.req_kw, **arguments)

        return sync(self._files.loop, request)

    @property
    def upload_settings(self) -> dict[str, Any]:
        """Such as the encryption or storage class that the user has configured for s3fs."""
        return dict(self._files.s3_additional_kwargs)

    def info(self, path: RemotePath) -> Info | None:
        try:
            head = self.head(path) if path.names else None
        except exceptions.ClientError as error:
            if status_of(error) != 403:
                raise
            return self._info_from_listings(path)
        file = head and _info(head, "ContentLength")
        if file and file.size:
            return file
        return FOLDER if self._holds_keys(path) or not path.names else file

    def _holds_keys(self, folder: RemotePath) -> bool:
        page = self.call("list_objects_v2", folder, Prefix=_prefix(folder), MaxKeys=1)
        return bool(page.get("Contents") or page.get("IsTruncated"))

    def _info_from_listings(self, path: RemotePath) -> Info | None:
        """A policy for `run/*` denies the key `run`, and may deny the keys in it that do not exist."""
        if self._holds_keys(path):
            return FOLDER
        if path.has_closing_slash:
            return None
        first = self.call("list_objects_v2", path, Prefix=path.key, MaxKeys=1).get("Contents", ())
        return next((_info(each, "Size") for each in first if each["Key"] == path.key), None)

    def head(self, path: RemotePath) -> Any:
        try:
            return self.call("head_object", path, Key=path.key)
        except exceptions.ClientError as error:
            if status_of(error) == 404:
                return None
            raise

    def children(self, folder: RemotePath) -> dict[str, Info | None]:
        found: dict[str, Info | None] = {}
        folders, skip = [], len(_prefix(folder))
        for page in self._pages(folder, Delimiter="/"):
            found |= {each["Key"][skip:]: _info(each, "Size") for each in page.get("Contents", ())}
            folders += [each["Prefix"][skip:-1] for each in page.get("CommonPrefixes", ())]
        # Some tools mark a folder with an empty object of its name.
        return found | {name: FOLDER for name in folders if not (found.get(name) or FOLDER).size}

    def keys_under(self, folder: RemotePath) -> dict[str, Info]:
        """Every object at any depth, by its whole key."""
        return {each["Key"]: _info(each, "Size") for page in self._pages(folder) for each in page.get("Contents", ())}

    def _pages(self, folder: RemotePath, **arguments: Any) -> Iterator[Any]:
        while True:
            page = self.attempt(
                folder, lambda: self.call("list_objects_v2", folder, Prefix=_prefix(folder), **arguments)
            )
            yield page
            if not page.get("IsTruncated"):
                return
            if page.get("NextContinuationToken") in (None, arguments.get("ContinuationToken")):
                raise answers.refused_by_store(folder, "the listing is cut short and gives no next page")
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def fetch(self, path: RemotePath, info: Info, start: int, stop: int) -> bytes | bytearray:
        async def body(response: Any) -> bytearray:
            stream = response["Body"]
            async with stream:
                if response.get("ETag", info.version) != info.version:
                    raise file_changed(path)
                answers.require_range(path, info, start, stop, response.get("ContentRange"))
                data, filled = bytearray(stop - start), 0
                while filled <= stop - start and (piece := await stream.read(1 << 18)):
                    data[filled : filled + len(piece)] = piece
                    filled += len(piece)
                del data[filled:]
                return data

        try:
            response = self.call("get_object", path, Key=path.key, Range=f"bytes={start}-{stop - 1}")
        except exceptions.ClientError as error:
            if status_of(error) != 416:
                raise
            response = None
        if response is None:
            raise file_changed(path)
        data: bytearray = sync(self._files.loop, body, response)
        return data

    def delete_keys(self, folder: RemotePath, keys: list[str]) -> None:
        for first in range(0, len(keys), _KEYS_PER_REQUEST):
            self.attempt(folder, partial(self._delete_some, folder, keys[first : first + _KEYS_PER_REQUEST]))

    def _delete_some(self, folder: RemotePath, left: list[str]) -> None:
        """S3 answers 200 even when some keys stay, and lists those. Those worth another try remain in `left`."""
        answer = self.call("delete_objects", folder, Delete={"Objects": [{"Key": key} for key in left], "Quiet": True})
        errors = [each for each in answer.get("Errors", ()) if each.get("Code") != "NoSuchKey"]
        if lasting := [each for each in errors if each.get("Code") not in TRANSIENT_CODES]:
            raise _not_deleted(folder, lasting)
        if errors:
            left[:] = [each["Key"] for each in errors]
            raise Transient(errors[0]["Code"])

    def explain(self, path: RemotePath, error: Exception) -> Exception:
        if isinstance(error, exceptions.ClientError):
            code, message = (str(error.response.get("Error", {}).get(key) or "") for key in ("Code", "Message"))
            if code == "NoSuchBucket":  # Not `not_found`, which `latest` would take for a run that has not begun.
                remedy = "Check its name and the endpoint"
                return UnreadableError(path, "store_error", "there is no such bucket", remedy)
            headers = error.response.get("ResponseMetadata", {}).get("HTTPHeaders")
            return answers.for_status(path, status_of(error), "" if code.isdigit() else code, message, headers)
        if isinstance(error, (exceptions.NoCredentialsError, exceptions.PartialCredentialsError)):
            remedy = "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and its secret; for a public bucket, FSSPEC_S3_ANON=true"
            return UnreadableError(path, "permission_denied", "no AWS credentials were found", remedy)
        name = type(error).__name__
        return Transient(name) if isinstance(error, _BROKEN_CONNECTION) else answers.refused_by_store(path, name)


def content_md5(data: bytes) -> str:
    """The store checks it."""
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def _check_by_md5(request: Any, **_: Any) -> None:
    """A batch deletion must have a checksum. botocore sends a CRC32, and the one that every store takes is an MD5."""
    for name in ("x-amz-checksum-crc32", "x-amz-sdk-checksum-algorithm", "Content-MD5"):
        del request.headers[name]
    request.headers["Content-MD5"] = content_md5(request.body)


def status_of(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _not_deleted(folder: RemotePath, errors: list[Any]) -> CheckpointError:
    path = RemotePath(folder.origin, tuple(errors[0].get("Key", folder.key).split("/")), folder.view)
    more = f" and {len(errors) - 1:,} more" if len(errors) > 1 else ""
    why = answers.in_its_words(str(errors[0].get("Code")), errors[0].get("Message") or "")
    detail = f"the store did not delete this{more} ({why})"
    return RefusedError(path, "delete_failed", detail, "Check the permissions and any object lock, and run it again")


def _prefix(folder: RemotePath) -> str:
    return f"{folder.key}/" if folder.names else ""


def _info(fields: Any, size: str) -> Info:
    return Info(fields[size], int(fields["LastModified"].timestamp()), fields.get("ETag", ""))
