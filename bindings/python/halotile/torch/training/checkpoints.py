"""`ht.save`, `ht.load` and `ht.export`."""

import json
import operator
import os
import secrets
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from halotile._abi import InvalidArgument, RankMismatch
from halotile.torch import _files
from halotile.torch.ranks.flat import Flat
from halotile.torch.ranks.group import init
from halotile.torch.sharding.interop import before_writing, teams_of
from halotile.torch.training import contents, store
from halotile.torch.training.saving import Saving
from halotile.torch.training.store import MANIFEST, Checkpoint, CheckpointError

Folder = str | os.PathLike[str]
Result = TypeVar("Result")

_savings: dict[Any, Saving] = {}  # the latest of each job
_resumed: set[Path] = set()


def _named(things: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    """Those without a name are model, model2, optimizer and so on."""
    counts, result = Counter[str](), dict(named)
    for each in named.values():
        contents.kind_of(each)
    for each in things:
        kind = contents.kind_of(each)
        counts[kind] += 1
        name = kind if counts[kind] == 1 else f"{kind}{counts[kind]}"
        if name in result:
            raise InvalidArgument(f"{name} is given twice; name each of them with a keyword")
        result[name] = each
    if not result:
        raise InvalidArgument("nothing is given; give a model, an optimizer or other state")
    return result


def _ranks_of(things: dict[str, Any]) -> Flat:
    """Once they have all come, and have finished the last save."""
    parameters = [each for thing in things.values() for each in contents.parameters_in(thing)]
    teams = teams_of(parameters)
    if len(teams) > 1:
        raise InvalidArgument("the models are sharded over different groups; save them apart")
    before_writing(parameters, "a checkpoint is saved or loaded")
    flat = teams[0].flat if teams else init().flat
    if flat.job in _savings:
        _savings[flat.job].wait()
    return flat


def _together(flat: Flat, attempt: Callable[[], Result]) -> Result:
    """If it fails on any rank, it fails on all."""
    try:
        result = attempt()
    except Exception as error:
        flat.texts_of(("!" if isinstance(error, OSError) else "?") + str(error)[:600])
        raise
    for rank, text in enumerate(flat.texts_of("")):
        if text:
            raise (CheckpointError if text[0] == "!" else InvalidArgument)(
                f"{text[1:]} (rank {rank})"
            )
    return result


def _steps_of_rank_0(flat: Flat, folder: Path) -> tuple[list[int], list[int]]:
    """All, and those with a manifest."""
    steps = (
        _together(flat, lambda: store.steps_in(folder)) if flat.rank == 0 else _together(flat, list)
    )
    ended = [each for each in steps if (store.step_folder(folder, each) / MANIFEST).exists()]
    steps, ended = json.loads(flat.texts_of(json.dumps([steps, ended]))[0])
    return steps, ended


def _checked_step(step: int) -> int:
    if not 0 <= operator.index(step) < 10**18:
        raise InvalidArgument(f"step is {step}, but must be 0 or more")
    return int(step)


def save(
    folder: Folder, *things: Any, step: int | None = None, keep: int = 2, **named: Any
) -> Saving:
    """Copies the things to the host, and writes them to folder/step-N in the background. All ranks
    call it. They are models, optimizers, EMAs, dicts, or anything else with `state_dict`.

    `step` defaults to one more than the last. Only the newest `keep` checkpoints stay. A failure is
    logged at once, and raised by the result's `wait()` or by the next save or load.
    """
    if operator.index(keep) < 1:
        raise InvalidArgument(f"keep is {keep}, but must be 1 or more")
    path, given = Path(folder).expanduser().absolute(), _named(things, named)
    flat = _ranks_of(given)
    _, ended = _steps_of_rank_0(flat, path)
    step = max(ended, default=0) + 1 if step is None else _checked_step(step)
    if ended and step < ended[0] and path.resolve() not in _resumed:
        raise InvalidArgument(
            f"step is {step}, but {path} has step {ended[0]} of another run; resume with ht.load, "
            "or choose another folder"
        )
    if ended:  # so that another program's or a later version's are not tidied away
        _together(flat, lambda: _refuse_foreign(store.step_folder(path, ended[0]), flat))
    snapshot = _together(flat, lambda: contents.Snapshot(given, flat.rank, flat.size))
    summary = f"step {step} with {len(snapshot.arrays)} arrays"
    summary += f" (digest {zlib.crc32(json.dumps(snapshot.arrays, sort_keys=True).encode())})"
    texts = [each.split(" ", 1) for each in flat.texts_of(f"{secrets.token_hex(4)} {summary}")]
    for rank, (_, text) in enumerate(texts):
        if text != texts[0][1]:
            raise RankMismatch(f"rank {rank} saves {text}, but rank 0 saves {texts[0][1]}")
    saving = _savings[flat.job] = Saving(flat, path, step, keep, texts[0][0], snapshot)
    leaving = flat.job.before_leaving
    leaving[:] = [each for each in leaving if not isinstance(getattr(each, "__self__", 0), Saving)]
    leaving.append(saving.wait)
    return saving


def _refuse_foreign(path: Path, flat: Flat) -> None:
    try:
        if flat.rank == 0:
            Checkpoint(path)
    except CheckpointError:
        pass  # damaged, but ours


def _find(flat: Flat, folder: Path, step: int | None, missing_ok: bool) -> Checkpoint | None:
    def open_whole(each: int) -> Checkpoint:
        checkpoint = Checkpoint(store.step_folder(folder, each))
        checkpoint.verify(slice(flat.rank, None, flat.size))
        return checkpoint

    if step is None and (folder / MANIFEST).exists() and folder.name[5:].isdecimal():
        folder, step = folder.parent, int(folder.name[5:])
    steps, ended = _steps_of_rank_0(flat, folder)
    problems = []
    for each in steps if step is None else [_checked_step(step)]:
        try:
            found = _together(flat, lambda each=each: open_whole(each))  # type: ignore[misc]
        except CheckpointError as error:
            if step is not None:
                raise CheckpointError(
                    f"step {step} is not whole: {error}; {folder} has {ended}"
                ) from None
            problems.append(f"step {each} is not whole: {error}")
            if flat.rank == 0:
                warnings.warn(
                    f"halotile: passing over a checkpoint, since {problems[-1]}", stacklevel=3
                )
        else:
            return found
    if ended:
        raise CheckpointError(f"{folder} has no whole checkpoint: {'; '.join(problems)}")
    if not missing_ok:
        raise CheckpointError(f"{folder} has no checkpoint; to start afresh, pass missing_ok=True")
    return None


def load(
    folder: Folder, *things: Any, step: int | None = None, missing_ok: bool = False, **named: Any
) -> int:
    """Reads the newest whole checkpoint, or that of `step`, into things given as to `save`,
    on any number of ranks. Returns its step; or with `missing_ok`, 0 if none was ever finished."""
    path, given = Path(folder).expanduser().absolute(), _named(things, named)
    flat = _ranks_of(given)
    with flat.job.busy(f"loading {path}"):
        checkpoint = _find(flat, path, step, missing_ok)
        if checkpoint is None:
            return 0
        loads = _together(
            flat, lambda: [contents.prepare_to_load(checkpoint, *each) for each in given.items()]
        )
        _together(flat, lambda: [each() for each in loads])
    _resumed.add(checkpoint.folder.parent.resolve())
    return checkpoint.step


def export(
    folder: Folder,
    out: Folder,
    *,
    model: str = "model",
    ema: str | None = None,
    step: int | None = None,
) -> None:
    """Writes a checkpoint's diffusers model as a folder for `from_pretrained`, with the averages of
    the EMA of that name if one is given. It needs one process, and no model."""
    from safetensors.torch import save_file

    group = init()
    if group.flat.job in _savings and _savings[group.flat.job].is_pending:
        raise InvalidArgument("a save may still be under way; call its wait() on all ranks first")
    alone = group.subset([group.rank]).flat
    checkpoint = _find(alone, Path(folder).expanduser().absolute(), step, False)
    assert checkpoint is not None
    state = contents.state_of(checkpoint, model, "model")
    config = checkpoint.things[model].get("config")
    if config is None:
        raise InvalidArgument(f"{model} is no diffusers model; read it with ht.load instead")
    averages = {} if ema is None else contents.state_of(checkpoint, ema, "ema")["averages"]
    if strays := averages.keys() - state.keys():
        raise InvalidArgument(
            f"{ema} averages {min(strays)}, which {model} lacks; name its own EMA"
        )
    by_array = {state[name].key: each for name, each in averages.items()}  # for tied names
    weights = {
        name: by_array.get(each.key, each).read().contiguous() for name, each in state.items()
    }
    target = Path(out).expanduser()
    target.mkdir(parents=True, exist_ok=True)
    with _files.replacing(target / "diffusion_pytorch_model.safetensors") as partial:
        save_file(weights, partial, metadata={"format": "pt"})
    _files.write_atomically(target / "config.json", json.dumps(config, indent=2) + "\n")
