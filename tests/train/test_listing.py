"""Untidy folders and tar files: nothing in them is lost, changed or added in silence."""

import json

import pytest
from pictures import column, encoded, fill, listed, noise, tar_of
from support import TINY_MODEL, halotile

PNGS = [encoded(noise(seed=seed)) for seed in range(8)]
TWO = {"a.png": PNGS[0], "b.png": PNGS[1]}
CAPTIONS = {
    "a tag that looks like a header": (
        TWO | {"metadata.csv": "file_name;text\na.png;x, photo\nb.png;y, image"},
        ["x, photo", "y, image"],
    ),
    "one legacy row": (
        TWO | {"metadata.csv": "file_name,text\na.png,\xe9\u732b\n".encode() + b"b.png,\x92"},
        ["\xe9\u732b", "\u2019"],
    ),
    "NaN from pandas": (
        TWO | {"metadata.jsonl": '{"file_name": "a.png", "text": "NaN", "score": NaN}'},
        ["NaN", None],
    ),
    "other companions": (TWO | {"a.xmp": "", "a.png.txt": "x", "b.txt": "y"}, ["x", "y"]),
    "WebDataset's keys": (
        {
            "0.tar": tar_of(
                {"a.image.png": PNGS[0], "a.txt": b"x", "b.png": PNGS[1], "b.caption.txt": b"y"}
            )
        },
        ["x", "y"],
    ),
    "dots in names": (
        {"0.tar": tar_of({"a.1.png": PNGS[0], "a.1.txt": b"x", "a.2.png": PNGS[1]})},
        ["x", None],
    ),
    "joined tar files": (
        {
            "0.tar": tar_of({"a.png": PNGS[0], ".hidden/c.png": PNGS[2]})
            + tar_of({"b.png": PNGS[1]})
        },
        [None, None],
    ),
    "an earlier run": (
        TWO | {"run/metrics.jsonl": "", "run/checkpoints/x": "", "run/samples/s.png": PNGS[2]},
        [None, None],
    ),
}


@pytest.mark.parametrize("name", CAPTIONS)
def test_captions_are_found(tmp_path, name):
    files, wanted = CAPTIONS[name]
    samples, said = listed(fill(tmp_path, files))
    assert (list(column(samples, "caption").values()), said) == (wanted, "")


def test_a_row_may_name_its_picture_in_full(tmp_path):
    row = json.dumps({"file_name": str(tmp_path / "b.png"), "text": "y"})
    assert listed(fill(tmp_path, TWO | {"metadata.jsonl": row}))[0]["b.png"]["caption"] == "y"


def test_labels_in_tar_files(tmp_path):
    described = tar_of({"a.png": PNGS[0], "a.txt": b"x", "a.json": b'{"label": 3, "caption": "y"}'})
    sorted_out = tar_of({"pets/cat/a.png": PNGS[0], "pets/dog/b.png": PNGS[1]})
    fill(tmp_path, {"0.tar": described, "1.tar": sorted_out})
    sample = listed(tmp_path / "0.tar")[0]["a"]
    assert (sample["caption"], sample["label"]) == ("x", 3)
    assert list(column(listed(tmp_path / "1.tar")[0], "class").values()) == ["cat", "dog"]


EIGHT = {f"{index}.png": png for index, png in enumerate(PNGS)}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"0.tar": tar_of(EIGHT)[:4608] + bytes(3 * 10240 - 4608)}, "bytes of zeros at byte 4608"),
        ({"0.tar": tar_of(TWO | {"metadata.csv": b""})}, "is read only from a folder"),
        (TWO | {"metadata.csv": "file_name,description\na.png,x"}, "has no column named text"),
        (TWO | {"c.jpg_large": PNGS[2], "d.zip": ""}, "passed over 2 files"),
        (EIGHT | {"backup.tar": tar_of(EIGHT)}, "8 of the 16 pictures are copies"),
    ],
)
def test_what_is_doubtful_is_said(tmp_path, files, message):
    assert message in listed(fill(tmp_path, files))[1]


def test_a_dump_overwrites_only_an_earlier_dump(tmp_path):
    fill(tmp_path, {"train/a.png": PNGS[0]})
    said = halotile("data", tmp_path, "--size=4", "--dump", tmp_path / "train", status=1)
    assert "choose a new folder" in said and (tmp_path / "train/a.png").read_bytes() == PNGS[0]
    for _ in range(2):
        halotile("data", tmp_path, "--dump", tmp_path / "dump")


def test_the_held_out_loss_draws_from_every_class(work):
    photos = work.folder / "photos"
    files = {
        f"{part}/{kind}/{name}": png
        for part in ("train", "val")
        for kind in "ab"
        for name, png in EIGHT.items()
    }
    work.configure(data=str(fill(photos, files)), model=TINY_MODEL, steps=1, eval_samples=8)
    before = work.train().evaluations()
    fill(photos, {f"val/b/{name}": PNGS[0] for name in EIGHT})
    assert work.train().evaluations() != before
