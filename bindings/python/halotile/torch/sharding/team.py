"""The ranks that share some models, and their agenda (agenda.h)."""

import ctypes
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from halotile._abi import Error, InvalidArgument, check, library
from halotile.torch import _adapter
from halotile.torch.ranks.flat import Flat

AFTER_FORWARD, AFTER_BACKWARD, AFTER_MICROBATCHES, AFTER_ALL = range(4)


class Team:
    def __init__(self, flat: Flat) -> None:
        self.flat, self.rank, self.size, self.device = flat, flat.rank, flat.size, flat.device
        self.agenda = ctypes.c_void_p()
        check(library.ht_agenda_create(flat.handle(), ctypes.byref(self.agenda)))
        self.engines: weakref.WeakSet[Any] = weakref.WeakSet()
        self.models_sharded = self.steps = self.microbatches = 0
        self.callback_error: BaseException | None = None
        self.before_meeting: Callable[[], None] = lambda: None
        self._lock = threading.Lock()
        self._alive: dict[int, tuple[ctypes.c_void_p, object]] = {}
        self._dead: list[int] = []
        flat.job.before_barrier[flat.party.ranks] = self.meet
        flat.job.before_leaving.append(self._close)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Team":
        return self

    def __reduce__(self) -> Any:
        raise InvalidArgument(
            "a sharded model cannot be pickled, since a rank has only its part; use ht.save, or "
            "save its state_dict()"
        )

    def call(self, function: Callable[..., int], *arguments: object) -> None:
        if not self.flat.job.is_open:
            self.flat.handle()  # which says why
        with self._lock:
            status = function(*arguments)
            cause, self.callback_error = self.callback_error, None
            if cause is not None:
                raise cause
            check(status)

    def queue(self, function: Callable[..., int], *arguments: object) -> None:
        """A call whose last argument is the current stream."""
        self.call(function, *arguments, _adapter.current.stream(self.device).handle)

    def declare(self, steps: int, microbatches: int) -> None:
        self.call(library.ht_agenda_declare, self.agenda, steps, microbatches)
        self.steps, self.microbatches = steps, microbatches

    def settle(self, stage: int) -> None:
        self.flat.handle()  # notes the caller's line, for messages
        self.queue(library.ht_agenda_settle, self.agenda, stage)
        if stage != AFTER_FORWARD:
            self._bury()

    def meet(self) -> None:
        """Serves the other ranks until all have come here. Inside a step of microbatches, or with
        one rank, there is nothing to wait for."""
        self.before_meeting()
        if self.size > 1 and not self.microbatches:
            self.settle(AFTER_ALL)

    def require_no_microbatches(self, what: str) -> None:
        if self.microbatches:
            raise InvalidArgument(
                f"{what} inside ht.microbatches, where the gradients are not whole yet; move it "
                "after the block"
            )

    def adopt(self, engine: Any, handle: ctypes.c_void_p, callbacks: object) -> None:
        """Destroys the shards after their engine, or with the group."""
        self.engines.add(engine)
        self._alive[id(handle)] = handle, callbacks
        weakref.finalize(engine, self._mourn, id(handle)).atexit = False

    def _mourn(self, key: int) -> None:
        self._dead.append(key)
        if self.size == 1:  # otherwise another rank may yet ask for them
            self._bury()

    def _bury(self) -> None:
        # The collector may run on any thread, and inside a callback.
        if self.flat.job.is_open and self._lock.acquire(blocking=False):
            try:
                while self._dead:
                    if entry := self._alive.pop(self._dead.pop(), None):
                        library.ht_shards_destroy(entry[0])
            finally:
                self._lock.release()

    def _close(self) -> None:
        with suppress(Error):  # which has been logged
            self.meet()  # rank 0 may still be saving a model
        self._dead += self._alive
        self._bury()
        library.ht_agenda_destroy(self.agenda)
