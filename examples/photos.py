"""Copies some of scikit-image's photographs into a folder, each with a caption."""

import argparse
from pathlib import Path

import skimage.data
from PIL import Image

CAPTIONS = {
    "astronaut": "an astronaut in an orange suit, beside a flag",
    "brick": "a grey brick wall",
    "camera": "a man in a dark coat, looking through a camera on a tripod",
    "chelsea": "the face of a tabby cat",
    "coffee": "a cup of coffee on a red saucer",
    "hubble_deep_field": "distant galaxies in a black sky",
    "retina": "the orange retina of a human eye",
    "rocket": "a rocket on its launch pad at dusk",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder: Path = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, caption in CAPTIONS.items():
        Image.fromarray(getattr(skimage.data, name)()).save(folder / f"{name}.png")
        (folder / f"{name}.txt").write_text(caption + "\n")


if __name__ == "__main__":
    main()
