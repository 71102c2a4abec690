"""A checkpoint whose model is listed as its ranks saved it, in pieces."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace

from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError


class InPieces(Checkpoint, ABC):
    """Its adapter knows how to join the pieces, which `--join-ranks` asks for."""

    @abstractmethod
    def joined(self) -> Checkpoint:
        """A plain checkpoint with the whole model under its own names. Raises if a piece's place is not known."""


def as_configured(checkpoint: Checkpoint) -> Checkpoint:
    """For comparing weights with a config, which gives the whole model's sizes: joined, or else without the config."""
    try:
        return checkpoint.joined() if isinstance(checkpoint, InPieces) else checkpoint
    except CheckpointError:
        return replace(checkpoint, config=None)
