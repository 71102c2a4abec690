import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from support import MEMORY_BOUND, copy_of, peak_memory, raw_bytes, real_model, samples

import ckpttool

SECRETS = ("hunter2", "SIGNED")


def weights(count, size):
    generator = torch.Generator().manual_seed(count)
    return {f"layers.{index}.weight": torch.randn(size, generator=generator) for index in range(count)}


def hollow_safetensors(path, names, size):
    """A sparse file, which takes no time to write."""
    header = {
        name: {"dtype": "U8", "shape": [size], "data_offsets": [index * size, (index + 1) * size]}
        for index, name in enumerate(names)
    }
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + len(names) * size)


def hollow_model(folder, kind, count):
    names, size = [f"model.layers.{index}.mlp.weight" for index in range(count)], 10**9 // count
    folder.mkdir()
    if kind == "model.safetensors":
        hollow_safetensors(folder / kind, names, size)
    elif kind == "model.pt":
        model = {name: torch.empty(size // 3, dtype=torch.uint8) for name in names}
        moments = {"exp_avg", "exp_avg_sq"}
        state = {
            index: {"step": torch.tensor(5.0), **{key: torch.empty_like(each) for key in moments}}
            for index, each in enumerate(model.values())
        }
        optimizer = {"state": state, "param_groups": [{"lr": 0.1, "params": list(state)}]}
        with torch.serialization.skip_data():
            torch.save({"model": model, "optimizer": optimizer}, folder / kind)
    else:
        shards = {f"model-0000{number + 1}-of-00004.safetensors": names[number::4] for number in range(4)}
        for shard, held in shards.items():
            hollow_safetensors(folder / shard, held, size)
        index = {"weight_map": {name: shard for shard, held in shards.items() for name in held}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("kind", ["model.safetensors", "model.pt", ""])
def test_inspect_of_a_gigabyte_fetches_headers_only(web, cli, kind):
    requests = []
    for count in (20, 1000):
        hollow_model(web.folder / f"m{count}", kind, count)
        web.requests, web.sent = [], []
        result = cli("inspect", f"{web.url}/m{count}/{kind}", "--json")
        assert sum(each["role"] == "model" for each in result.json["tensors"]) == count
        assert sum(web.sent) < 10**7
        requests.append(len(web.requests))
    assert requests[1] <= requests[0] + 4


def as_if_local(result, url, path):
    return json.loads(result.out.replace(url, str(path)))


@pytest.mark.parametrize("sample", samples(), ids=lambda sample: "/".join(sample["path"].parts[-3:]))
def test_every_format_reads_as_it_does_from_disk(web, cli, sample):
    path = sample["path"]
    (web.folder / "all").symlink_to(path.parent.parent)
    url = f"{web.url}/all"
    remote = cli("inspect", f"{url}/{path.parent.name}/{path.name}", "--hash", "--json")
    assert as_if_local(remote, url, path.parent.parent) == cli("inspect", path, "--hash", "--json").json


def test_commands_agree_with_the_disk_on_s3(s3, cli, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    for step, loss in ((1, 0.5), (2, 0.1), (3, 0.3)):
        torch.save({"model": weights(step, 8), "step": step, "val_loss": loss}, run / f"step {step}+.pt")
    copy_of(run / "step 2+.pt", run / "best.pt")
    url = s3.upload(run, "run")
    for command in (
        ["inspect", "{}@latest", "--stats"], ["latest", "{}"], ["best", "{}"], ["validate", "{}"],
        ["diff", "{}@1", "{}@best:val_loss"],
    ):  # fmt: skip
        remote, local = (cli(*(word.format(root) for word in command), "--json") for root in (url, run))
        assert (remote.code, as_if_local(remote, url, run)) == (local.code, local.json)
        assert cli(*(word.format(url) for word in command)).code == local.code != 2
    assert "= step 2+.pt" in cli("ls", url).out
    assert "= step 2+.pt" in cli("inspect", url).out
    assert cli("latest", url).out == f"{url}/step 3+.pt\n"
    assert cli("latest", s3.url("not-begun")).code == 1
    assert cli("latest", "s3://no-such-bucket/run").code == 2


def test_values_come_once_and_in_large_ranges(web, cli, tmp_path):
    state = weights(300, 1 << 14) | {"large": torch.randn(12 << 20), "turned": torch.randn(700, 900).T}
    torch.save(state, file := web.folder / "model.pt")
    assert cli("diff", f"{web.url}/model.pt", file).code == 0
    assert sum(web.sent) < 1.2 * file.stat().st_size
    assert len(web.requests) < 70


def test_values_that_lie_in_another_order_come_once(web, cli, tmp_path):
    state = weights(40, 3 << 19)
    torch.save(dict(sorted(state.items(), key=lambda item: item[0][::-1])), tmp_path / "model.pt")
    save_file(state, file := web.folder / "model.safetensors")
    assert cli("diff", tmp_path / "model.pt", f"{web.url}/model.safetensors", "--jobs", "1").code == 0
    assert sum(web.sent) < 1.2 * file.stat().st_size


def test_a_tensor_can_be_sent_to_another_process(web):
    save_file(state := weights(1, 99), web.folder / "model.safetensors")
    (tensor,) = ckpttool.open(f"{web.url}/model.safetensors").tensors
    script = "import pickle, sys; sys.stdout.buffer.write(pickle.load(sys.stdin.buffer).read(0, 99))"
    sent = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(tensor), capture_output=True, check=True)
    assert sent.stdout == raw_bytes(state[tensor.name])


def test_a_folder_is_found_on_a_server_with_no_index(web, cli):
    hollow_model(web.folder / "model", "", 8)
    web.shows_index = False
    assert len(cli("inspect", f"{web.url}/model", "--json").json["tensors"]) == 8
    assert cli("inspect", f"{web.url}/other", "--json").json["error"]["cause"] == "not_found"


@pytest.fixture
def served(web):
    save_file(weights(2, 1 << 18), web.folder / "model.safetensors")
    return f"{web.url}/model.safetensors"


@pytest.mark.parametrize(
    ("fault", "cause"), [("whole", "range_ignored"), ("shift", "range_ignored"), (403, "permission_denied")]
)
def test_a_wrong_answer_is_never_read_as_data(web, served, cli, fault, cause):
    web.fault = lambda path, start: fault if start else None
    assert cli("inspect", served, "--hash", "--json").json["error"]["cause"] == cause
    assert cli("validate", served).code != 0


@pytest.mark.parametrize("fault", [503, 429, "cut"])
def test_transient_errors_are_retried_a_bounded_number_of_times(web, served, cli, fault):
    faults = [fault] * 4
    web.fault = lambda path, start: faults.pop() if start and faults else None
    assert cli("diff", served, web.folder / "model.safetensors").code == 0
    assert not faults
    starts = []
    web.fault = lambda path, start: starts.append(start) or fault if start else None
    assert cli("inspect", served, "--hash", "--jobs", 1, "--json").json["error"]["cause"] == "network_error"
    assert starts.count(starts[0]) == 5


@pytest.mark.parametrize("options", [[], ["--quick", "--fingerprint", "v1:0"]])
def test_an_outage_is_no_failed_check(web, served, cli, options):
    web.fault = lambda path, start: 503 if start else None
    assert cli("validate", served, "--quick").code == 0
    outcome = cli("validate", served, "--json", *options)
    assert (outcome.code, outcome.json["error"]["cause"]) == (2, "network_error")


def test_a_file_that_changes_is_an_error(web, served, s3):
    url = s3.upload(web.folder / "model.safetensors", "model.safetensors")
    opened = [ckpttool.open(served), ckpttool.open(url)]
    save_file({name: -each for name, each in weights(2, 1 << 18).items()}, web.folder / "model.safetensors")
    s3.upload(web.folder / "model.safetensors", "model.safetensors")
    for checkpoint in opened:
        with pytest.raises(ckpttool.CheckpointError) as caught:
            checkpoint.tensors[1].read(0, 10_000)
        assert caught.value.cause == "file_changed"


@pytest.mark.parametrize("fault", [None, 403, 404, 500, "cut", "whole"])
def test_secrets_reach_the_server_and_never_the_output(web, served, cli, tmp_path, fault):
    url = served.replace("://", "://me:hunter2@") + "?Signature=SIGNED%2F%3d"
    web.fault = lambda path, start: fault
    for arguments in (
        ["inspect", url, "--hash"], ["inspect", url, "--json"], ["validate", url, "--junit", tmp_path / "out.xml"],
        ["diff", url, url, "--json"], ["ls", url], ["ls", ".", url], ["prune", url, "--keep", 1],
        ["convert", url, tmp_path / "out.pt", "--json"], ["convert", url, url, "--to", "torch"],
    ):  # fmt: skip
        result = cli(*(["--debug"] if arguments[1] != "." else []), *arguments)
        written = b"".join(file.read_bytes() for file in tmp_path.glob("out.*")).decode("latin-1")
        assert not any(secret in result.out + result.err + written for secret in SECRETS)
    path, headers = web.requests[0]
    assert path.endswith("?Signature=SIGNED%2F%3d")
    assert headers["Authorization"] == "Basic bWU6aHVudGVyMg=="


def test_a_presigned_url_of_s3_is_read(s3, cli, tmp_path):
    torch.save(weights(3, 1 << 16), file := tmp_path / "model.pt")
    s3.upload(file, "a/model.pt")
    url = s3.client.generate_presigned_url("get_object", {"Bucket": s3.bucket, "Key": "a/model.pt"})
    assert cli("diff", url, file).code == 0


@pytest.mark.parametrize(("scheme", "package"), [("gs", "gcsfs"), ("s3", "s3fs"), ("hf", "huggingface_hub")])
def test_a_missing_package_is_named(s3, cli, monkeypatch, scheme, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setenv("AWS_SESSION_TOKEN", package)  # So that no client made earlier is used.
    error = cli("validate", f"{scheme}://bucket/model.pt", "--json").json["error"]
    assert error["cause"] == "missing_dependency"
    assert f" {package} fsspec`" in error["message"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [("org/model", "not_found"), ("s3:bucket", "not_found"), ("x/s3://b", "not_found"), ("s3:/b/k", "usage"),
     ("ftp://host/k", "usage"), ("s3://", "usage"), ("s3://b//k", "usage"), ("s3://b/k/..", "usage"),
     ("s3://id:hunter2@b/k", "usage")],
)  # fmt: skip
def test_a_mistyped_path_asks_no_store(s3, cli, path, cause):
    s3.requests.clear()
    result = cli("inspect", path, "--json")
    assert result.json["error"]["cause"] == cause
    assert "hunter2" not in result.out + result.err
    assert not s3.requests


def test_a_local_command_imports_nothing_remote(tmp_path):
    torch.save(weights(1, 4), tmp_path / "step_1.pt")
    script = (
        "import sys; from ckpttool.cli.main import run; run(['prune', '.', '--keep', '1']);"
        "run(['convert', 'step_1.pt', 'a.safetensors']);"
        "sys.exit(any(name.startswith(('fsspec', 'aiohttp', 'ckpttool.storage.remote')) for name in sys.modules))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)


@pytest.mark.slow
def test_memory_is_bounded_for_a_gigabyte(web):
    hollow_model(web.folder / "m", "model.safetensors", 10)
    url = f"{web.url}/m/model.safetensors"
    assert peak_memory("diff", url, f"{url}?again", "--jobs", 8) < MEMORY_BOUND


@pytest.mark.slow
def test_a_model_on_the_hub(cli):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert cli("diff", real_model(name), f"hf://{name}", "--json").json["verdict"] == "identical"
