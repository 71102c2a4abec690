"""Rules of real buckets that moto does not have, imitated in front of it."""

import base64
import hashlib
import json

import pytest
import torch
from safetensors.torch import save

from ckpttool.storage.files import as_path, splits_at


@pytest.fixture
def run(s3):
    for step in (1, 2):
        log = [{"step": each, "eval_loss": 1 / each} for each in range(1, step + 1)]
        s3.put(f"run/checkpoint-{step}/model.safetensors", save({"w": torch.eye(4) + step / 100}))
        s3.put(f"run/checkpoint-{step}/config.json", b"{}")
        s3.put(f"run/checkpoint-{step}/trainer_state.json", json.dumps({"global_step": step, "log_history": log}))
    return s3.url("run")


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [(403, "AccessDenied", "permission_denied"), (400, "KMS.DisabledException", "permission_denied"),
     (403, "InvalidObjectState", "archived")],
)  # fmt: skip
def test_an_object_that_cannot_be_read_is_named_in_the_stores_words(s3, cli, run, status, code, cause):
    denial = s3.error(status, code, "Ask the key's owner")
    s3.fault = lambda request, _: denial if request.range else None
    error = cli("inspect", file := f"{run}/checkpoint-2/model.safetensors", "--json").json["error"]
    assert (error["cause"], error["path"]) == (cause, file)
    assert "Ask the key's owner" in error["message"]


def test_a_policy_for_one_prefix_is_enough(s3, cli, run):
    stored = set(s3.names())

    def policy(request, _):
        key = request.path.removeprefix(f"/{s3.bucket}").removeprefix("/")
        is_inside = "delete" in request.args or request.args.get("prefix", key).startswith("run/")
        is_missing = request.method == "HEAD" and key not in stored  # To tell that needs the right to list everything.
        return None if is_inside and not is_missing else s3.error(403, "AccessDenied")

    s3.fault = policy
    for url in (run, f"{run}/"):
        assert [each["status"] for each in cli("ls", url, "--json").json["checkpoints"]] == ["complete"] * 2
    assert cli("validate", f"{run}/").code == 0
    assert cli("latest", f"{run}/not-begun").code == 1
    assert cli("convert", f"{run}/checkpoint-2", f"{run}/out.pt").code == 0
    assert cli("diff", f"{run}@latest", f"{run}/out.pt").code == 0
    assert cli("prune", f"{run}/", "--keep", 1, "--yes").code == 0
    assert cli("latest", s3.url("other/"), "--json").json["error"]["cause"] == "permission_denied"
    s3.fault = None
    assert not any("checkpoint-1" in key for key in s3.names())


def test_every_body_has_an_md5_and_no_other_checksum(s3, cli, run):
    checked = []

    def strict(request, _):
        if request.method != "PUT" and "delete" not in request.args:
            return None
        checked.append(request.method)
        has_another = any("checksum" in name.lower() or "trailer" in name.lower() for name, _ in request.headers)
        has_md5 = request.headers.get("Content-MD5") == base64.b64encode(hashlib.md5(request.data).digest()).decode()
        return None if has_md5 and not has_another else s3.error(400, "InvalidRequest")

    s3.fault = strict
    assert cli("convert", f"{run}@2", s3.url("out.pt")).code == 0
    assert cli("prune", run, "--keep", 1, "--yes").code == 0
    assert set(checked) == {"PUT", "POST"}


@pytest.mark.parametrize(
    "arn",
    ["arn:aws:s3:us-west-2:123456789012:accesspoint/models", "arn:aws:s3::123456789012:accesspoint:mfzwi23gnjvgw.mrap",
     "arn:aws:s3-outposts:us-west-2:123456789012:outpost/op-01ac5d28a6a232904/accesspoint/models"],
)  # fmt: skip
def test_an_access_point_stands_where_a_bucket_does(s3, arn):
    path = as_path(f"s3://{arn}/run/a.pt")
    assert (path.origin.host, path.key, str(path)) == (arn, "run/a.pt", f"s3://{arn}/run/a.pt")
    assert splits_at(as_path(f"s3://{arn}@best:loss"), "@") == [(path.parent.parent, "best:loss")]


@pytest.mark.parametrize(
    ("part", "code", "cause"),
    [("checkpoint-2/", "AccessDenied", "permission_denied"), ("checkpoint-2/model", "InvalidObjectState", "archived"),
     ("checkpoint-2/trainer_state", "AccessDenied", "permission_denied")],
)  # fmt: skip
def test_a_save_that_cannot_be_read_is_neither_damaged_nor_absent(s3, cli, run, tmp_path, part, code, cause):
    s3.fault = lambda request, _: s3.error(403, code) if request.range and part in request.path else None
    for command in (["latest", run], ["best", run], ["convert", f"{run}@latest", tmp_path / "a.pt"]):
        outcome = cli(*command, "--json")
        assert outcome.code == 2, command
        assert outcome.json["error"]["cause"] == cause and "checkpoint-2" in outcome.json["error"]["message"]
    before = s3.names()
    cli("prune", run, "--keep", 1, "--delete-broken", "--yes")
    assert s3.names() == before
