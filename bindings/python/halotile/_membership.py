"""A process's place in a job, and the handles of its groups."""

import atexit
import ctypes
import logging
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from halotile import _abi
from halotile._abi import InvalidArgument, check, library

log = logging.getLogger("halotile")


def _encoded(text: str) -> bytes:
    return text.replace("\0", " ").encode(errors="replace")


def _tell(status: int, message: bytes, _: int) -> None:
    """A failure too, since a rank that is computing would not hear of it for a while."""
    log.log(
        logging.ERROR if status else logging.WARNING,
        "halotile: %s",
        message.decode(errors="replace"),
    )


_LISTENER = _abi.Listener(_tell)


def read_launcher() -> Any:
    launcher = _abi.new("launcher_info")
    check(library.ht_launcher_read(ctypes.byref(launcher)))
    return launcher


class Party(NamedTuple):
    """Says which group, as ht_group_subset_desc does."""

    ranks: tuple[int, ...]
    name: str = ""
    late_seconds: float = 0


class Job:
    """Holds the handles of all its groups, and gives them up together."""

    def __init__(self, **fields: Any) -> None:
        """The keywords are fields of ht_group_desc."""
        encoded = {
            name: _encoded(value) if isinstance(value, str) else value
            for name, value in fields.items()
        }
        whole = ctypes.c_void_p()
        desc = _abi.new("group_desc", listener=_LISTENER, **encoded)
        check(library.ht_group_create(ctypes.byref(desc), ctypes.byref(whole)))
        info = _abi.new("group_info")
        check(library.ht_group_describe(whole, ctypes.byref(info)))
        self.rank: int = info.rank
        self.size: int = info.size
        self.transports = tuple(
            each.decode() for each in (info.cpu_transport, info.gpu_transport) if each
        )
        self.everyone = Party(tuple(range(self.size)))
        self._handles = {self.everyone: whole}
        self._process = os.getpid()
        self._long_work: list[str] = []
        self._place = ""
        # For what must serve other ranks first. Barriers are by their ranks; the last to be added
        # to before_leaving runs first.
        self.before_barrier: dict[tuple[int, ...], Callable[[], None]] = {}
        self.before_leaving: list[Callable[[], None]] = []
        self.holders: weakref.WeakSet[Any] = weakref.WeakSet()  # of groups; each has a close()
        atexit.register(self._leave_at_exit)
        # A child of multiprocessing ends without atexit.
        multiprocessing.util.Finalize(None, self._leave_at_exit, exitpriority=0)

    @property
    def is_open(self) -> bool:
        return bool(self._handles) and os.getpid() == self._process

    def handle(self, party: Party) -> ctypes.c_void_p:
        if not self.is_open:
            raise InvalidArgument(
                "the group is closed, or belongs to the process that forked this one; call init()"
            )
        if party not in self._handles:
            desc = _abi.new(
                "group_subset_desc",
                count=len(party.ranks),
                ranks=(ctypes.c_int32 * len(party.ranks))(*party.ranks),
                name=_encoded(party.name),
                late_seconds=party.late_seconds,
            )
            made, whole = ctypes.c_void_p(), self._handles[self.everyone]
            check(library.ht_group_subset(whole, ctypes.byref(desc), ctypes.byref(made)))
            self._handles[party] = made
        return self._handles[party]

    def mark_caller(self, skipped: Sequence[str]) -> None:
        """Notes the nearest line outside those packages, as where this rank is."""
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in skipped:
            frame = frame.f_back
        place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        if place != self._place:
            self._place = place
            check(library.ht_group_mark(self.handle(self.everyone), _encoded(place)))

    @contextmanager
    def busy(self, work: str) -> Iterator[None]:
        check(library.ht_group_busy(self.handle(self.everyone), _encoded(work)))
        self._long_work.append(work)
        try:
            yield
        finally:
            self._long_work.pop()
            outer = _encoded(self._long_work[-1]) if self._long_work else None
            if self.is_open:
                check(library.ht_group_busy(self.handle(self.everyone), outer))

    def check(self) -> None:
        check(library.ht_group_check(self.handle(self.everyone)))

    def abort(self, reason: str) -> None:
        check(library.ht_group_abort(self.handle(self.everyone), _encoded(reason)))

    def history(self) -> str:
        text, size = ctypes.create_string_buffer(1 << 16), ctypes.c_size_t()
        whole = self.handle(self.everyone)
        check(library.ht_group_history(whole, text, len(text), ctypes.byref(size)))
        return text.raw[: size.value].decode(errors="replace")

    def leave(self) -> None:
        try:
            if self.is_open and self.before_leaving:
                self.before_leaving.pop()()
        finally:
            if self.is_open and self.before_leaving:
                self.leave()
            for holder in list(self.holders) if self.is_open else ():
                holder.close()
            while self.is_open:
                library.ht_group_destroy(self._handles.popitem()[1])

    def _leave_at_exit(self) -> None:
        error = getattr(sys, "last_value", None)  # an exception that nothing caught
        if self.is_open and error is not None and not hasattr(sys, "ps1"):
            self.abort(f"{type(error).__name__}: {error}")
        self.leave()
