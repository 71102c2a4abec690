"""An HDF5 file without some of its groups. HDF5 frees no space in place, so h5py lays out a new file."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ckpttool.containers.stripping.spliced import Spliced, SplicedFile
from ckpttool.model.blob import Blob
from ckpttool.model.errors import CheckpointError
from ckpttool.model.limits import require_memory
from ckpttool.model.stripped import cannot_strip
from ckpttool.storage.blobs import slice_of, stream


def without_groups(file: Blob, groups: Collection[str], added: Mapping[str, str], max_memory: int) -> Blob:
    """`added` are attributes for the root."""
    import h5py

    copier = _Copier(file, groups, max_memory)
    try:
        with h5py.File(stream(file), "r") as source, h5py.File(SplicedFile(copier.out), "w") as target:
            copier.copy_group(source["/"], target["/"], "")
            target.attrs.update(added)
    except (OSError, RuntimeError, ValueError, TypeError, LookupError) as error:
        failure = _irregular(file, str(error))
    else:
        return copier.out
    raise failure  # Outside the handler, whose frames hold HDF5 handles that must not outlive their file.


def _irregular(file: Blob, why: str) -> CheckpointError:
    return cannot_strip(file.path, "irregular_hdf5", f"{file.path.name} cannot be written again as it is ({why})")


class _Copier:
    def __init__(self, file: Blob, left_out: Collection[str], max_memory: int) -> None:
        self.out = Spliced(file.path)
        self._file, self._left_out, self._max_memory = file, left_out, max_memory
        self._seen: set[Any] = set()
        self._held = 0

    def copy_group(self, source: Any, target: Any, prefix: str) -> None:
        import h5py

        _copy_attributes(source, target)
        for key in (key for key in source if prefix + key not in self._left_out):
            if not isinstance(source.get(key, getlink=True), h5py.HardLink) or source[key].id in self._seen:
                raise ValueError(f"{prefix}{key} is a link")
            node = source[key]
            self._seen.add(node.id)
            if isinstance(node, h5py.Group):
                is_ordered = bool(node.id.get_create_plist().get_link_creation_order())
                self.copy_group(node, target.create_group(key, track_order=is_ordered), f"{prefix}{key}/")
            elif isinstance(node, h5py.Dataset) and node.id.get_offset() is not None and not node.dtype.hasobject:
                self._splice(node, target, key)
            else:
                self._held += node.id.get_storage_size() if isinstance(node, h5py.Dataset) else 0
                require_memory(self._file.path, "its chunked datasets", self._held, self._max_memory)
                source.copy(node, target, key)

    def _splice(self, dataset: Any, group: Any, key: str) -> None:
        """HDF5 sets the room aside and writes nothing there, and the original's bytes take that place."""
        import h5py

        layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        layout.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        layout.set_obj_track_times(False)
        made = h5py.h5d.create(group.id, None, dataset.id.get_type().copy(), dataset.id.get_space(), layout)
        group[key] = copy = h5py.Dataset(made)
        _copy_attributes(dataset, copy)
        data = slice_of(self._file, dataset.id.get_offset(), dataset.id.get_storage_size(), key)
        self.out.splice_at(made.get_offset(), data)


def _copy_attributes(source: Any, target: Any) -> None:
    for name in source.attrs:
        target.attrs.create(name, source.attrs[name], dtype=source.attrs.get_id(name).dtype)
