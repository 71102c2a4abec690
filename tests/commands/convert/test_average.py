import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, flip_bit_in, raw_bytes
from support.trees import assert_same_tree, refusal, safe_load, saved

import ckpttool


def model(step, dtype=torch.float32):
    shared = torch.randn(700, 500).to(dtype)
    return {"a.weight": shared, "b.weight": shared, "z": torch.randn(3, dtype=torch.complex64), "n": torch.tensor(step)}


def write(folder, models):
    return [saved(folder / f"{index}.pt", {"model": m, "step": int(m["n"])}) for index, m in enumerate(models)]


def mean(tensors, weights):
    if tensors[0].is_complex():
        return torch.view_as_complex(mean([torch.view_as_real(each) for each in tensors], weights))
    return sum(each.double() * weight for each, weight in zip(tensors, weights, strict=True)) / sum(weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("weights", [None, (1, 0.5, 2)])
def test_the_float64_mean_with_the_newest_integers(cli, tmp_path, dtype, weights):
    models = [model(step, dtype) for step in (10, 30, 20)]
    flags = ("--weights", ",".join(map(str, weights))) if weights else ()
    assert cli("average", *write(tmp_path, models), "-o", tmp_path / "out.pt", *flags, "--verify").code == 0
    wanted = {k: mean([m[k] for m in models], weights or (1, 1, 1)).to(t.dtype) for k, t in models[1].items()}
    loaded = safe_load(tmp_path / "out.pt")
    assert_same_tree(dict(loaded), {**wanted, "n": torch.tensor(30)})
    assert loaded["a.weight"].data_ptr() == loaded["b.weight"].data_ptr()


def test_a_wider_dtype_gets_the_unrounded_mean(cli, tmp_path):
    models = [model(step, torch.bfloat16) for step in range(3)]
    cli("average", *write(tmp_path, models), "-o", tmp_path / "out.safetensors", "--dtype", "float32")
    wanted = mean([m["a.weight"] for m in models], (1, 1, 1)).float()
    assert torch.equal(load_file(tmp_path / "out.safetensors")["a.weight"], wanted)


def test_what_is_tied_in_only_the_newest_is_averaged_apart(cli, tmp_path):
    models = [{**model(1), "b.weight": torch.zeros(700, 500)}, model(2)]
    cli("average", *write(tmp_path, models), "-o", tmp_path / "out.pt")
    assert torch.equal(safe_load(tmp_path / "out.pt")["b.weight"], models[1]["b.weight"] / 2)


def test_ema_weights_under_differing_wrappers(cli, tmp_path):
    first = saved(tmp_path / "a.pt", {"model": {"a.weight": torch.ones(2)}, "ema": {"a.weight": torch.zeros(2)}})
    second = saved(tmp_path / "b.pt", {"model": {"a.weight": torch.ones(2)}, "ema": {"module.a.weight": torch.ones(2)}})
    assert cli("average", first, second, "-o", tmp_path / "out.pt", "--ema", "--unwrap").code == 0
    assert safe_load(tmp_path / "out.pt")["a.weight"].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"z": torch.zeros(1, 3, dtype=torch.complex64)}, "shape_mismatch"), ({"extra": torch.ones(1)}, "key_mismatch"),
     ({"z": torch.arange(3)}, "dtype_mismatch"), ({"z": torch.ones(3).to_sparse()}, "cannot_average")],
)  # fmt: skip
def test_models_that_differ_are_refused(cli, tmp_path, change, cause):
    paths = write(tmp_path, [{**model(1), **change}, model(2)])
    found, message = refusal(cli("average", *paths, "-o", tmp_path / "out.pt", "--json"))
    assert found == cause and next(iter(change)) in message and not (tmp_path / "out.pt").exists()


def test_a_nan_is_refused_unless_its_checkpoint_has_no_weight(cli, tmp_path):
    paths = [tmp_path / "a.pt", tmp_path / "b.pt"]
    for path, value in zip(paths, (1.0, float("nan")), strict=True):
        torch.save({"fc.weight": torch.full((2, 2), value)}, path)
    assert cli("average", *paths, "-o", tmp_path / "c.pt", "--json").json["error"]["cause"] == "unsound"
    assert cli("average", *paths, "-o", tmp_path / "c.pt", "--weights", "1,0").code == 0


def test_no_input_is_replaced_or_trusted_past_its_crc(cli, tmp_path):
    models = [model(1), model(2)]
    paths = write(tmp_path, models)
    assert refusal(cli("average", *paths, "-o", paths[0], "--force", "--json"))[0] == "would_lose_source"
    flip_bit_in(paths[0], raw_bytes(models[0]["z"]))
    assert refusal(cli("average", *paths, "-o", tmp_path / "out.pt", "--json"))[0] == "crc_mismatch"


@pytest.mark.parametrize(
    "flags", [("--weights", "1"), ("--weights", "0,0"), ("--weights", "1,nan"), ("--last", "2"), ("--metric", "loss")]
)
def test_flags_that_do_not_fit(cli, tmp_path, flags):
    paths = [FIXTURES / f"torch/epochs/epoch_{number}.pt" for number in (1, 2)]
    assert refusal(cli("average", *paths, "-o", tmp_path / "out.pt", *flags, "--json"))[0] == "usage"


def test_the_last_of_a_trainer_run_make_a_model_folder(cli, tmp_path):
    run = FIXTURES / "hf/trainer"
    result = cli("average", run, "--last", "2", "-o", tmp_path / "out", "--json").json
    assert result["sources"] == [str(run / "checkpoint-12"), str(run / "checkpoint-18")]
    inputs = [load_file(f"{path}/model.safetensors") for path in result["sources"]]
    for name, tensor in ckpttool.open(tmp_path / "out").state_dict().items():
        assert torch.equal(tensor, mean([each[name] for each in inputs], (1, 1)).float())
    assert (tmp_path / "out/config.json").exists()


def test_a_series_named_by_a_pattern_is_ranked_by_a_file_of_scores(cli, tmp_path):
    (run := tmp_path / "run").mkdir()
    for step in (1, 2, 5):
        saved(run / f"model_{step}.pt", {"a.weight": torch.ones(2) * step})
    (scores := tmp_path / "scores.csv").write_text("step,val_loss\n1,0.1\n2,0.9\n5,0.2\n")
    flags = ("--best", "2", "--metric", "val_loss", "--pattern", "model_{step}.pt", "--metrics-file", scores)
    assert cli("average", run, *flags, "-o", tmp_path / "mean.pt").code == 0
    assert safe_load(tmp_path / "mean.pt")["a.weight"].tolist() == [3, 3]


def test_the_best_of_a_run_with_the_newest_ones_state(cli, tmp_path):
    for step, loss in enumerate([0.1, 0.9, 0.2, 0.8], start=1):
        saved(
            tmp_path / f"step_{step}.pt", {"model": {"a.weight": torch.ones(2) * step}, "step": step, "val_loss": loss}
        )
    command = ("average", tmp_path, "--best", "2", "--metric", "val_loss", "--include", "all")
    assert cli(*command, "-o", tmp_path / "out/mean.pt").code == 0
    loaded = safe_load(tmp_path / "out/mean.pt")
    assert (loaded["model"]["a.weight"].tolist(), loaded["step"]) == ([2, 2], 3)
    assert ckpttool.open(tmp_path / "out/mean.pt").metrics == {}
