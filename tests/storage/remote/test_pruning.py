import json
import re
from urllib.parse import unquote

import pytest
import torch
from safetensors.torch import save
from support import FIXTURES

import ckpttool

FILES = ("config.json", "model.safetensors", "notes/a.txt", "trainer_state.json")


def put_checkpoint(s3, step, value=1.0):
    contents = (b"{}", save({"w": torch.full((4,), value)}), b"a", json.dumps({"global_step": step}).encode())
    for name, data in zip(FILES, contents, strict=True):
        s3.put(f"run/checkpoint-{step}/{name}", data)


def keys_of(*steps):
    return sorted(f"run/checkpoint-{step}/{name}" for step in steps for name in FILES)


@pytest.fixture
def run(s3):
    for step in (1, 10, 100):
        put_checkpoint(s3, step)
    return s3.url("run")


def deleted_by(request):
    return re.findall(r"<Key>(.*?)</Key>", request.data.decode()) if "delete" in request.args else []


def listed(cli, run):
    return {each["step"]: each["status"] for each in cli("ls", run, "--json").json["checkpoints"]}


def refusing(s3, ending, code):
    """Deletes the other keys, and reports this one as S3 does: inside an answer of 200."""
    from werkzeug import Response

    def fault(request, _):
        keys = deleted_by(request)
        if not any(key.endswith(ending) for key in keys):
            return None
        for key in keys:
            if not key.endswith(ending):
                s3.client.delete_object(Bucket=s3.bucket, Key=key)
        errors = "".join(f"<Error><Key>{key}</Key><Code>{code}</Code></Error>" for key in keys if key.endswith(ending))
        return Response(f"<DeleteResult>{errors}</DeleteResult>")

    return fault


def test_the_mark_goes_first_and_only_the_plan_goes(s3, cli, run):
    s3.put("run/checkpoint-1/", b"")
    s3.put("run-2/checkpoint-1/model.safetensors", b"another run")
    before, batches = s3.names(), []
    assert cli("prune", run, "--keep", 2, "--dry-run").code == 0
    assert s3.names() == before
    s3.fault = lambda request, _: batches.append(deleted_by(request))
    result = cli("prune", run, "--keep", 2, "--yes", "--json").json
    assert next(filter(None, batches)) == ["run/checkpoint-1/trainer_state.json"]
    assert s3.names() == ["run-2/checkpoint-1/model.safetensors", *keys_of(10, 100)]
    assert result["bytes"] == len(save({"w": torch.ones(4)})) + len('{}a{"global_step": 1}')


def test_listings_of_several_pages(s3, cli, run):
    def small_pages(request, environ):
        if "list-type" in request.args and "max-keys" not in request.args:
            environ["QUERY_STRING"] += "&max-keys=2"

    s3.fault = small_pages
    assert cli("prune", run, "--keep", 1, "--yes").code == 0
    assert any("continuation-token" in query for _, _, query, _ in s3.requests)
    assert s3.names() == keys_of(100)


def test_a_key_that_stays_is_reported_and_the_next_prune_finishes(s3, cli, run):
    s3.fault = refusing(s3, "checkpoint-1/model.safetensors", "AccessDenied")
    error = cli("prune", run, "--keep", 1, "--yes", "--json").json["error"]
    assert (error["cause"], error["path"]) == ("delete_failed", f"{run}/checkpoint-1/model.safetensors")
    assert listed(cli, run) == {100: "complete"}
    s3.fault = None
    assert cli("prune", run, "--keep", 1, "--yes").code == 0
    assert s3.names() == keys_of(100)


def test_a_checkpoint_saved_again_after_a_broken_prune_is_left_alone(s3, cli, run):
    s3.fault = refusing(s3, "model.safetensors", "InternalError")
    assert cli("prune", run, "--keep", 2, "--yes").code == 2
    s3.fault = None
    put_checkpoint(s3, 1, value=2.0)
    assert cli("prune", run, "--keep", 3, "--yes").code == 0
    assert s3.names() == keys_of(1, 10, 100)


def test_nothing_goes_if_the_mark_stays(s3, cli, run):
    s3.fault = refusing(s3, "trainer_state.json", "AccessDenied")
    assert cli("prune", run, "--keep", 1, "--yes").code == 2
    assert s3.names() == keys_of(1, 10, 100)


@pytest.mark.parametrize(
    "key", ["checkpoint-1/config.json", "checkpoint-10/new.bin", "checkpoint-100/model.safetensors"]
)
def test_a_change_since_the_plan_stops_it(s3, run, key):
    plan = ckpttool.prune(run, ckpttool.Policy(keep=1))
    s3.put(f"run/{key}", b"[]")
    with pytest.raises(ckpttool.CheckpointError) as caught:
        plan.apply()
    assert caught.value.cause == "run_changed"
    assert set(keys_of(1, 10, 100)) <= set(s3.names())


def test_a_good_checkpoint_stays_when_the_newest_has_nan(s3, cli, run):
    put_checkpoint(s3, 100, value=float("nan"))
    assert cli("prune", run, "--keep", 1, "--yes").code == 0
    assert s3.names() == keys_of(10, 100)


@pytest.mark.parametrize("part", ["checkpoint-100/model", "checkpoint-100/trainer", "checkpoint-100/"])
def test_what_the_network_hides_is_neither_deleted_nor_passed_over(s3, cli, run, part):
    s3.fault = lambda request, _: s3.error(503, "SlowDown") if part in unquote(request.full_path) else None
    codes = cli("latest", run).code, cli("prune", run, "--keep", 1, "--yes").code
    s3.fault = None
    assert (codes, s3.names()) == ((2, 2), keys_of(1, 10, 100))


def test_single_files(s3, cli, tmp_path):
    for step in (1, 2, 11):
        s3.put(f"step_{step}.safetensors", save({"w": torch.ones(2)}))
    assert cli("prune", f"s3://{s3.bucket}", "--keep", 1, "--trash", tmp_path, "--yes").code == 2
    assert cli("prune", f"s3://{s3.bucket}", "--keep", 1, "--yes").code == 0
    assert s3.names() == ["step_11.safetensors"]


@pytest.mark.parametrize("denied", ["every delete", "all but a missing key's"])
def test_without_the_right_to_delete_nothing_is_hidden(s3, cli, run, denied):
    def fault(request, _):
        is_free = denied != "every delete" and not any(request.path.endswith(key) for key in s3.names())
        is_denied = "delete" in request.args or (request.method == "DELETE" and not is_free)
        return s3.error(403, "AccessDenied") if is_denied else None

    s3.fault = lambda request, environ: None if request.method == "GET" else fault(request, environ)
    assert cli("prune", run, "--keep", 1, "--yes").code == 2
    assert listed(cli, run) == dict.fromkeys((1, 10, 100), "complete")
    assert denied != "every delete" or s3.names() == keys_of(1, 10, 100)
    s3.fault = None
    assert cli("prune", run, "--keep", 3, "--yes").code == 0
    assert s3.names() == keys_of(1, 10, 100)


@pytest.mark.parametrize("version", ["store-1", "store-2"])
def test_a_journal_of_each_version_is_finished(s3, cli, run, version):
    journal = json.loads((FIXTURES / f"stored/prune-journal-{version}.json").read_text())
    for name, identity in journal["files"].items():  # The one thing that cannot be put back as it was.
        identity[1] = int(s3.client.head_object(Bucket=s3.bucket, Key=f"run/{name}")["LastModified"].timestamp())
    s3.put("run/.ckpttool-prune-0.json", json.dumps(journal).encode())
    s3.client.delete_object(Bucket=s3.bucket, Key="run/checkpoint-1/trainer_state.json")
    assert listed(cli, run) == {10: "complete", 100: "complete"}
    assert cli("prune", run, "--keep", 2, "--yes").code == 0
    assert s3.names() == keys_of(10, 100)
