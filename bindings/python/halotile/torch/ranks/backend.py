"""The torch.distributed backend "halotile". Every process group is a subset of one job, so calls
on different groups are checked against each other too."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halotile._abi import InvalidArgument, Unsupported
from halotile._membership import Party
from halotile.torch import _adapter
from halotile.torch.ranks.flat import Flat, Pending
from halotile.torch.ranks.group import current_world, join
from halotile.torch.ranks.rendezvous import find_place

Messages = list[tuple[Tensor, int]]
WAITER = "halotile-futures"


def _op_of(options: Any) -> str:
    kinds = dist.ReduceOp
    names = {"sum": kinds.SUM, "mean": kinds.AVG, "max": kinds.MAX, "min": kinds.MIN}
    given = getattr(options, "reduceOp", kinds.SUM if options is None else options)
    if given == kinds.PREMUL_SUM:
        return "sum"
    for name, kind in (names | {"product": kinds.PRODUCT}).items():
        if given == kind:
            return name
    raise Unsupported("the reduction must be SUM, AVG, MAX, MIN, PRODUCT or PREMUL_SUM")


def _term(tensor: Tensor, options: Any, in_place: bool = False) -> Tensor:
    given: Any = getattr(options, "reduceOp", None)
    if given is None or given != dist.ReduceOp.PREMUL_SUM:
        return tensor
    factor = given.__getstate__()[1]
    return tensor.detach().mul_(factor) if in_place else tensor.detach() * factor


def _is_async(options: Any) -> bool:
    return bool(getattr(options, "asyncOp", True))


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.detach().reshape(-1) for each in tensors])


def _lengths(tensors: Sequence[Tensor]) -> list[int]:
    return [each.numel() for each in tensors]


def _deal(joined: Tensor, tensors: Sequence[Tensor]) -> None:
    for piece, each in zip(joined.split(_lengths(tensors)), tensors, strict=True):
        each.detach().copy_(piece.view(each.shape))


def _sendable(tensor: Tensor) -> Tensor:
    """For calls that only move bytes, which may be of a dtype that we do not know, such as fp8."""
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return (
        tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
    )


@cache
def _waiter() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, WAITER)


class Work(dist.Work):  # type: ignore[misc]
    def __init__(self, pending: Callable[[], Pending], outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.pending, self.outputs, self.is_awaited = pending, list(outputs), False

    def wait(self, timeout: object = None) -> bool:
        self.is_awaited = True
        self.pending().wait()
        return True

    def is_completed(self) -> bool:
        return self.pending().is_done()

    def result(self) -> list[Tensor]:
        return self.outputs

    def get_future(self) -> Any:
        pending = self.pending()
        if pending.device.type != "cpu":
            return _adapter.current.finished_future(pending.event, self.outputs, pending.device)

        # DDP sees an error only if a callback raises it.
        def finish(_: object) -> list[Tensor]:
            self.wait()
            return self.outputs

        start = torch.futures.Future()
        finished = start.then(finish)
        if threading.current_thread().name.startswith(WAITER):  # a callback, which may wait for it
            start.set_result(None)
        else:
            _waiter().submit(start.set_result, None)
        return finished


@dataclass
class Batch:
    flat: Flat
    sends: Messages = field(default_factory=list)
    receives: Messages = field(default_factory=list)
    pending: Pending | None = None

    def way(self, receives: bool) -> Messages:
        return self.receives if receives else self.sends


class Outbox:
    """Sends and receives wait here for the next wait or collective, and then go together. So ranks
    may send to each other before they receive. A batch has one message each way for each peer,
    which may then take them one by one."""

    def __init__(self) -> None:
        self._batches: deque[Batch] = deque()

    def add(self, flat: Flat, tensor: Tensor, peer: int, receives: bool) -> Callable[[], Pending]:
        if self._batches and self._batches[0].flat is not flat:
            self.flush()
        tensor = _sendable(tensor if receives else tensor.contiguous())
        _adapter.current.side_stream(tensor.device)  # another may be current by the flush
        for batch in self._batches:
            if all(peer != other for _, other in batch.way(receives)):
                break
        else:
            self._batches.append(batch := Batch(flat))
        batch.way(receives).append((tensor, peer))

        def pending() -> Pending:
            if batch.pending is None:
                self.flush()
            return batch.pending or self._post(batch)  # which was refused, and says why again

        return pending

    def flush(self) -> None:
        while self._batches:
            self._post(self._batches.popleft())

    def _post(self, batch: Batch) -> Pending:
        batch.pending = batch.flat.send_receive(batch.sends, batch.receives, beside=True)
        return batch.pending


_outbox = Outbox()


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, flat: Flat, owns_job: bool) -> None:
        super().__init__(flat.rank, flat.size)
        self._flat, self._owns_job, self._name = flat, owns_job, ""
        self._works: list[Work] = []

    @property
    def flat(self) -> Flat:
        _outbox.flush()
        return self._flat

    def _keep(self, work: Work) -> Work:
        """PyTorch 2.4 may hold only the C++ half of a Work, which cannot wait by itself. One that
        was waited for must go, since it holds its outputs."""
        recent, works = 16, [each for each in self._works if not each.is_awaited]
        older = [each for each in works[:-recent] if not each.is_completed()]
        self._works = [*older, *works[-recent:], work]
        return work

    def _work(self, pending: Pending, outputs: Sequence[Tensor]) -> Work:
        return self._keep(Work(lambda: pending, outputs))

    def allreduce(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        terms = [_term(each, opts, in_place=True) for each in tensors]
        return self._work(self.flat.all_reduce(terms, _op_of(opts), _is_async(opts)), tensors)

    def broadcast(self, tensors: Sequence[Tensor], opts: Any = 0) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        tensor, root = _sendable(tensors[0]), getattr(opts, "rootRank", opts)
        return self._work(self.flat.broadcast(tensor, root, _is_async(opts)), tensors)

    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        splits = [
            (_sendable(whole), _sendable(part), None)
            for whole, part in zip(outputs, inputs, strict=True)
        ]
        return self._work(self.flat.all_gather(splits, _is_async(opts)), outputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def allgather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        places, part = [_sendable(each) for each in outputs[0]], _sendable(inputs[0])
        whole = part.new_empty(sum(_lengths(places)))
        pending = self.flat.all_gather([(whole, part, _lengths(places))])
        _deal(whole, places)
        return self._work(pending, outputs[0])

    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        splits = [
            (_term(whole, opts), part, None) for part, whole in zip(outputs, inputs, strict=True)
        ]
        return self._work(self.flat.reduce_scatter(splits, _op_of(opts), _is_async(opts)), outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Any = None
    ) -> Work:
        split = _term(_joined(inputs[0]), opts), outputs[0], _lengths(inputs[0])
        return self._work(self.flat.reduce_scatter([split], _op_of(opts), _is_async(opts)), outputs)

    def reduce(self, tensors: Sequence[Tensor], opts: Any) -> Work:
        whole, flat = tensors[0], self.flat
        flat.require_rank("dst", opts.rootRank)
        counts = [whole.numel() * (rank == opts.rootRank) for rank in range(flat.size)]
        split = (
            _term(whole, opts),
            whole if flat.rank == opts.rootRank else whole.new_empty(0),
            counts,
        )
        return self._work(flat.reduce_scatter([split], _op_of(opts), _is_async(opts)), tensors)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_sizes: Sequence[int],
        input_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        x, y = _sendable(input), _sendable(output)
        sent, received = (
            [rows * tensor.shape[1:].numel() for rows in sizes] or None
            for tensor, sizes in ((x, input_sizes), (y, output_sizes))
        )
        return self._work(self.flat.all_to_all(x, sent, y, received, _is_async(opts)), [output])

    def alltoall(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        pieces, places = [_sendable(each) for each in inputs], [_sendable(each) for each in outputs]
        arrived = places[0].new_empty(sum(_lengths(places)))
        pending = self.flat.all_to_all(_joined(pieces), _lengths(pieces), arrived, _lengths(places))
        _deal(arrived, places)
        return self._work(pending, outputs)

    def _only_for(self, root: int, tensor: Tensor) -> list[Tensor]:
        return [tensor if rank == root else tensor.new_empty(0) for rank in range(self._flat.size)]

    def gather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any
    ) -> Work:
        places = outputs[0] if outputs and outputs[0] else self._only_for(-1, inputs[0])
        return self.alltoall(places, self._only_for(opts.rootRank, inputs[0]))

    def scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Any
    ) -> Work:
        pieces = inputs[0] if inputs and inputs[0] else self._only_for(-1, outputs[0])
        return self.alltoall(self._only_for(opts.rootRank, outputs[0]), pieces)

    def _message(self, tensors: Sequence[Tensor], peer: int, tag: int, receives: bool) -> Work:
        if tag != 0:
            raise Unsupported(
                f"tag is {tag}, but messages match by their order alone; leave it out"
            )
        return Work(_outbox.add(self._flat, tensors[0], peer, receives), tensors)

    def send(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Work:
        return self._message(tensors, peer, tag, False)

    def recv(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Work:
        return self._message(tensors, peer, tag, True)

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int = 0) -> Work:
        raise Unsupported("src is None, but a receive must name its sender")

    def barrier(self, opts: Any = None) -> Work:
        self.flat.barrier()
        return self._work(Pending(torch.device("cpu"), None), [])

    def abort(self) -> None:
        self._flat.job.abort("torch.distributed aborted the group")

    def shutdown(self) -> None:
        if self._owns_job and self._flat.job.is_open:
            try:
                _outbox.flush()
            finally:
                self._flat.job.leave()

    allreduce_coalesced = allreduce
    # As PyTorch names them before 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # The base class would ask a C++ backend for these, and there is none.
    def getBackendName(self) -> str:
        return "halotile"

    def getGroupName(self) -> str:
        return self._name

    def _set_group_name(self, name: str) -> None:
        self._name = name

    group_name = property(getGroupName)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in dict.fromkeys([self._flat.device.type, "cpu"])]

    def _get_backend(self, device: object) -> "ProcessGroup":
        return self

    supports_splitting = supports_coalescing = False


def create(options: Any) -> ProcessGroup:
    rank, size = options.group_rank, options.group_size
    ranks = tuple(options.global_ranks_in_group or range(size))
    world = current_world()
    owns_job, timeout = world is None, options.timeout.total_seconds()
    late_seconds = 0 if os.environ.get("HALOTILE_LATE_SECONDS") else timeout
    if world is None:
        if ranks != tuple(range(size)):
            raise InvalidArgument(
                'a subgroup asks for "halotile", but no job is open; give init_process_group that '
                "backend, or call ht.init() on all ranks first"
            )
        seconds = float(os.environ.get("HALOTILE_JOIN_SECONDS") or min(timeout, 300))
        local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or rank)
        world = join(
            _adapter.current.choose_device(None, local_rank, makes_current=False),
            rank=rank,
            size=size,
            join_seconds=seconds,
            late_seconds=late_seconds,
            **find_place(options.store, rank, size, seconds),
        )
    if max(ranks) >= world.size or ranks[rank] != world.rank:
        raise InvalidArgument(
            f"torch.distributed makes this rank {ranks[rank]}, but ht.init() made it {world}"
        )
    party = Party(ranks, "" if owns_job else options.group_id[-64:], late_seconds)
    return ProcessGroup(Flat(world.flat.job, party, world.device), owns_job)
