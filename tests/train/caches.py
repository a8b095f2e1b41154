"""Tiny caches. The text part is written here, from docs/data.md, with made-up embeddings."""

import json
import zlib

import diffusers
import numpy as np
import torch
from PIL import Image
from replays import perturbed
from safetensors.torch import load_file, save_file
from support import ROOT, Workspace, halotile

CONFIGS = json.loads((ROOT / "tests/python/models.json").read_text())
SD2 = CONFIGS["sd2_unet"]
TINY_SD = SD2 | {"sample_size": 4, "block_out_channels": [16, 24], "attention_head_dim": [2, 3]}
TINY_SD |= {"norm_num_groups": 4, "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"]}
TINY_SD |= {"up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"]}
PROMPTS = ["a red fox, sitting", "it's $HOME"]
SCALING = 0.4


def build(name, **changes):
    """As zoo's, which loads the library; Python cannot do that with a sanitized one."""
    torch.manual_seed(0)
    model = getattr(diffusers, CONFIGS[name]["_class_name"]).from_config(CONFIGS[name] | changes)
    return perturbed(model)


def save_vae(folder, **changes):
    build("kl_vae", layers_per_block=1, scaling_factor=SCALING, **changes).save_pretrained(folder)
    return folder


def write_photos(folder, count=7, sizes=((40, 36),), first=0):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(first, first + count):
        width, height = sizes[index % len(sizes)]
        levels = np.random.default_rng(index).integers(0, 256, (height, width, 3), np.uint8)
        Image.fromarray(levels).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(f"photo {index}")
    return folder


def read_store(folder):
    """The header, the samples, and the tensors of all shards."""
    header, *samples = map(json.loads, (folder / "index.jsonl").read_text().splitlines())
    shards = [load_file(each) for each in folder.glob("*.safetensors")]
    return header, samples, {name: value for shard in shards for name, value in shard.items()}


def embedding(text, width=48, tokens=7):
    generator = torch.Generator().manual_seed(zlib.crc32(text.encode()))
    return torch.randn(tokens, width, generator=generator)


def write_texts(cache, dtype=torch.float32, **shape):
    captions = [each["caption"] for each in read_store(cache / "latents")[1] if "caption" in each]
    texts = [*captions, "", *PROMPTS]
    (folder := cache / "text").mkdir(exist_ok=True)
    tensors = {f"{i:016x}/embedding": embedding(t, **shape).to(dtype) for i, t in enumerate(texts)}
    save_file(tensors, folder / f"shard-{0:016x}.safetensors", {"version": "1", "maker": "made up"})
    header = {"format": "halotile cache", "version": 1, "maker": "made up", "samples": len(texts)}
    header["notes"] = {"captions": len(captions), "prompts": PROMPTS}
    lines = [header, *({"entry": f"{i:016x}", "key": text} for i, text in enumerate(texts))]
    (folder / "index.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return cache


def precompute(vae, photos, cache, *options, size=32, **named):
    return halotile("precompute", vae, photos, cache, "--size", size, *options, **named)


def make_cache(folder, *options, size=32, sizes=((40, 36),)):
    write_photos(folder / "photos/train", sizes=sizes)
    write_photos(folder / "photos/val", 3, sizes, first=7)
    vae = save_vae(folder / "vae")
    precompute(vae, folder / "photos", folder / "cache", "--device=cpu", *options, size=size)
    return write_texts(folder / "cache")


def text_workspace(folder, cache, **settings):
    work = Workspace(folder, cache)
    usual = {"model": TINY_SD, "label_dropout": 0, "caption_dropout": 0.3, "steps": 4, "batch": 5}
    work.configure(**usual | {"sample_rows": 1, "sample_steps": 2} | settings)
    return work
