"""ht.save, ht.load and ht.export."""

import errno
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import threading
import time
import warnings
from functools import partial

import diffusers.training_utils
import pytest
import torch
from sharded import chain, digest, on_ranks, train, weights
from torch import nn
from zoo import build

import halotile
import halotile.torch as ht


class Run:
    def __init__(self, kind=ht.AdamW, strategy="all"):
        self.model = chain()
        self.model[1][0].weight.data = self.model[1][0].weight.data.T.contiguous().T
        ht.shard(self.model, strategy=strategy)
        self.optimizer, self.ema = kind(self.model.parameters()), ht.EMA(self.model, 0.9)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.things = self.model, self.optimizer, self.ema, self.schedule

    def train(self, steps):
        for step in steps:
            train(
                self.model, total=6, steps=[step], optimizer=self.optimizer, clip=0.1, ema=self.ema
            )
            self.schedule.step()
        return self

    def digest(self):
        """Each array is seen whole by taking the weights' place."""
        seen, own = [], [each.detach().clone() for each in self.model.parameters()]
        states = [self.optimizer.state_dict()["state"][index] for index in range(len(own))]
        moments = [[each[name] for each in states] for name in ("exp_avg", "exp_avg_sq")]
        for arrays in (*moments, self.ema.averages.values(), own):
            for parameter, array in zip(self.model.parameters(), arrays, strict=True):
                parameter.data.copy_(array)
            seen.append(digest(weights(self.model)))
        return (*seen, self.ema.updates, self.optimizer.param_groups[0]["lr"])


def s5_first(folder, kind):
    run = Run(kind).train(range(4))
    ht.save(folder, *run.things, step=4, notes={"best": float("inf"), 3: (None, "é")})
    return run.digest(), run.train(range(4, 8)).digest()


def s5_resumed(folder, kind, strategy):
    run, notes = Run(kind, strategy), {}
    assert ht.load(folder, *run.things, notes=notes) == 4
    assert notes == {"best": float("inf"), 3: (None, "é")}
    return run.digest(), run.train(range(4, 8)).digest()


@pytest.mark.parametrize("kind", [ht.AdamW, torch.optim.AdamW])
def test_s5_a_run_resumes_bit_for_bit_on_other_ranks(kind, tmp_path):
    wanted, _ = on_ranks(2, s5_first, tmp_path, kind)
    for size, strategy in [(1, "all"), (3, "all"), (2, "none")]:
        assert on_ranks(size, s5_resumed, tmp_path, kind, strategy) == [wanted] * size


def marked(step):
    """A model all of whose values say which step they are of."""
    model = ht.shard(chain(301, 6), strategy="all" if step % 2 else "none")
    for each in model.parameters():
        nn.init.constant_(each, step)
    return model


def save_steps(folder, *steps):
    for step in steps:
        ht.save(folder, marked(step), step=step)


def resume(folder, **options):
    model = marked(-1)
    with warnings.catch_warnings(record=True) as warned:
        try:
            step = ht.load(folder, model, **options)
        except halotile.Error as error:
            step = str(error)
    value = step if isinstance(step, int) and step else -1
    assert all((each == value).all() for each in weights(model).values())
    return step, " ".join(str(each.message) for each in warned)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    on_ranks(2, save_steps, folder, 1, 2, 4)
    assert sorted(os.listdir(folder)) == ["step-000002", "step-000004"]
    return folder


@pytest.fixture
def saved(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "saved")


def flip(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "is missing": ("rank-1-*", os.remove),
    "has 1000 bytes of": ("rank-1-*", lambda path: os.truncate(path, 1000)),
    "safetensors does not match its checksum": ("rank-0-*", flip),
    "json is missing": ("manifest.json", os.remove),
    "cannot be read": ("manifest.json", lambda path: os.truncate(path, 50)),
    "json does not match its checksum": (
        "manifest.json",
        lambda path: path.write_text(path.read_text().replace("301", "302", 1)),
    ),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_s6_a_damaged_checkpoint_is_named_and_passed_over(saved, words):
    pattern, harm = DAMAGE[words]
    harm(path := next((saved / "step-000004").glob(pattern)))
    (step, warning), *others = on_ranks(3, resume, saved)
    assert (
        {step, *(each for each, _ in others)} == {2} and words in warning and path.name in warning
    )
    for said, _ in on_ranks(2, partial(resume, step=4), saved):
        assert words in said and path.name in said


def test_only_a_folder_that_never_had_a_checkpoint_starts_afresh(saved):
    lenient = partial(resume, missing_ok=True)
    assert on_ranks(1, lenient, saved / "absent")[0][0] == 0
    assert "pass missing_ok=True" in on_ranks(1, resume, saved / "absent")[0][0]
    for path in saved.glob("*/rank-0-*"):
        flip(path)
    assert "has no whole checkpoint" in on_ranks(2, lenient, saved)[1][0]


def test_a_manifest_may_be_laid_out_again_but_a_newer_one_is_refused(saved):
    path = saved / "step-000004" / "manifest.json"
    contents = json.loads(path.read_text())
    text = json.dumps(contents, indent=2, sort_keys=True)
    path.write_text(text + "\n", "utf-8-sig", newline="\r\n")
    assert on_ranks(1, resume, path.parent) == [(4, "")]
    path.write_text(json.dumps(contents | {"version": 2}))
    assert "upgrade it" in on_ranks(1, resume, saved)[0][0]


def misuse(folder):
    model, short = marked(7), ht.shard(chain(301, 5))
    for pattern, call in [
        ("has step 4 of another run", lambda: ht.save(folder, model, step=3)),
        ("a int is given.*step=N", lambda: ht.save(folder, model, 5)),
        ("keep is 0", lambda: ht.save(folder, model, keep=0)),
        ("state/when is a set", lambda: ht.save(folder, {"when": {1}})),
        (r"5\.0\.weight is absent, but \[301, 301\]", lambda: ht.load(folder, short)),
        ("no ema 'ema'; it has model", lambda: ht.load(folder, model, ht.EMA(model))),
        ("no diffusers model", lambda: ht.export(folder, folder / "out")),
    ]:
        with pytest.raises(ValueError, match=pattern):
            call()
    assert all((each == 7).all() for each in model.parameters())
    with pytest.raises(halotile.RankMismatch, match="rank 1 saves step 6"):
        ht.save(folder, model, step=5 + ht.init().rank)
    assert ht.load(folder, model, step=2) == 2
    with pytest.raises(NotImplementedError, match=r"like a shard.*use ht\.EMA"):
        ht.save(folder, diffusers.training_utils.EMAModel(model.parameters()))
    saving = ht.save(folder, model, step=3)
    with pytest.raises(ValueError, match=r"call its wait\(\)"):
        ht.export(folder, folder / "out")
    saving.wait()


def test_misuse_changes_nothing_and_a_run_may_go_back(saved):
    (saved / "step-000004" / "notes.txt").write_text("mine")
    on_ranks(2, misuse, saved)
    assert sorted(os.listdir(saved)) == ["step-000002", "step-000003", "step-000004"]
    assert os.listdir(saved / "step-000004") == ["notes.txt"]


def killed_while_saving(folder, step, victim, delay):
    """Returns how long a save takes, if nobody is killed."""
    model, group = marked(step), ht.init()
    ht.load(folder, marked(-1), missing_ok=True)
    start = time.monotonic()
    if group.rank == victim:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    try:
        ht.save(folder, model, step=step, keep=1).wait()
        if victim is not None:
            time.sleep(60 * (group.rank == victim))
            group.barrier()
    except halotile.RankFailed as error:
        assert f"rank {victim}" in str(error)
    return time.monotonic() - start


@pytest.mark.slow
@pytest.mark.parametrize("kills", [8, pytest.param(50, marks=pytest.mark.full)])
def test_s6_a_kill_around_a_save_never_loses_the_last_whole_checkpoint(kills, tmp_path):
    seconds, last, draw = (
        on_ranks(2, killed_while_saving, tmp_path, 1, None, 0)[0],
        1,
        random.Random(0),
    )
    outcomes = []
    for kill in range(kills):
        step, victim = last + (kill % 5 > 0), draw.randrange(2)  # some write the same step again
        delay = 1.5 * seconds * (kill + draw.random()) / kills
        on_ranks(2, killed_while_saving, tmp_path, step, victim, delay, victim=victim)
        found = on_ranks(1 + kill % 3, resume, tmp_path)[0][0]
        assert found in (last, step)
        outcomes.append(found > last)
        last = found
    print(f"{sum(outcomes)} of {kills} saves were finished")


def without_room(folder, limits_files):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    if limits_files and ht.init().rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, usual[1]))
    words = os.strerror(errno.EFBIG if limits_files else errno.ENOSPC)
    ht.save(folder, marked(5), step=5, keep=1)
    with pytest.raises(OSError, match=f"rank . could not save.*{words}.*make room"):
        ht.save(folder, marked(6), step=6)
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    return resume(folder)


@pytest.mark.parametrize("limits_files", [True, False])
def test_a_full_disk_is_a_clear_error_and_loses_nothing(whole, tmp_path, limits_files, request):
    if not limits_files:
        mount = ["mount", "-t", "tmpfs", "-o", "size=5600k", "none", tmp_path]
        if subprocess.run(mount, capture_output=True, check=False).returncode:
            pytest.skip("a small disk needs the right to mount")
        request.addfinalizer(lambda: subprocess.run(["umount", tmp_path], check=True))
    folder = shutil.copytree(whole, tmp_path / "saved")
    assert [step for step, _ in on_ranks(2, without_room, folder, limits_files)] == [4, 4]
    assert sorted(os.listdir(folder)) == ["step-000002", "step-000004"]


def save_for_export(folder):
    model = ht.shard(build("sana").to(memory_format=torch.channels_last))
    ema, start = ht.EMA(model), weights(model)
    for each in model.parameters():
        each.data.mul_(2)
    ht.save(folder, model, ema)
    return digest(weights(model)), digest(start)


def test_a_checkpoint_is_exported_as_a_diffusers_folder(tmp_path):
    wanted, *_ = on_ranks(3, save_for_export, tmp_path)
    for ema, weights_digest in zip((None, "ema"), wanted, strict=True):
        on_ranks(1, partial(ht.export, ema=ema), tmp_path, tmp_path / "out")
        model = diffusers.SanaTransformer2DModel.from_pretrained(tmp_path / "out")
        assert digest(model.state_dict()) == weights_digest
