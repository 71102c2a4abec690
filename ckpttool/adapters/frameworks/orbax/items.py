"""A checkpoint folder: one tree, or a subfolder for each item, which is a tree or JSON."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from ckpttool.adapters.common.jax_trees import place_jax_tree, role_of_key
from ckpttool.adapters.common.progress import scores_in
from ckpttool.adapters.draft import Draft, missing_file
from ckpttool.adapters.frameworks.orbax import layout
from ckpttool.adapters.frameworks.orbax.layout import CHECKPOINT_METADATA, COMMITTED, final_name
from ckpttool.adapters.frameworks.orbax.tree import Tree
from ckpttool.adapters.probe import Probe
from ckpttool.containers.text.files import parse_json, read_json_object, read_text
from ckpttool.model.checkpoint import Problem
from ckpttool.model.errors import CheckpointError
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.model.tensor import ROLES, Role
from ckpttool.storage.files import files_under

_METRICS = "metrics"
_JSON_FILES = ("metadata", _METRICS, "data.json")
_OWN_FILES = (CHECKPOINT_METADATA, COMMITTED, "orbax.checkpoint")


def read_folder(draft: Draft) -> None:
    folder, about = draft.probe, {}
    draft.files += [folder.path / name for name in _OWN_FILES if name in folder.files]
    if CHECKPOINT_METADATA in folder.files:
        with draft.part("other"):
            about = read_json_object(folder.path / CHECKPOINT_METADATA)
    draft.unfinished = _why_unfinished(folder, about)
    handlers = about.get("item_handlers")
    if layout.is_tree(folder):
        draft.state, values = Tree(draft, folder, ()).read(), {}
    else:
        values = _read_items(draft, handlers if isinstance(handlers, dict) else {})
    draft.metrics = {**_scores(about.get(_METRICS)), **_scores(values.get(_METRICS))}
    for name, value in values.items():
        draft.state[name if name not in draft.state else f"{name} item"] = value
    place_jax_tree(draft)
    settings = [value for name, value in values.items() if name != _METRICS and isinstance(value, dict)]
    for value in settings:
        draft.learn(value)
    draft.config = draft.config or _config([*settings, about.get("custom_metadata")]) or _run_config(folder)


def _why_unfinished(folder: Probe, about: dict[str, Any]) -> str | None:
    if layout.TEMPORARY.search(folder.name):
        return "it still has the temporary name that Orbax uses while saving"
    if COMMITTED in folder.files:
        return None
    if about.get("init_timestamp_nsecs") and about.get("commit_timestamp_nsecs") is None:
        return f"{CHECKPOINT_METADATA} records no commit"
    return "an item still has its temporary name" if any(map(layout.TEMPORARY.search, folder.listing.folders)) else None


def _roles_of(item: str) -> tuple[Role, ...]:
    role = "other" if item == _METRICS else role_of_key(item)
    return (role,) if role else ROLES


def _read_items(draft: Draft, handlers: dict[str, Any]) -> dict[str, Any]:
    """Make the trees the draft's state, and return the JSON items."""
    folder = draft.probe
    items = {final_name(name): folder / name for name in folder.listing.folders}
    trees, values, unread = {}, {}, []
    for name, item in items.items():
        if handlers and name not in (*handlers, _METRICS) and COMMITTED not in item.files:
            continue  # Someone else's folder.
        json_file = next((file for file in _JSON_FILES if file in item.files), None)
        if layout.is_tree(item) or layout.MANIFEST in item.files or _saves_a_tree(handlers.get(name)):
            trees[name] = _read_tree_item(draft, name, item)
        elif json_file is not None:
            draft.files += [item.path / file for file in (json_file, COMMITTED) if file in item.files]
            with draft.part("other"):
                values[name] = parse_json(item.path / json_file, read_text(item.path / json_file))
        elif name in handlers or COMMITTED in item.files:  # Such as the position of a data loader.
            draft.files += files_under(item.path)
            unread.append(name)
    draft.problems += _absent_items(folder, handlers, items)
    if not trees and not handlers:
        draft.problems.append(Problem(missing_file(folder.path / layout.TREE_METADATA, "the checkpoint")))
    if unread:
        draft.notes.append(
            Note("items_not_read", f"these items are neither trees nor JSON, and are not read: {some(unread)}")
        )
    draft.state = _one_tree(trees)
    return values


def _absent_items(folder: Probe, handlers: dict[str, Any], present: Collection[str]) -> Iterator[Problem]:
    for name, handler in handlers.items():
        if name not in present:
            roles = _roles_of(name) if _saves_a_tree(handler) else ("other",)
            yield Problem(missing_file(folder.path / name, CHECKPOINT_METADATA), roles)


def _one_tree(trees: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A lone item, such as `default`, adds no key, unless its name says what it holds."""
    names = list(trees)
    return trees[names[0]] if len(names) == 1 and names != ["params"] and not role_of_key(names[0]) else trees


def _saves_a_tree(handler: Any) -> bool:
    return isinstance(handler, str) and handler.endswith(("StandardCheckpointHandler", "PyTreeCheckpointHandler"))


def _read_tree_item(draft: Draft, name: str, item: Probe) -> dict[str, Any]:
    with draft.part(*_roles_of(name)):
        if not layout.is_tree(item):
            raise missing_file(item.path / layout.TREE_METADATA, "the item")
        return Tree(draft, item, (name,)).read()
    return {}


def _scores(metrics: Any) -> dict[str, float]:
    """`best_fn` may be given any JSON, also one bare number."""
    return scores_in({"metric": metrics} if isinstance(metrics, (int, float)) else metrics)


def _config(candidates: list[Any]) -> dict[str, Any] | None:
    return {key: value for each in candidates if isinstance(each, dict) for key, value in each.items()} or None


def _run_config(folder: Probe) -> dict[str, Any] | None:
    """What the manager was given as `metadata`. It is the run's, so a fault in it is none of this checkpoint."""
    if layout.numbered(folder) is not None:
        place = folder.parent.path / layout.RUN_METADATA
        with suppress(CheckpointError):
            about = read_json_object(place / "_ROOT_METADATA")
            return _config([about.get("custom_metadata"), about.get("custom")])
        with suppress(CheckpointError):
            return read_json_object(place / "metadata") or None
    return None
