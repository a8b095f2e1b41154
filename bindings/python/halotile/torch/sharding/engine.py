"""One set of the library's shards (shards.h), seen as tensors."""

import ctypes
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halotile import _abi
from halotile._abi import InvalidArgument, library
from halotile.torch import _adapter
from halotile.torch.sharding.forecast import Forecast
from halotile.torch.sharding.memory import Blocks, guarded, view_of
from halotile.torch.sharding.specs import Spec, describe
from halotile.torch.sharding.team import Team

VALUE, GRADIENT = 0, 1
FLOAT_BYTES = 4

# By the parameter's id. A reference from the parameter would make a cycle through autograd's
# nodes, which Python could never collect.
PIECES: "weakref.WeakValueDictionary[int, Piece]" = weakref.WeakValueDictionary()


class Piece:
    """A sharded parameter. `parameter` holds this rank's range of it, as [count, 1, ...] so that
    rules by `ndim` still pick it."""

    def __init__(self, spec: Spec, index: int, parameter: Tensor, unit: "Unit") -> None:
        self.spec, self.index, self.parameter, self.unit = spec, index, parameter, unit
        engine = unit.engine
        first, count, address = ctypes.c_int64(), ctypes.c_int64(), ctypes.c_void_p()
        self.place = _abi.new("parameter_place")
        engine.ask(library.ht_shards_range, index, engine.team.rank, out=(first, count))
        engine.ask(library.ht_shards_place, index, out=(self.place,))
        engine.ask(library.ht_shards_local, index, VALUE, out=(address,))
        self.first, self.count = first.value, count.value
        self.local_shape = (self.count, *[1] * (len(spec.shape) - 1))
        self.local_strides = (1,) * len(self.local_shape)
        storage, offset = engine.blocks.find(address.value or 0)
        self.local = view_of(storage, offset, spec.dtype, self.local_shape)
        if not self.place.is_in_place:
            storage, offset = unit.storage, self.place.whole_value
        # Whole while the unit is present. Gradients flow through `tracked`.
        self.plain = view_of(storage, offset, spec.compute_dtype, spec.shape, spec.strides)
        self.tracked: Tensor | None = None
        self.version = 0  # of both, unless the model has written to one

    def bind(self) -> None:
        self.parameter.grad = None
        self.parameter.data = self.local
        PIECES[id(self.parameter)] = self

    def own_part(self, whole: Tensor) -> Tensor:
        flat = whole.permute(self.spec.order).reshape(-1)
        return flat[self.first : self.first + self.count].view(self.local_shape)


class Unit:
    def __init__(self, engine: "Engine", index: int) -> None:
        self.engine, self.index = engine, index
        self.pieces: list[Piece] = []
        self.trainable: list[Piece] = []
        # It is resized, so that what autograd saved is whole again when the unit comes back.
        self.storage = torch.empty(0, device=engine.team.device).untyped_storage()
        self.holds = 0
        self.sums: Tensor | None = None
        self.earlier: dict[Piece, Tensor | None] | None = None  # gradients, before this step's

    def hold(self, in_backward: bool) -> None:
        if self.engine.latest is not self:
            self.engine.turn_to(self, in_backward)
        self.holds += 1

    def sum_of(self, piece: Piece) -> Tensor:
        assert self.sums is not None
        offset = piece.place.local_gradient // FLOAT_BYTES
        return self.sums.as_strided(piece.local_shape, piece.local_strides, offset)

    def _take_earlier_gradients(self) -> dict[Piece, Tensor | None]:
        """So that whatever `grad` holds at the end has come from outside the model."""
        if self.earlier is None:
            found = ((each, each.parameter.grad) for each in self.trainable)
            self.earlier = {each: gradient for each, gradient in found if gradient is not None}
            for each in self.earlier:
                each.parameter.grad = None
        return self.earlier

    def lend(self, array: int, size: int) -> int:
        if array == VALUE:
            return int(self.storage.resize_(size).data_ptr())
        team = self.engine.team
        self.sums = torch.zeros(-(-size // FLOAT_BYTES), dtype=torch.float32, device=team.device)
        if earlier := self._take_earlier_gradients():
            torch._foreach_copy_([self.sum_of(each) for each in earlier], list(earlier.values()))
            self.sums *= team.microbatches or team.size  # since the mean is taken of all
            self.earlier = dict.fromkeys(earlier)
        return int(self.sums.data_ptr())

    def offer(self, gradients: Sequence[Tensor | None]) -> None:
        """One for each trainable piece."""
        engine, address = self.engine, ctypes.c_void_p()
        given = {
            piece: each.to_dense() if each.is_sparse else each
            for piece, each in zip(self.trainable, gradients, strict=True)
            if each is not None
        }
        self._take_earlier_gradients()
        engine.queue(library.ht_shards_begin_gradients, self.index)
        engine.ask(library.ht_shards_whole, self.trainable[0].index, GRADIENT, out=(address,))
        storage, _ = engine.blocks.find(address.value or 0)
        floats = view_of(storage, 0, torch.float32, (storage.nbytes() // FLOAT_BYTES,))
        places = [
            floats.as_strided(
                each.spec.shape, each.spec.strides, each.place.whole_gradient // FLOAT_BYTES
            )
            for each in given
        ]
        torch._foreach_copy_(places, list(given.values()))
        used = bytes(each in given for each in self.pieces)
        engine.queue(library.ht_shards_offer_gradients, self.index, used)

    def copy(self) -> dict[Piece, Tensor]:
        """Whole, on the host, in the dtypes that they are kept in."""
        size = self.pieces[0].place.copy_bytes
        memory = torch.empty(size, dtype=torch.uint8, device=self.engine.team.device)
        self.engine.queue(library.ht_shards_copy, self.index, memory.data_ptr(), size)
        storage = memory.untyped_storage()
        return {
            each: view_of(
                storage, each.place.copy, each.spec.dtype, each.spec.shape, each.spec.strides
            ).to("cpu", memory_format=torch.contiguous_format, copy=True)
            for each in self.pieces
        }


class Engine:
    """The parameters keep their old data until each piece is bound."""

    def __init__(
        self,
        team: Team,
        specs: Sequence[Spec],
        parameters: Sequence[Tensor],
        strategy: str,
        key: int,
    ) -> None:
        self.team, self.strategy, self.key, self._copies = team, strategy, key, 0
        self.travels = team.size > 1 and strategy != "none"
        self.blocks, self._handle = Blocks(team), ctypes.c_void_p()
        self.units = [Unit(self, index) for index in range(specs[-1].unit + 1)]
        self._create(specs)
        self.pieces: list[Piece] = []
        for index, (spec, parameter) in enumerate(zip(specs, parameters, strict=True)):
            unit = self.units[spec.unit]
            self.pieces.append(Piece(spec, index, parameter, unit))
            unit.storage.resize_(0)
            unit.pieces.append(self.pieces[-1])
            if not spec.frozen:
                unit.trainable.append(self.pieces[-1])
        self.latest: Unit | None = None
        self._present: list[Unit] = []
        self._forecast = Forecast()

    def _create(self, specs: Sequence[Spec]) -> None:
        team, units = self.team, [weakref.ref(each) for each in self.units]

        def lend(index: int, array: int, size: int) -> int | None:
            unit = units[index]()
            return unit.lend(array, size) if unit else None

        def take_back(index: int, array: int) -> None:
            if array == VALUE and (unit := units[index]()):
                unit.storage.resize_(0)

        lender = _abi.Lender(
            None, _abi.Lend(guarded(team, lend)), _abi.TakeBack(guarded(team, take_back))
        )
        desc = describe(
            specs,
            self.strategy,
            allocator=ctypes.pointer(self.blocks.allocator),
            lender=ctypes.pointer(lender),
            agenda=team.agenda,
            key=self.key,
        )
        stream = _adapter.current.stream(team.device)
        stream.sync()  # the shards' own stream clears blocks that this one may have just freed
        team.call(
            library.ht_shards_create,
            team.flat.handle(),
            ctypes.byref(desc),
            stream.handle,
            ctypes.byref(self._handle),
        )
        team.adopt(self, self._handle, desc)

    def ask(self, function: Any, *arguments: object, out: Sequence[Any]) -> None:
        self.team.call(function, self._handle, *arguments, *map(ctypes.byref, out))

    def queue(self, function: Any, *arguments: object) -> None:
        self.team.queue(function, self._handle, *arguments)

    def turn_to(self, unit: Unit, in_backward: bool) -> None:
        """A unit stays until another is wanted, since its next layer usually comes first."""
        guess = self._forecast.after(unit.index, in_backward)
        following = None if guess is None else self.units[guess]
        self._release_idle(unit, following)
        self.queue(library.ht_shards_acquire, unit.index)
        if unit not in self._present:
            self._present.append(unit)
        self.latest = unit
        if following and following not in self._present:
            self.queue(library.ht_shards_prefetch, following.index)
            self._present.append(following)

    def _release_idle(self, *spared: Unit | None) -> None:
        self.latest = None
        for unit in [each for each in self._present if each.holds == 0 and each not in spared]:
            self._present.remove(unit)
            self.queue(library.ht_shards_release, unit.index)

    def end_pass(self) -> None:
        self._release_idle()
        self._forecast.end_pass()

    def expire(self) -> None:
        if self.strategy == "gradients":
            self.queue(library.ht_shards_expire)

    def finish_gradients(self, divisor: int, discards: bool = False) -> None:
        """Makes the mean each parameter's `grad`."""
        summed = [each for each in self.units if each.sums is not None]
        if not summed:
            return
        used = ctypes.create_string_buffer(len(self.pieces))
        self.queue(library.ht_shards_finish_gradients, used)
        is_used = used.raw
        torch._foreach_div_([each.sums for each in summed], divisor)
        strays = []
        for unit in summed:
            for piece in () if discards else unit.trainable:
                if is_used[piece.index] or piece in (unit.earlier or ()):
                    gradient = unit.sum_of(piece)
                    if piece.parameter.grad is not None:  # of a term on the shard itself
                        gradient += piece.parameter.grad
                        strays.append(piece.spec.name)
                    piece.parameter.grad = gradient.to(piece.spec.dtype)
            unit.sums = unit.earlier = None
        if strays and self.team.microbatches:
            raise InvalidArgument(
                f"the loss uses {strays[0]} outside the model, where a rank has only its shard, so "
                "ht.microbatches cannot take its mean; compute that term in a module's forward"
            )

    def norm(self, arrays: dict[Piece, Tensor]) -> Tensor:
        """Collective. Of arrays that are cut as those pieces are."""
        held = {piece: each.float().contiguous() for piece, each in arrays.items()}
        addresses = [held[each].data_ptr() if each in held else None for each in self.pieces]
        norm = torch.empty((), dtype=torch.float32, device=self.team.device)
        place = _adapter.current.place(self.team.device)
        result = _abi.Tensor(norm.data_ptr(), place, 0, _abi.FLOAT32)
        self.queue(
            library.ht_shards_norm,
            (ctypes.c_void_p * len(addresses))(*addresses),
            ctypes.byref(result),
        )
        return norm

    def __deepcopy__(self, memo: dict[int, Any]) -> "Engine":
        """It needs no other rank now, but each must make the copy before any uses it."""
        if self.latest is not None:
            raise InvalidArgument(
                "a sharded model is being copied while it runs; copy it between steps"
            )
        self._copies += 1
        parameters = []
        for piece in self.pieces:
            old = piece.parameter
            blank = nn.Parameter(old.new_empty(0), old.requires_grad)
            parameters.append(memo.setdefault(id(old), blank))
        key = 1 << 32 | zlib.crc32(f"{self.key} {self._copies}".encode())
        specs = [each.spec for each in self.pieces]
        with torch.inference_mode(False), torch.no_grad():
            twin = Engine(self.team, specs, parameters, self.strategy, key)
            for old, new in zip(self.pieces, twin.pieces, strict=True):
                new.local.copy_(old.local)
                new.bind()
        return twin
