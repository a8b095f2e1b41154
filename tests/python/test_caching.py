"""ht.precompute."""

import fcntl
import logging
import os
import time

import numpy as np
import pytest
import torch
from forks import run_ranks
from PIL import Image
from safetensors.torch import load_file

import halotile.torch as ht
from halotile import Error, InvalidArgument, RankMismatch, Unsupported


@pytest.fixture
def alone():
    group = ht.init()
    yield
    group.close()


class Squares:
    def __init__(self, fails_at=None):
        self.seen, self.fails_at = [], fails_at

    def __call__(self, number):
        if number == self.fails_at:
            raise KeyError("planted")
        self.seen.append(number)
        return {"square": torch.tensor(number**2), "row": torch.ones(number % 3, 2).bfloat16().T}


def tensors_in(folder):
    return {
        path.name: {name: value.tolist() for name, value in load_file(path).items()}
        for path in folder.glob("*.safetensors")
    }


def square_all(out, count):
    cache = ht.precompute(fn := Squares(), range(count), out)
    assert [int(each["square"]) for each in cache] == [each**2 for each in range(count)]
    assert all(cache[each]["row"].shape == (2, each % 3) for each in range(count))
    return fn.seen


@pytest.mark.parametrize("count", [0, 2, 200])
def test_each_sample_is_computed_once_and_the_files_do_not_depend_on_the_ranks(tmp_path, count):
    shares = run_ranks(3, square_all, tmp_path / "three", count)
    assert sorted(each for share in shares for each in share) == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 3
    run_ranks(1, square_all, tmp_path / "one", count)
    assert tensors_in(tmp_path / "one") == tensors_in(tmp_path / "three")


def test_it_resumes_and_mends_damage(tmp_path, alone, caplog):
    with pytest.raises(KeyError, match="planted"):
        ht.precompute(Squares(fails_at=100), range(200), tmp_path / "a")
    with pytest.raises(Error, match="finish the command"):
        ht.Cache(tmp_path / "a")
    assert square_all(tmp_path / "a", 200) == list(range(99, 200))
    square_all(tmp_path / "b", 200)
    assert tensors_in(tmp_path / "a") == tensors_in(tmp_path / "b")

    shard = min((tmp_path / "a").glob("shard-*"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(Error, match=r"lacks [23] of its 200"):
        ht.Cache(tmp_path / "a")
    with caplog.at_level(logging.WARNING):
        assert 2 <= len(square_all(tmp_path / "a", 200)) <= 3
    assert shard.name in caplog.text


def test_a_changed_sample_file_or_maker_is_noticed(tmp_path, alone):
    (file := tmp_path / "file").write_text("one")
    array = np.zeros((2, 3), np.uint8)
    samples = [
        file,
        "text",
        {"a": torch.zeros(2)},
        array,
        Image.fromarray(array + 1),
        (1, None),
        "text",
    ]
    seen = []

    def count(sample):
        seen.append(sample)
        return torch.tensor(len(seen))

    def run(**options):
        return [int(each) for each in ht.precompute(count, samples, tmp_path / "out", **options)]

    assert run() == run() == [1, 2, 3, 4, 5, 6, 2]
    file.write_text("two")
    samples[2]["a"] += 1
    array[0, 0] = 9
    assert run() == [7, 2, 8, 9, 5, 6, 2]
    assert run(made_by=[file, 2]) == [10, 11, 12, 13, 14, 15, 11]
    assert len(tensors_in(tmp_path / "out")) == 6
    assert run(keys="abcdefg") == run(keys=list("abcdefg")) == list(range(16, 23))


def test_palettes_names_and_linked_folders_count(tmp_path, alone):
    red, blue = (Image.new("P", (2, 2), colour) for colour in ("red", "blue"))
    (tmp_path / "weights").mkdir()
    (tmp_path / "model").mkdir()
    (tmp_path / "model/link").symlink_to(tmp_path / "weights")
    for name in ("cat", "dog"):
        (tmp_path / name).write_text("the same")
    samples, seen = [red, blue, tmp_path / "cat", tmp_path / "dog"], []
    for content in "aab":
        (tmp_path / "weights/file").write_text(content)
        ht.precompute(
            lambda each: seen.append(each) or torch.ones(1),
            samples,
            tmp_path / "out",
            made_by=tmp_path / "model",
        )
    assert len(seen) == 8


def test_a_users_index_and_a_cache_that_a_run_reads_are_kept(tmp_path, alone):
    (tmp_path / "index.jsonl").write_text('{"mine": 1}')
    with pytest.raises(InvalidArgument, match="of its own"):
        square_all(tmp_path, 2)
    square_all(out := tmp_path / "out", 2)
    fcntl.flock(reader := os.open(out, os.O_RDONLY), fcntl.LOCK_SH)
    ht.precompute(Squares(), [5], out)
    with pytest.raises(Error, match="a run is reading"):
        ht.precompute(Squares(), [5], out, made_by="another")
    os.close(reader)
    assert len(tensors_in(out)) == 3


def through_a_sharded_model(out):
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 2)).requires_grad_(False)
    samples = list(torch.randn(9, 3))
    wanted, device = model(torch.stack(samples)), ht.init().device
    ht.shard(model)
    cache = ht.precompute(lambda rows: model(torch.stack(rows).to(device)), samples, out, batch=2)
    torch.testing.assert_close(torch.stack(list(cache)), wanted)


def test_ranks_with_unequal_shares_may_use_a_sharded_model(tmp_path):
    run_ranks(3, through_a_sharded_model, tmp_path)


def slow_on_rank_1(out):
    def work(number):
        time.sleep(1.5 * number)
        return torch.tensor(number)

    assert len(ht.precompute(work, [0, 1], out)) == 2


def test_a_slow_rank_is_waited_for(tmp_path):
    run_ranks(2, slow_on_rank_1, tmp_path, variables={"HALOTILE_LATE_SECONDS": 0.5})


def failure(out, count):
    with pytest.raises((KeyError, Error)) as caught:
        ht.precompute(Squares(fails_at=1), range(count or 3 + int(os.environ["RANK"])), out)
    return caught.type, str(caught.value)


def test_one_ranks_failure_or_other_data_is_told_to_all(tmp_path):
    (_, told), (kind, _) = run_ranks(2, failure, tmp_path, 4)
    assert kind is KeyError and "rank 1" in told and "planted" in told
    assert {kind for kind, _ in run_ranks(2, failure, tmp_path, 0)} == {RankMismatch}


@pytest.mark.parametrize(
    ("fn", "dataset", "options", "message"),
    [
        (torch.tensor, [float("nan")], {}, "NaN.* sample 0"),
        (lambda big: torch.tensor(big).half(), [1e6], {}, "infinity in fp16"),
        (str, [1], {}, "must return a tensor"),
        (lambda _: {"a": 1}, [1], {}, "needs a name and a tensor"),
        (lambda _: torch.zeros(3), [1, 2], {"batch": 2}, "needs a row each"),
        (torch.tensor, [1], {"batch": 0}, "batch is 0"),
        (torch.tensor, [1], {"keys": []}, "keys has 0"),
        (torch.tensor, iter([1]), {}, "try list"),
        (torch.tensor, [object()], {}, "give keys"),
    ],
)
def test_mistakes_are_explained(tmp_path, alone, fn, dataset, options, message):
    with pytest.raises(InvalidArgument, match=message):
        ht.precompute(fn, dataset, tmp_path, **options)


def test_a_newer_cache_is_left_alone(tmp_path, alone):
    square_all(tmp_path, 2)
    index = tmp_path / "index.jsonl"
    index.write_text(newer := index.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(Unsupported, match="upgrade it"):
        square_all(tmp_path, 3)
    assert index.read_text() == newer
