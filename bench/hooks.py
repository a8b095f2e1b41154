"""What ht.shard's hooks cost the host."""

import copy
import time

import diffusers
import torch

import halotile.torch as ht
from bench.tables import print_header, print_row, spread
from halotile.examples import example_inputs


def time_hooks() -> None:
    """On an SDXL that is so narrow that only the host's work counts."""
    torch.set_num_threads(1)
    plain = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 8, 8),
        norm_num_groups=2,
        attention_head_dim=1,
        cross_attention_dim=8,
        transformer_layers_per_block=(1, 2, 10),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    )
    models = [plain, ht.shard(copy.deepcopy(plain), ht.init(device="cpu"))]
    inputs, times = example_inputs(plain, 1, 4), [list[float]() for _ in models]
    for _ in range(20):
        for model, own in zip(models, times, strict=True):
            start = time.perf_counter()
            model(**inputs)[0].sum().backward()
            model.zero_grad()
            own.append(1000 * (time.perf_counter() - start))
    print_header("Parameters", "Forward and backward, ms", "With the hooks, ms")
    print_row(len(list(plain.parameters())), *(spread(each[2:]) for each in times))


if __name__ == "__main__":
    time_hooks()
