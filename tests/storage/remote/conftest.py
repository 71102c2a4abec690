"""An S3 server and a web server on loopback. Both count what they send and can be told to fail."""

import logging
import os
import re
import threading
import uuid
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest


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


class S3:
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
    def error(status, code):
        from werkzeug import Response

        return Response(f"<Error><Code>{code}</Code></Error>", status)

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
        return [each["Key"] for page in pages for each in page.get("Contents", ())]

    def open_uploads(self):
        return self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", [])


@pytest.fixture(scope="session")
def _s3_server():
    for package in ("s3fs", "moto", "flask", "flask_cors"):
        pytest.importorskip(package)
    server = S3()
    yield server
    server.server.shutdown()


@pytest.fixture
def s3(_s3_server, _loopback_only, monkeypatch):
    import boto3

    server = _s3_server
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    server.client = server.client or boto3.client("s3", endpoint_url=server.endpoint)
    server.bucket, server.fault, server.requests = f"bucket-{uuid.uuid4().hex[:8]}", None, []
    server.client.create_bucket(Bucket=server.bucket)
    return server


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
    """Serves `web.folder`. `web.fault(path, start)` may give a status, "whole", "shift" or "cut"."""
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
