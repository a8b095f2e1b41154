"""Run with an empty folder's name, it writes a sample of each format for tests/stored."""

import os
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from sharded import chain, on_ranks, train
from support import WEIGHTS, halotile, python
from zoo import noise

import halotile.torch as ht

PRECOMPUTE = ["precompute", "cache/vae", "photos", "cache", "--size=4", "--flip", "--device=cpu"]
CONFIG = """\
data: cache
out: run
device: cpu
model:
  _class_name: UNet2DConditionModel
  block_out_channels: [4]
  down_block_types: [DownBlock2D]
  up_block_types: [UpBlock2D]
  layers_per_block: 1
  norm_num_groups: 2
  attention_head_dim: 1
  cross_attention_dim: 4
steps: 4
batch: 3
lr: 0.01
ema_decay: 0.5
save_every: 2
sample_rows: 0
"""


def sharded_things():
    model = ht.shard(chain(width=5, layers=2))
    return model, ht.AdamW(model.parameters(), 0.01), ht.EMA(model, 0.5)


def train_two_steps(things, first):
    """Gives the weights and their averages."""
    model, optimizer, ema = things

    def loss(model, step, number):
        return model(noise(3, 5, seed=10 * step + number)).square().mean()

    found = train(model, loss, steps=(first, first + 1), optimizer=optimizer, ema=ema)
    with ema.applied():
        return found | {
            f"ema.{name}": each.clone() for name, each in ht.full_state_dict(model).items()
        }


def write_sharded():
    things = sharded_things()
    train_two_steps(things, 0)
    ht.save("sharded", *things, step=2, notes={"epoch": 7}).wait()
    later = train_two_steps(things, 2)
    if ht.init().rank == 0:
        save_file(later, "sharded/two-steps-later.safetensors")


def write_cache():
    import transformers
    from caches import build, write_photos
    from pipelines import TEXT, tokenizer

    blocks = {"down_block_types": ["DownEncoderBlock2D"], "up_block_types": ["UpDecoderBlock2D"]}
    vae = build("kl_vae", block_out_channels=[4], layers_per_block=1, norm_num_groups=2, **blocks)
    vae.save_pretrained("vae")
    encoder = transformers.BertConfig(hidden_size=4, max_position_embeddings=6, **TEXT)
    transformers.BertModel(encoder).save_pretrained("encoder")
    tokenizer().save_pretrained("encoder")
    write_photos(Path("photos"), 3, [(4, 4)])
    halotile("precompute", "vae", *PRECOMPUTE[2:])
    python("-m", "halotile.embed", "encoder", "cache", "--prompt=a fox").check_returncode()
    for source in ("vae", "encoder"):
        shutil.rmtree(source)


def write_checkpoint():
    Path("config.yaml").write_text(CONFIG)
    halotile("train", "config.yaml", "ranks=2")
    shutil.copytree("run/checkpoints/step-000002", "checkpoint/step-000002")
    shutil.copy(f"run/{WEIGHTS}", "checkpoint/two-steps-later.safetensors")
    shutil.rmtree("run")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    torch.manual_seed(0)
    write_cache()
    write_checkpoint()
    on_ranks(2, write_sharded)
