"""What a result tells the user besides its answer."""

from __future__ import annotations

from ckpttool.model.errors import CheckpointError


class Note(str):
    """A sentence for people, with a stable `code` for programs. It is text wherever text is expected."""

    code: str

    def __new__(cls, code: str, text: str) -> Note:
        note = super().__new__(cls, text)
        note.code = code
        return note

    def __reduce__(self) -> tuple[type[Note], tuple[str, str]]:
        return Note, (self.code, f"{self!s}")

    @classmethod
    def of(cls, error: CheckpointError) -> Note:
        """For a failure that does not stop the job."""
        return cls(error.cause, str(error))


def code_of(note: str) -> str:
    """A plug-in may give its notes as plain text."""
    return note.code if isinstance(note, Note) else "remark"
