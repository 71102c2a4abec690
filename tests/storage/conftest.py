"""Every store under test. The servers are on loopback. moto and the web server can be told to fail."""

import json
import logging
import os
import re
import shutil
import socket
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support.mounts import MOUNTS
from support.trees import snapshot


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    settings = {
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("ckpttool.storage.remote.store.FIRST_PAUSE_SECONDS", 0.001)


class Bucket:
    """Gets `endpoint`, `client` and `bucket` from its fixture."""

    def url(self, key):
        return f"s3://{self.bucket}/{key}"

    def put(self, key, data):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def upload(self, source, key):
        for file in sorted(filter(Path.is_file, source.rglob("*"))) if source.is_dir() else [source]:
            self.put(Path(key, file.relative_to(source)).as_posix(), file.read_bytes())
        return self.url(key)

    def names(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        return sorted(each["Key"] for page in pages for each in page.get("Contents", ()))

    def open_uploads(self):
        return self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", [])


class S3(Bucket):
    """moto, behind a `fault` that may answer a request in its place."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.app, self.fault, self.requests, self.client = create_backend_app("s3"), None, [], None
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.server.port}"
        threading.Thread(target=self.server.serve_forever, args=(0.05,), daemon=True).start()

    def _answer(self, environ, start_response):
        import io

        from werkzeug import Request

        request = Request(environ.copy())
        environ["wsgi.input"] = io.BytesIO(request.get_data())
        self.requests.append((request.method, request.path, request.query_string.decode(), request.data[:4096]))
        return ((self.fault and self.fault(request, environ)) or self.app)(environ, start_response)

    @staticmethod
    def error(status, code, message="", headers=None):
        from werkzeug import Response

        return Response(f"<Error><Code>{code}</Code><Message>{message}</Message></Error>", status, headers)


@pytest.fixture(scope="session")
def _s3_server():
    for package in ("s3fs", "moto", "flask", "flask_cors"):
        pytest.importorskip(package)
    server = S3()
    yield server
    server.server.shutdown()


@pytest.fixture
def s3(_s3_server, _loopback_only, monkeypatch):
    _s3_server.fault, _s3_server.requests = None, []
    return _with_new_bucket(_s3_server, monkeypatch)


def _with_new_bucket(server, monkeypatch):
    import boto3

    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    server.client = server.client or boto3.client("s3", endpoint_url=server.endpoint)
    server.bucket = f"bucket-{uuid.uuid4().hex[:8]}"
    server.client.create_bucket(Bucket=server.bucket)
    return server


def _program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH; conda-forge has seaweedfs and rclone")


@contextmanager
def _running(command, log, is_ready):
    with log.open("wb") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, cwd=log.parent)
    try:
        deadline = time.monotonic() + 90
        while process.poll() is None and not is_ready() and time.monotonic() < deadline:
            time.sleep(0.1)
        yield is_ready()
    finally:
        process.terminate()
        try:
            process.wait(3)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@pytest.fixture(scope="session")
def _seaweedfs_server(tmp_path_factory):
    pytest.importorskip("s3fs")
    weed, folder = _program("weed"), tmp_path_factory.mktemp("weed")
    user = {"accessKey": "dummy-key", "secretKey": "dummy-secret"}
    identity = {"name": "test", "credentials": [user], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    with ExitStack() as taken:
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = {name: taken.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}
    command = [
        weed, "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}", "-s3", "-s3.config=s3.json",
        "-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock", "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64", "-volume.max=1000", *(f"-{name}={port}" for name, port in ports.items()),
    ]  # fmt: skip

    def is_ready():
        with socket.socket() as trial:
            return trial.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

    with _running(command, folder / "log", is_ready) as has_started:
        assert has_started, (folder / "log").read_text()[-2000:]
        server = Bucket()
        server.endpoint, server.client = f"http://127.0.0.1:{ports['s3.port']}", None
        yield server


@pytest.fixture
def seaweedfs(_seaweedfs_server, _loopback_only, monkeypatch):
    """A real S3 server, which checks signatures and checksums."""
    return _with_new_bucket(_seaweedfs_server, monkeypatch)


@pytest.fixture
def rclone_mount(seaweedfs, tmp_path):
    """A real mount of a bucket. Without its cache, rclone writes only in sequence."""
    (top := tmp_path / "mount").mkdir()
    remote = f":s3,provider=SeaweedFS,env_auth=true,endpoint='{seaweedfs.endpoint}':{seaweedfs.bucket}"
    command = [_program("rclone"), "mount", remote, top, "--config", os.devnull, "--vfs-cache-mode", "off"]
    with _running(command, tmp_path / "rclone.log", lambda: os.path.ismount(top)) as has_started:
        if not has_started:
            pytest.skip(f"FUSE is not available here: {(tmp_path / 'rclone.log').read_text()[-200:]}")
        yield top


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, file = self.server, Path(self.translate_path(self.path))
        server.requests.append((self.path, self.headers))
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        fault = server.fault and server.fault(self.path, int(asked[1]) if asked else 0)
        if callable(fault):
            return fault(self)
        if isinstance(fault, int) or (file.is_dir() and not server.shows_index):
            return self.send_error(fault or 404)
        if not file.is_file():
            return super().do_GET()
        status, ranged = file.stat(), asked and fault != "whole"
        start, stop = (int(asked[1]), min(int(asked[2]) + 1, status.st_size)) if ranged else (0, status.st_size)
        if fault == "shift":
            start, stop = 0, stop - start
        self.send_response(200 if not ranged else 206 if start < stop else 416)
        if ranged:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{status.st_size}")
        self.send_header("Content-Length", str(max(stop - start, 0)))
        self.send_header("ETag", f'"{status.st_mtime_ns}"')
        self.end_headers()
        if fault == "cut":
            stop, self.close_connection = (start + stop) // 2, True
        with file.open("rb") as opened:
            opened.seek(start)
            for at in range(start, stop, 1 << 20):
                data = opened.read(min(stop - at, 1 << 20))
                server.sent.append(len(data))
                self.wfile.write(data)
        return None


@pytest.fixture
def web(tmp_path):
    """Serves `web.folder`. `web.fault(path, start)` may give a status, "whole", "shift", "cut" or a handler."""
    pytest.importorskip("fsspec")
    pytest.importorskip("aiohttp")
    (folder := tmp_path / "served").mkdir()
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=folder))
    server.handle_error = lambda *_: None  # A client that hangs up.
    server.folder, server.url = folder, f"http://127.0.0.1:{server.server_port}"
    server.fault, server.shows_index, server.requests, server.sent = None, True, [], []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


class Folder:
    """A place for files, reached without ckpttool."""

    def __init__(self, top, url=None):
        self.top, self._url = top, url or top

    def url(self, name):
        return f"{self._url}/{name}"

    def put(self, name, data):
        (self.top / name).parent.mkdir(parents=True, exist_ok=True)
        (self.top / name).unlink(missing_ok=True)
        (self.top / name).write_bytes(data)

    def get(self, name):
        return (self.top / name).read_bytes()

    def names(self):
        return sorted(snapshot(self.top))


def _place(request, tmp_path, monkeypatch):
    if request.param in ("s3", "seaweedfs"):
        return request.getfixturevalue(request.param)
    if request.param == "rclone_mount":
        return Folder(request.getfixturevalue(request.param))
    if request.param == "web":
        server = request.getfixturevalue("web")
        return Folder(server.folder, server.url)
    (top := tmp_path / "top").mkdir()
    if request.param != "disk":
        MOUNTS[request.param](monkeypatch, top)
    return Folder(top)


_LOCAL = ["disk", *MOUNTS, pytest.param("rclone_mount", marks=pytest.mark.slow)]
_BUCKETS = ["s3", pytest.param("seaweedfs", marks=pytest.mark.slow)]


@pytest.fixture(params=["disk", *_BUCKETS, "web"])
def readable(request, tmp_path, monkeypatch):
    return _place(request, tmp_path, monkeypatch)


@pytest.fixture(params=[*_LOCAL, *_BUCKETS])
def writable(request, tmp_path, monkeypatch):
    return _place(request, tmp_path, monkeypatch)


@pytest.fixture(params=_LOCAL)
def file_system(request, tmp_path, monkeypatch):
    return _place(request, tmp_path, monkeypatch)
