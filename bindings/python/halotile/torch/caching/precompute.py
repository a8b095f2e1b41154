"""`ht.precompute`. An entry is named after its sample's content, so whatever is already there under
that name is right."""

import fcntl
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halotile._abi import Error, InvalidArgument, RankMismatch
from halotile.torch.caching import store
from halotile.torch.caching.stamps import stamp_of
from halotile.torch.caching.store import BARE, MARK, Cache, CacheError, Shards
from halotile.torch.ranks.group import Group, init

MOST_HELD_BYTES = 256 << 20
SECONDS_BETWEEN_REPORTS = 10


@contextmanager
def _working(group: Group, work: str) -> Iterator[None]:
    """The others wait for as long as this takes, and learn at once if it fails."""
    try:
        with group.busy(work):
            yield
    except Exception as error:
        if group.size > 1:
            with suppress(Error):
                group.abort(f"{work}: {type(error).__name__}: {error}")
        raise
    group.barrier()  # which serves sharded models meanwhile


def _try_lock(path: Path, stack: ExitStack) -> bool:
    descriptor = os.open(path, os.O_RDONLY)
    stack.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # any other is of a file system without locks
        return not isinstance(error, BlockingIOError)
    return True


def _claim(folder: Path, maker: str, stack: ExitStack) -> bool:
    """Keeps other writers out. Says whether shards may be removed, which a run may be reading."""
    folder.mkdir(parents=True, exist_ok=True)
    earlier_maker = maker
    try:
        earlier_maker = store.read_index(folder)[0]["maker"]
    except CacheError:  # one that is missing or damaged is made again
        if (folder / store.INDEX).exists() and not store.shard_files(folder):
            raise InvalidArgument(
                f"{folder} has a {store.INDEX} of its own; choose another"
            ) from None
    (folder / MARK).touch()
    if not _try_lock(folder / MARK, stack):
        raise CacheError(f"another job is writing to {folder}; stop it, or choose another")
    if not (is_unread := _try_lock(folder, stack)) and earlier_maker != maker:
        raise CacheError(f"a run is reading {folder}, which this would replace; choose another")
    return is_unread


def _describe(group: Group, keys: Sequence[Any]) -> list[dict[str, str]]:
    """The index's lines. Each rank reads only its share, since that may mean decoding pictures."""
    sizes = group.even_sizes(len(keys))
    first, own = sum(sizes[: group.rank]), []
    with _working(group, "reading the samples to precompute"):
        for index in range(first, first + sizes[group.rank]):
            key = keys[index]
            own.append(
                {"entry": stamp_of(key, names_paths=True)}
                | ({"key": key} if isinstance(key, str) else {})
            )
    text = torch.frombuffer(bytearray(json.dumps(own).encode() + b"\n"), dtype=torch.uint8)
    everyones = group.all_gather(text.to(group.device)).cpu().numpy().tobytes()
    group.barrier()  # after which a failed gather has raised
    return [sample for line in everyones.splitlines() for sample in json.loads(line)]


def _tensors_of(result: Any, indices: Sequence[int], is_batch: bool) -> list[dict[str, Tensor]]:
    fields = {BARE: result} if isinstance(result, Tensor) else result
    if not isinstance(fields, Mapping) or not fields:
        raise InvalidArgument(
            f"fn returned a {type(result).__name__}, but must return a tensor or a dict of some"
        )
    samples: list[dict[str, Tensor]] = [{} for _ in indices]
    for field, value in fields.items():
        if not isinstance(field, str) or not isinstance(value, Tensor):
            raise InvalidArgument(
                f"fn returned {field!r}: {type(value).__name__}, but needs a name and a tensor"
            )
        rows = (value if is_batch else value[None]).detach().cpu()
        if rows.shape[:1] != (len(indices),):
            raise InvalidArgument(
                f"fn returned {list(value.shape)} for {len(indices)} samples, but needs a row each"
            )
        for index, sample, row in zip(indices, samples, rows, strict=True):
            has_overflowed = row.dtype == torch.float16 and row.isinf().any()
            if has_overflowed or (row.is_floating_point() and row.float().isnan().any()):
                raise InvalidArgument(
                    f"fn returned NaN, or infinity in fp16, for sample {index}; try bf16 or fp32"
                )
            sample[field] = row.clone(memory_format=torch.contiguous_format)
    return samples


def _own_shards(group: Group, missing: list[int], total: int, batch: int) -> list[list[int]]:
    """No shard or batch depends on the ranks, or on where an earlier run ended."""
    each = max(1, min(total // 64, 256) // batch) * batch
    starts = range(each * group.rank, len(missing), each * group.size)
    return [missing[first : first + each] for first in starts]


class _Progress:
    def __init__(self, group: Group, out: Path, total: int) -> None:
        self._shows, self._out, self._total, self._done = group.rank == 0, out, total, 0
        self._start = self._last = time.monotonic()

    def add(self, count: int) -> None:
        self._done += count
        if self._shows and (now := time.monotonic()) > self._last + SECONDS_BETWEEN_REPORTS:
            self._last, left = now, (now - self._start) * (self._total / self._done - 1)
            share = f"{self._done}/{self._total} on rank 0"
            print(f"precomputing {self._out}: {share}, {left / 60:.1f} min left", file=sys.stderr)


def precompute(
    fn: Callable[[Any], Any],
    dataset: Sequence[Any],
    out: str | os.PathLike[str],
    *,
    made_by: Any = None,
    keys: Sequence[Any] | None = None,
    batch: int | None = None,
    notes: Any = None,
    group: Group | None = None,
) -> Cache:
    """Runs `fn` on each sample, once over all ranks, and keeps the results in the folder `out`. All
    ranks call it. Called again, it computes only what is missing or has changed.

    `fn` returns a tensor or a dict of them, and runs without gradients. With `batch` it gets a list
    of up to so many samples, and returns a row each.

    A sample is known by its content, and a Path by its file's too. `keys`, one each, take the
    place of samples that are slow to load or random. `made_by` is whatever else decides the
    results, such as the Path of a model's folder; if it changes, all are computed again. `notes`
    is any JSON value to keep with them.
    """
    group, out = group or init(), Path(out)
    if batch is not None and (not isinstance(batch, int) or batch < 1):
        raise InvalidArgument(f"batch is {batch!r}, but must be 1 or more, or None")
    if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
        raise InvalidArgument(
            f"dataset is a {type(dataset).__name__}, but needs indices; try list(dataset)"
        )
    if keys is not None and len(keys) != len(dataset):
        raise InvalidArgument(
            f"keys has {len(keys)} entries, but needs one for each of {len(dataset)}"
        )
    json.dumps(notes)  # now, and not after the work
    if len(set(calls := group.flat.texts_of(f"{len(dataset)} samples, batch={batch}"))) > 1:
        raise RankMismatch(f"the ranks have {calls}, but each must pass the whole data set")

    with ExitStack() as stack:
        maker, may_remove = "", False
        with _working(group, "checking what makes the cache"):
            if group.rank == 0:
                maker = stamp_of(made_by)
                may_remove = _claim(out, maker, stack)
        maker = group.flat.texts_of(maker)[0]
        samples = _describe(group, dataset if keys is None else keys)
        firsts = {samples[index]["entry"]: index for index in reversed(range(len(samples)))}
        with _working(group, "reading the cache"):
            if not out.is_dir():
                raise CacheError(f"rank {group.rank} does not see {out}; all must share the folder")
            found = Shards(out, maker)
        if found.has_other_makers and group.rank == 0:
            logging.getLogger("halotile").warning(
                "halotile: what makes %s has changed; the old results go once the new are whole",
                out,
            )
        missing = sorted(index for entry, index in firsts.items() if entry not in found.places)
        shards = _own_shards(group, missing, len(firsts), batch or 1)
        progress = _Progress(group, out, sum(map(len, shards)))

        def write(shard: list[int]) -> None:
            held: dict[str, Tensor] = {}
            for first in range(0, len(shard), batch or 1):
                group.check()
                indices = shard[first : first + (batch or 1)]
                result = fn([dataset[each] for each in indices] if batch else dataset[indices[0]])
                for index, tensors in zip(
                    indices, _tensors_of(result, indices, bool(batch)), strict=True
                ):
                    held |= {f"{samples[index]['entry']}/{k}": v for k, v in tensors.items()}
                if (
                    indices[-1] == shard[-1]
                    or sum(v.nbytes for v in held.values()) > MOST_HELD_BYTES
                ):
                    store.write_shard(out, maker, held)
                    held = {}
                progress.add(len(indices))

        with _working(group, f"precomputing {out}"), torch.no_grad():
            for shard in shards:
                write(shard)
        with _working(group, "writing the cache's index"):
            if group.rank == 0:
                if firsts.keys() - (found := Shards(out, maker)).places.keys():
                    raise CacheError(f"rank 0 does not see all of {out}; all must share the folder")
                store.write_index(out, maker, notes, samples)
                if may_remove:
                    found.keep_only(firsts)
    return Cache(out)
