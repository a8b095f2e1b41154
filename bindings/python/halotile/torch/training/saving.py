"""Writes a checkpoint in the background. Each rank writes its file and then a receipt. Rank 0 turns
the receipts into the manifest, whose rename is what makes the checkpoint exist. The threads talk
through those files alone, since collectives must keep one order."""

import json
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from halotile.torch import _files
from halotile.torch.ranks.flat import Flat
from halotile.torch.training import store
from halotile.torch.training.contents import Snapshot
from halotile.torch.training.store import MANIFEST, CheckpointError

# For a file that its rank has written to show on rank 0's host.
SECONDS_TO_APPEAR = 120


class _Work(threading.Thread):
    def __init__(self, work: Callable[[], None]) -> None:
        # A daemon, since the job's exit must be able to call it off; that exit waits for it.
        super().__init__(name="ht-save", daemon=True)
        self._work, self._problem = work, ""
        self.start()

    def run(self) -> None:
        try:
            self._work()
        except Exception as error:
            self._problem = str(error) or type(error).__name__
            logging.getLogger("halotile").error("halotile: a save has failed: %s", self._problem)

    def problem(self) -> str:
        self.join()
        return self._problem


class Saving:
    """A checkpoint that is being written."""

    def __init__(
        self, flat: Flat, folder: Path, step: int, keep: int, nonce: str, snapshot: Snapshot
    ) -> None:
        """The nonce keeps its files apart from those of an earlier save of the same step."""
        self.path, self.step = store.step_folder(folder, step), step
        self._flat, self._keep, self._nonce = flat, keep, nonce
        self._parts, self._arrays, self._things = snapshot.parts, snapshot.arrays, snapshot.things
        self._firsts = snapshot.firsts
        self._deadline = float("inf")
        self._writer: _Work | None = _Work(self._write)
        self._committer = _Work(self._commit) if flat.rank == 0 else None

    @property
    def is_pending(self) -> bool:
        return self._writer is not None

    def _file(self, rank: int, suffix: str) -> Path:
        return self.path / f"rank-{rank}-{self._nonce}.{suffix}"

    def _write(self) -> None:
        from safetensors.torch import save_file

        self.path.mkdir(parents=True, exist_ok=True)
        path, parts, self._parts = self._file(self._flat.rank, "safetensors"), self._parts, {}
        save_file(parts, path)
        _files.flush(path)
        ranges = {key: [self._firsts[key], len(each)] for key, each in parts.items()}
        receipt = {"file": {"name": path.name, **_files.fingerprint(path)}, "ranges": ranges}
        _files.write_atomically(self._file(self._flat.rank, "receipt"), json.dumps(receipt))

    def _receipt(self, rank: int) -> Any:
        while not (path := self._file(rank, "receipt")).exists():
            if self._deadline == 0:
                return None
            if time.monotonic() > self._deadline:
                raise CheckpointError(
                    f"it cannot see rank {rank}'s file; all must share the folder"
                )
            time.sleep(0.01)
        return json.loads(path.read_bytes())

    def _commit(self) -> None:
        files, arrays = [], {key: {**each, "parts": []} for key, each in self._arrays.items()}
        for rank in range(self._flat.size):
            if (receipt := self._receipt(rank)) is None:
                return
            files.append(receipt["file"])
            for key, (first, count) in receipt["ranges"].items():
                arrays[key]["parts"].append([rank, first, count])
        store.write_manifest(
            self.path, {"step": self.step, "files": files, "arrays": arrays, "things": self._things}
        )
        _files.flush(self.path.parent)
        with suppress(OSError):
            self._tidy({each["name"] for each in files})

    def _tidy(self, own_files: set[str]) -> None:
        for each in self.path.glob("rank-*"):
            if each.name not in own_files:
                each.unlink()
        kept = 0
        for step in store.steps_in(self.path.parent):
            path = store.step_folder(self.path.parent, step)
            # Later ones are of a course that the run has left.
            if step <= self.step and kept < self._keep and (path / MANIFEST).exists():
                kept += 1
            else:
                (path / MANIFEST).unlink(missing_ok=True)
                for each in (*path.glob("rank-*"), *path.glob(f"{MANIFEST}.partial")):
                    each.unlink()
                if not any(path.iterdir()):  # of the user's own files
                    path.rmdir()

    def _agree(self, problem: str) -> None:
        for rank, text in enumerate(self._flat.texts_of(problem[:400])):
            if text:
                raise CheckpointError(
                    f"rank {rank} could not save {self.path}: {text}. The earlier checkpoints are "
                    "as they were; make room, or choose another folder"
                )

    def wait(self) -> None:
        """Returns once the checkpoint is whole, or raises why not. All ranks call it."""
        writer, self._writer = self._writer, None
        if writer is None:
            return
        try:
            if serve := self._flat.job.before_barrier.get(self._flat.party.ranks):
                serve()
            with self._flat.job.busy(f"saving {self.path}"):
                self._agree(writer.problem())
                self._deadline = time.monotonic() + SECONDS_TO_APPEAR
                self._agree(self._committer.problem() if self._committer else "")
        except CheckpointError:
            self._call_off(writer)
            with suppress(OSError):
                self._remove_own_files()
            raise
        finally:
            self._call_off(writer)

    def _call_off(self, writer: _Work) -> None:
        writer.join()
        self._deadline = 0
        if self._committer:
            self._committer.join()

    def _remove_own_files(self) -> None:
        manifest = self.path / MANIFEST
        if manifest.exists() and self._nonce in manifest.read_text(errors="replace"):
            return  # only a flush has failed
        for each in self.path.glob(f"rank-{self._flat.rank}-{self._nonce}.*"):
            each.unlink()
        (self.path / f"{MANIFEST}.partial").unlink(missing_ok=True)
        self.path.rmdir()
