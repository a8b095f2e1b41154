"""From pictures and captions to a StableDiffusionPipeline, by the commands that users run."""

import contextlib
import io
import runpy
import sys

import diffusers
import numpy as np
import pytest
import scipy.linalg
import torch
import transformers
from caches import PROMPTS, precompute, read_store, save_vae, text_workspace, write_photos
from forks import run_ranks
from manual import snippets, type_in
from PIL import Image
from pipelines import TEXT, save_pipeline, tokenizer
from safetensors.torch import load_file
from support import ROOT, halotile
from zoo import relative_error

pytestmark = pytest.mark.slow
ENCODERS = {
    "clip": lambda: transformers.CLIPTextModel(
        transformers.CLIPTextConfig(hidden_size=48, bos_token_id=1, eos_token_id=2, **TEXT)
    ),
    "bert": lambda: transformers.BertModel(transformers.BertConfig(hidden_size=48, **TEXT)),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=8, d_model=48, d_ff=16, num_layers=1, num_heads=2)
    ),
}


def embed(*commands):
    """What each command said."""
    from halotile.embed import main

    said = []
    for arguments in commands:
        sys.argv = ["embed", *map(str, arguments)]
        with contextlib.redirect_stderr(text := io.StringIO()), contextlib.redirect_stdout(text):
            try:
                main()
            except SystemExit as refusal:
                print(refusal)
        said.append(text.getvalue())
    return said


def latents_of_photos(folder):
    photos = write_photos(folder / "photos", 4)
    for index, caption in enumerate(["a fox", "red red", "a fox", "a a a a a a a red"]):
        (photos / f"{index}.txt").write_text(caption)
    precompute(save_vae(folder / "vae"), photos, folder / "cache")
    return folder / "cache"


@pytest.mark.parametrize("kind", ENCODERS)
def test_the_result_loads_as_a_pipeline_that_makes_our_samples(tmp_path, kind):
    cache, source = latents_of_photos(tmp_path), tmp_path / "encoder"
    if kind == "clip":
        save_pipeline(source, text_encoder=ENCODERS[kind](), tokenizer=tokenizer())
    else:
        ENCODERS[kind]().save_pretrained(source)
        tokenizer().save_pretrained(source)
    (listed := tmp_path / "prompts.txt").write_bytes(f"\r\n{PROMPTS[1]}\r\n".encode("utf-16"))
    first = [source, cache, "--tokens=6", "--prompts", listed]
    said = run_ranks(2, embed, first, [cache, cache, "--prompt", PROMPTS[0]])[0]
    assert "1 texts were cut to 6 tokens" in said[0] and "3 captions and 2 prompts" in said[1]
    assert "were cut" not in said[1] and len(read_store(cache / "text")[2]) == 6

    work = text_workspace(tmp_path, cache, ema_decay=0.9).train()
    halotile("sample", work.out, "-o", tmp_path / "s.safetensors", "--rows=1", "--steps=5")
    ours = load_file(tmp_path / "s.safetensors")
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(work.out / "model")
    theirs = pipeline(
        PROMPTS, latents=ours["noise"], num_inference_steps=5, output_type="pt"
    ).images
    assert relative_error(ours["pixels"].clamp(-1, 1), 2 * theirs - 1) < 1e-4


def test_another_text_encoder_is_told_of_and_fp16_variants_are_read(tmp_path):
    cache, encoders = latents_of_photos(tmp_path), [tmp_path / "first", tmp_path / "second"]
    for folder, variant in zip(encoders, (None, "fp16"), strict=True):
        ENCODERS["clip"]().save_pretrained(folder / "text_encoder", variant=variant)
        tokenizer().save_pretrained(folder / "tokenizer")
    run_ranks(1, embed, [encoders[0], cache])
    work = text_workspace(tmp_path, cache).train(steps=1)
    commands = [
        [encoders[1], tmp_path / "other", "--prompt=a"],
        [work.out / "model", tmp_path / "own", "--prompt=a"],
    ]
    run_ranks(1, embed, *commands)
    for name, warns in (("other", True), ("own", False)):
        said = halotile("sample", work.out, "-o", tmp_path / "s.png", "--cache", tmp_path / name)
        assert ("were not embedded as the model's were" in said) == warns


def test_embedding_mistakes_are_explained(tmp_path):
    cache, source = latents_of_photos(tmp_path), tmp_path / "pipeline"
    save_pipeline(source, text_encoder=ENCODERS["clip"](), tokenizer=tokenizer())
    mistakes = {
        "has no config.json": [tmp_path / "photos", cache],
        "takes from 2 to 77": [source, cache, "--tokens=78"],
        "a text_encoder/ of its own": [source, source, "--prompt=a"],
        "has no latents": [source, tmp_path / "photos"],
        "No such file": [source, cache, "--prompts", tmp_path / "absent"],
    }
    for message, said in zip(mistakes, run_ranks(1, embed, *mistakes.values())[0], strict=True):
        assert message in said


def test_the_fid_example_gives_the_frechet_distance(tmp_path, capsys, monkeypatch):
    sizes = {"hidden_size": 4, "image_size": 16, "patch_size": 8, "initializer_range": 0.3}
    model = transformers.ViTModel(transformers.ViTConfig(**sizes, **TEXT)).eval()
    model.save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(do_resize=False).save_pretrained(tmp_path / "vit")
    moments = []
    for name, first in (("real", 0), ("made", 40)):
        paths = write_photos(tmp_path / name, 40, [(16, 16)], first).glob("*.png")
        pixels = torch.from_numpy(np.stack([Image.open(each) for each in paths])) / 127.5 - 1
        features = model(pixels.permute(0, 3, 1, 2))[0][:, 0].detach().double().numpy()
        moments.append((features.mean(0), np.cov(features.T)))
    (mean, spread), (other_mean, other_spread) = moments
    cross = scipy.linalg.sqrtm(spread @ other_spread).real
    wanted = np.square(mean - other_mean).sum() + np.trace(spread + other_spread - 2 * cross)

    arguments = [tmp_path / "real", tmp_path / "made", "--features", tmp_path / "vit"]
    monkeypatch.setattr(sys, "argv", ["fid", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples/fid.py"), run_name="__main__")
    assert wanted > 0.01 and float(capsys.readouterr().out.split()[0]) == pytest.approx(
        wanted, abs=2e-4
    )


@pytest.mark.full
def test_the_manuals_commands_learn_real_photographs(tmp_path):
    """It downloads a VAE and a text encoder."""
    first, more = snippets("stable-diffusion.md", "sh")
    (pipeline,) = snippets("stable-diffusion.md", "python")
    type_in(first.partition("\n")[2], tmp_path)  # after pip, which test_wheel.py tries
    type_in(f"python - <<'END'\n{pipeline}END\n{more}", tmp_path)
    assert Image.open(tmp_path / "cat.png").size == (128, 128)

    halotile("data", tmp_path / "photos", "--size=128", "--dump", tmp_path / "real")
    options = ["--captions=8", "--guidance=2", "--sampler=dpm++"]
    halotile(
        "sample", tmp_path / "runs/photos", "--out", f"{tmp_path}/made/", *options, timeout=600
    )
    real, made = (
        np.stack([Image.open(each) for each in sorted((tmp_path / name).glob("*.png"))]).astype(
            float
        )
        for name in ("real", "made")
    )
    nearest = np.abs(made[:, None] - real[None]).mean((2, 3, 4)).argmin(1)
    assert nearest.tolist() == list(range(8))
