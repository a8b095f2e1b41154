"""The library's collectives, on tensors that the caller provides. Each is taken as a flat array in
its logical order, whatever its strides."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from halotile import _abi
from halotile._abi import InvalidArgument, Unsupported, check, library
from halotile._membership import Job, Party
from halotile._stream import Event, Stream
from halotile.torch import _adapter
from halotile.torch._op import CODES

Counts = Sequence[int] | None
Splits = Sequence[tuple[Tensor, Tensor, Counts]]  # each a whole, this rank's part, and the counts

REDUCTIONS = {"sum": 0, "max": 1, "min": 2, "product": 3, "mean": 4}
ALL_CODES = CODES | {
    torch.float64: 0x14002,
    torch.int64: 0x14000,
    torch.int32: 0x12000,
    torch.int16: 0x11000,
    torch.int8: 0x10800,
    torch.uint8: 0x10801,
}


def int64s(values: Counts) -> Any:
    return None if values is None else (ctypes.c_int64 * len(values))(*values)


def require_ordinary(tensors: Sequence[Tensor]) -> torch.device:
    """Returns their one device."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"a {type(tensor).__name__} is given, but a tensor is needed")
        if tensor.dtype not in ALL_CODES:
            raise Unsupported(
                f"a tensor is {tensor.dtype}, which cannot be sent; view it as reals or bytes"
            )
        if tensor.layout != torch.strided or (tensor.data_ptr() == 0 and tensor.numel() > 0):
            raise Unsupported(
                "a tensor is sparse, or has no memory of its own; make it dense or local first"
            )
        if tensor.device != tensors[0].device:
            raise InvalidArgument(
                f"the tensors are on {tensors[0].device} and {tensor.device}; move them to one"
            )
    return tensors[0].device if tensors else torch.device("cpu")


def _code_of(reduction: str) -> int:
    if reduction not in REDUCTIONS:
        raise InvalidArgument(f"op is {reduction!r}, but must be one of {list(REDUCTIONS)}")
    return REDUCTIONS[reduction]


class Pending:
    """A call that may still be running beside the computation. It keeps its tensors alive."""

    def __init__(self, device: torch.device, event: Event | None, held: object = None) -> None:
        self.device, self.event, self._held = device, event, held

    def is_done(self) -> bool:
        return self.event is None or self.event.is_done()

    def wait(self) -> None:
        """On the CPU the host waits, and on a GPU the current stream does."""
        if self.event is not None:
            self.event.precede(_adapter.current.stream(self.device))
        self._held = None


class Flat:
    """With `beside`, a call runs on a stream of its own."""

    def __init__(self, job: Job, party: Party, device: torch.device) -> None:
        job.handle(party)
        self.job, self.party, self.device = job, party, device
        self.rank, self.size = party.ranks.index(job.rank), len(party.ranks)
        self._running: list[Pending] = []  # since the caller may drop them

    @cached_property
    def backward(self) -> "Flat":
        """The same ranks under another name, so that gradients never meet a forward call."""
        return Flat(self.job, self.party._replace(name="gradients"), self.device)

    def handle(self) -> ctypes.c_void_p:
        self.job.mark_caller(("halotile", "torch", "accelerate"))
        return self.job.handle(self.party)

    def _run(
        self,
        call: Callable[[Any, Any, Any], int],
        read: Sequence[Tensor],
        written: Sequence[Tensor],
        beside: bool,
        device: torch.device | None = None,
    ) -> Pending:
        """`call` takes the group, an array of the tensors, those read first, and the stream."""
        given = [*read, *written]
        device = device or require_ordinary(given)
        if device.type != "cpu" and device != self.device and self.size > 1:
            raise InvalidArgument(
                f"the tensors are on {device}, but this rank joined with {self.device}; give that "
                "device to ht.init(), or set HALOTILE_DEVICE before init_process_group"
            )
        dense = [each if each.is_contiguous() else each.detach().contiguous() for each in given]
        group = self.handle()

        def work(addresses: Sequence[int], stream: Stream) -> None:
            lengths = [ctypes.pointer(ctypes.c_int64(each.numel())) for each in dense]
            tensors = (_abi.Tensor * len(dense))(
                *[
                    _abi.Tensor(address, stream.device, 1, ALL_CODES[each.dtype], length)
                    for each, address, length in zip(dense, addresses, lengths, strict=True)
                ]
            )
            check(call(group, tensors, stream.handle))

        copies = [
            (copy, each)
            for copy, each in zip(dense[len(read) :], written, strict=True)
            if copy is not each
        ]
        event = _adapter.current.submit(work, dense, device, beside and not copies)
        for copy, each in copies:
            each.detach().copy_(copy)
        pending = Pending(device, event, dense if event else None)
        if event:
            self._running = [each for each in self._running if not each.is_done()] + [pending]
        return pending

    def _splits(self, splits: Splits, wholes: Sequence[Any], parts: Sequence[Any]) -> Any:
        for _, _, counts in splits:
            self.require_counts(counts)
        return (_abi.Split * len(splits))(
            *[
                _abi.Split(ctypes.pointer(whole), ctypes.pointer(part), int64s(counts))
                for whole, part, (_, _, counts) in zip(wholes, parts, splits, strict=True)
            ]
        )

    def require_counts(self, counts: Counts) -> None:
        if counts is not None and (len(counts) != self.size or min(counts) < 0):
            raise InvalidArgument(
                f"sizes is {list(counts)}, but needs a length of 0 or more for each of "
                f"{self.size} ranks"
            )

    def require_rank(self, name: str, rank: int) -> None:
        if not 0 <= rank < self.size:
            raise InvalidArgument(f"{name} is {rank}, but must be from 0 to {self.size - 1}")

    def all_gather(self, splits: Splits, beside: bool = False) -> Pending:
        count = len(splits)
        return self._run(
            lambda group, at, stream: library.ht_all_gather_many(
                group, self._splits(splits, at[count:], at[:count]), count, stream
            ),
            [part for _, part, _ in splits],
            [whole for whole, _, _ in splits],
            beside,
        )

    def reduce_scatter(self, splits: Splits, op: str, beside: bool = False) -> Pending:
        count, code = len(splits), _code_of(op)
        return self._run(
            lambda group, at, stream: library.ht_reduce_scatter_many(
                group, self._splits(splits, at[:count], at[count:]), count, code, stream
            ),
            [whole for whole, _, _ in splits],
            [part for _, part, _ in splits],
            beside,
        )

    def all_reduce(self, tensors: Sequence[Tensor], op: str, beside: bool = False) -> Pending:
        code = _code_of(op)
        return self._run(
            lambda group, at, stream: library.ht_all_reduce_many(group, at, len(at), code, stream),
            (),
            tensors,
            beside,
        )

    def broadcast(self, tensor: Tensor, root: int, beside: bool = False) -> Pending:
        self.require_rank("root", root)
        return self._run(
            lambda group, at, stream: library.ht_broadcast(group, at, root, stream),
            [tensor] if root == self.rank else [],
            [] if root == self.rank else [tensor],
            beside,
        )

    def all_to_all(
        self, x: Tensor, sent: Counts, y: Tensor, received: Counts, beside: bool = False
    ) -> Pending:
        self.require_counts(sent)
        self.require_counts(received)
        return self._run(
            lambda group, at, stream: library.ht_all_to_all(
                group, at, int64s(sent), ctypes.byref(at[1]), int64s(received), stream
            ),
            [x],
            [y],
            beside,
        )

    def send_receive(
        self,
        sends: Sequence[tuple[Tensor, int]],
        receives: Sequence[tuple[Tensor, int]],
        beside: bool = False,
    ) -> Pending:
        peers = [peer for _, peer in (*sends, *receives)]
        for peer in peers:
            self.require_rank("the other rank", peer)

        def call(group: Any, at: Any, stream: Any) -> int:
            messages = (_abi.Message * len(peers))(
                *[
                    _abi.Message(ctypes.pointer(at[i]), peer, i >= len(sends))
                    for i, peer in enumerate(peers)
                ]
            )
            return int(library.ht_send_receive(group, messages, len(peers), stream))

        return self._run(call, [each for each, _ in sends], [each for each, _ in receives], beside)

    def barrier(self) -> None:
        """The host waits, so this raises the failure of any call before it."""

        def call(group: Any, _: Any, stream: Any) -> int:
            return int(library.ht_barrier(group, stream) or library.ht_stream_sync(stream))

        if serve := self.job.before_barrier.get(self.party.ranks):
            serve()
        self._run(call, (), (), False, self.device)

    def sizes_of(self, lengths: Sequence[int]) -> list[list[int]]:
        """Every rank's value for each of this rank's lengths. The host waits."""
        on = torch.device("cpu") if len(self.job.transports) != 1 else self.device
        everyones = torch.empty(self.size, len(lengths), dtype=torch.int64, device=on)
        self.all_gather([(everyones, torch.tensor(lengths, dtype=torch.int64, device=on), None)])
        sizes: list[list[int]] = everyones.T.tolist()
        if any(min(each) < 0 for each in sizes):  # poisoned
            self.barrier()
        return sizes

    def texts_of(self, text: str) -> list[str]:
        """Every rank's short text. The host waits."""
        own = text.encode(errors="surrogateescape")
        (lengths,) = self.sizes_of([len(own)])
        columns = self.sizes_of(list(own.ljust(max(lengths)))) if any(lengths) else []
        return [
            bytes(column[rank] for column in columns[:length]).decode(errors="surrogateescape")
            for rank, length in enumerate(lengths)
        ]
