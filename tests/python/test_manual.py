"""The manual's snippets, on tiny models. Those of the jobs, FSDP, C and Rust are with their kin."""

import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
import transformers
from caches import read_store, save_vae, write_photos
from forks import free_port, run_ranks
from manual import snippets, type_in
from PIL import Image
from pipelines import TEXT, tokenizer
from sharded import chain, digest, plain_loss, weights
from simulator import GPUSIM, needs_programs
from support import BUILD, ROOT, TINY_MODEL, WEIGHTS, Workspace, output_of, write_pictures
from vaes import shallow
from zoo import CONFIGS, build, inputs_of, noise, relative_error

import halotile
import halotile.torch as ht

pytestmark = pytest.mark.slow


def run(code, **names):
    exec(code, names)
    return names


def patch_shard_and_tile():
    (code,) = snippets("../README.md", "python")
    unet, vae = build("sd2_unet"), shallow("kl_vae")
    inputs, latents = inputs_of("sd2_unet", unet), noise(1, 4, 4, 4)
    wanted = unet(**inputs)[0], vae.decode(latents).sample
    run(code, unet=unet, pipeline=SimpleNamespace(vae=vae))
    found = unet(**inputs)[0], vae.decode(latents).sample
    assert all(0 < relative_error(*pair) < 1e-4 for pair in zip(found, wanted, strict=True))


def test_the_readmes_three_lines():
    run_ranks(2, patch_shard_and_tile)


def test_the_readmes_commands_are_targets():
    """make test-fresh runs them."""
    (commands,) = snippets("../README.md", "sh")
    for line in commands.splitlines():
        assert "cmake" in output_of(*line.split()[:2], "--dry-run", cwd=ROOT)


def test_patching_and_a_plain_op(capsys):
    patching, plain = snippets("python.md", "python")
    run(patching, unet=build("sd2_unet"))
    assert "Resnet" in capsys.readouterr().out
    a, b = noise(2, 3).numpy(), noise(3, 4).numpy()
    assert numpy.allclose(
        run(plain, numpy=numpy, halotile=halotile, a=a, b=b)["y"], a @ b, atol=1e-6
    )


def train_to_the_end(folder):
    """From a checkpoint of step 998."""
    (code,) = snippets("sharding.md", "python")
    os.chdir(folder)
    earlier, model, steps = ht.shard(chain()), chain(), set()
    ht.save("run", earlier, ht.AdamW(earlier.parameters()), ht.EMA(earlier), step=998).wait()

    def loss_of(step, number):
        steps.add(step)
        return plain_loss(model, step, number)

    run(code, model=model, loss_of=loss_of)
    assert steps == {999, 1000} and digest(weights(model)) != digest(weights(earlier))
    assert ht.load("run", model) == 1000


def test_a_sharded_loop(tmp_path):
    run_ranks(2, train_to_the_end, tmp_path)


def communicate():
    backend, own = snippets("communication.md", "python")
    run(backend, torch=torch)
    torch.distributed.all_reduce(total := torch.ones(1))
    image, weight, calls = noise(1, 3, 6, 5), noise(4, 3, 3, 3), []
    names = run(own, image=image, weight=weight, precompute=lambda: calls.append(1))
    wanted = torch.conv2d(image, weight, padding=1).chunk(2, 2)[names["group"].rank]
    assert relative_error(names["y"], wanted) < 1e-5
    return int(total), len(calls)


def test_the_backend_and_the_group():
    assert run_ranks(2, communicate) == [(2, 1), (2, 0)]


def test_a_cache_from_python(tmp_path, monkeypatch):
    (code,) = snippets("data.md", "python")
    monkeypatch.chdir(tmp_path)
    write_photos(Path("FLUX.1-dev/text_encoder"), 1)
    run(code, ht=ht, Path=Path, samples=range(5), encode=lambda n: {"text": torch.tensor([n])})
    assert ht.Cache("cache/flux")[3]["text"] == 3


def decode_a_video():
    _, code = snippets("vae.md", "python")
    vae = shallow("wan_vae")
    latents = noise(1, vae.config.z_dim, 2, 6, 4)
    wanted = vae.decode(latents).sample
    video = run(code, ht=ht, torch=torch, vae=vae, latents=latents)["video"]
    assert relative_error(video, wanted) < 1e-4


def test_a_vae_from_python(capsys):
    code, _ = snippets("vae.md", "python")
    run(code, pipeline=SimpleNamespace(vae=shallow("kl_vae")))
    assert "bands" in capsys.readouterr().out
    run_ranks(2, decode_a_video)


def test_a_vae_from_the_command_line(tmp_path):
    (commands,) = snippets("vae.md", "sh")
    save_vae(tmp_path / "MODEL")
    Image.new("RGB", (24, 32)).save(tmp_path / "photo.png")
    assert "4 ranks" in type_in(commands, tmp_path)
    assert Image.open(tmp_path / "decoded.png").size == (24, 32)


def test_listing_data(tmp_path):
    listing, _ = snippets("data.md", "sh")
    write_photos(tmp_path / "PATH", 2)
    type_in(listing, tmp_path)
    assert len(list((tmp_path / "DIR").glob("*.png"))) == 2


def write_config(folder, **settings):
    work = Workspace(folder, write_pictures(folder / "data"))
    work.configure(out="OUT", **settings)
    shutil.copy(work.config, folder / "CONFIG.yaml")


def test_training_and_sampling(tmp_path):
    commands, _ = snippets("training.md", "sh")
    write_config(tmp_path)
    # A model takes labels or a prompt, and not both.
    commands = commands.replace("[key=value ...]", "steps=2").replace("[--prompt TEXT]", "")
    type_in(commands, tmp_path)
    assert (tmp_path / "grid.png").exists()


@needs_programs
def test_the_simulator(tmp_path):
    (command,) = snippets("testing.md", "sh")
    (tmp_path / "build").symlink_to(BUILD)
    program = "python -c 'import halotile; print(halotile.Stream(1).device)'"
    assert type_in(command.replace("PROGRAM ARGS...", program), tmp_path) == "(2, 1)\n"


SRUN = """#!/bin/sh
export SLURM_JOB_ID=$$ SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=1 SLURM_STEP_NUM_TASKS=2
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!
"""


@pytest.mark.full
def test_training_under_launchers(tmp_path):
    _, commands = snippets("training.md", "sh")
    srun, torchrun = commands.replace("HOST", f"127.0.0.1:{free_port()}").splitlines()
    write_config(tmp_path)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/srun").write_text(SRUN)
    (tmp_path / "bin/srun").chmod(0o755)
    assert "2 ranks" in type_in(f"{srun}; mv OUT first", tmp_path)
    both = f"{torchrun} & {torchrun}; wait $!"
    assert "8 ranks" in type_in(both, tmp_path, PET_LOCAL_ADDR="127.0.0.1")
    assert len({(tmp_path / out / WEIGHTS).read_bytes() for out in ("first", "OUT")}) == 1


@pytest.mark.full
def test_making_a_cache(tmp_path):
    _, commands = snippets("data.md", "sh")
    save_vae(tmp_path / "VAE")
    write_photos(tmp_path / "DATA", 2)
    encoder = transformers.BertModel(transformers.BertConfig(hidden_size=8, **TEXT))
    encoder.save_pretrained(tmp_path / "TEXT_ENCODER")
    words = tokenizer()
    words.model_max_length = 77
    words.save_pretrained(tmp_path / "TEXT_ENCODER")
    (tmp_path / "FILE").write_text("a fox\n")
    type_in(commands, tmp_path)
    assert set(read_store(tmp_path / "CACHE/text")[0]["notes"]["prompts"]) == {"TEXT", "a fox"}


@pytest.mark.full
def test_checking_a_model(tmp_path):
    (commands,) = snippets("python.md", "sh")
    packages, _, check = commands.splitlines()  # test_wheel.py has pip's
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    (tmp_path / "MODEL").mkdir()
    (tmp_path / "MODEL/config.json").write_text(json.dumps(CONFIGS["sd2_unet"]))
    assert "Resnet" in type_in(f"{packages}\n{check}", tmp_path)


@pytest.mark.full
def test_planning_gives_the_pages_table(tmp_path):
    (command,) = snippets("sharding.md", "sh")
    said = type_in(command, tmp_path)
    page = (ROOT / "docs/sharding.md").read_text()
    totals = re.findall(r"\| ([\d.]+) \| (?:Yes|No) \|", page)
    assert len(totals) == 3 and all(each in said for each in totals), said


TRAIN_PY = """
import apart, torch, devices, halotile.torch as ht
torch._C._cuda_getCurrentRawStream = lambda index: 0
ht._adapter.current = devices.Simulated()
ht.conv2d(torch.ones(1, 48, 4, 4).bfloat16(), torch.ones(48, 48, 3, 3).bfloat16())
"""


@pytest.mark.full
@needs_programs
def test_tuning(tmp_path):
    commands, _ = snippets("gpu.md", "sh")
    model = TINY_MODEL | {"block_out_channels": [48], "attention_head_dim": 24}
    model |= {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    write_config(
        tmp_path, model=model, device="cuda", steps=1, batch=1, sample_rows=0, eval_samples=0
    )
    (tmp_path / "train.py").write_text(TRAIN_PY)
    type_in(commands, tmp_path, GPUSIM, "--sms=4", PET_LOCAL_ADDR="127.0.0.1")
    assert "conv_forward bf16 channels=48" in (tmp_path / "h100.tuning").read_text()
