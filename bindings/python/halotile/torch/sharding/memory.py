"""Serves the library's allocator callbacks from PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halotile import _abi
from halotile.torch import _adapter
from halotile.torch.sharding.team import Team


def guarded(team: Team, callback: Callable[..., int | None]) -> Callable[..., int | None]:
    """C would take whatever a failed callback left for an address."""

    def run(_: int, *arguments: Any) -> int | None:
        try:
            with torch.inference_mode(False), torch.no_grad():
                return callback(*arguments)
        except BaseException as error:
            team.callback_error = error
            return None

    return run


def view_of(
    storage: Any, offset: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] = ()
) -> Tensor:
    """From a byte offset. To autograd it is no view, and it has a version of its own."""
    blank = torch.empty(0, dtype=dtype, device=storage.device)
    return blank.set_(storage, offset // dtype.itemsize, shape, strides).data


class Blocks:
    def __init__(self, team: Team) -> None:
        self._by_address: dict[int, Any] = {}
        by_address = self._by_address

        def allocate(place: Any, size: int) -> int:
            block = _adapter.current.block(size, place.type, place.index)
            by_address[block.data_ptr()] = block.untyped_storage()
            return int(block.data_ptr())

        def free(_: Any, address: int) -> None:
            del by_address[address]

        self.allocator = _abi.Allocator(
            None, _abi.Allocate(guarded(team, allocate)), _abi.Free(guarded(team, free))
        )

    def find(self, address: int) -> tuple[Any, int]:
        """The storage that an address lies in or ends, and its offset there."""
        start = address
        if start not in self._by_address:
            start = max(each for each in self._by_address if each < address)
        return self._by_address[start], address - start
