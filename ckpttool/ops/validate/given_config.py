"""Whether a checkpoint can be resumed under another config."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import UnreadableError
from ckpttool.model.phrases import plural, some
from ckpttool.model.plain_values import to_plain
from ckpttool.model.resources import Resources
from ckpttool.ops.opening import load_checkpoint
from ckpttool.ops.validate.results import Check, ConfigField, Outcomes, Verdict
from ckpttool.ops.validate.settings import ALIASES, TEXT_WORDS, Side, meaning_of, part_words, spelled
from ckpttool.storage.files import PathLike, as_path

# The settings that shape a model, in the order to show them.
_SHAPING = (
    *ALIASES, "model_type", "tie_word_embeddings", "type_vocab_size", "embedding_size", "depths", "hidden_sizes",
    "mlp_ratio", "patch_size", "num_channels", "in_channels", "out_channels", "block_out_channels", "layers_per_block",
    "attention_head_dim", "cross_attention_dim", "attention_bias", "mlp_bias", "qkv_bias", "multi_query",
    "n_shared_experts", "kv_lora_rank", "q_lora_rank", "num_mel_bins", "state_size", "peft_type", "target_modules",
)  # fmt: skip
_RECORD_KEEPING = frozenset({"transformers_version", "peft_version", "id2label", "label2id"})
_POSITIONS = re.compile(r"pos\w*emb|embed_pos|wpe")
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_REFERENCE = re.compile(r"\$\{([\w.-]+)\}")


class _Setting(NamedTuple):
    key: str  # As the config spells it, with its sections.
    part: tuple[frozenset[str], ...]  # Its sections, without those such as `model_args` that name no part.
    name: str  # Its usual name.
    side: Side
    value: Any

    @property
    def leaf(self) -> str:
        return spelled(self.key.rpartition(".")[2])


_Pair = tuple[_Setting | None, _Setting | None]


def read_given_config(source: PathLike | Checkpoint | Mapping[str, Any], resources: Resources) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return dict(to_plain(dict(source)))
    if not isinstance(source, Checkpoint):
        path = as_path(source)
        if path.suffix.lower() in (".json", ".yaml", ".yml", ".toml") and ".index." not in path.name:
            return _read_settings(path)
        try:
            source = load_checkpoint(path, resources)
        except UnreadableError as error:
            file = path / "config.json" if path.is_dir() else path
            if not file.is_file() or (file == path and error.cause != "not_a_checkpoint"):
                raise
            return _read_settings(file)
    if not source.config:
        source.require_whole()
        raise UnreadableError(source.path, "no_config", "it holds no config", "Give a JSON, YAML or TOML file")
    return source.config


def _read_settings(path: Path) -> Mapping[str, Any]:
    from ckpttool.containers.text.settings import read_mapping

    return dict(to_plain(read_mapping(path)))  # YAML's aliases can form cycles, which this cuts.


def check_given_config(checkpoint: Checkpoint, given: Mapping[str, Any], required: Sequence[str]) -> Check:
    outcomes = Outcomes(checkpoint.path, "config")
    if not checkpoint.config:
        return outcomes.failed("no_comparable_field", "no config was saved with it, so there is nothing to compare")
    # Rotary positions have no weights, so their number can be changed freely.
    has_positions = any(_POSITIONS.search(name) for name in checkpoint.by_role("model"))
    shaping = [name for name in _SHAPING if has_positions or name != "max_position_embeddings"]
    ranked: list[tuple[int, ConfigField]] = []
    unmet = dict.fromkeys(required)
    for pair in _pairs(list(_settings(checkpoint.config)), list(_settings(given))):
        settings = [setting for setting in pair if setting]
        demands = [key for key in required if any(_is_named(setting, key) for setting in settings)]
        saved, new = (setting.value if setting else None for setting in pair)
        field = ConfigField(settings[0].key, saved, new, _field_verdict(settings, bool(demands), shaping))
        if field.verdict != "not_compared":
            unmet = {key: None for key in unmet if key not in demands}
        ranked += _ranked(field, settings, bool(demands), shaping)
    fields = tuple(field for _, field in sorted(ranked, key=lambda entry: entry[0]))
    return replace(_verdict(outcomes, fields, list(unmet)), fields=fields)


def _field_verdict(settings: Sequence[_Setting], is_required: bool, shaping: Sequence[str]) -> Verdict:
    name, values = settings[0].name, [setting.value for setting in settings]
    if len(settings) == 1 or (not is_required and None in values):  # Null stands for a default that is unknown.
        return "not_compared"
    return "same" if _same(name, *values) else "differs" if is_required or name in shaping else "note"


def _ranked(
    field: ConfigField, settings: Sequence[_Setting], is_required: bool, shaping: Sequence[str]
) -> list[tuple[int, ConfigField]]:
    """The field with its place in the list, if it is worth showing."""
    name = settings[0].name
    if name in shaping and (is_required or (field.saved, field.given) != (None, None)):
        return [(shaping.index(name), field)]
    if is_required:
        return [(len(shaping), field)]
    is_of_interest = name not in shaping and name not in _RECORD_KEEPING and name[:1] != "_"
    if is_of_interest and len(settings) == 2 and not _same(name, field.saved, field.given):
        return [(len(shaping) + 1, replace(field, verdict="note"))]
    return []


def _verdict(outcomes: Outcomes, fields: Sequence[ConfigField], unmet: Sequence[str]) -> Check:
    differing = [f"{f.key} was saved as {f.saved} and is given as {f.given}" for f in fields if f.verdict == "differs"]
    if differing:
        return outcomes.failed("config_mismatch", f"cannot be resumed under this config: {some(differing)}")
    if unmet:
        return outcomes.failed("config_mismatch", f"--require {some(unmet)}: not set in both configs")
    same = sum(field.verdict == "same" for field in fields)
    if not same:
        message = "the two configs share no field that shapes a model. Name the ones that matter with --require."
        return outcomes.failed("no_comparable_field", message)
    alone = sum(field.verdict == "not_compared" for field in fields)
    return outcomes.passed(
        f"the configs agree on {plural(same, 'field')}" + (f"; {alone} in only one" if alone else "")
    )


def _settings(config: Mapping[str, Any], sections: tuple[str, ...] = (), root: Any = None) -> Iterator[_Setting]:
    root = config if root is None else root
    part = tuple(words for section in sections if (words := part_words(section)))
    for key, value in config.items():
        if key == "id2label" and isinstance(value, Mapping) and "num_labels" not in config:
            key, value = "num_labels", len(value)
        if isinstance(value, Mapping) and key not in _RECORD_KEEPING:
            yield from _settings(value, (*sections, str(key)), root)
        else:
            name, side = meaning_of(key, config) or (spelled(key), None)
            yield _Setting(".".join((*sections, str(key))), part, name, side, _resolved(value, root))


def _resolved(value: Any, root: Any) -> Any:
    """Follow a Hydra reference such as `${model.width}`. One that leads nowhere stays text, and so differs."""
    for _ in range(8):
        if not isinstance(value, str) or not (match := _REFERENCE.fullmatch(value)):
            break
        target = root
        for key in match[1].split("."):
            target = target.get(key, value) if isinstance(target, Mapping) else value
        value = target
    return value


def _pairs(saved: list[_Setting], given: list[_Setting]) -> Iterator[_Pair]:
    """Each given setting with the saved one that it stands for, and then the saved ones that are left."""
    saved_by_name, given_by_name = _by_name(saved), _by_name(given)
    used: set[str] = set()
    for setting in given:
        partner = _partner(setting, saved_by_name.get(setting.name, []), given_by_name[setting.name])
        used.add(partner.key if partner else "")
        yield partner, setting
    yield from ((setting, None) for setting in saved if setting.key not in used)


def _by_name(settings: list[_Setting]) -> dict[str, list[_Setting]]:
    grouped: dict[str, list[_Setting]] = {}
    for setting in settings:
        grouped.setdefault(setting.name, []).append(setting)
    return grouped


def _partner(given: _Setting, candidates: list[_Setting], siblings: list[_Setting]) -> _Setting | None:
    """The same key; else an alias in the same part; else the one reading that is left when the layouts differ."""
    taken = {each.leaf for each in siblings if each.part == given.part}

    def best(among: list[_Setting]) -> _Setting | None:
        if spelt_alike := [each for each in among if each.leaf == given.leaf]:
            return min(spelt_alike, key=lambda each: each.key != given.key)
        # A bare word in a section of its own, such as `data.width`, is seldom a size of the model.
        aliases = [
            e for e in among if e.leaf not in taken and (e.part == given.part or ("_" in e.leaf and "_" in given.leaf))
        ]
        # transformers takes a size that names no side for the encoder's.
        return next((each for each in aliases if (each.side or "encoder") == (given.side or "encoder")), None)

    if found := best([each for each in candidates if each.part == given.part]):
        return found
    saved_part, given_part = _main_part(candidates), _main_part(siblings)
    if given.part == given_part and saved_part is not None and () in (saved_part, given_part):
        return best([each for each in candidates if each.part == saved_part])
    return None


def _main_part(settings: list[_Setting]) -> tuple[frozenset[str], ...] | None:
    """The part that a flat config would be about: the top, the text model, or the only one that has this setting."""
    parts = list(dict.fromkeys(setting.part for setting in settings))
    text = [part for part in parts if part and part[-1] <= TEXT_WORDS]
    return () if () in parts else next((among[0] for among in (text, parts) if len(among) == 1), None)


def _is_named(setting: _Setting, key: str) -> bool:
    """By its own name, an alias, its dotted path, or a section that holds it."""
    meaning = meaning_of(key)
    return f".{spelled(key)}." in f".{spelled(setting.key)}." or meaning == (setting.name, setting.side)


def _same(name: str, saved: Any, given: Any) -> bool:
    saved, given = _comparable(saved), _comparable(given)
    if name == "target_modules" and isinstance(saved, list) and isinstance(given, list):  # PEFT writes out a set.
        return sorted(map(str, saved)) == sorted(map(str, given))
    return bool(saved == given or (saved != saved and given != given))


def _comparable(value: Any) -> Any:
    """Command lines and hand-written files hold numbers as text."""
    if isinstance(value, (list, tuple)):
        return [_comparable(each) for each in value]
    if isinstance(value, str) and _NUMBER.fullmatch(text := value.strip()) and len(text) < 100:
        return int(text.replace("_", "")) if text.replace("_", "").isdigit() else float(text.replace("_", ""))
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value
