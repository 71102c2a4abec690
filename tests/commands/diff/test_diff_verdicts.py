"""Which tensors are paired, and what verdict follows."""

import datetime
import functools

import pytest
import safetensors.torch
import torch
from support import flip_bit_in, raw_bytes

from ckpttool import CheckpointError, Renaming, Resources, Selection, average, convert, inspect, validate
from ckpttool.ops.diff import diff

EVERYTHING = Selection(include="all")


def statuses(result):
    return {entry.name: entry.status for entry in result.tensors}


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def cause_of(call):
    with pytest.raises(CheckpointError) as caught:
        call()
    return caught.value.cause


def test_the_same_weights_in_two_formats(save, model):
    result = diff(save({"model": model, "step": 3}), save(model, ".safetensors"))
    assert (result.verdict, result.ok, result.summary) == ("identical", True, "same weights")
    assert result.compared == result.elements == (284, 284)


@pytest.mark.parametrize(
    ("allow", "ok"), [((), False), (["rename"], False), ("cast", False), (["rename", "cast"], True)]
)
def test_wrapped_and_cast(compare, model, allow, ok):
    result = compare(prefixed("module.", model), {k: v.bfloat16() for k, v in model.items()}, allow=allow)
    assert (result.verdict, result.ok) == ("equivalent", ok)
    assert result.summary == "same weights after removing `module.` and casting to bfloat16"
    assert (result.tensors[-1].name, result.tensors[-1].name_b) == ("module.head.weight", "head.weight")


def test_the_cast_is_named_by_its_target(compare, model):
    assert compare({k: v.half() for k, v in model.items()}, model).summary == "same weights after casting to float16"


def test_a_cast_that_overflows_is_called_out(compare):
    weight = torch.tensor([1e6, 1.0])
    assert compare({"w": weight}, {"w": weight.half()}).summary.endswith("new Inf in w")


def test_tolerances_cover_a_cast_but_not_a_name(compare, model):
    halved = {name: tensor.half() for name, tensor in model.items()}
    assert compare(model, halved, atol=0.01).verdict == "close"
    assert compare(model, halved, atol=1e-9).verdict == "equivalent"
    result = compare(model, prefixed("module.", halved), atol=0.01)
    assert (result.verdict, result.needs) == ("equivalent", ("rename",))


def test_wrappers_stacked_and_in_mid_name(compare, model):
    wrapped = {f"module._orig_mod.{k.replace('.mlp', '._checkpoint_wrapped_module.mlp')}": v for k, v in model.items()}
    assert set(statuses(compare(wrapped, prefixed("_orig_mod.", model))).values()) == {"renamed"}


def test_a_layer_that_is_really_called_module(compare):
    weights = {"weight": torch.ones(2), "module.weight": torch.zeros(2)}
    assert compare(prefixed("module.", weights), weights, allow=["rename"]).ok


def test_a_model_held_as_an_attribute(compare, model):
    tuned = prefixed("backbone.", {k: v + 1 for k, v in model.items()}) | {"fc.weight": torch.ones(3, 3)}
    assert compare(model, tuned).summary.endswith("added: fc; matched after removing `backbone.`")
    assert compare(prefixed("net.", model), model).verdict == "equivalent"


def test_one_of_two_models_is_never_chosen(compare, model):
    both = prefixed("teacher.", model) | prefixed("student.", model)
    result = compare(both, {name: tensor + 1 for name, tensor in model.items()})
    assert set(statuses(result).values()) == {"added", "removed"}


def test_leftovers_with_equal_values_are_renamed(compare, model):
    other = {name.replace("head", "classifier"): tensor for name, tensor in model.items()}
    result = compare(model, other)
    assert (result.tensors[-1].status, result.tensors[-1].name_b) == ("renamed", "classifier.weight")
    assert (result.verdict, result.needs) == ("different", ("rename",))
    assert compare(model, other, quick=True).verdict == "different"
    assert compare(model, other, allow=["rename"]).verdict == "equivalent"
    assert compare(model, other, renaming=Renaming(rename=[("^head", "classifier")])).verdict == "identical"


def test_equal_leftovers_pair_by_the_ends_of_their_names(compare):
    a, b = ({name: torch.zeros(2) for name in names} for names in (["x.q.bias", "x.k.bias"], ["y.k.bias", "y.q.bias"]))
    assert [entry.name_b for entry in compare(a, b).tensors] == ["y.q.bias", "y.k.bias"]


def test_swapped_tensors_are_changed(compare):
    x, y = torch.zeros(2), torch.ones(2)
    assert set(statuses(compare({"q": x, "k": y}, {"q": y, "k": x}, allow=["rename"])).values()) == {"changed"}


def test_the_summary_names_modules(compare, model):
    tuned = {k: v * 1.04 if any(f".{n}." in k for n in (3, 4, 5)) else v for k, v in model.items()}
    heads = {f"vocab_{name}.weight": torch.ones(3) for name in ("transform", "norm", "projector")}
    del model["head.weight"], tuned["head.weight"]
    result = compare(model | heads, tuned | {"classifier.weight": torch.ones(2), "classifier.bias": torch.ones(1)})
    assert result.summary == (
        "unchanged: embeddings, layers 0-2; changed: layers 3-5 (4%); removed: vocab_*; added: classifier"
    )


def test_the_summary_keeps_two_stacks_of_layers_apart(compare):
    a = {f"model.{part}.layers.{n}.weight": torch.ones(2) for part in ("encoder", "decoder") for n in range(2)}
    b = {name: tensor * 2 if "decoder" in name else tensor for name, tensor in a.items()}
    assert compare(a, b).summary == "unchanged: encoder.layers.{0..1}; changed: decoder.layers.{0..1} (100%)"


def test_a_grown_embedding_is_compared_in_its_common_rows(compare):
    old = torch.arange(12.0).reshape(4, 3)
    grown = torch.cat([old, torch.ones(2, 3)])
    for result in (compare({"e": old}, {"e": grown}), compare({"e": grown}, {"e": old})):
        (entry,) = result.tensors
        assert (result.verdict, entry.status, entry.compared, entry.changed) == ("different", "reshaped", 12, 0)
    grown[3, 2] += 5
    assert compare({"e": old}, {"e": grown}).tensors[0].max_abs == 5
    assert compare({"e": old}, {"e": old.reshape(3, 4)}).tensors[0].changed is None


@pytest.fixture(params=["forwards", "backwards"])
def either_way(request):
    return lambda a, b: diff(a, b) if request.param == "forwards" else diff(b, a)


class TestTies:
    embedding = torch.arange(12.0).reshape(4, 3)

    def weights(self, head):
        return {"model.embed_tokens.weight": self.embedding} | ({} if head is None else {"lm_head.weight": head})

    def test_a_name_that_one_format_leaves_out(self, save, either_way):
        result = either_way(save(self.weights(self.embedding)), save(self.weights(None), ".safetensors"))
        assert (result.verdict, result.compared, result.elements) == ("identical", (12, 12), (12, 12))
        assert "leaves out lm_head.weight" in result.notes[0]

    def test_it_changes_with_its_twin(self, save, either_way):
        result = either_way(save(self.weights(self.embedding)), save({"model.embed_tokens.weight": self.embedding + 1}))
        assert set(statuses(result).values()) == {"changed"}

    def test_a_head_that_came_untied(self, save, either_way):
        result = either_way(save(self.weights(self.embedding)), save(self.weights(self.embedding + 1)))
        assert statuses(result) == {"model.embed_tokens.weight": "same", "lm_head.weight": "changed"}

    @pytest.mark.parametrize(
        ("config", "offset", "verdict"),
        [
            ({"model_type": "llama"}, 0, "identical"),
            ({"tie_word_embeddings": True}, 0, "identical"),
            ({"tie_word_embeddings": True}, 1, "different"),
            ({"model_type": "llama", "tie_word_embeddings": False}, 0, "different"),
            (None, 0, "different"),
        ],
    )
    def test_a_copy_is_a_tie_only_if_the_config_says_so(self, save, either_way, config, offset, verdict):
        full = save(self.weights(self.embedding + offset), ".safetensors")
        assert either_way(full, save(self.weights(None), ".safetensors", config=config)).verdict == verdict

    def test_save_model_records_what_it_dropped(self, save, either_way, tmp_path):
        module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        module[1].weight = module[0].weight
        safetensors.torch.save_model(module, tmp_path / "shared.safetensors")
        copies = save({name: tensor.clone() for name, tensor in module.state_dict().items()}, ".safetensors")
        assert either_way(copies, tmp_path / "shared.safetensors").verdict == "identical"

    def test_a_missing_bias_that_equals_another_is_missing(self, save, either_way):
        both = {"head.bias": torch.zeros(3), "out.bias": torch.zeros(3)}
        one = save({"head.bias": torch.zeros(3)}, config={"model_type": "bert"})
        assert either_way(save(both), one).verdict == "different"

    def test_fewer_uses_of_a_shared_layer(self, save, either_way):
        deep, shallow = (save({f"layers.{n}.weight": self.embedding for n in range(depth)}) for depth in (4, 2))
        assert either_way(deep, shallow).verdict == "different"


class TestWhatWasNotCompared:
    meta = torch.empty(3, device="meta")

    def test_tensors_without_data_are_never_identical(self, compare, model):
        both = model | {"extra.weight": self.meta}
        assert cause_of(lambda: compare(both, both)) == "no_data"
        assert cause_of(lambda: compare(both, both, quick=True)) == "no_data"
        assert compare(both, both, selection=Selection(exclude=["extra.*"])).verdict == "identical"

    def test_other_differences_still_decide(self, compare, model):
        both = model | {"extra.weight": self.meta}
        result = compare(both, both | {"head.weight": torch.ones(2, 4)})
        assert (result.verdict, statuses(result)["extra.weight"]) == ("different", "unchecked")

    def test_values_beside_none(self, compare):
        assert compare({"w": self.meta}, {"w": torch.ones(3)}).verdict == "different"

    def test_nothing_selected(self, compare, model):
        assert cause_of(lambda: compare(model, model, selection=Selection(exclude=["*"]))) == "no_tensors"
        assert cause_of(lambda: compare(model, model, selection=Selection(include=["optimizer"]))) == "no_tensors"
        assert cause_of(lambda: compare(model, model, selection=Selection(select=["head.*", "typo"]))) == "no_match"

    @pytest.mark.parametrize("quick", [False, True])
    def test_damage_is_not_a_difference(self, save, model, quick):
        damaged = save(model)
        flip_bit_in(damaged, raw_bytes(model["head.weight"]))
        assert cause_of(lambda: diff(save(model), damaged, quick=quick)) == "crc_mismatch"
        assert cause_of(lambda: diff(damaged, damaged, quick=quick)) == "crc_mismatch"


class TestSelection:
    def test_a_glob_that_fits_one_side_applies_to_both(self, compare, model):
        wrapped = prefixed("module.", model)
        result = compare(wrapped, model, selection=Selection(select=["head.*"]))
        assert (statuses(result), result.compared, result.elements) == (
            {"module.head.weight": "renamed"}, (8, 8), (284, 284)
        )  # fmt: skip
        assert result.summary == "same values in the 1 tensor selected after removing `module.`"
        changed = model | {"head.weight": torch.ones(2, 4)}
        assert compare(wrapped, changed, selection=Selection(exclude=["head.*"])).verdict == "equivalent"

    def test_ema_against_its_export(self, compare, model):
        ema = {name: tensor / 2 for name, tensor in model.items()}
        assert compare({"model": model, "ema": ema}, ema, selection=Selection(ema=True)).verdict == "identical"
        assert cause_of(lambda: compare(model, model, selection=Selection(ema=True))) == "no_ema"

    def test_a_part_against_its_export(self, compare, model):
        gan = {"generator": model, "discriminator": {"fc.weight": torch.ones(2, 2), "fc.bias": torch.ones(2)}}
        assert compare(gan, model, selection=Selection(part="generator")).verdict == "identical"
        assert cause_of(lambda: compare(gan, model, selection=Selection(part="typo"))) == "no_such_part"
        assert "--part" in compare(gan, model).notes[0]

    def test_renaming_that_collides(self, compare, model):
        assert cause_of(lambda: compare(model, model, renaming=Renaming(rename=[(r"\d", "0")]))) == "name_collision"


class TestOtherFields:
    def saved(self, model, lr=0.1, **fields):
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(2))], lr=lr).state_dict()
        return {"model": model, "optimizer": optimizer, "step": 1, "loss": torch.nan, "config": {"n": 2}} | fields

    @pytest.mark.parametrize(
        ("change", "section", "key"),
        [({"step": 2}, "progress", "step"), ({"loss": 0.5}, "metrics", "loss"), ({"config": {"n": 3}}, "config", "n")],
    )
    def test_they_decide_only_under_include_all(self, compare, model, change, section, key):
        a, b = self.saved(model), self.saved(model, **change)
        for selection, verdict in ((Selection(), "identical"), (EVERYTHING, "different")):
            result = compare(a, b, selection=selection)
            assert (result.verdict, [(f.section, f.key) for f in result.fields]) == (verdict, [(section, key)])

    def test_include_all_covers_the_learning_rate(self, compare, model):
        assert compare(self.saved(model), self.saved(model), selection=EVERYTHING).verdict == "identical"
        (field,) = compare(self.saved(model), self.saved(model, lr=0.2), selection=EVERYTHING).fields
        assert (field.key, field.a, field.b) == ("optimizer.param_groups.0.lr", 0.1, 0.2)

    def test_a_copy_under_another_name_is_the_same(self, save, model, tmp_path):
        named = save(model).rename(tmp_path / "step_100.pt")
        assert diff(named, save(model), selection=EVERYTHING).verdict == "identical"


class TestQuick:
    def test_it_stops_reading(self, save):
        a = {f"layers.{n}.weight": torch.zeros(2) for n in range(3000)}
        seen = []
        resources = Resources(jobs=1, progress=lambda label, done, total: seen.append(done / total))
        b = a | {"layers.1.weight": torch.ones(2)}
        result = diff(save(a, ".safetensors"), save(b, ".safetensors"), quick=True, resources=resources)
        assert (result.verdict, result.complete) == ("different", False)
        assert statuses(result) == {"layers.0.weight": "same", "layers.1.weight": "changed"}
        assert result.tensors[1].rel_l2 is None
        assert max(seen) < 1

    def test_a_missing_tensor_needs_no_values(self, compare, model):
        result = compare(model | {"extra.weight": torch.ones(5)}, model, quick=True)
        assert (result.summary, result.compared) == ("stopped at the first difference: extra.weight is removed", (0, 0))

    def test_it_reads_everything_before_it_passes(self, compare, model):
        cast = {name: tensor.half() for name, tensor in model.items()}
        result = compare(model, cast, quick=True, allow=["cast"])
        assert result.ok and result.complete
        cast["head.weight"][-1, -1] += 1
        assert not compare(model, cast, quick=True, allow=["cast"]).ok


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"seed 1", b"seed 2"),
        (bytes(100_000), bytes(99_999) + b"1"),
        (1 << 2000, (1 << 2000) + 1),
        (datetime.date(2026, 1, 1), datetime.date(2026, 1, 2)),
        (range(3), range(4)),
        ("<tensor a>", "<tensor b>"),
    ],
    ids=["bytes", "long bytes", "long integer", "date", "range", "text"],
)
def test_a_change_in_a_value_with_no_plain_form_is_a_difference(compare, model, before, after):

    assert compare({"model": model, "extra": before}, {"model": model, "extra": before}, selection=EVERYTHING).ok
    result = compare({"model": model, "extra": before}, {"model": model, "extra": after}, selection=EVERYTHING)
    assert (result.verdict, [field.key for field in result.fields]) == ("different", ["extra"])


def test_a_state_too_deep_to_compare_is_not_called_the_same(compare, model):
    states = [{"model": model, "extra": functools.reduce(lambda inner, _: [inner], range(50), n)} for n in (1, 2)]
    with pytest.raises(CheckpointError, match="too deep to compare"):
        compare(*states, selection=EVERYTHING)


def test_the_state_is_compared_with_that_of_a_conversion(save, model, tmp_path):
    first, second = (save({"model": model, "scaler": {"scale": scale}}) for scale in (1.0, 2.0))
    copy = convert(first, tmp_path / "whole.safetensors", selection=EVERYTHING).path
    assert diff(first, copy, selection=EVERYTHING).ok
    result = diff(second, copy, selection=EVERYTHING)
    assert (result.verdict, [field.key for field in result.fields]) == ("different", ["scaler.scale"])
    assert "only tensors are compared" in diff(first, second, selection=Selection(include=["model", "other"])).notes[0]


def test_an_object_of_another_class_is_a_difference_and_its_plain_form_is_not(save, model, tmp_path):
    first, second = (save({"model": model, "act": [[layer()]]}) for layer in (torch.nn.Tanh, torch.nn.Sigmoid))
    assert diff(first, second, selection=EVERYTHING).verdict == "different"
    assert diff(first, convert(first, tmp_path / "plain.pt", selection=EVERYTHING).path, selection=EVERYTHING).ok


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", [torch.nn.Linear, torch.nn.LSTM])
@pytest.mark.parametrize("as_module", [False, True])
def test_the_packed_weights_of_quantized_layers_count(save, tmp_path, layer, as_module):
    def quantized(width):
        model = torch.nn.Sequential(layer(width, 3), torch.nn.LayerNorm(3))
        model = torch.ao.quantization.quantize_dynamic(model, {layer})
        return model if as_module else model.state_dict()

    weights = quantized(4)
    first, same, second, wider = save(weights), save({"model": weights}), save(quantized(4)), save(quantized(5))
    assert diff(first, same).verdict == "identical"
    assert diff(first, second).verdict == "different"
    fingerprint = inspect(first, hash=True).fingerprint
    assert [validate(each, fingerprint=fingerprint).ok for each in (same, second)] == [True, False]
    assert [validate(each, against=first).ok for each in (second, wider)] == [True, False]
    assert cause_of(lambda: average([first, second], tmp_path / "mean.pt")) == "cannot_average"
