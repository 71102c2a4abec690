"""Imitations of mounted buckets, for the paths under one folder. Each follows its file system's own manual."""

import errno
import io
import os
import tempfile


def _refuse(patch, top, name, code, when=lambda *_: True):
    patch.setattr("ckpttool.storage.local.mounts.is_fuse", lambda folder: _is_under(top, folder))
    real = getattr(os, name)

    def call(path, *more, **options):
        is_ours = any(_is_under(top, each) for each in (path, *more[:1]))
        if is_ours and when(path, *more):
            raise OSError(code, os.strerror(code))
        return real(path, *more, **options)

    patch.setattr(os, name, call)


def _is_under(top, path):
    return isinstance(path, (str, os.PathLike)) and os.path.abspath(path).startswith(f"{top}{os.sep}")


def without_folder_renames(patch, top, code=errno.EMFILE):
    """As gcsfuse is by default."""
    for name in ("rename", "replace"):
        _refuse(patch, top, name, code, lambda path, *_: os.path.isdir(path))
    _refuse(patch, top, "link", errno.ENOSYS)


def without_renames(patch, top):
    for name in ("rename", "replace", "link", "symlink"):
        _refuse(patch, top, name, errno.ENOSYS)


def written_in_sequence(patch, top):
    """A file is opened for writing once, when it is made, and takes bytes only at its end."""
    real_open, real_io_open, real_write, real_close, real_truncate = os.open, io.open, os.write, os.close, os.ftruncate
    writing = set()

    def require_new(path):
        if _is_under(top, path) and os.path.exists(path):
            raise PermissionError(errno.EPERM, "Operation not permitted")

    def open_descriptor(path, flags, *more, **options):
        is_writing = flags & (os.O_WRONLY | os.O_RDWR) and _is_under(top, path)
        if is_writing:
            require_new(path)
        descriptor = real_open(path, flags, *more, **options)
        if is_writing:
            writing.add(descriptor)
        return descriptor

    def open_file(path, mode="r", *more, **options):
        if set(mode) & set("wa+"):
            require_new(path)
        return real_io_open(path, mode, *more, **options)

    def write(descriptor, data):
        if descriptor in writing and os.lseek(descriptor, 0, os.SEEK_CUR) != os.fstat(descriptor).st_size:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_write(descriptor, data)

    patch.setattr(os, "open", open_descriptor)
    patch.setattr(io, "open", open_file)
    patch.setattr(os, "write", write)
    patch.setattr(os, "close", lambda descriptor: writing.discard(descriptor) or real_close(descriptor))
    patch.setattr(os, "ftruncate", lambda fd, size: None if fd in writing else real_truncate(fd, size))
    for name in ("utime", "chmod"):
        _refuse(patch, top, name, errno.EPERM)
    patch.setattr(tempfile, "tempdir", str(top.parent))


def mountpoint(patch, top):
    without_renames(patch, top)
    written_in_sequence(patch, top)


def mountpoint_express(patch, top):
    """On a directory bucket, Mountpoint can rename a file."""
    without_folder_renames(patch, top, errno.EPERM)
    written_in_sequence(patch, top)


MOUNTS = {"gcsfuse": without_folder_renames, "mountpoint": mountpoint, "mountpoint-express": mountpoint_express}
