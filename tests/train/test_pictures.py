"""Folders and tar files of pictures, through halotile data and the trainer, against Pillow."""

import json
import struct
import tarfile
import zlib

import numpy as np
import pytest
from pictures import column, dumped, encoded, fill, listed, noise, tar_of
from PIL import Image
from safetensors.numpy import load_file
from support import TINY_MODEL, halotile

ORIENTATION = 0x112
CAPTION = "a caf\xe9\u2019s door"


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_d1_all_eight_orientations_load_upright_in_one_bucket(kind, tmp_path):
    corners = np.array([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [250, 250, 0]]], np.uint8)
    upright = Image.fromarray(corners.repeat(16, 0).repeat(32, 1))
    turns = Image.Transpose
    stored = [None, turns.FLIP_LEFT_RIGHT, turns.ROTATE_180, turns.FLIP_TOP_BOTTOM]
    stored += [turns.TRANSPOSE, turns.ROTATE_90, turns.TRANSVERSE, turns.ROTATE_270]
    for number, turn in enumerate(stored, 1):
        exif = Image.Exif()
        exif.endian, exif[ORIENTATION] = "<>"[number % 2], number
        picture = upright if turn is None else upright.transpose(turn)
        picture.save(tmp_path / f"{number}.{kind}", exif=exif, lossless=True, subsampling=0)
    samples = dumped(tmp_path).values()
    assert [(each["width"], each["height"]) for each in samples] == [(64, 32)] * 8
    assert all(np.abs(each["pixels"] - np.array(upright)).max() < 8 for each in samples)
    in_buckets = dumped(tmp_path, "--size=64", "--buckets").values()
    assert {(each["width"], each["height"]) for each in in_buckets} == {(88, 40)}


def test_d2_transparency_is_blended_over_white(tmp_path):
    indices = np.random.default_rng(0).integers(0, 256, (12, 12), np.uint8)
    colours, alphas = np.array(noise(256, 1))[0], np.repeat(np.uint8([0, 128, 255, 255]), 64)
    palette = Image.fromarray(indices).convert("P")
    palette.putpalette(colours.tobytes())
    palette.save(tmp_path / "palette.png", transparency=alphas.tobytes())
    rgba = np.dstack([colours[indices], alphas[indices]])
    Image.fromarray(rgba).save(tmp_path / "rgba.png")
    Image.fromarray(rgba).save(tmp_path / "rgba.webp", lossless=True, exact=True)
    rgba[rgba[..., 3] == 0, :3] = 77
    Image.fromarray(rgba).save(tmp_path / "other hidden colours.png")
    share = rgba[..., 3:] / 255
    found = column(dumped(tmp_path), "pixels").values()
    assert len(found) == 4
    assert all(
        (each == np.round(rgba[..., :3] * share + 255 * (1 - share))).all() for each in found
    )


def test_every_colour_mode_and_depth(tmp_path):
    rgb = noise(24, 16).resize((96, 64), Image.Resampling.BICUBIC)
    for mode in ("1", "L", "LA", "P", "RGB"):
        rgb.convert(mode).save(tmp_path / f"{mode}.png")
    for mode in ("L", "RGB", "CMYK"):
        rgb.convert(mode).save(tmp_path / f"{mode}.JPG")
    rgb.save(tmp_path / "progressive.jpeg", progressive=True)
    rgb.save(tmp_path / "lossy.webp")
    rgb.save(tmp_path / "moving.webp", save_all=True, append_images=[rgb.rotate(9)], lossless=True)
    rgb.save(tmp_path / "misnamed.png", "JPEG")
    Image.fromarray(257 * np.array(rgb.convert("L"), np.uint16)).save(tmp_path / "deep.png")
    samples = dumped(tmp_path)
    assert len(samples) == 13
    for key, each in samples.items():
        wanted = Image.open(tmp_path / key.replace("deep", "L")).convert("RGB")
        assert np.abs(each["pixels"] - np.array(wanted)).max() <= 2, key


@pytest.mark.parametrize(
    ("width", "height"), [(200, 131), (47, 300), (32, 32), (9, 20), (1, 1), (50, 32)]
)
def test_scaling_is_antialiased_and_crops_the_centre(width, height, tmp_path):
    picture, side = noise(width, height), min(width, height)
    picture.save(tmp_path / "a.png")
    left, top = (width - side) / 2, (height - side) / 2
    box = (left, top, left + side, top + side)
    planes = [
        each.convert("F").resize((32, 32), Image.Resampling.LANCZOS, box)
        for each in picture.split()
    ]
    found = dumped(tmp_path, "--size=32")["a.png"]["pixels"]
    assert np.abs(found - np.dstack(planes).clip(0, 255)).max() < 0.51


def damaged_folder(folder):
    good = {f"{n}.png": encoded(noise(seed=n)) for n in range(8)}
    jpeg, png, webp = (encoded(noise(64, 64), kind) for kind in ("JPEG", "PNG", "WEBP"))
    header = b"IHDR" + struct.pack(">IIBBBBB", 60000, 60000, 8, 2, 0, 0, 0)
    bad = {
        "cut.jpg": (jpeg[: len(jpeg) // 2], "cut short"),
        "cut.png": (png[: len(png) // 2], "cut short"),
        "cut.webp": (webp[: len(webp) // 2], "cut short"),
        "empty.png": (b"", "is empty"),
        "old.gif": (encoded(noise(), "GIF"), "not a PNG, JPEG or WebP"),
        "vast.png": (
            png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:],
            "60000x60000",
        ),
    }
    fill(folder, good | {name: contents for name, (contents, _) in bad.items()})
    return {name: reason for name, (_, reason) in bad.items()}


@pytest.fixture
def photos(work):
    model = TINY_MODEL | {"in_channels": 3, "out_channels": 3, "num_class_embeds": None}
    work.configure(data=str(work.folder / "photos"), model=model, label_dropout=0, sample_rows=1)
    (work.folder / "photos").mkdir()
    return work.folder / "photos"


def traced(work):
    return [load_file(path) for path in sorted((work.out / "trace").iterdir())]


def test_d3_bad_files_are_named_and_all_ranks_skip_them_or_stop(work, photos):
    reasons = damaged_folder(photos)
    refusal = work.refusal(ranks=2, bad_files="stop")
    work.train(ranks=2, steps=2, batch=4, trace=True)
    for said in (refusal, work.said):
        for name, reason in reasons.items():
            (line,) = (line for line in said.splitlines() if name in line)
            assert reason in line
    assert len({each.tobytes() for step in traced(work) for each in step["pixels"]}) == 8
    assert "on 8 pictures" in work.said


def test_d4_captions_in_any_usual_encoding(tmp_path):
    forms = {
        "plain": CAPTION.encode(),
        "marked": CAPTION.encode("utf-8-sig"),
        "crlf": f"{CAPTION}\r\n".encode(),
        "legacy": CAPTION.encode("cp1252"),
        "notepad": CAPTION.encode("utf-16"),
        "binary": b"\x81\x00\x02",
    }
    fill(tmp_path, {f"{name}.png": encoded(noise()) for name in [*forms, "none"]})
    samples, said = listed(fill(tmp_path, {f"{name}.TXT": text for name, text in forms.items()}))
    wanted = {f"{name}.png": CAPTION for name in forms if name != "binary"}
    assert column(samples, "caption") == wanted | {"none.png": None}
    assert "binary.png has a .txt file that is not text" in said


QUOTING = 'a "b", c;\nd'
ROWS = [{"file_name": "a.png", "text": CAPTION}, {"file_name": "./in/b.JPG", "text": QUOTING}]
JSONL = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
CSV = f'file_name,text\na.png,{CAPTION}\nin/b.JPG,"a ""b"", c;\nd"\n'
SEMICOLONS = f'Photos;;\n\n"Caption"; File Name;\n{CAPTION};a.png;\n;;\n"a ""b"", c;\nd";in\\b.JPG'
METADATA = {
    "jsonl": ("metadata.jsonl", JSONL.encode()),
    "jsonl from Windows": (
        "metadata.jsonl",
        f"\n{JSONL}\n\n".replace("\n", "\r\n").encode("utf-8-sig"),
    ),
    "csv": ("metadata.csv", CSV.encode()),
    "csv from Excel": ("Metadata.CSV", CSV.replace("\n", "\r\n").encode("cp1252")),
    "semicolons and blank rows": (
        "metadata.csv",
        SEMICOLONS.encode("utf-8-sig"),
    ),
    "tabs": (
        "metadata.csv",
        f'file_name\tprompt\na.png\t{CAPTION}\nin/b.JPG\t"a ""b"", c;\nd"'.encode("utf-16"),
    ),
}


@pytest.fixture
def two(tmp_path):
    return fill(tmp_path, {"a.png": encoded(noise()), "in/b.JPG": encoded(noise(), "JPEG")})


@pytest.mark.parametrize("form", METADATA)
def test_metadata_in_its_usual_forms(form, two):
    samples, said = listed(fill(two, dict([METADATA[form]]) | {"._a.png": b"a Mac's notes"}))
    assert (column(samples, "caption"), said) == ({"a.png": CAPTION, "in/b.JPG": QUOTING}, "")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metadata.csv", "file_name,text\na.png,one, two\n", "more fields on line 2"),
        ("metadata.csv", 'file_name,text\n\na.png,"open\n', "quote on line 3 that is never closed"),
        ("metadata.csv", 'file\ttext\na.png\t"a\nin/b.JPG\t"b" c', "line 2 that is never closed"),
        ("metadata.csv", "a.png,a door\n", "no header such as file_name,text"),
        ("metadata.csv", "file_name,text\na.png,x\na.png,y\n", "both describe"),
        ("metadata.csv", "file_name,label\na.png,1\n", "b.JPG has no label, but others have"),
        ("metadata.jsonl", '{"file_name": "a.png"}\n{"text": "x"}', "no file_name on line 2"),
        ("metadata.csv", "file_name,label\na.png,1\nin/b.JPG,n/a", "has n/a, but labels must"),
        ("metadata.jsonl", '\n{"file_name": ', "line 2 that is not valid JSON"),
    ],
)
def test_unclear_metadata_is_refused_by_its_line(name, text, message, two):
    assert message in halotile("data", fill(two, {name: text}), status=1)


def test_a_row_without_its_picture_is_named(two):
    _, said = listed(fill(two, {"metadata.csv": "file_name,text\na.png,x\ngone.png,y\n"}))
    assert "line 3, names gone.png" in said


@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_webdataset_shards(kind, tmp_path):
    long, png = "../" + "folder/" * 20 + "caf\xe9", encoded(noise())
    first = {"./1.png": png, "./1.txt": b"one\n", "./1.cls": b"7.0"}
    first |= {f"{long}.json": b'{"caption": "two", "label": 3}', f"{long}.png": png}
    second = {"3.jpg": encoded(noise(8, 4), "JPEG"), "3.cls": b"0"}
    fill(tmp_path, {"shards/0.tar": tar_of(first, kind), "shards/1.TAR": tar_of(second, kind)})
    samples, said = listed(tmp_path / "shards", "--dump", tmp_path / "dump")
    found = {key: (each["caption"], each["label"], each["width"]) for key, each in samples.items()}
    assert (found, said) == ({"1": ("one", 7, 16), long: ("two", 3, 16), "3": (None, 0, 8)}, "")
    assert len(list(tmp_path.glob("dump/*.png"))) == 3
    assert listed(tmp_path / "shards/1.TAR")[0].keys() == {"3"}


def test_a_shard_that_is_cut_short_keeps_only_its_whole_samples(tmp_path):
    files = {
        f"{n}.{kind}": text
        for n in range(3)
        for kind, text in (("png", encoded(noise())), ("txt", b"x"))
    }
    whole = tar_of(files)
    for end in (whole.index(b"2.txt"), whole.index(b"2.txt") + 100, whole.index(b"2.txt") + 512):
        samples, said = listed(fill(tmp_path, {"a.tar": whole[:end], "b.tar.gz": b"\x1f\x8b"}))
        assert column(samples, "caption") == {"0": "x", "1": "x"}
        assert "a.tar was cut short" in said and "b.tar.gz is compressed" in said


def test_classes_as_folders_with_a_held_out_split(work, photos):
    names = ["train/dog/1", "train/cat/1", "train/cat/more/2", "val/dog/1"]
    fill(photos, {f"{name}.png": encoded(noise(seed=n)) for n, name in enumerate(names)})
    assert column(listed(photos)[0], "label") == {
        "cat/1.png": 0,
        "cat/more/2.png": 0,
        "dog/1.png": 1,
    }
    work.configure(model=TINY_MODEL)  # which is grey
    assert "are cat, dog" in work.train(steps=1).said and "on 1 pictures" in work.said
    fill(photos, {"val/bird/1.png": encoded(noise())})
    assert "the class bird" in work.refusal()
    fill(photos, {"train/loose.png": encoded(noise())})
    assert "loose.png has no label" in work.refusal()


@pytest.mark.parametrize("count", [8, 5, 1])
def test_d5_a_folder_is_seen_once_an_epoch(count, work, photos):
    fill(
        photos,
        {f"{n}.png": encoded(Image.new("RGB", (9 + n, 12), (n, n, n))) for n in range(count)},
    )
    work.train(ranks=2, batch=4, steps=count, trace=True)
    order = np.concatenate(
        [np.round((step["pixels"].mean((1, 2, 3)) + 1) * 127.5) for step in traced(work)]
    )
    assert (np.sort(order.reshape(4, count)) == np.arange(count)).all()
    assert count == 1 or len({tuple(epoch) for epoch in order.reshape(4, count)}) > 1
    assert len({each.tobytes() for step in traced(work) for each in step["noise"]}) == 4 * count
    assert len({each for step in traced(work) for each in step["timesteps"]}) > 3 * count


def test_buckets_crops_and_flips_do_not_depend_on_ranks_or_restarts(work, photos):
    sizes = [(40, 10)] * 5 + [(10, 30)] * 2 + [(20, 18)] * 3
    fill(photos, {f"{n}.png": encoded(noise(*size, seed=n)) for n, size in enumerate(sizes)})
    work.configure(
        buckets=True,
        crop="random",
        flip=True,
        batch=3,
        microbatch=1,
        lr_schedule="constant",
        trace=True,
    )
    work.train()
    assert "2 of an epoch's 12 examples are repeats" in work.said
    steps, wanted = traced(work), work.metrics()
    for epoch in (steps[:4], steps[4:]):
        assert sorted(step["pixels"].shape[2:] for step in epoch) == [
            (4, 16),
            (4, 16),
            (8, 8),
            (12, 4),
        ]
    assert len({each.tobytes() for step in steps for each in step["pixels"]}) > 15

    work.out = photos / "run"  # whose samples must not count as data
    work.configure(out=str(work.out))
    work.train(steps=3, ranks=3).train(ranks=2)
    assert [line["loss"] for line in work.metrics()] == [line["loss"] for line in wanted]
    assert "batch is 4" in work.refusal(batch=4, steps=9)
    fill(photos, {"0.txt": "a new caption"})
    assert "data is 10 pictures" in work.refusal(steps=9)


def test_flips_and_random_crops_show_the_picture_itself(work, photos):
    ramp = np.arange(0, 240, 10, np.uint8)[None].repeat(8, 0)
    fill(photos, {"ramp.png": encoded(Image.fromarray(ramp))})
    work.train(steps=1, batch=200, microbatch=200, crop="random", flip=True, trace=True)
    rows = np.round((traced(work)[0]["pixels"][:, 0, 0] + 1) * 127.5)
    assert {tuple(np.diff(row)) for row in rows} == {(10,) * 7, (-10,) * 7}
    assert set(rows.min(1)) == set(range(0, 170, 10))
