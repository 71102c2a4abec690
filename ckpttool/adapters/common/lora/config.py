"""How a merged model's config differs from its base's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckpttool.adapters.common.lora.adapter import LoraAdapter
from ckpttool.adapters.common.lora.merge import Merged

_HEAD_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}  # fmt: skip
_CLASS_ENDING = re.compile(r"(Model|LMHeadModel|For[A-Z]\w*)$")
_CLASSIFIER = re.compile(r"(classifier(\.out_proj)?|score|classification_head\.out_proj)\.weight")


def config_changes(adapter: LoraAdapter, merged: Merged, config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields to set."""
    changes: dict[str, Any] = {}
    if merged.untied:
        changes["tie_word_embeddings"] = False
    if merged.vocabulary is not None:
        changes["vocab_size"] = merged.vocabulary
    if changes and isinstance(inner := config.get("text_config"), Mapping):
        changes["text_config"] = {**inner, **changes}
        if "vocab_size" not in config:
            changes.pop("vocab_size", None)
    if (name := _class_name(adapter, config)) and [name] != config.get("architectures"):
        changes["architectures"] = [name]
    labels = next((t.shape[0] for name, t in adapter.saved.items() if _CLASSIFIER.fullmatch(name) and t.shape), None)
    if labels is not None and labels != len(config.get("id2label") or "01"):  # Without names, there are two.
        changes["id2label"] = {str(number): f"LABEL_{number}" for number in range(labels)}
        changes["label2id"] = {f"LABEL_{number}": number for number in range(labels)}
    return changes


def _class_name(adapter: LoraAdapter, config: Mapping[str, Any]) -> str | None:
    """An adapter that brings a head makes a model of another class."""
    classes, mapping = config.get("architectures"), adapter.config.get("auto_mapping")
    if not adapter.saved or not isinstance(classes, list) or not classes:
        return None
    if ending := _HEAD_CLASSES.get(str(adapter.config.get("task_type"))):
        return _CLASS_ENDING.sub("", str(classes[0])) + ending
    stated = str(mapping.get("base_model_class")) if isinstance(mapping, Mapping) else ""
    return stated if "For" in stated else None
