"""halotile precompute, against diffusers' VAE; and how the trainer reads its cache."""

import json
import shutil
import signal
import subprocess

import numpy as np
import pytest
import torch
from caches import (
    SCALING,
    TINY_SD,
    build,
    embedding,
    precompute,
    read_store,
    save_vae,
    text_workspace,
    write_photos,
    write_texts,
)
from diffusers import AutoencoderKL
from PIL import Image
from replays import TOLERANCE, read_trace, relative_error
from safetensors.torch import load_file, save_file
from support import PATIENCE, PROGRAM, TINY_MODEL, halotile, wait_until

VAE_WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def vae(tmp_path_factory):
    return save_vae(tmp_path_factory.mktemp("vae"))


def files_of(cache):
    return {each.name: each.read_bytes() for each in (cache / "latents").iterdir()}


def change_weight(vae, folder, name, change):
    shutil.copytree(vae, folder)
    weights = load_file(folder / VAE_WEIGHTS)
    save_file(weights | {name: change(weights[name])}, folder / VAE_WEIGHTS)
    return folder


def test_latents_are_diffusers_posterior_on_any_ranks(vae, tmp_path):
    photos = write_photos(tmp_path / "photos", sizes=[(32, 32), (64, 16), (16, 64)])
    options = ["--buckets", "--step=16", "--flip"]
    assert "encoding 14 of 14" in precompute(vae, photos, tmp_path / "one", *options)
    precompute(vae, photos, tmp_path / "three", *options, "--ranks=3", "--memory=4MiB")
    assert files_of(tmp_path / "one") == files_of(tmp_path / "three")

    header, samples, tensors = read_store(tmp_path / "one/latents")
    assert (header["version"], header["samples"]) == (1, 7)
    model = AutoencoderKL.from_pretrained(tmp_path / "one/vae")
    for index, sample in enumerate(samples):
        assert (sample["key"], sample["caption"]) == (f"{index}.png", f"photo {index}")
        levels = torch.from_numpy(np.array(Image.open(photos / sample["key"])))
        pixels = levels.permute(2, 0, 1)[None] / 127.5 - 1
        for entry, picture in ((sample["entry"], pixels), (sample["flipped"], pixels.flip(3))):
            with torch.no_grad():
                wanted = model.encode(picture).latent_dist
            assert relative_error(tensors[f"{entry}/latents"], wanted.mean[0]) < TOLERANCE
            assert relative_error(tensors[f"{entry}/log_variance"], wanted.logvar[0]) < TOLERANCE


def test_only_what_is_missing_or_changed_is_encoded_again(vae, tmp_path):
    photos, cache = write_photos(tmp_path / "photos"), tmp_path / "cache"
    precompute(vae, photos, cache)
    whole = files_of(cache)
    assert "encoding 0 of 7" in precompute(vae, photos, cache)

    gone, cut, *_ = (cache / "latents").glob("shard-*")
    gone.unlink()
    cut.write_bytes(cut.read_bytes()[:-5])
    said = precompute(vae, photos, cache, "--ranks=2")
    assert "encoding 2 of 7" in said and cut.name in said and files_of(cache) == whole

    Image.open(photos / "2.png").rotate(180).save(photos / "2.png")
    (photos / "3.png").unlink()
    (photos / "4.txt").write_text("another caption")
    write_photos(photos, 1, first=20)
    assert "encoding 2 of 7" in precompute(vae, photos, cache)
    precompute(vae, photos, tmp_path / "fresh")
    assert files_of(cache) == files_of(tmp_path / "fresh") != whole


def test_a_changed_encoder_is_noticed_and_a_changed_decoder_is_only_copied(vae, tmp_path):
    photos, cache = write_photos(tmp_path / "photos", 2), tmp_path / "cache"
    precompute(vae, photos, cache)
    for half, count in (("decoder", 0), ("encoder", 2)):
        other = change_weight(vae, tmp_path / half, f"{half}.conv_in.bias", lambda bias: bias + 1)
        said = precompute(other, photos, cache)
        assert f"encoding {count} of 2" in said and ("has changed" in said) == (count > 0)
        assert (cache / "vae" / VAE_WEIGHTS).read_bytes() == (other / VAE_WEIGHTS).read_bytes()
    assert len(read_store(cache / "latents")[2]) == 4


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_resumes_to_the_same_files(vae, tmp_path, how):
    photos, cache = write_photos(tmp_path / "photos", 130), tmp_path / "cache"
    command = [PROGRAM, "precompute", vae, photos, cache, "--size=64", "--ranks=2"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: any(cache.glob("latents/*.safetensors")))
        process.send_signal(how)
        assert process.wait(PATIENCE) == (130 if how == signal.SIGTERM else -how)
    assert "is not finished; run halotile precompute" in halotile("data", cache, status=1)
    assert "encoding 130 of" not in precompute(vae, photos, cache, size=64)
    precompute(vae, photos, tmp_path / "unbroken", size=64)
    assert files_of(cache) == files_of(tmp_path / "unbroken")


def test_v4_an_overflow_names_its_picture_and_leaves_no_cache(vae, tmp_path):
    photos, cache = write_photos(tmp_path / "photos", 2), tmp_path / "cache"
    wild = change_weight(vae, tmp_path / "wild", "encoder.conv_in.weight", lambda w: 3e5 * w)
    said = precompute(wild, photos, cache, "--dtype=fp16", "--ranks=2", status=1)
    assert ".png" in said and "fp16" in said and not any(cache.glob("latents/*.*[sl]"))
    precompute(wild, photos, cache)


def test_mistakes_are_refused_before_anything_is_written(vae, tmp_path):
    photos, cache = write_photos(tmp_path / "photos", 2), tmp_path / "cache"
    shutil.copytree(vae, tmp_path / "pipeline/vae")
    build("wan_vae").save_pretrained(tmp_path / "wan")
    for arguments, size, message in (
        ((vae, photos, cache), 30, "--size is 30, but this VAE needs a multiple of 8"),
        ((photos, photos, cache), 32, "but must be a folder with config.json"),
        ((tmp_path / "wan", photos, cache), 32, "not for still pictures"),
        ((vae, photos, photos), 32, "which is DATA itself"),
        ((vae, photos, tmp_path / "pipeline"), 32, "has vae but is not a cache"),
    ):
        assert message in precompute(*arguments, size=size, status=1)
    assert not cache.exists() and not list(tmp_path.glob("*/latents"))


def test_a_cache_in_use_or_of_other_pictures_is_not_replaced(vae, cache, tmp_path):
    before = files_of(own := shutil.copytree(cache, tmp_path / "cache"))
    others = write_photos(tmp_path / "others", 1, first=30)
    assert "DATA has none of them" in precompute(vae, others, own, status=1)
    work = text_workspace(tmp_path, own, steps=10**6, save_every=0)
    try:
        work.start(1)
        assert "another run is using" in precompute(
            vae, cache.parent / "photos", own, size=64, status=1
        )
    finally:
        work.kill_stragglers()
    assert files_of(own) == before


def test_a_newer_cache_is_left_alone(vae, tmp_path):
    photos, cache = write_photos(tmp_path / "photos", 1), tmp_path / "cache"
    precompute(vae, photos, cache)
    index = cache / "latents/index.jsonl"
    index.write_text(index.read_text().replace('"version":1', '"version":2'))
    before = files_of(cache)
    assert "upgrade it" in precompute(vae, photos, cache, status=1)
    assert "upgrade it" in halotile("data", cache, status=1) and files_of(cache) == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_examples_are_scaled_draws_with_their_own_captions(vae, tmp_path, dtype):
    photos, cache = write_photos(tmp_path / "photos", 3), tmp_path / "cache"
    (photos / "2.txt").unlink()
    quiet = change_weight(
        vae,
        tmp_path / "v",
        "quant_conv.bias",
        lambda b: b - torch.eye(2)[1].repeat_interleave(4) * 9,
    )
    precompute(quiet, photos, cache, "--flip")
    work = text_workspace(tmp_path, write_texts(cache, dtype), sample_rows=0, flip=True)
    work.train(steps=1, batch=120, microbatch=60, caption_dropout=0.25, trace=True)
    assert "1 of the 3 pictures, such as 2.png, have no caption" in work.said
    _, samples, tensors = read_store(cache / "latents")
    kinds = [(each, each[key]) for each in samples for key in ("entry", "flipped")]
    trace, draws, seen, dropped = read_trace(work, 1), [], set(), 0
    for latents, text in zip(trace["pixels"] / SCALING, trace["text"], strict=True):
        sample, entry = min(kinds, key=lambda k: (tensors[f"{k[1]}/latents"] - latents).norm())
        deviation = (tensors[f"{entry}/log_variance"] / 2).exp()
        draws.append((latents - tensors[f"{entry}/latents"]) / deviation)
        seen.add(entry)
        if not torch.equal(text, embedding(sample.get("caption", "")).to(dtype).float()):
            assert torch.equal(text, embedding("").to(dtype).float())
            dropped += 1
    assert len(seen) == 6 and 10 <= dropped <= 30  # a quarter of 80
    draws = torch.stack(draws)
    assert abs(draws.mean()) < 0.05 and draws.std(0).mean() == pytest.approx(1, abs=0.05)


def test_a_model_with_classes_trains_on_latents_that_have_no_posterior(tmp_path):
    (autoencoder := build("dc_ae")).save_pretrained(tmp_path / "vae")
    for index, name in enumerate(("cat", "dog")):
        write_photos(tmp_path / "photos" / name, 2, first=2 * index)
    precompute(tmp_path / "vae", tmp_path / "photos", tmp_path / "cache", size=64)
    listed = [json.loads(line) for line in halotile("data", tmp_path / "cache").splitlines()]
    assert [each["class"] for each in listed] == ["cat", "cat", "dog", "dog"]
    channels = autoencoder.config.latent_channels
    model = TINY_MODEL | {"in_channels": channels, "out_channels": channels}
    work = text_workspace(tmp_path, tmp_path / "cache", model=model, caption_dropout=0)
    work.train(steps=1, label_dropout=0.1, hold_out=1)
    assert Image.open(work.out / "samples/step-000001.png").size == (3 * 66 + 2, 68)
    halotile("sample", work.out, "--out", tmp_path / "s.png", "--rows=1", "--steps=2")
    assert (tmp_path / "s.png").read_bytes() == (work.out / "samples/step-000001.png").read_bytes()


def without_a_shard(part):
    return lambda cache: next((cache / part).glob("shard-*")).unlink()


def with_edit(name, old, new):
    return lambda cache: (cache / name).write_text((cache / name).read_text().replace(old, new))


def with_vae_weight(name, change):
    def damage(cache):
        weights = load_file(cache / "vae" / VAE_WEIGHTS)
        save_file(weights | {name: change(weights[name])}, cache / "vae" / VAE_WEIGHTS)

    return damage


DAMAGE = [
    (without_a_shard("latents"), "lacks the latents of"),
    (without_a_shard("text"), "lacks the embedding of"),
    (lambda cache: shutil.rmtree(cache / "text"), "run python -m halotile.embed"),
    (lambda cache: shutil.rmtree(cache / "vae"), "must be a folder with config.json"),
    (lambda cache: write_texts(cache, width=40), "cross_attention_dim is 48"),
    (with_edit("latents/index.jsonl", "photo 1", "new"), "caption of 1.png"),
    (with_edit("latents/index.jsonl", "photo 8", "new"), "caption of 8.png"),
    (with_edit("latents/index.jsonl", '"samples":10', '"samples":11'), "should have 11"),
    (with_edit("latents/index.jsonl", '"entry"', '"other"'), "line 2, lacks a field"),
    (with_vae_weight("encoder.conv_in.bias", lambda b: b + 1), "not the one that made"),
    (with_vae_weight("decoder.conv_out.bias", lambda b: b[:2]), "decoder.conv_out.bias"),
]


@pytest.mark.parametrize(("damage", "message"), DAMAGE, ids=[message for _, message in DAMAGE])
def test_a_damaged_cache_is_refused_before_step_1(cache, tmp_path, damage, message):
    damage(shutil.copytree(cache, tmp_path / "cache"))
    assert message in text_workspace(tmp_path, tmp_path / "cache").refusal()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompts": ["it's new"]}, "--prompt='it'\\''s new'"),
        ({"prompts": [{"a sign": "stop"}]}, "put one that has a colon"),
        ({"flip": True}, "precompute with --flip"),
        ({"crop": "random"}, "set crop=center"),
        ({"hold_out": 7}, "less than the 7 pictures"),
        ({"guidance": [1, 200]}, "from 0 to 100"),
        ({"model": TINY_SD | {"in_channels": 8, "out_channels": 8}}, "latents of 4 channels"),
        ({"model": {"cross_attention_dim": 48}}, "--size that is a multiple of 64"),
        ({"model": TINY_SD | {"addition_embed_type": "text_time"}}, "addition_embed_type"),
        ({"model": TINY_SD | {"attention_head_dim": [2, 3, 4]}}, "an entry for each of the 2"),
        ({"model": TINY_SD | {"attention_head_dim": 5}}, "5 does not"),
        ({"model": TINY_MODEL}, "takes no text"),
    ],
)
def test_a_config_that_does_not_fit_its_cache_is_refused(cache, tmp_path, settings, message):
    assert message in text_workspace(tmp_path, cache, **settings).refusal()


def test_a_text_model_needs_a_cache(cache, tmp_path):
    assert "halotile precompute" in text_workspace(tmp_path, cache.parent / "photos").refusal()
