"""Warning of what another model's config changes. The weights load under either, and then compute something else."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool.adapters.common.quantized.settings import without_settings
from ckpttool.containers.text.files import read_json_object
from ckpttool.model.notes import Note
from ckpttool.writers.bundle import Bundle
from ckpttool.writers.hf_side_files import Sides, config_in, source_folder

_BOOKKEEPING = frozenset({"transformers_version", "_diffusers_version", "_name_or_path", "transformers_weights"})
_DTYPE_KEYS = frozenset({"dtype", "torch_dtype"})
_MODEL_KEYS = frozenset({"model_type", "peft_type", "_diffusers_version"})
_LONGEST_VALUE = 60


def replaced_fields(bundle: Bundle, sides: Sides, component: str) -> list[Note]:
    """A warning for each field in which the config that is written differs from the source's own."""
    own, new = _own_config(bundle, component), sides.config
    if bundle.dequantized:
        own = without_settings(own)
    if not own.keys() & _MODEL_KEYS:  # A script's settings say something only where they use the model's words.
        shared = own.keys() & new.keys()
        own, new = ({key: value for key, value in each.items() if key in shared} for each in (own, new))
    ignored = _BOOKKEEPING | _DTYPE_KEYS if bundle.cast_to else _BOOKKEEPING
    return [
        Note("config_replaced", f"warning: the config changes {component}{key} from {_text(old)} to {_text(now)}")
        for key, old, now in _changes(own, new, ignored)
    ]


def _own_config(bundle: Bundle, component: str) -> Mapping[str, Any]:
    if not component and bundle.facts.get("config"):
        return dict(bundle.facts["config"])
    folder = source_folder(bundle)
    file = folder and config_in(folder / component)
    return read_json_object(file) if file else {}


def _changes(old: Mapping[Any, Any], new: Mapping[Any, Any], ignored: frozenset[str]) -> Iterator[tuple[str, Any, Any]]:
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if key in ignored:
            continue
        # A table of a thousand labels is one field.
        if isinstance(before, Mapping) and isinstance(after, Mapping) and key not in ("id2label", "label2id"):
            yield from ((f"{key}.{inner}", was, now) for inner, was, now in _changes(before, after, ignored))
        elif _as_json(before) != _as_json(after):
            yield str(key), before, after


def _as_json(value: Any) -> Any:
    """A pickled config has tuples and integer keys where its JSON has lists and text."""
    return json.loads(json.dumps(value, default=str, skipkeys=True), parse_constant=str)


def _text(value: Any) -> str:
    text = "nothing" if value is None else json.dumps(_as_json(value), ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
