"""`--fit-to`, refereed by a strict `load_state_dict` and by `from_pretrained`."""

import pytest
import torch
import transformers
from support import FIXTURES
from support.trees import safe_load, snapshot
from torch import nn

import ckpttool

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def llama(**changes):
    sizes = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes | {"num_attention_heads": 2, "tie_word_embeddings": False} | changes)
    return transformers.LlamaForCausalLM(config)


@pytest.fixture
def write(tmp_path):
    def saved(name, model):
        if "." in name:
            torch.save(model if isinstance(model, dict) else model.state_dict(), tmp_path / name)
        else:
            model.save_pretrained(tmp_path / name)
        return tmp_path / name

    return saved


@pytest.fixture
def fitted(tmp_path, write):
    """The state that the new model has after loading strictly, and what was done."""

    def fit(old, new, names=("old.pt", "ref.pt")):
        result = ckpttool.convert(write(names[0], old), tmp_path / "new.pt", fit_to=write(names[1], new), verify=True)
        new.load_state_dict(safe_load(result.path), strict=True)
        return new.state_dict(), {(change.action, change.name) for change in result.fitted}

    return fit


def test_each_kind_of_mending_is_done_and_listed(cli, tmp_path, write):
    old, new = llama().state_dict(), llama(vocab_size=15)
    broken = {f"net.{name}": tensor for name, tensor in old.items() if "layers.1.mlp.up" not in name}
    broken |= {"value_head.weight": torch.ones(1, 8), "net.model.norm.weight": torch.ones(4)}
    expected = old | {name: torch.cat((old[name], new.state_dict()[name][12:])) for name in (EMBEDDING, HEAD)}
    expected |= {name: new.state_dict()[name] for name in ("model.layers.1.mlp.up_proj.weight", "model.norm.weight")}
    outcome = cli("convert", write("old.pt", broken), tmp_path / "new", "--to", "hf", "--fit-to", write("ref", new))
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "new", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)
    assert cli("validate", tmp_path / "new", "--against", tmp_path / "ref").code == 0
    for line in (
        f"renamed   net.{EMBEDDING} -> {EMBEDDING}",
        "dropped   value_head.weight",
        "taken     model.layers.1.mlp.up_proj.weight from the reference: it was missing",
        "model.norm.weight from the reference: [4] -> [8]",
        f"resized   {HEAD} [12, 8] -> [15, 8]: 12 rows kept, 3 taken from the reference",
    ):
        assert line in outcome.out


def test_a_shrunk_head_keeps_its_first_rows_and_a_wider_layer_none(fitted):
    def network(inner, classes):
        return nn.Sequential(nn.Embedding(200, 8), nn.Linear(8, inner), nn.Linear(inner, 8), nn.Linear(8, classes))

    old = network(4, 5)
    state, changes = fitted(old, network(6, 3))
    assert torch.equal(state["3.weight"], old[3].weight[:3])
    assert torch.equal(state["3.bias"], old[3].bias[:3])
    assert {name for action, name in changes if action == "taken"} == {"1.weight", "1.bias", "2.weight"}


def test_fewer_key_heads_are_not_taken_for_a_shrunk_head(fitted):
    _, changes = fitted(llama(), llama(num_key_value_heads=1))
    assert {action for action, _ in changes} == {"taken"}


@pytest.mark.parametrize("names", [("old.pt", "ref.pt"), ("old", "ref.pt"), ("old.pt", "ref")])
def test_a_tied_head_follows_the_grown_embedding(fitted, names):
    old = llama(tie_word_embeddings=True)
    state, _ = fitted(old, llama(tie_word_embeddings=True, vocab_size=14), names)
    assert torch.equal(state[EMBEDDING][:12], old.state_dict()[EMBEDDING])


def test_a_head_that_the_source_ties_comes_from_its_embedding(fitted):
    old = llama(tie_word_embeddings=True)
    state, changes = fitted(old, llama(), ("old", "ref.pt"))
    assert torch.equal(state[HEAD], old.state_dict()[EMBEDDING])
    assert changes == {("tied", HEAD)}


def test_an_untied_head_does_not_overwrite_the_embedding(fitted):
    old = llama()
    state, changes = fitted(old, llama(tie_word_embeddings=True))
    assert torch.equal(state[EMBEDDING], old.state_dict()[EMBEDDING])
    assert changes == {("tied", HEAD)}


def test_a_model_without_a_head_drops_it(fitted):
    _, changes = fitted(llama(tie_word_embeddings=True), llama(tie_word_embeddings=True).model, ("old.pt", "ref"))
    assert ("dropped", HEAD) in changes


class Counting(nn.Linear):
    count = None

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def test_extra_state_is_the_sources_where_it_has_one(fitted):
    old, new = (
        nn.Sequential(Counting(9, 9), nn.Linear(2, 2), Counting(2, 2)),
        nn.Sequential(Counting(9, 9), Counting(2, 2)),
    )
    old[0].count, new[1].count = torch.tensor([7]), 3
    _, changes = fitted(old, new)
    assert (new[0].count.tolist(), new[1].count) == ([7], 3)
    assert {("taken", "1._extra_state"), ("dropped", "2._extra_state")} <= changes


def test_dtypes_are_kept_until_a_cast_is_asked_for(tmp_path, write):
    old, reference = write("old.pt", llama()), write("ref.pt", llama(vocab_size=13).bfloat16())
    result = ckpttool.convert(old, tmp_path / "a.pt", fit_to=reference)
    assert [note.code for note in result.notes] == ["other_dtype"]
    assert torch.equal(safe_load(result.path)[HEAD], torch.cat((safe_load(old)[HEAD], safe_load(reference)[HEAD][12:])))
    result = ckpttool.convert(old, tmp_path / "b.pt", fit_to=reference, transform=ckpttool.Transform(dtype="bf16"))
    assert ckpttool.validate(result.path, against=reference).ok


def test_refusals_write_nothing(cli, tmp_path, write):
    old, wider, grown = (
        write("old.pt", llama()),
        write("wide.pt", llama(hidden_size=16)),
        write("grown.pt", llama(vocab_size=13)),
    )
    with torch.device("meta"):
        empty = write("meta.pt", llama(vocab_size=13))
    before, out, quantized = snapshot(tmp_path), tmp_path / "new.pt", FIXTURES / "quantized/gptq_4bit"

    def cause(*arguments):
        return cli("convert", *arguments, "--force", "--json").json["error"]["cause"]

    assert cause(old, out, "--fit-to", wider) == "too_little_fits"
    assert cause(old, out, "--fit-to", empty) == "no_data"
    assert cause(old, out, "--fit-to", grown, "--include", "all") == "usage"
    assert cause(old, grown, "--fit-to", grown) == cause(grown, grown, "--fit-to", old) == "would_lose_source"
    assert cause(quantized / "data", out, "--fit-to", quantized / "original") == "cannot_fit"
    assert snapshot(tmp_path) == before


def test_a_small_part_is_carried_over_once_it_is_chosen(cli, tmp_path, write):
    flags = (write("old.pt", llama(num_hidden_layers=8)), tmp_path / "new.pt", "--fit-to", write("ref.pt", llama()))
    assert cli("convert", *flags).code == 2
    assert cli("convert", *flags, "--exclude", "*.layers.[2-7].*").code == 0
    llama().load_state_dict(safe_load(tmp_path / "new.pt"), strict=True)
