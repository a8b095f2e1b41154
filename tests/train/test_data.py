"""IDX files, and which examples each step gets."""

import gzip
import shutil
import struct

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import idx_bytes, write_pictures

IMAGES = "train-images-idx3-ubyte.gz"
LABELS = "train-labels-idx1-ubyte.gz"


@pytest.fixture
def copy(work, data):
    work.configure(data=str(work.folder / "copy"))
    return shutil.copytree(data, work.folder / "copy")


@pytest.mark.parametrize(
    ("rename", "unpack", "keep"),
    [
        (lambda name: name.removesuffix(".gz"), True, False),
        (lambda name: name.removesuffix(".gz"), True, True),
        (lambda name: name, True, False),  # a browser unpacked it and kept the name
        (lambda name: name.removesuffix(".gz").replace("-idx", ".idx"), True, False),
        (lambda name: "emnist-digits-" + name.replace("t10k", "test"), False, False),
        (str.upper, False, False),
    ],
)
def test_the_usual_forms_of_a_data_set_give_the_same_run(
    work, copy, unbroken, rename, unpack, keep
):
    for path in list(copy.iterdir()):
        contents = path.read_bytes()
        if not keep:
            path.unlink()
        (copy / rename(path.name)).write_bytes(gzip.decompress(contents) if unpack else contents)
    (copy / f"._{IMAGES}").write_bytes(b"a Mac's notes")
    assert work.train().results() == unbroken.results()


def test_data_may_name_the_file(work, data, unbroken):
    assert work.train(data=data / IMAGES).results() == unbroken.results()


def unpacked(change):
    return lambda packed: change(gzip.decompress(packed))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (IMAGES, lambda packed: packed[: len(packed) // 2], "cut short"),
        (IMAGES, lambda packed: packed[:-4], "cut short"),
        (IMAGES, lambda packed: packed[:-8] + b"\0\0\0\0" + packed[-4:], "corrupt"),
        (IMAGES, lambda packed: b"", "not an IDX file"),
        (IMAGES, lambda packed: b"<html>Not found</html>", "not an IDX file"),
        (IMAGES, unpacked(lambda plain: plain[:-1]), "needs 1472 bytes, but it has 1471"),
        (IMAGES, unpacked(lambda plain: plain + b"x"), "more than the 1472 bytes"),
        (IMAGES, unpacked(lambda plain: plain[:9]), "inside its header"),
        (IMAGES, unpacked(lambda plain: b"\0\0\x0d" + plain[3:]), "unsigned bytes"),
        (IMAGES, lambda packed: struct.pack(">4I", 0x803, *[2**32 - 1] * 3), "8 GiB"),
        (IMAGES, lambda packed: idx_bytes(np.zeros((0, 8, 8))), "from 1 byte"),
        (IMAGES, lambda packed: idx_bytes(np.zeros(23)), "is it the labels?"),
        (LABELS, lambda packed: idx_bytes(np.zeros(22)), "each of the 23 pictures"),
        ("t10k-images-idx3-ubyte.gz", lambda packed: idx_bytes(np.zeros((7, 4, 4))), "[4,4,1]"),
    ],
)
def test_a_damaged_file_is_named_before_step_1(work, copy, name, damage, message):
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    said = work.refusal(ranks=2)
    assert name in said and message in said


def test_missing_and_ambiguous_files(work, copy):
    for path in copy.glob("t10k*"):
        path.unlink()
    assert "no held-out loss" in work.train(steps=1).said
    (copy / LABELS).unlink()
    assert "no labels beside it" in work.refusal()
    shutil.copy(copy / IMAGES, copy / f"other-{IMAGES}")
    assert "several sets" in work.refusal()
    assert "no file named like" in work.refusal(data=work.out / "checkpoints")


def traced(work, name):
    steps = sorted((work.out / "trace").iterdir())
    return np.concatenate([load_file(path)[name] for path in steps])


@pytest.mark.parametrize("count", [8, 5, 1])
def test_d5_each_epoch_has_every_picture_once_with_fresh_noise(work, count):
    folder = write_pictures(work.folder / "few", count=count)
    work.train(data=folder, ranks=2, batch=4, steps=count, label_dropout=0, trace=True)
    stored = np.frombuffer(gzip.decompress((folder / IMAGES).read_bytes())[16:], np.uint8)
    number_of = {picture.tobytes(): n for n, picture in enumerate(stored.reshape(count, -1))}
    pictures = np.round((traced(work, "pixels") + 1) * 127.5).astype(np.uint8)
    order = np.array([number_of[picture.tobytes()] for picture in pictures])

    epochs = order.reshape(4, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    assert count == 1 or len({tuple(epoch) for epoch in epochs}) > 1
    assert (traced(work, "labels") == order % 3).all()
    assert len({noise.tobytes() for noise in traced(work, "noise")}) == 4 * count


def test_timesteps_noise_and_dropped_labels_have_their_distributions(work):
    work.train(batch=500, microbatch=50, steps=2, ranks=2, trace=True)
    assert np.mean(traced(work, "labels") == 3) == pytest.approx(0.2, abs=0.04)
    tenths, _ = np.histogram(traced(work, "timesteps"), bins=10, range=(0, 1000))
    assert tenths.sum() == 1000 and tenths.min() > 65 and tenths.max() < 135
    assert traced(work, "noise").mean() == pytest.approx(0, abs=0.02)
    assert traced(work, "noise").std() == pytest.approx(1, abs=0.02)
