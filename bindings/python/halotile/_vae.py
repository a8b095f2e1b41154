"""The handles of vae.h."""

import ctypes
import json
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from halotile import _abi
from halotile._abi import check, library
from halotile._stream import Stream

SPILL_NOWHERE, SPILL_TO_HOST, SPILL_TO_FILE = range(3)

Reporter = Callable[[float], object]


def _tree(value: object, kept: list[object], key: str | None = None) -> _abi.Config:
    name = None if key is None else key.encode()
    if isinstance(value, Mapping):
        items = [_tree(each, kept, own) for own, each in value.items()]
    elif isinstance(value, list | tuple):
        items = [_tree(each, kept) for each in value]
    else:
        text = json.dumps(value) if isinstance(value, bool) else str(value)
        return _abi.Config(name, None if value is None else text.encode())
    kept.append(array := (_abi.Config * max(len(items), 1))(*items))
    return _abi.Config(name, None, ctypes.addressof(array), len(items))


class _Handle:
    def __init__(self, kind: str) -> None:
        self.handle = ctypes.c_void_p()
        self._destroy = weakref.finalize(self, getattr(library, f"ht_{kind}_destroy"), self.handle)
        self._destroy.atexit = False

    def close(self) -> None:
        self._destroy()
        self.handle.value = None


class Model(_Handle):
    def __init__(self, config: Mapping[str, object]) -> None:
        super().__init__("vae")
        kept: list[object] = []
        check(library.ht_vae_create(ctypes.byref(_tree(config, kept)), ctypes.byref(self.handle)))
        self.info = _abi.new("vae_info")
        check(library.ht_vae_describe(self.handle, ctypes.byref(self.info)))
        self.weights = [_abi.new("vae_weight_info") for _ in range(self.info.weight_count)]
        for index, weight in enumerate(self.weights):
            check(library.ht_vae_weight_describe(self.handle, index, ctypes.byref(weight)))

    def names(self, encodes: bool) -> dict[str, int]:
        """One half's weights, and their places in the list."""
        return {
            each.name.decode(): index
            for index, each in enumerate(self.weights)
            if bool(each.encodes) == encodes
        }


class Tape(_Handle):
    def __init__(self) -> None:
        super().__init__("vae_tape")


def _relay(report: Reporter | None, raised: list[BaseException]) -> Generator[int, float, None]:
    """A generator, since Ctrl-C would strike a function before its try, and be lost in C."""
    try:
        done = yield 0
        while True:
            done = yield int(report is not None and report(done) is False)
    except GeneratorExit:
        return
    except BaseException as error:
        raised.append(error)
    while True:
        yield 1


class Plan(_Handle):
    """The keywords are fields of ht_vae_plan_desc."""

    def __init__(self, model: Model, shape: Sequence[int], stream: Stream, **fields: Any) -> None:
        super().__init__("vae_plan")
        given = ctypes.pointer(_abi.tensor_at(0, stream.device, _abi.FLOAT32, shape, shape))
        desc = ctypes.byref(_abi.new("vae_plan_desc", input=given, **fields))
        check(
            library.ht_vae_plan_create(model.handle, desc, stream.handle, ctypes.byref(self.handle))
        )
        self.info = _abi.new("vae_plan_info")
        check(library.ht_vae_plan_describe(self.handle, ctypes.byref(self.info)))
        self.output_shape = tuple(self.info.output_shape[: self.info.output_rank])

    def forward(self, stream: Stream, report: Reporter | None, **fields: Any) -> Tape:
        tape = Tape()
        self._run(
            library.ht_vae_forward, (stream.handle, ctypes.byref(tape.handle)), report, fields
        )
        return tape

    def backward(
        self, stream: Stream, report: Reporter | None, tape: Tape | None, **fields: Any
    ) -> None:
        self._run(library.ht_vae_backward, (tape and tape.handle, stream.handle), report, fields)

    def _run(
        self, call: Any, last: tuple[Any, ...], report: Reporter | None, fields: dict[str, Any]
    ) -> None:
        raised: list[BaseException] = []
        relay = _relay(report, raised)
        next(relay)
        args = _abi.new("vae_args", progress=_abi.Progress(relay.send), **fields)
        status = call(self.handle, ctypes.byref(args), *last)
        if raised:
            raise raised.pop()
        check(status)
