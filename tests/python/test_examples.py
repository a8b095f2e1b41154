"""The scripts of examples/, on tiny pipelines, under the launchers that their users have."""

import logging
import os
import runpy
import subprocess
import sys
import time

import diffusers
import numpy as np
import pytest
import torch
import transformers
from caches import write_photos
from forks import free_port, run_ranks
from manual import options_of_job, snippets
from PIL import Image
from pipelines import TEXT, save_pipeline, tokenizer
from sharded import chain, digest, error, plain_loss, train, weights
from support import PATIENCE, ROOT
from zoo import build

import halotile.torch as ht

pytestmark = pytest.mark.slow
CAPTIONS = ["a red fox", "a fox", "red", "a red red fox", "fox fox"]


def run_script(name, arguments):
    sys.path.insert(0, str(ROOT / "examples"))
    sys.argv = [name, *map(str, arguments)]
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def launch(launcher, name, arguments):
    command = [sys.executable, "-m", *launcher, ROOT / "examples" / name, *arguments]
    variables = {"PYTHONPATH": str(ROOT / "bindings/python"), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*map(str, command)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def result(kind, folder):
    return kind.from_pretrained(folder).state_dict()


def test_sana_under_accelerate_equals_a_run_that_was_resumed_on_other_ranks(tmp_path):
    gemma = transformers.Gemma2Config(hidden_size=20, num_key_value_heads=1, head_dim=8, **TEXT)
    model = save_pipeline(
        tmp_path / "sana",
        transformer=build("sana"),
        vae=build("dc_ae"),
        text_encoder=transformers.Gemma2Model(gemma),
        tokenizer=tokenizer(),
    )
    (data := tmp_path / "data").mkdir()
    for index, caption in enumerate(CAPTIONS):
        pixels = np.random.default_rng(index).integers(0, 256, (40, 50, 3), np.uint8)
        Image.fromarray(pixels).save(data / f"{index}.{'png' if index % 2 else 'JPG'}")
        (data / f"{index}.txt").write_text(caption)
    usual = [
        *options_of_job("sana", "sana.py", model),
        "--data",
        data,
        "--pixels=32",
        "--microbatches=3",
        "--lr=1e-3",
        "--ema-decay=0.5",
    ]

    accelerate = [
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
        f"--main_process_port={free_port()}",
    ]
    said = launch(accelerate, "sana.py", [*usual, "--steps=3", "--out", tmp_path / "a"])
    assert said.count("step ") == 3
    for size, steps in ((1, 2), (3, 3)):
        run_ranks(
            size,
            run_script,
            "sana.py",
            [*usual, f"--steps={steps}", "--recompute", "--out", tmp_path / "b"],
        )
    first, second, start = (
        result(diffusers.SanaTransformer2DModel, tmp_path / each / "transformer")
        for each in ("a", "b", "sana")
    )
    assert digest(first) == digest(second) and 1e-3 < error(first, start) < 0.1


def test_dmd2_under_torchrun_equals_one_rank(tmp_path):
    clip = transformers.CLIPTextConfig(
        hidden_size=24, projection_dim=32, bos_token_id=1, eos_token_id=2, **TEXT
    )
    model = save_pipeline(
        tmp_path / "sdxl",
        unet=build("sdxl_unet"),
        text_encoder=transformers.CLIPTextModel(clip),
        text_encoder_2=transformers.CLIPTextModelWithProjection(clip),
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
        scheduler=diffusers.EulerDiscreteScheduler(beta_schedule="scaled_linear"),
    )
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(CAPTIONS))
    usual = options_of_job("distillation", "dmd2.py", model)
    usual += ["--prompts", prompts, "--pixels=64", "--microbatches=2", "--lr=1e-3"]
    usual += ["--steps=4", "--critic-steps=2"]

    torchrun = ["torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    said = launch(torchrun, "dmd2.py", [*usual, "--offload-optimizers", "--out", tmp_path / "a"])
    assert (said.count("critic loss"), said.count("generator loss")) == (4, 2)
    run_ranks(1, run_script, "dmd2.py", [*usual, "--out", tmp_path / "b"])
    first, second, start = (
        result(diffusers.UNet2DConditionModel, tmp_path / each / "unet")
        for each in ("a", "b", "sdxl")
    )
    assert digest(first) == digest(second) and 1e-3 < error(first, start) < 0.1


def flux_with_a_slow_rank_0(arguments, seconds):
    """Returns the warnings that this rank logged."""
    usual, warnings = diffusers.FluxControlNetModel.from_config, []

    def slowly(*arguments, **named):
        if arguments[0]["_class_name"] == "FluxTransformer2DModel":
            time.sleep(seconds)
        return usual(*arguments, **named)

    diffusers.FluxControlNetModel.from_config = slowly
    logging.getLogger("halotile").addFilter(lambda record: warnings.append(record.getMessage()))
    run_script("flux_controlnet.py", arguments)
    return warnings


def test_flux_controlnet_outlasts_a_rank_that_works_alone_and_equals_one_rank(tmp_path):
    clip = transformers.CLIPTextConfig(hidden_size=24, bos_token_id=1, eos_token_id=2, **TEXT)
    t5 = transformers.T5Config(vocab_size=8, d_model=32, d_ff=16, num_layers=1, num_heads=2)
    model = save_pipeline(
        tmp_path / "flux",
        transformer=build("flux"),
        vae=build("kl_vae", shift_factor=0.1),
        text_encoder=transformers.CLIPTextModel(clip),
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
    )
    data = write_photos(tmp_path / "data", 5)
    controls = write_photos(tmp_path / "controls", 5, [(33, 50)])
    usual = options_of_job("flux-controlnet", "flux_controlnet.py", model)
    usual += ["--data", data, "--controls", controls, "--pixels=32", "--lr=1e-3"]
    usual += ["--layers=1", "--single-layers=1", "--microbatches=3"]

    limit = 4
    limits = {"HALOTILE_LATE_SECONDS": limit, "HALOTILE_WARNING_SECONDS": 1}
    arguments = [*usual, "--steps=3", "--out", tmp_path / "a"]
    _, *waiting = run_ranks(3, flux_with_a_slow_rank_0, arguments, 3 * limit, variables=limits)
    for warnings in waiting:
        told = [each for each in warnings if "copying the transformer's blocks" in each]
        assert len(told) > 2 * limit and all("rank 0" in each for each in told)
    for steps in (2, 3):
        arguments = [*usual, f"--steps={steps}", "--out", tmp_path / "b"]
        run_ranks(1, run_script, "flux_controlnet.py", arguments)
    first, second, start = (
        result(diffusers.FluxControlNetModel, tmp_path / each)
        for each in ("a/controlnet", "b/controlnet", "a/start-1-1")
    )
    assert digest(first) == digest(second) and 1e-3 < error(first, start) < 0.1
    assert torch.equal(start["x_embedder.weight"], build("flux").x_embedder.weight)


def with_accelerator():
    import accelerate

    accelerator, model = accelerate.Accelerator(cpu=True), ht.shard(chain())
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with pytest.raises(
        ValueError, match=r"to `optimizer, \.\.\. = accelerator\.prepare\(optimizer"
    ):
        accelerator.prepare(model)
    optimizer = accelerator.prepare(optimizer)
    for step in range(3):
        accelerator.backward(plain_loss(model, step, accelerator.process_index))
        accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    assert error(weights(model), train(chain(), total=2, clip=0.1)) < 1e-6
    accelerator.end_training()


def test_an_accelerator_prepares_the_rest_and_refuses_the_model_with_the_line_to_change():
    run_ranks(2, with_accelerator, variables={"GLOO_SOCKET_IFNAME": "lo", "HALOTILE_DEVICE": "cpu"})


def train_after(snippet):
    model = torch.nn.Sequential(torch.nn.Linear(5, 31), torch.nn.Tanh(), torch.nn.Linear(31, 2))
    model.blocks, names = [model[0]], {"model": model}
    start = model[0].weight.detach().clone()
    exec(snippet, names)
    torch.manual_seed(int(os.environ["RANK"]))
    for _ in range(3):
        model(torch.randn(4, 5)).square().mean().backward()
        names["optimizer"].step()
        names["optimizer"].zero_grad()
    end = model.state_dict()["0.weight"]
    return (getattr(end, "full_tensor", lambda: end)() - start).numpy()


def test_the_manuals_move_from_fsdp_keeps_the_result():
    variables = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    before, after = (
        run_ranks(2, train_after, snippet, variables=variables)[0]
        for snippet in snippets("from-fsdp.md", "python")
    )
    assert np.abs(before - after).max() < 1e-6 and np.abs(before).max() > 1e-3
