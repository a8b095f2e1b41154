"""Makes files of pictures, and lists what the program finds in them."""

import io
import json
import subprocess
import tarfile

import numpy as np
from PIL import Image
from support import PATIENCE, PROGRAM


def listed(path, *options):
    """The samples by key, each with its pixels if they were dumped; and what the program said."""
    done = subprocess.run(
        [PROGRAM, "data", path, *options], capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr
    samples = {each["key"]: each for each in map(json.loads, done.stdout.splitlines())}
    for each in samples.values():
        if "file" in each:
            each["pixels"] = np.array(Image.open(each["file"])).astype(int)
    return samples, done.stderr


def dumped(folder, *options):
    return listed(folder, "--dump", folder / "dump", *options)[0]


def column(samples, name):
    return {key: each[name] for key, each in samples.items()}


def noise(width=16, height=16, channels=3, seed=0):
    levels = np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)
    return Image.fromarray(levels)


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def fill(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return folder


def tar_of(files, kind=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=kind) as tar:
        for name, contents in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            tar.addfile(member, io.BytesIO(contents))
    return file.getvalue()
