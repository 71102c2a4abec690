"""Finding, on this machine, the base model that an adapter names."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ckpttool.adapters.common.lora.adapter import LoraAdapter
from ckpttool.model.errors import RefusedError


def find_named_base(adapter: LoraAdapter) -> Path:
    """The name comes from a file, so it is never taken for a URL."""
    name = adapter.config.get("base_model_name_or_path")
    if not isinstance(name, str) or not name or "\0" in name:
        raise RefusedError(adapter.path, "no_base", "its config names no base model", "Give one with --base")
    for folder in _candidates(adapter, name):
        if _holds_model(folder):
            return folder
    detail = f"its base model, {name}, is not in a folder of that name or in the Hugging Face cache"
    is_hub_name = name.count("/") < 2 and not name.startswith((".", "/", "~"))
    download = f"Download it with `hf download {name}`, or give" if is_hub_name else "Give"
    raise RefusedError(adapter.path, "no_base", detail, f"{download} its place with --base")


def _candidates(adapter: LoraAdapter, name: str) -> Iterator[Path]:
    """First where peft would look. A relative path may also be from where training began, above the adapter."""
    yield Path(os.path.expanduser(name))
    repository = _hub_cache() / f"models--{name.replace('/', '--')}"
    revision = str(adapter.config.get("revision") or "main")
    with suppress(OSError, ValueError):  # A commit's hash has no such file, and is itself the snapshot's name.
        revision = (repository / "refs" / revision).read_text(encoding="ascii").strip()
    yield repository / "snapshots" / revision
    if isinstance(adapter.path, Path):  # A URL's path is none.
        above = Path(os.path.abspath(adapter.path)).parents
        # The run's own folder is often named after its base, and may hold a trained model.
        yield from (folder / name for folder in above if folder / name not in above)


def _hub_cache() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or os.path.join(caches, "huggingface")
    hub = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expanduser(os.path.expandvars(hub)))


def _holds_model(folder: Path) -> bool:
    try:
        names = os.listdir(folder)
    except (OSError, ValueError):
        return False
    weights = (name for name in names if name.endswith((".safetensors", ".bin")) and "model" in name)
    return "config.json" in names and any(not name.startswith("adapter_") for name in weights)
