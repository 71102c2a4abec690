"""What web servers, the Hub and Google's storage do, imitated on loopback."""

import gzip
import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from support import FIXTURES, copy_of

from ckpttool.storage.files import as_path, open_file
from ckpttool.storage.sampling import sampling


def answer(status, body=b"", **headers):
    def send(handler):
        handler.send_response(status)
        is_chunked = "Transfer_Encoding" in headers
        for name, value in (headers | ({} if is_chunked else {"Content-Length": len(body)})).items():
            handler.send_header(name.replace("_", "-"), str(value))
        handler.end_headers()
        handler.wfile.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body) if is_chunked else body)

    return send


@pytest.fixture
def model(web):
    return copy_of(FIXTURES / "hf/gpt2", web.folder / "model")


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr("ckpttool.storage.remote.store.time", SimpleNamespace(sleep=taken.append, monotonic=time.time))
    return taken


@pytest.mark.parametrize("how", ["chunked", "gzip", "both"])
def test_a_small_file_may_come_in_chunks_or_compressed(web, model, cli, tmp_path, how):
    config = (model / "config.json").read_bytes()
    headers = {} if how == "gzip" else {"Transfer_Encoding": "chunked"}
    body, headers = (
        (config, headers) if how == "chunked" else (gzip.compress(config), {**headers, "Content_Encoding": "gzip"})
    )
    web.fault = lambda path, start: answer(200, body, **headers) if path.endswith("/config.json") else None
    assert cli("convert", f"{web.url}/model", tmp_path / "out", "--to", "hf").code == 0
    assert json.loads((tmp_path / "out/config.json").read_bytes()) == json.loads(config)


def test_a_large_file_without_ranges_is_refused(web, model, cli, monkeypatch):
    monkeypatch.setattr("ckpttool.storage.remote.web._WHOLE_FILE_BYTES", 1000)
    web.fault = lambda path, start: answer(200, gzip.compress(bytes(10**6)), Content_Encoding="gzip")
    assert cli("inspect", f"{web.url}/a.pt", "--json").json["error"]["cause"] == "range_ignored"


@pytest.mark.parametrize("address", ["/dl/?id=3", "/dl?id=3", "/?id=3"])
def test_a_download_link_is_asked_for_as_it_is_spelt(web, cli, address):
    file = FIXTURES / "torch/training.pt"
    web.fault = lambda path, start: answer(200, file.read_bytes()) if path == address else 404
    assert cli("diff", f"{web.url}{address}", file).code == 0


def test_a_signed_link_to_an_archived_object(web, cli):
    web.fault = lambda path, start: answer(403, b"<Error><Code>InvalidObjectState</Code></Error>")
    assert cli("inspect", f"{web.url}/a.pt?Signature=1", "--json").json["error"]["cause"] == "archived"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [({"Retry_After": 7}, 7), ({"RateLimit": '"api";r=0;t=55'}, 55), ({"RateLimit": '"api";r=10;t=55'}, 0),
     ({"Retry_After": "Fri, 01 Jan 2010 00:00:00 GMT"}, 0), ({"Retry_After": "soon"}, 0), ({"Retry_After": "-3"}, 0)],
)  # fmt: skip
def test_a_pause_that_is_asked_for_is_taken(web, pauses, headers, seconds):
    (web.folder / "a.bin").write_bytes(b"data")
    web.fault = lambda path, start: None if pauses else answer(429, **headers)
    assert open_file(as_path(f"{web.url}/a.bin")).read() == b"data"
    assert list(map(round, pauses)) == [seconds]


def test_a_very_long_pause_is_reported_at_once(web, cli, pauses):
    web.fault = lambda path, start: answer(503, Retry_After="Fri, 01 Jan 2100 00:00:00 GMT")
    error = cli("inspect", f"{web.url}/a.pt", "--json").json["error"]
    assert (error["cause"], pauses, len(web.requests)) == ("network_error", [], 1)


def test_s3s_pause_is_taken_too(s3, pauses):
    s3.put("a.bin", b"data")
    s3.fault = lambda *_: None if pauses else s3.error(503, "SlowDown", headers={"Retry-After": "3"})
    assert open_file(as_path(s3.url("a.bin"))).read() == b"data"
    assert list(map(round, pauses)) == [3]


def test_sampling_fetches_only_what_is_asked(web):
    (web.folder / "a.bin").write_bytes(data := os.urandom(4 << 20))
    blob = open_file(as_path(f"{web.url}/a.bin"))
    with sampling():
        for offset in range(1, len(data), len(data) // 12 + 1):
            assert blob.read(offset, 4096) == data[offset : offset + 4096]
    assert sum(web.sent) == 1 + 12 * 4096


def test_googles_403_is_a_denial():
    pytest.importorskip("fsspec")
    from ckpttool.storage.remote.google import GoogleStore

    error = GoogleStore().explain("gs://b/k", OSError("Forbidden: b/b/o/k\nme@example.com lacks storage.objects.get"))
    assert error.cause == "permission_denied" and "lacks storage.objects.get" in str(error)


@pytest.mark.parametrize(
    ("name", "cause", "word"), [("gated", "permission_denied", "terms"), ("private", "not_found", "hf auth login")]
)
def test_a_closed_repository_of_the_hub_is_no_failed_check(web, tmp_path, name, cause, word):
    pytest.importorskip("huggingface_hub")

    def hub(path, _):
        if (name == "gated" and path.partition("?")[0] == "/api/models/owner/gated") or "/gated/revision/" in path:
            return answer(200, json.dumps({"id": "owner/gated", "sha": "a" * 40, "gated": "manual"}).encode())
        return answer(401, X_Error_Code="GatedRepo" if name == "gated" else "RepoNotFound")

    web.fault = hub
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": web.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-m", "ckpttool", "validate", f"hf://owner/{name}", "--json"]
    done = subprocess.run(command, env=environment, capture_output=True)
    error = json.loads(done.stdout)["error"]
    assert (done.returncode, error["cause"]) == (2, cause) and word in error["message"]
