"""Computes the Fréchet distance between two folders of PNGs, with torchmetrics.

    halotile data photos --size 256 --dump real > /dev/null
    halotile sample run --captions 5000 --out made/
    python examples/fid.py real made

With Inception's features this is FID, and needs `pip install torchmetrics[image]`. With --features,
such as facebook/dinov2-small, it needs transformers. Compare only figures of equally many pictures.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchmetrics.image.fid import FrechetInceptionDistance

BATCH = 32


class Features(torch.nn.Module):  # type: ignore[misc]
    """The first token of a transformers vision model."""

    def __init__(self, name: str) -> None:
        import transformers

        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name).eval()
        self.prepare = transformers.AutoImageProcessor.from_pretrained(name)
        self.num_features = self.model.config.hidden_size

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        arrays = list(pictures.permute(0, 2, 3, 1).cpu().numpy())
        pixels = self.prepare(arrays, return_tensors="pt").pixel_values
        return self.model(pixels.to(pictures.device)).last_hidden_state[:, 0]


def read(path: Path) -> torch.Tensor:
    with Image.open(path) as file:
        return torch.from_numpy(np.array(file.convert("RGB"))).permute(2, 0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("real", type=Path)
    parser.add_argument("made", type=Path)
    parser.add_argument("--features", help="a transformers vision model, in place of Inception")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    metric = FrechetInceptionDistance(Features(arguments.features) if arguments.features else 2048)
    metric.to(device)
    counts = []
    for folder, is_real in ((arguments.real, True), (arguments.made, False)):
        if len(paths := sorted(folder.glob("*.png"))) < 2:
            raise SystemExit(f"{folder} has {len(paths)} PNG files, but needs 2 or more")
        for first in range(0, len(paths), BATCH):
            pictures = [read(each) for each in paths[first : first + BATCH]]
            if len({each.shape for each in pictures}) > 1:
                raise SystemExit(f"{folder} has several sizes; use halotile data --size N --dump")
            with torch.no_grad():
                metric.update(torch.stack(pictures).to(device), real=is_real)
        counts.append(len(paths))
    print(f"{metric.compute():.4f} between {counts[0]} real and {counts[1]} made pictures")


if __name__ == "__main__":
    main()
