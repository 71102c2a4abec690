"""Messages between rank 0 and each other rank, for the threads that write a sharded save."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ckpttool.model.errors import RefusedError


class Channel:
    """It has a gloo group of its own, as the loop's group is busy with the training. Every rank makes one."""

    def __init__(self, size: int) -> None:
        import torch.distributed as dist

        self._size = size
        self._group: Any = dist.new_group(backend="gloo") if size > 1 else None

    def close(self) -> None:
        import torch.distributed as dist

        if self._group is not None and dist.is_initialized():
            with suppress(ValueError):  # It went with an earlier default group.
                dist.destroy_process_group(self._group)
        self._group = None

    def collect(self) -> list[Any]:
        """On rank 0: a message from each other rank. A rank that has died gives its error in place of one."""
        messages = []
        for rank in range(1, self._size):
            try:
                messages.append(self.receive(rank))
            except RefusedError as error:
                messages.append(error)
        return messages

    def hand_out(self, messages: Sequence[Any]) -> None:
        """On rank 0: a message to each other rank. One that has died is found by the next `collect`."""
        for rank, message in enumerate(messages, start=1):
            with suppress(RefusedError):
                self.send(rank, message)

    def send(self, rank: int, message: Any) -> None:
        import torch

        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        self._transfer(self._group.send, torch.tensor([len(data)], dtype=torch.int64, device="cpu"), rank)
        self._transfer(self._group.send, data, rank)

    def receive(self, rank: int) -> Any:
        import torch

        size = self._transfer(self._group.recv, torch.zeros(1, dtype=torch.int64, device="cpu"), rank)
        data = self._transfer(self._group.recv, torch.empty(int(size), dtype=torch.uint8, device="cpu"), rank)
        return pickle.loads(data.numpy().data)  # From this training's own ranks, as in torch's collectives.

    @staticmethod
    def _transfer(operation: Any, tensor: Any, rank: int) -> Any:
        try:
            operation([tensor], rank, 0).wait()
        except RuntimeError as error:
            detail = f"rank {rank} stopped answering during a save"
            remedy = "Start the training again: it resumes from the last whole save"
            raise RefusedError(None, "rank_failed", detail, remedy) from error
        return tensor
