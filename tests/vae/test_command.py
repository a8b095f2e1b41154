"""halotile vae encode and decode, against diffusers."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from simulator import GPUSIM, needs_programs
from support import BUILD, PROGRAM, halotile, ranks_of

WEIGHTS = "diffusion_pytorch_model.safetensors"
SLACK = 4 << 20  # the program, and the plan itself

pytestmark = pytest.mark.skipif(
    BUILD.name in ("asan", "tsan"), reason="its models come through the Python package"
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    from zoo import build

    folder, built = tmp_path_factory.mktemp("vaes"), {}
    for name in ("kl_vae", "dc_ae", "wan_vae"):
        built[name] = folder / name, build(name).cpu().requires_grad_(False)
        built[name][1].save_pretrained(folder / name)
    return built


def run(way, model, source, out, *options, **more):
    return halotile("vae", way, model, source, out, "--device=cpu", *options, **more)


def saved(path, **tensors):
    save_file({name: each.contiguous() for name, each in tensors.items()}, path)
    return path


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_close(found, wanted):
    assert found.shape == wanted.shape
    assert (found - wanted).norm() < 1e-4 * wanted.norm()


def levels_of(pixels):
    return ((pixels.clamp(-1, 1) + 1) * 127.5).round().permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    ("name", "shape"),
    [("kl_vae", (2, 3, 56, 24)), ("dc_ae", (1, 3, 40, 16)), ("wan_vae", (1, 3, 9, 24, 16))],
)
def test_there_and_back_on_any_ranks(name, shape, models, tmp_path):
    (folder, vae), x = models[name], noise(*shape)
    source, latents = saved(tmp_path / "x.safetensors", pixels=x), tmp_path / "z.safetensors"
    run("encode", folder, source, latents, "--ranks=2")
    encoded, z = vae.encode(x), load_file(latents)["latents"]
    assert_close(z, encoded.latent if name == "dc_ae" else encoded.latent_dist.mean)
    outs = [tmp_path / f"{each}.safetensors" for each in "ab"]
    assert re.search(r"decoding \[#+\] 100/100", run("decode", folder, latents, outs[0]))
    run("decode", folder, latents, outs[1], "--ranks=3", "--band-rows=1", "--memory=0.5 GB")
    assert_close(load_file(outs[0])["pixels"], vae.decode(z).sample)
    assert outs[0].read_bytes() == outs[1].read_bytes()
    assert len(os.listdir(tmp_path)) == 4


def test_pictures_and_folders_of_frames(models, tmp_path):
    (folder, vae), z = models["wan_vae"], noise(4, 2, 3, 2)
    source, wanted = saved(tmp_path / "z.safetensors", latents=z), vae.decode(z[None]).sample[0]
    assert "has 5 pictures" in run("decode", folder, source, tmp_path / "one.png", status=1)
    run("decode", folder, source, f"{tmp_path}/frames/")
    run("decode", folder, saved(source, latents=z[:, :1]), tmp_path / "one.PNG")
    assert "holds more from before" in run("decode", folder, source, tmp_path / "frames", status=1)
    files = [*sorted((tmp_path / "frames").iterdir()), tmp_path / "one.PNG"]
    for file, frame in zip(files, [*range(5), 0], strict=True):
        assert np.abs(np.array(Image.open(file)) - levels_of(wanted[:, frame])).max() <= 1


def test_every_kind_of_png_gives_the_same_latents(models, tmp_path):
    (folder, vae), random = models["kl_vae"], np.random.default_rng(0)
    grey = random.integers(0, 256, (16, 24), np.uint8)
    grey[:4] = 255
    rgb, hidden = np.dstack([grey] * 3), np.dstack([grey] * 4)
    hidden[..., 3], hidden[:4] = 255, (9, 99, 199, 0)  # which shows as white
    palette = Image.fromarray(grey).convert("P")
    kinds = [*map(Image.fromarray, (rgb, grey, hidden, 257 * grey.astype(np.uint16))), palette]
    wanted = vae.encode(torch.tensor(rgb).permute(2, 0, 1)[None] / 127.5 - 1).latent_dist.mean
    for picture in kinds:
        picture.save(tmp_path / "in.png")
        run("encode", folder, tmp_path / "in.png", tmp_path / "z.safetensors")
        assert_close(load_file(tmp_path / "z.safetensors")["latents"], wanted)
    whole = (tmp_path / "in.png").read_bytes()
    for damaged in (whole[: len(whole) * 3 // 4], b"", b"GIF89a" * 9):
        (tmp_path / "in.png").write_bytes(damaged)
        said = run("encode", folder, tmp_path / "in.png", tmp_path / "z.safetensors", status=1)
        assert 'in.png" is damaged, cut short or not a PNG' in said


def test_padding_is_asked_for_and_stated(models, tmp_path):
    (folder, vae), x = models["wan_vae"], noise(1, 3, 3, 10, 15).half()
    arguments = (
        "encode",
        folder,
        saved(tmp_path / "x.safetensors", pixels=x),
        tmp_path / "z.safetensors",
    )
    assert "pad it to 16 or crop it to 8" in run(*arguments, status=1)
    assert "padding [1,3,3,10,15] to [1,3,5,16,16]" in run(*arguments, "--pad")
    padded = torch.nn.functional.pad(x.float(), (0, 1, 0, 6, 0, 2), "replicate")
    assert_close(load_file(arguments[-1])["latents"], vae.encode(padded).latent_dist.mean)


def test_old_attention_names_half_precision_and_a_pipelines_folder(models, tmp_path):
    folder, z = models["kl_vae"][0], saved(tmp_path / "z.safetensors", latents=noise(1, 4, 3, 3))
    weights = {name: each.half() for name, each in load_file(folder / WEIGHTS).items()}
    old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    renamed = {
        re.sub("|".join(old), lambda found: old[found[0]], name): each[..., None, None]
        if each.dim() == 2
        else each
        for name, each in weights.items()
    }
    for place, file, tensors in (
        ("new", WEIGHTS, weights),
        ("old/vae", WEIGHTS.replace(".", ".fp16."), renamed),
    ):
        (tmp_path / place).mkdir(parents=True)
        shutil.copy(folder / "config.json", tmp_path / place)
        saved(tmp_path / place / file, **tensors)
    for model in ("new", "old"):
        run("decode", tmp_path / model, z, tmp_path / f"{model}.safetensors")
    assert (tmp_path / "new.safetensors").read_bytes() == (
        tmp_path / "old.safetensors"
    ).read_bytes()


BIAS = "decoder.conv_out.bias"
DAMAGE = {
    "sets sharpen, which halotile does not implement": lambda c, w, z: c.update(sharpen=True),
    "_class_name has AutoencoderTiny": lambda c, w, z: c.update(_class_name="AutoencoderTiny"),
    "layers_per_block has two, but needs a number": lambda c, w, z: c.update(
        layers_per_block="two"
    ),
    f"lacks the tensor {BIAS}": lambda c, w, z: w.pop(BIAS),
    "no weight named extra": lambda c, w, z: w.update(extra=torch.ones(1)),
    f"{BIAS} is [2], but the model needs [3]": lambda c, w, z: w.update({BIAS: torch.ones(2)}),
    f"{BIAS} holds NaN": lambda c, w, z: w[BIAS].fill_(torch.nan),
    "no tensor named latents; it has z": lambda c, w, z: z.update(z=z.pop("latents")),
    "[1,5,2,2], but the model takes [N,C,H,W] with C = 4": lambda c, w, z: z.update(
        latents=noise(1, 5, 2, 2)
    ),
    "the latents hold NaN": lambda c, w, z: z["latents"].fill_(torch.nan),
    "overflowed fp16": lambda c, w, z: w["decoder.conv_in.weight"].mul_(3e5),
}


@pytest.mark.parametrize("phrase", DAMAGE)
def test_v4_and_other_bad_input_is_named_and_the_old_output_stays(phrase, models, tmp_path):
    folder, out = models["kl_vae"][0], tmp_path / "out.png"
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / WEIGHTS)
    DAMAGE[phrase](config, weights, latents := {"latents": 3 * noise(1, 4, 2, 2)})
    (tmp_path / "config.json").write_text(json.dumps(config))
    saved(tmp_path / WEIGHTS, **weights)
    out.write_text("earlier")
    source = saved(tmp_path / "z.safetensors", **latents)
    said = run("decode", tmp_path, source, out, "--dtype=fp16", "--ranks=2", status=1)
    assert said.count(phrase) == 1, said
    assert (out.read_text(), len(os.listdir(tmp_path))) == ("earlier", 4)


def test_ctrl_c_stops_all_ranks_and_writes_nothing(models, tmp_path):
    source = saved(tmp_path / "z.safetensors", latents=noise(64, 4, 64, 64))
    command = [
        PROGRAM,
        "vae",
        "decode",
        models["kl_vae"][0],
        source,
        f"{tmp_path}/",
        "--device=cpu",
        "--ranks=2",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("/100" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert os.listdir(tmp_path) == ["z.safetensors"]


def peaks_of(*arguments):
    """The rank's own memory, that with the cached pages of its files, and what it said."""
    command = [PROGRAM, "vae", *arguments, "--device=cpu", "--threads=2"]
    peaks = {"RssAnon": 0, "VmHWM": 0}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            with suppress(OSError):  # it may end at any moment
                for rank in ranks_of(process):
                    status = Path(f"/proc/{rank}/status").read_text()
                    for field, kib in re.findall(r"(RssAnon|VmHWM):\s+(\d+)", status):
                        peaks[field] = max(peaks[field], 1024 * int(kib))
            time.sleep(0.005)
        assert process.returncode == 0
        return *peaks.values(), process.stderr.read()


@pytest.mark.parametrize(
    ("name", "shape", "mib"),
    [
        ("kl_vae", (1, 4, 64, 64), 12),
        ("kl_vae", (1, 4, 128, 128), 32),
        pytest.param("kl_vae", (1, 4, 256, 256), 64, marks=pytest.mark.slow),
        ("wan_vae", (1, 4, 31, 32, 32), 16),
    ],
)
def test_v5_the_measured_peak_is_inside_the_limit_and_the_estimate(
    name, shape, mib, models, tmp_path
):
    folder, out = models[name][0], tmp_path / "out.safetensors"
    source = saved(tmp_path / "z.safetensors", latents=noise(*shape))

    def estimate(said):
        return float(re.search(r"takes ([\d.]+) MiB", said)[1]) * 2**20

    assert estimate(run("decode", folder, source, out, "--plan")) > 3 * mib * 2**20
    assert re.search(
        r"needs \d+ bytes", run("decode", folder, source, out, "--memory=64KiB", status=1)
    )
    assert not out.exists()
    own, with_files, said = peaks_of("decode", folder, source, out, f"--memory={mib}MiB")
    assert estimate(said) <= mib * 2**20
    assert estimate(said) / 2 < own <= estimate(said) + (folder / WEIGHTS).stat().st_size + SLACK
    if name == "wan_vae":
        assert with_files < out.stat().st_size / 2


@needs_programs
@pytest.mark.slow
def test_two_simulated_cards(models, tmp_path):
    (folder, vae), z = models["kl_vae"], noise(1, 4, 3, 1)
    source, out = saved(tmp_path / "z.safetensors", latents=z), tmp_path / "out.safetensors"
    under = [GPUSIM, "--gpus=2", "--arch=sm_86"]
    halotile("vae", "decode", folder, source, out, "--device=cuda", "--ranks=2", under=under)
    assert_close(load_file(out)["pixels"], vae.decode(z).sample)
