"""Where scores come from, and which checkpoint `best` picks by them."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES
from support.run_folders import loop, save

import ckpttool
from ckpttool.adapters.common.vocabulary import direction_of
from ckpttool.containers.text.settings import read_mapping


def scores(folder, metric="val_loss", **options):
    return [entry.metrics.get(metric) for entry in ckpttool.ls(folder, **options).checkpoints]


def best(folder, **options):
    return [pick.path.name for pick in ckpttool.best(folder, **options).checkpoints]


@pytest.mark.parametrize(
    "text",
    [
        "step,val_loss\n100,0.5\n150,0.1\n200,0.25\n",
        "\ufeffStep , val_loss\r\n100, 0.5\r\n\r\n200, 0.25\r\n",
        "Run 7, results\n\nglobal_step;val_loss;note\n100;0,5;a, b\n;;\n200;0,25;\n",
        'step,val_loss\n100,"0,5"\n200,"0,25"\n',
        "sep=;\nstep;val_loss\n100;5e-1\n200;25%\n",
        "iter\tval_loss\tloss\n100\t\t9\n100\t0.5\t\niter\tval_loss\tloss\n200\t0.25\t\n30",
        '{"step": 100, "val_loss": 0.5}\n\n{"step": 200, "metrics": {"val_loss": 0.25}}\n{"step": 3',
        '[{"step": 100, "val_loss": 0.5}, {"step": "200", "val_loss": "0.25"}]',
        '# scores\n{"step": 100, "val_loss": 0.5}\n{"step": 200, "val_loss": 0.25}\n',
        "step,val_loss\n-,[nats]\n100,0.5\n200,0.25\n",
        '{"step": [100, 200], "val_loss": [0.5, 0.25]}',
        '{"100": {"val_loss": 0.5}, "200": {"val_loss": 0.25}}',
        '{"log_history": [{"step": 100, "val_loss": 0.5}, {"step": 200, "val_loss": 0.25}]}',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_metrics_files_as_people_save_them(tmp_path, text, encoding):
    loop(tmp_path, [None, None, None])
    (tmp_path / "given").write_bytes((text if encoding == "utf-8" else text.lstrip("\ufeff")).encode(encoding))
    assert scores(tmp_path, metrics_file=tmp_path / "given") == [0.5, 0.25, None]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("step;val_loss\n100;1,234\n", "line 2 has 1,234"),
        ("step,val_loss\n100,0,5\n", "line 2 has 3 cells"),
        ("step,val_loss\n100,0.5\n200,0.4 dB\n", "line 3"),
        ("checkpoint,val_loss\nstep_100.pt,#DIV/0!\nstep_200.pt,0.4\n", "line 2"),
        ("time,val_loss\n100,0.5\n", "no step or epoch column"),
        ("100,0.5\n200,0.4\n", "no row of column names"),
    ],
)
def test_a_metrics_file_that_is_not_plain_says_why(tmp_path, cli, text, named):
    loop(tmp_path, [None])
    (tmp_path / "metrics.csv").write_text(text)
    refused = cli("best", tmp_path, "--metrics-file", tmp_path / "metrics.csv")
    assert (refused.code, named in refused.err) == (2, True)
    listed = cli("ls", tmp_path)
    assert (listed.code, named in listed.err) == (0, True)


def test_the_checkpoint_comes_before_the_log_and_the_log_before_the_name(tmp_path):
    save(tmp_path / "step=1-val_loss=0.90.pt", val_loss=0.1)
    save(tmp_path / "step=2-val_loss=0.90.pt")
    save(tmp_path / "step=3-val_loss=0.90.pt")
    (tmp_path / "metrics.csv").write_text("step,val_loss\n1,0.5\n2,0.5\n")
    assert scores(tmp_path) == [0.1, 0.5, 0.9]


def test_an_epochs_score_goes_to_none_of_several_saves_in_it(tmp_path):
    for step, epoch in [(10, 0), (20, 0), (30, 1)]:
        save(tmp_path / f"step_{step}.pt", epoch=epoch)
    (tmp_path / "summary.csv").write_text("epoch,val_loss\n0,0.5\n1,0.4\n")
    assert scores(tmp_path) == [None, None, 0.4]


def test_tensorboard_events(tmp_path):
    from tensorboardX import SummaryWriter

    loop(tmp_path, [None, None, None])
    with SummaryWriter(str(tmp_path / "logs")) as writer:
        for step, value in [(100, 0.5), (199, 0.125), (300, 0.25)]:
            writer.add_scalar("val/loss", value, step)
    (events,) = (tmp_path / "logs").iterdir()
    events.write_bytes(events.read_bytes() + b"\x20\x00\x00")
    assert scores(tmp_path, "val/loss") == [0.5, None, 0.25]


def test_lightnings_log_is_one_step_lower():
    assert scores(FIXTURES / "lightning/version_0", "val_acc")[:2] == pytest.approx([0.75, 0.7708333])


def test_yaml_tags_make_nothing(tmp_path):
    (tmp_path / "a.yaml").write_text("lr: 1e-3\nsize: !!python/tuple [1, 2]\nf: !!python/object/apply:os.getcwd []\n")
    assert read_mapping(tmp_path / "a.yaml") == {"lr": 0.001, "size": [1, 2], "f": []}


def test_nan_never_wins_and_the_earliest_wins_a_tie(tmp_path):
    loop(tmp_path, [math.nan, 0.2, 0.9, 0.2, 0.9, None])
    assert best(tmp_path, top=9) == ["step_200.pt", "step_400.pt", "step_300.pt", "step_500.pt"]
    assert best(tmp_path, metric="VAL_LOSS:max") == ["step_300.pt"]
    assert best(tmp_path, min_step=300) == ["step_400.pt"]


def test_the_recorded_direction_needs_no_note_and_an_inferred_one_gets_one(cli):
    recorded = cli("best", FIXTURES / "hf/trainer")
    assert (recorded.out, recorded.err) == (f"{FIXTURES / 'hf/trainer/checkpoint-12'}\n", "")
    assert "higher eval_accuracy" in cli("best", FIXTURES / "hf/trainer", "--metric", "eval_accuracy").err


@pytest.mark.parametrize(
    ("name", "mode"),
    {
        "val/WER": "min", "top1_error": "min", "error_top5": "min", "valPerplexity": "min", "eval_f1": "max",
        "mAP50": "max", "val_mIoU": "max", "BLEU-4": "max", "neg_loss": None, "metric": None, "glossary": None,
    }.items(),
)  # fmt: skip
def test_directions(name, mode):
    assert direction_of(name) == mode


def test_what_best_asks_for(tmp_path, cli):
    save(tmp_path / "step_1.pt", val_zorp=1.0)
    assert cli("best", tmp_path, "--json").json["error"]["cause"] == "mode_needed"
    assert "Did you mean val_zorp" in cli("best", tmp_path, "--metric", "val_zrop").err
    assert cli("best", tmp_path, "--mode", "max").code == 0
    assert cli("best", loop(tmp_path / "unscored", [None, None])).code == 1


def test_a_best_model_file_wins_where_nothing_has_a_score(tmp_path):
    save(tmp_path / "best_model_task_valid_f1.pth", 1)
    save(tmp_path / "best_model_task_valid_loss.pth", 2)
    assert best(tmp_path, metric="task/valid/f1") == ["best_model_task_valid_f1.pth"]
    assert best(tmp_path, metric="task/valid/recall") == []


def test_it_says_when_the_best_logged_step_has_no_checkpoint(tmp_path, cli):
    loop(tmp_path, [None, None])
    (tmp_path / "metrics.csv").write_text("step,val_loss\n100,0.5\n150,0.1\n200,0.25\n")
    assert "0.1 at step 150, has no checkpoint" in cli("best", tmp_path).err


def test_the_best_of_a_sweep(tmp_path, cli):
    loop(tmp_path / "a", [0.5, 0.4])
    loop(tmp_path / "b", [0.3, 0.6])
    (pick,) = cli("best", tmp_path, "--json").json["checkpoints"]
    assert pick == {
        "path": str(tmp_path / "b/step_100.pt"), "run": str(tmp_path / "b"), "step": 100, "epoch": None,
        "metric": "val_loss", "mode": "min", "value": 0.3,
    }  # fmt: skip


def test_a_dry_run_of_out_says_that_it_wrote_nothing(tmp_path, cli):
    run, out = loop(tmp_path / "run", [0.9, 0.4]), tmp_path / "best.pt"
    assert cli("best", run, "-o", out, "--dry-run", "--json").json["dry_run"] and not out.exists()
    assert not cli("best", run, "-o", out, "--json").json["dry_run"] and out.exists()


def test_out_extracts_the_winner_with_its_config(tmp_path, cli):
    run = FIXTURES / "lightning/version_0"
    done = cli("best", run, "--out", tmp_path / "m.safetensors", "--strip-prefix", "net.", "--json")
    assert done.json["outputs"] == [str(tmp_path / "m.safetensors"), str(tmp_path / "m.config.json")]
    expected = torch.load(run / "checkpoints/epoch=8-step=36-val_loss=0.45.ckpt")
    assert torch.equal(load_file(tmp_path / "m.safetensors")["0.weight"], expected["state_dict"]["net.0.weight"])
    assert json.loads((tmp_path / "m.config.json").read_text()) == json.loads(json.dumps(expected["hyper_parameters"]))
    assert cli("best", run, "--dtype", "float16").code == 2


def test_out_of_a_trainer_run_is_a_model_folder(tmp_path, cli):
    assert cli("best", FIXTURES / "hf/trainer", "-o", tmp_path / "release").code == 0
    assert ckpttool.open(tmp_path / "release").config["model_type"] == "bert"


def test_out_with_several_metrics_is_a_folder_and_is_refused_whole(tmp_path, cli):
    arguments = ["best", FIXTURES / "torch/epochs", "--metric", "val_loss", "--metric", "val_acc:max", "-o", tmp_path]
    (tmp_path / "best_model_val_acc.safetensors").touch()
    assert (cli(*arguments).code, len(list(tmp_path.iterdir()))) == (2, 1)
    assert cli(*arguments, "--force").code == 0
    for metric, epoch in (("val_loss", 7), ("val_acc", 10)):
        expected = torch.load(FIXTURES / f"torch/epochs/epoch_{epoch}.pt")["model"]["0.weight"]
        assert torch.equal(load_file(tmp_path / f"best_model_{metric}.safetensors")["0.weight"], expected)


@pytest.mark.parametrize(
    "text",
    [
        '// mine\n{"a": {"lr": 1e-3, /* was\n 0.1 */ "url": "http://x/#y,]",}, # last\n}',
        '```json\n{"a": {"lr": 0.001, "url": "http://x/#y,]"}}\n```\n',
        "a:\n\tlr:\u00a01e-3\n\turl: http://x/#y,]\n",
    ],
)
def test_settings_as_people_type_them(tmp_path, text):
    (tmp_path / "settings").write_text(text, encoding="utf-8")
    assert read_mapping(tmp_path / "settings") == {"a": {"lr": 0.001, "url": "http://x/#y,]"}}


def test_tabs_among_spaces_are_refused_by_their_line(tmp_path):
    (tmp_path / "a.yaml").write_text("a:\n  b:\n\tc: 1\n")
    with pytest.raises(ckpttool.UnreadableError, match=r"line 3, column 1: found character '\\t'"):
        read_mapping(tmp_path / "a.yaml")


def test_a_trackers_subfolder_is_read_if_it_is_the_only_one(tmp_path):
    from tensorboardX import SummaryWriter

    loop(tmp_path, [None, None])
    for project, wanted in (("mine", [0.5, None]), ("other", [None, None])):
        with SummaryWriter(str(tmp_path / project)) as writer:
            writer.add_scalar("val_loss", 0.5, 100)
        assert scores(tmp_path) == wanted
    assert scores(tmp_path, metrics_file=next((tmp_path / "mine").iterdir())) == [0.5, None]


@pytest.mark.parametrize(
    ("text", "metric"),
    [
        ("step,split,loss\n100,val,0.2\n100,train,0.4\n200,val,0.3\n200,train,0.1\n", "val/loss"),
        ("step,metric,value\n100,loss,0.2\n100,acc,0.9\n200,loss,0.3\n200,acc,0.8\n", "loss/value"),
        ("step,split,loss\n100,val,0.2\n200,val,0.3\n", "loss"),
    ],
)
def test_rows_of_one_step_that_are_of_different_things(tmp_path, text, metric):
    (loop(tmp_path, [None, None]) / "metrics.csv").write_text(text)
    assert scores(tmp_path, metric) == [0.2, 0.3]
    assert best(tmp_path) == ["step_100.pt"]


def test_a_metrics_file_is_of_one_run(tmp_path, cli):
    for name in "ab":
        loop(tmp_path / name, [0.1, 0.2, 0.3])
    (table := tmp_path / "a/scores.csv").write_text("step,val_loss\n100,0.5\n200,0.25\n")
    refused = cli("prune", tmp_path, "--recursive", "--keep-best", 1, "--metrics-file", table, "--yes", "--json")
    assert (refused.code, refused.json["error"]["cause"]) == (2, "several_runs")
    assert best(tmp_path / "a", metrics_file=table) == ["step_200.pt"]


@pytest.mark.parametrize(("row", "is_used"), [("step,acc\n100,1", True), ("epoch,acc\n100,1", False)])
def test_a_metrics_file_that_scores_nothing_says_so(tmp_path, row, is_used):
    (table := loop(tmp_path, [0.1, 0.2]) / "scores.csv").write_text(row + "\n")
    notes = ckpttool.best(tmp_path, metrics_file=table).notes
    assert any("is not used: it goes by epoch" in note for note in notes) != is_used
