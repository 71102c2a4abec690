import pytest
import torch
from safetensors.torch import load, save_file

import ckpttool

INDEX = "model.safetensors.index.json"


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    save_file({f"layers.{index}.weight": torch.randn(1000) for index in range(3)}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "tiny"}')
    (folder / "vocab.txt").write_text("")
    return folder


def is_completion(request):
    return request.method == "POST" and "uploadId" in request.args


def shard(cli, source, destination, *more):
    return cli("convert", source, destination, "--to", "hf", "--max-shard-size", "5kB", "--json", *more)


def test_a_large_file_goes_up_in_parts(s3, cli, tmp_path):
    torch.save({"weight": (weight := torch.randn(5 << 20))}, source := tmp_path / "model.pt")
    faults = [s3.error(503, "SlowDown")] * 2
    s3.fault = lambda request, _: faults.pop() if faults and request.args.get("partNumber") == "2" else None
    assert cli("convert", source, s3.url("model.safetensors"), "--verify").code == 0
    assert torch.equal(load(s3.get("model.safetensors"))["weight"], weight)
    assert sum("partNumber" in query for _, _, query, _ in s3.requests) == 3 + 2


def test_a_sharded_folder_has_the_local_bytes_and_its_index_comes_last(s3, cli, model, tmp_path):
    assert shard(cli, s3.upload(model, "in"), s3.url("out")).code == 0
    completed = [path for method, path, query, _ in s3.requests if method == "POST" and "uploadId" in query]
    assert completed[-1].endswith(INDEX)
    shard(cli, model, tmp_path / "out")
    written = {key: s3.get(key) for key in s3.names() if key.startswith("out/")}
    assert written == {f"out/{file.name}": file.read_bytes() for file in (tmp_path / "out").iterdir()}


@pytest.mark.parametrize("stage", ["part", "completion"])
def test_a_failure_leaves_no_object_and_no_upload(s3, cli, model, stage):
    def fault(request, _):
        is_stage = is_completion(request) if stage == "completion" else request.method == "PUT"
        return s3.error(500, "InternalError") if is_stage and "00003-of" in request.path else None

    s3.fault = fault
    assert shard(cli, model, s3.url("out")).json["error"]["cause"] == "network_error"
    assert (s3.names(), s3.open_uploads()) == ([], [])


def test_an_interrupt_abandons_the_upload(s3, model):
    def interrupt(label, done, total):
        if label.startswith("uploading"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ckpttool.convert(model, s3.url("a.pt"), resources=ckpttool.Resources(progress=interrupt))
    assert (s3.names(), s3.open_uploads()) == ([], [])


def test_a_completion_whose_answer_is_lost_still_counts(s3, cli, model):
    def fault(request, environ):
        if is_completion(request):
            s3.fault = lambda again, _: s3.error(404, "NoSuchUpload") if is_completion(again) else None
            list(s3.app(environ, lambda *_: None))
            return s3.error(500, "InternalError")
        return None

    s3.fault = fault
    assert cli("convert", model, s3.url("a.pt")).code == 0
    assert cli("diff", model, s3.url("a.pt")).code == 0


def test_nothing_is_replaced_without_force(s3, cli, model):
    s3.put("a.pt", b"mine")
    assert cli("convert", model, s3.url("a.pt"), "--json").json["error"]["cause"] == "exists"
    s3.fault = lambda request, _: s3.put("b.pt", b"raced") if is_completion(request) else None
    assert cli("convert", model, s3.url("b.pt"), "--json").json["error"]["cause"] == "exists"
    assert (s3.get("a.pt"), s3.get("b.pt"), s3.open_uploads()) == (b"mine", b"raced", [])
    s3.fault = None
    assert cli("convert", model, s3.url("a.pt"), "--force").code == 0
    assert cli("diff", model, s3.url("a.pt")).code == 0


def test_force_replaces_the_old_shards_but_never_the_source(s3, cli, model):
    assert shard(cli, model, url := s3.url("out")).code == 0
    before = s3.names()
    for more in (["--to", "hf"], ["--to", "hf", "--dtype", "float16"]):
        assert cli("convert", url, url, *more, "--force", "--json").json["error"]["cause"] == "would_lose_source"
    assert s3.names() == before
    assert cli("convert", model, url, "--to", "hf", "--force").code == 0
    assert s3.names() == ["out/config.json", "out/model.safetensors", "out/vocab.txt"]


def test_the_other_commands_that_write(s3, cli, tmp_path, monkeypatch):
    (run := tmp_path / "run").mkdir()
    for step in (1, 2):
        state = {"model": {"w": torch.full((4,), 2.0 * step)}, "step": step, "val_loss": step, "config": {"width": 4}}
        torch.save(state, run / f"step_{step}.pt")
    url = s3.upload(run, "run")
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    assert cli("average", url, "--last", 2, "-o", s3.url("mean.safetensors")).code == 0
    assert load(s3.get("mean.safetensors"))["w"].tolist() == [3.0] * 4
    assert cli("best", url, "--out", s3.url("best.safetensors")).code == 0
    assert cli("convert", f"{url}@2", "--to", "safetensors").code == 0
    assert {"best.safetensors", "best.config.json", "run/step_2.safetensors"} < set(s3.names())
    assert cli("validate", f"{url}@1", "--junit", s3.url("a.xml"), "--json").json["error"]["cause"] == "local_only"
    assert not list(empty.iterdir())


def test_a_web_server_is_only_read(web, cli, model):
    for arguments in (
        ["convert", model, f"{web.url}/a.pt"],
        ["convert", model, f"{web.url}/a", "--to", "hf"],
        ["prune", web.url, "--keep", 1, "--yes"],
    ):
        assert cli(*arguments, "--json").json["error"]["cause"] == "read_only_store"
    assert not web.requests
