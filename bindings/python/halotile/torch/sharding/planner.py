"""`ht.plan`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from halotile._abi import InvalidArgument
from halotile._sizes import parse_size
from halotile.torch.sharding.engine import PIECES
from halotile.torch.sharding.shard import require_module
from halotile.torch.sharding.specs import Options, Spec, choose_specs, measure

KINDS = ("weights", "gradients", "optimizer", "ema", "frozen", "buffers", "activations", "reserve")
GIB = 1 << 30


@dataclass(frozen=True)
class Row:
    """A setting, and the most bytes of each kind that a rank takes. They do not all peak at once,
    but an allocator seldom reuses one kind's memory for another."""

    strategy: str
    checkpointing: bool
    offloaded: tuple[str, ...]
    kinds: dict[str, int]
    host: int
    traffic: int  # what a rank receives in a step

    @property
    def total(self) -> int:
        return sum(self.kinds.values())


@dataclass(frozen=True)
class Plan:
    cards: int
    memory: int
    rows: list[Row]  # fastest first

    @property
    def best(self) -> Row | None:
        return next((each for each in self.rows if each.total <= self.memory), None)

    def __str__(self) -> str:
        unit, word = (GIB, "GiB") if self.rows[0].total >= 2 * GIB else (1 << 20, "MiB")
        names = (*KINDS, "total", "host", "traffic")
        lines = [
            f"{self.cards} x {self.memory / unit:.1f} {word}. Computed, in {word} a rank:",
            f"{'strategy':10}{'recompute':10}{'offloaded':21}"
            + "".join(f" {each:>7}" for each in names)
            + " fits",
        ]
        for row in self.rows:
            figures = (*(row.kinds[each] for each in KINDS), row.total, row.host, row.traffic)
            lines.append(
                f"{row.strategy:10}{'yes' if row.checkpointing else 'no':10}"
                f"{','.join(row.offloaded) or '-':21}"
                + "".join(
                    f" {x / unit:{max(7, len(n))}.2f}" for n, x in zip(names, figures, strict=True)
                )
                + (" yes" if row.total <= self.memory else " no")
            )
        if (best := self.best) is None:
            return "\n".join(
                [*lines, "Nothing fits; take a smaller microbatch, or more or larger cards"]
            )
        advice = [f'strategy="{best.strategy}"', *["gradient checkpointing"] * best.checkpointing]
        advice += [f"offload=True for {' and '.join(best.offloaded)}"] * bool(best.offloaded)
        return "\n".join([*lines, f"The fastest that fits: {', '.join(advice)}"])


def _two_largest_units(specs: Sequence[Spec]) -> int:
    """One in use, and one on its way."""
    sizes = Counter[int]()
    for each in specs:
        sizes[each.unit] += each.elements * each.compute_dtype.itemsize
    return sum(size for _, size in sizes.most_common(2))


@dataclass(frozen=True)
class _Job:
    specs: list[list[Spec]]  # by model
    cards: int
    rounds: int
    states: int
    has_ema: bool
    reserve: int

    def offloads(self) -> Iterator[tuple[str, ...]]:
        """Each costs more time than the one before."""
        has_frozen = any(all(each.frozen for each in specs) for specs in self.specs)
        kinds = ["frozen"] * has_frozen + ["ema"] * self.has_ema + ["optimizer"] * bool(self.states)
        return (tuple(kinds[:count]) for count in range(len(kinds) + 1))

    def row(
        self, strategy: str, checkpointing: bool, offloaded: tuple[str, ...], activations: int
    ) -> Row:
        kinds, host, traffic = dict.fromkeys(KINDS, 0) | {"reserve": self.reserve}, 0, 0
        kinds["activations"] = activations
        passing = 0
        for specs in self.specs:
            if all(each.frozen for each in specs):
                own = [replace(each, offloaded="frozen" in offloaded) for each in specs]
                needs = measure(own, "all", self.cards)
                kinds["frozen"] += needs.values
                host += needs.offloaded
                traffic += self.rounds * needs.gathered
                if needs.whole_values:
                    passing = max(passing, _two_largest_units(specs))
                continue
            needs = measure(specs, strategy, self.cards)
            elements = sum(each.elements for each in specs if not each.frozen)
            halves = sum(s.elements for s in specs if not s.frozen and s.dtype != torch.float32)
            masters = needs.gradients * halves // max(elements, 1) if self.states else 0
            kinds["weights"] += needs.values
            kinds["gradients"] += needs.gradients
            kinds["optimizer"] += self.states * needs.gradients + masters
            kinds["ema"] += self.has_ema * needs.gradients
            kinds["buffers"] += needs.scratch + needs.whole_gradients
            if strategy == "gradients" and self.cards > 1:
                kinds["buffers"] += needs.whole_values
            elif needs.whole_values:
                passing = max(passing, _two_largest_units(specs))
            fetches = {"all": 2 * self.rounds * needs.gathered, "gradients": needs.gathered}
            traffic += self.rounds * needs.reduced + fetches.get(strategy, needs.reduced)
        kinds["buffers"] += passing
        for kind in {"ema", "optimizer"}.intersection(offloaded):
            host, kinds[kind] = host + kinds[kind], 0
        return Row(strategy, checkpointing, offloaded, kinds, host, traffic)


def _forward(model: nn.Module, batch: Any) -> Callable[[], Any]:
    def run() -> Any:
        def blank(each: Tensor) -> Tensor:
            return torch.empty_strided(each.shape, each.stride(), dtype=each.dtype)

        given = tree_map_only(Tensor, blank, batch)
        if isinstance(given, dict):
            return model(**given)
        return model(*given) if isinstance(given, list | tuple) else model(given)

    return batch if callable(batch) else run


def _checkpointing_switches(model: Any) -> tuple[Any, Any] | None:
    if getattr(model, "_supports_gradient_checkpointing", False):  # diffusers
        return model.enable_gradient_checkpointing, model.disable_gradient_checkpointing
    if getattr(model, "supports_gradient_checkpointing", False):  # transformers
        return model.gradient_checkpointing_enable, model.gradient_checkpointing_disable
    return None


def plan(
    models: nn.Module | Sequence[nn.Module],
    batch: Any,
    cards: int,
    memory: int | str,
    *,
    microbatches: int | None = None,
    compute_dtype: torch.dtype | None = None,
    states: int = 2,
    ema: bool = False,
    reserve: int | str = "1.5GB",
) -> Plan:
    """Each rank's memory under each setting. It allocates nothing, and the models, which are not
    sharded yet, may be on the meta device. Print the result, or read its `best`.

    `batch` is one microbatch's arguments for the first model, or a function that runs any of the
    models on made-up CPU tensors and returns the loss. `microbatches` is a step's total, by default
    one a card. `states` counts the optimizer's fp32 arrays. `reserve` is for the device's context,
    NCCL and fragmentation.
    """
    from halotile.torch.sharding.rehearsal import Subject, rehearse  # which is slow to import

    given: list[Any] = list(models) if isinstance(models, list | tuple) else [models]
    microbatches = cards if microbatches is None else microbatches
    for name, value, least in (
        ("cards", cards, 1),
        ("microbatches", microbatches, 1),
        ("states", states, 0),
    ):
        if value < least:
            raise InvalidArgument(f"{name} is {value}, but must be {least} or more")
    room, reserved = parse_size("memory", memory), parse_size("reserve", reserve)
    subjects = []
    for model in given:
        require_module(model)
        if any(id(each) in PIECES for each in model.parameters()):
            raise InvalidArgument("a model is sharded already; plan before ht.shard")
        subjects.append(Subject(model, *choose_specs(model, Options(compute_dtype=compute_dtype))))
    trained = [each.model for each in subjects if not all(spec.frozen for spec in each.specs)]
    if not trained:
        raise InvalidArgument("no model has a trainable parameter; unfreeze the one to train")
    specs = [each.specs for each in subjects if each.specs]
    job = _Job(specs, cards, -(-microbatches // cards), states, ema, reserved)

    forward = _forward(given[0], batch)
    able = {each: switches for each in trained if (switches := _checkpointing_switches(each))}
    idle = [switches for each, switches in able.items() if not each.is_gradient_checkpointing]
    peaks = {len(idle) < len(able): rehearse(subjects, forward, compute_dtype)}
    with ExitStack() as undo:
        for enable, disable in idle:
            enable()
            undo.callback(disable)
        if idle:
            peaks[True] = rehearse(subjects, forward, compute_dtype)
    rows = [
        job.row(strategy, checkpointing, offloaded, found)
        for checkpointing, found in peaks.items()
        for offloaded in job.offloads()
        for strategy in (("gradients", "none", "all") if cards > 1 else ("all",))
    ]
    # Offloaded state crosses the bus twice a step, and the step waits for it. Recomputing adds a
    # third to the arithmetic. The other transfers run beside the computation.
    rows.sort(
        key=lambda r: ("optimizer" in r.offloaded, r.checkpointing, len(r.offloaded), r.traffic)
    )
    return Plan(cards, room, rows)
