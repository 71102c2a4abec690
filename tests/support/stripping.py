"""What stripping must not change, and stopping it at each of its steps."""

import itertools
import os

import ckpttool

STEPS = ("write", "fsync", "replace", "rename", "unlink", "rmdir", "link", "chown", "utime", "mkdir")


def listed(folder):
    return [
        (
            *(str(entry.path.relative_to(folder)), entry.status, entry.format, entry.kind, entry.series),
            *(entry.step, entry.epoch, repr(entry.metrics), entry.modified, entry.contents.other_files),
            entry.status == "complete" and entry.kind != "final" and fingerprint(entry.path),
        )
        for entry in ckpttool.ls(folder).checkpoints
    ]


def fingerprint(path):
    return ckpttool.inspect(path, hash=True).to_json()["fingerprint"]


def resumable(folder):
    return [entry.name for entry in ckpttool.ls(folder).checkpoints if entry.resumable]


def at_step(number, action, patch=setattr):
    """Call `action` just before this one of the calls that change a file system. Gives the counter of those calls."""
    counter = itertools.count()

    def counted(real):
        def call(*args, **kwargs):
            if next(counter) == number:
                action()
            return real(*args, **kwargs)

        return call

    for name in STEPS:
        patch(os, name, counted(getattr(os, name)))
    return counter


def is_killed_at(number, plan):
    """Apply the plan in a child that dies, with no cleaning up, at this step. False if it has fewer steps."""
    if (child := os.fork()) == 0:
        try:
            at_step(number, lambda: os._exit(9))
            plan.apply()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 9)
    return code == 9
