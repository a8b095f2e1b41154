"""`ht.init()` and the group that it returns."""

import ctypes
import math
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from halotile import _abi
from halotile._abi import NO_ACTIVATION, SILU, InvalidArgument, RankMismatch
from halotile._membership import Job, Party, read_launcher
from halotile.torch import _adapter, functional
from halotile.torch.ranks import differentiable as maps
from halotile.torch.ranks import spatial
from halotile.torch.ranks.flat import Counts, Flat, Pending, require_ordinary

Tensors = TypeVar("Tensors", Tensor, Sequence[Tensor])


def _listed(tensors: Tensor | Sequence[Tensor]) -> list[Tensor]:
    listed = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    require_ordinary(listed)
    return listed


def _as_given(given: Tensors, results: Sequence[Tensor]) -> Tensors:
    return cast(Tensors, list(results) if isinstance(given, list | tuple) else results[0])


def _length(tensor: Tensor, dim: int) -> int:
    if not -tensor.dim() <= dim < tensor.dim():
        raise InvalidArgument(
            f"dim is {dim}, but the tensor is {list(tensor.shape)}; a scalar needs reshape(1)"
        )
    return int(tensor.shape[dim])


def _desc(op: str, **fields: object) -> Any:
    return ctypes.pointer(_abi.new(f"{op}_desc", **fields))


class Group:
    """Ranks that make the same calls in the same order.

    `sizes` is each rank's length along the dimension that is cut, and may hold zeros. Where it is
    left out the ranks ask each other, which costs a small collective and makes the host wait.

    On the CPU a call returns when it is done. On a GPU it is queued on the current stream; if it
    fails, its result is NaN and a later call raises. `barrier` waits for all before it.
    """

    def __init__(self, flat: Flat) -> None:
        self.flat = flat
        self.rank, self.size, self.device = flat.rank, flat.size, flat.device

    def __repr__(self) -> str:
        through = " and ".join(self.flat.job.transports) or "nothing"
        return f"<rank {self.rank} of {self.size} on {self.device}, through {through}>"

    def even_sizes(self, length: int) -> list[int]:
        """The first ranks take the remainder."""
        return [length // self.size + (rank < length % self.size) for rank in range(self.size)]

    def _sizes(self, parts: Sequence[Tensor], dim: int, sizes: Counts) -> list[list[int]]:
        lengths = [_length(each, dim) for each in parts]
        if sizes is None:
            rest = [[*each.movedim(dim, 0).shape[1:]] for each in parts]
            *found, rests = self.flat.sizes_of([*lengths, zlib.crc32(str(rest).encode())])
            if odd := [rank for rank, each in enumerate(rests) if each != rests[self.rank]]:
                raise RankMismatch(
                    f"rank {self.rank} has {[list(each.shape) for each in parts]}, but rank "
                    f"{odd[0]} differs from that in another dimension than {dim}"
                )
            return found
        self.flat.require_counts(sizes)
        for length in lengths:
            if length != sizes[self.rank]:
                raise InvalidArgument(
                    f"sizes is {list(sizes)}, but rank {self.rank} has {length} along dim {dim}"
                )
        return [list(sizes)] * len(parts)

    def _cut(self, part: Tensor, dim: int, sizes: Counts) -> spatial.Cut:
        return spatial.Cut(self.flat, self._sizes(_listed(part), dim, sizes)[0])

    def all_gather(self, tensors: Tensors, dim: int = 0, sizes: Counts = None) -> Tensors:
        """Every rank's tensor, joined along `dim`. A list of tensors travels in one call."""
        parts = _listed(tensors)
        by_tensor = self._sizes(parts, dim, sizes)
        there = maps.gather(self.flat, dim, by_tensor)
        back = maps.scatter(self.flat.backward, dim, by_tensor, "sum")
        return _as_given(tensors, maps.linear(there, back, parts))

    def reduce_scatter(
        self, tensors: Tensors, op: str = "sum", dim: int = 0, sizes: Counts = None
    ) -> Tensors:
        """This rank's part of the reduction. `sizes` defaults to `even_sizes`."""
        wholes = _listed(tensors)
        self.flat.require_counts(sizes)
        by_tensor = [sizes or self.even_sizes(_length(each, dim)) for each in wholes]
        for whole, lengths in zip(wholes, by_tensor, strict=True):
            if sum(lengths) != _length(whole, dim):
                raise InvalidArgument(
                    f"sizes is {list(lengths)}, but must add up to {whole.shape[dim]}, the length "
                    f"of dimension {dim}"
                )
        there = maps.scatter(self.flat, dim, by_tensor, op)
        back = maps.gather(self.flat.backward, dim, by_tensor, self.size if op == "mean" else 1)
        return _as_given(tensors, maps.linear(there, maps.only_if_linear(op, back), wholes))

    def all_reduce(self, tensors: Tensors, op: str = "sum") -> Tensors:
        """In place. `op` is sum, mean, max, min or product."""
        there, back = maps.reduce(self.flat, op), maps.reduce(self.flat.backward, op)
        maps.in_place(there, maps.only_if_linear(op, back), _listed(tensors))
        return tensors

    def start_all_reduce(self, tensors: Tensor | Sequence[Tensor], op: str = "sum") -> Pending:
        """The same beside the computation, without autograd. Leave the tensors until `wait()`."""
        return self.flat.all_reduce(_listed(tensors), op, beside=True)

    def broadcast(self, tensor: Tensor, root: int = 0) -> Tensor:
        """In place."""
        require_ordinary([tensor])
        maps.in_place(maps.spread(self.flat, root), maps.sum_at(self.flat.backward, root), [tensor])
        return tensor

    def all_to_all(self, tensor: Tensor, sizes: Counts = None) -> Tensor:
        """Cuts dimension 0 by this rank's own `sizes`, by default `even_sizes`, and sends piece r
        to rank r. Returns the pieces that arrive, in rank order."""
        require_ordinary([tensor])
        self.flat.require_counts(sizes)
        sent = sizes or self.even_sizes(_length(tensor, 0))
        if sum(sent) != _length(tensor, 0):
            raise InvalidArgument(f"sizes is {list(sent)}, but must add up to {len(tensor)}")
        received = self.flat.sizes_of(sent)[self.rank]
        there, back = (
            maps.shuffle(self.flat, sent, received),
            maps.shuffle(self.flat.backward, received, sent),
        )
        return maps.linear(there, back, [tensor])[0]

    def send(self, tensor: Tensor, to: int) -> None:
        """Waits for the receive."""
        self.send_receive([(tensor, to)], [])

    def receive(self, tensor: Tensor, source: int) -> Tensor:
        self.send_receive([], [(tensor, source)])
        return tensor

    def send_receive(
        self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]
    ) -> None:
        """Several (tensor, other rank) at once, as a ring needs. Without autograd."""
        self.flat.send_receive(sends, receives)
        maps.note_written([tensor for tensor, _ in receives])

    def barrier(self) -> None:
        self.flat.barrier()

    def halo_exchange(
        self,
        x: Tensor,
        dim: int,
        before: int,
        after: int | None = None,
        *,
        sizes: Counts = None,
        pad: bool = False,
    ) -> Tensor:
        """x between the `before` slices that precede it along `dim` and the `after` that follow,
        by default as many. Past the ends of the whole there is nothing, or with `pad`, zeros."""
        after = before if after is None else after
        if not 0 <= min(before, after) <= max(before, after) < 2**31:
            raise InvalidArgument(f"the widths are {before} and {after}, but must be 0 to 2^31 - 1")
        cut = self._cut(x, dim, sizes)
        return maps.linear(*cut.halo(dim % x.dim(), before, after, pad), [x])[0]

    def conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: functional.Ints = 1,
        padding: functional.Padding = 0,
        groups: int = 1,
        *,
        sizes: Counts = None,
    ) -> Tensor:
        """`ht.conv2d` of an image that is cut along H. Output row p is on the rank that has input
        row p * stride. Here and in `group_norm`, all ranks get the parameters' whole gradients."""
        functional.require_dims("conv2d", 4, "[N, C, H, W] or [K, C, R, S]", x=x, weight=weight)
        functional.require_fit("conv2d", x, weight, groups)
        names = ("stride_h", "stride_w", "pad_top", "pad_bottom", "pad_left", "pad_right")
        geometry = dict(zip(names, functional.geometry("conv2d", 2, stride, padding), strict=True))
        dtype = functional.compute_dtype(x, weight)
        desc = _desc("conv2d", groups=groups, **geometry)
        return spatial.Conv2d.apply(
            x.to(dtype), weight.to(dtype), bias, desc, self._cut(x, 2, sizes)
        )

    def group_norm(
        self,
        x: Tensor,
        groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
        act: str | None = None,
        *,
        sizes: Counts = None,
    ) -> Tensor:
        """`ht.group_norm` of an image that is cut along H."""
        functional.require_dims("group_norm", 4, "[N, C, H, W]", x=x)
        functional.require_groups(x, groups)
        code = functional.activation_code("group_norm", act, {None: NO_ACTIVATION, "silu": SILU})
        desc = _desc("group_norm", groups=groups, eps=eps or functional.TINY, activation=code)
        return spatial.GroupNorm.apply(x, weight, bias, desc, self._cut(x, 2, sizes))

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        scale: float | None = None,
        causal: bool = False,
        *,
        sizes: Counts = None,
    ) -> Tensor:
        """`ht.attention` over a sequence that is cut among the ranks. `sizes` counts the keys, and
        `mask` covers this rank's queries and all keys."""
        functional.require_dims("attention", 4, "[batch, heads, length, dim]", q=q, k=k, v=v)
        functional.require_constant("attention", "mask", mask)
        dtype = functional.compute_dtype(q, k, v)
        factor = 0.0 if scale is None else float(scale) or functional.TINY
        desc = _desc("attention", scale=factor, causal=causal)
        operands = (each.to(dtype) for each in (q, k, v))
        return spatial.Attention.apply(*operands, mask, desc, self._cut(k, 2, sizes))

    def subset(self, ranks: Sequence[int]) -> "Group":
        """Some ranks, this one among them, numbered in that order. It waits for nobody."""
        for rank in ranks:
            self.flat.require_rank("a rank", rank)
        members = tuple(self.flat.party.ranks[rank] for rank in ranks)
        return Group(Flat(self.flat.job, Party(members), self.device))

    def mesh(self, spatial: int | str = "auto", batch: int = 1) -> tuple["Group", "Group"]:
        """This rank's data group and spatial group. Neighbouring ranks share an image. "auto" makes
        the most spatial groups among which `batch` samples divide evenly."""
        if spatial == "auto":
            if batch < 1:
                raise InvalidArgument(f"batch is {batch}, but must be 1 or more")
            spatial = self.size // math.gcd(self.size, batch)
        if not isinstance(spatial, int) or spatial < 1 or self.size % spatial:
            raise InvalidArgument(
                f"spatial is {spatial!r}, but must divide the {self.size} ranks, or be 'auto'"
            )
        first = self.rank - self.rank % spatial
        return (
            self.subset(range(self.rank % spatial, self.size, spatial)),
            self.subset(range(first, first + spatial)),
        )

    def busy(self, work: str) -> AbstractContextManager[None]:
        """`with group.busy("precomputing embeddings"):` the others wait for as long as it takes."""
        return self.flat.job.busy(work)

    def history(self) -> str:
        """This rank's last calls, a line each."""
        return self.flat.job.history()

    def check(self) -> None:
        """Raises the job's failure, if it has one yet."""
        self.flat.job.check()

    def abort(self, reason: str) -> None:
        """Fails the job on all ranks."""
        self.flat.job.abort(reason)

    def close(self) -> None:
        """Leaves the job, with all its groups. This happens at exit too."""
        self.flat.job.leave()


_world: Group | None = None


def current_world() -> Group | None:
    return _world if _world is not None and _world.flat.job.is_open else None


def join(device: torch.device, **fields: Any) -> Group:
    """The keywords are fields of ht_group_desc."""
    global _world
    if _world is not None:
        _adapter.forget_streams()
    place = _adapter.current.place(device) if device.type != "cpu" else (_abi.CPU, 0)
    if device.type != "cpu":
        # The choices follow some lines that describe the machine.
        lines = _adapter.current.stream(device).tuning().splitlines()
        choices = "\n".join(line for line in lines if " -> " in line)
        fields["settings"] = f"HALOTILE_TUNING's choices, as a crc32={zlib.crc32(choices.encode())}"
    job = Job(device=place, **fields)
    _world = Group(Flat(job, job.everyone, device))
    return _world


def init(
    *,
    device: torch.device | str | None = None,
    rank: int | None = None,
    size: int | None = None,
    name: str | None = None,
    address: str | None = None,
    token: str | None = None,
    exact: bool = True,
    join_seconds: float = 0,
    heartbeat_seconds: float = 0,
    warning_seconds: float = 0,
    late_seconds: float = 0,
) -> Group:
    """Joins the job that torchrun, mpirun or srun has started; with none, the group has one rank.
    Called again, it returns the same group.

    The device defaults to the GPU of the local rank, which becomes current, or else the CPU.
    Without a launcher, give `rank`, `size`, and a `name` on one host or an `address` and a `token`.
    A limit of 0 takes its variable, such as HALOTILE_LATE_SECONDS, or its default.
    """
    limits = {
        "join_seconds": join_seconds,
        "heartbeat_seconds": heartbeat_seconds,
        "warning_seconds": warning_seconds,
        "late_seconds": late_seconds,
    }
    place = {"rank": rank, "size": size, "name": name, "address": address, "token": token}
    if world := current_world():
        if (
            not exact
            or any(limits.values())
            or any(each is not None for each in (device, *place.values()))
        ):
            raise InvalidArgument(f"this process is already {world}; close that, or pass nothing")
        return world
    if (rank is None) != (size is None):
        raise InvalidArgument(f"rank is {rank} and size is {size}; give both, or neither")
    local_rank = rank or 0
    if rank is None:
        found = read_launcher()
        local_rank = found.local_rank
        place |= {"rank": found.rank, "size": found.size, "token": token or found.token}
        if name is None and address is None:
            place |= {"name": found.name, "address": found.address}
    chosen = _adapter.current.choose_device(device, local_rank, makes_current=True)
    return join(chosen, inexact=not exact, **place, **limits)
