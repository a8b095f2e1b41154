"""ht.tile as people meet it: in pipelines and training loops, and with mistakes."""

import copy
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref

import diffusers
import pytest
import torch
from forks import run_ranks
from manual import options_of_job
from safetensors.torch import save_file
from support import ROOT, TORCHRUN
from vaes import TOLERANCE, apply, input_for, least_memory, outcome, shallow
from zoo import DEVICE, build, noise, relative_error

import halotile
import halotile.torch as ht


def test_a_pipeline_works_unchanged():
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 8),
        norm_num_groups=4,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = diffusers.StableDiffusionImg2ImgPipeline(
        shallow("kl_vae"), None, None, unet, scheduler, None, None, requires_safety_checker=False
    ).to(DEVICE)

    def picture():
        return pipeline(
            prompt_embeds=noise(2, 3, 8),
            image=noise(2, 3, 24, 16).sigmoid(),
            guidance_scale=1,
            num_inference_steps=3,
            generator=torch.Generator().manual_seed(0),
            output_type="pt",
        ).images

    wanted, calls = picture(), []
    ht.tile(pipeline.vae, "64MiB", band_rows=2, progress=calls.append)
    pipeline.vae.enable_slicing()
    assert relative_error(picture(), wanted) < TOLERANCE
    assert calls.count(1) == 4  # two samples, each way


def test_fine_tuning_both_halves_under_one_limit_follows_pytorch():
    theirs = shallow("kl_vae")
    x = input_for(theirs, True, 12, 12, samples=2)
    ours = copy.deepcopy(theirs)
    memory = max(
        least_memory(ours, x, True, True), least_memory(ours, noise(2, 4, 12, 12), False, True)
    )
    for vae in (theirs, ht.tile(ours, memory)):
        vae.decoder.conv_in.requires_grad_(False)
        optimizer = torch.optim.SGD(vae.parameters(), lr=0.05)
        for _ in range(3):
            optimizer.zero_grad()
            (vae(x).sample - x).square().mean().backward()
            optimizer.step()
    assert ours.decoder.conv_in.weight.grad is None
    vector = torch.nn.utils.parameters_to_vector
    assert relative_error(vector(ours.parameters()), vector(theirs.parameters())) < TOLERANCE / 10


def test_backward_may_run_twice_and_sees_a_changed_weight():
    vae = ht.tile(shallow("dc_ae").requires_grad_(False))
    z = input_for(vae, False, 4, 4).requires_grad_()
    loss = vae.decode(z).sample.sum()
    first, second = (torch.autograd.grad(loss, z, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    vae.decoder.conv_in.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_calls_from_other_threads_wait_and_one_from_progress_is_refused():
    vae, others = shallow("kl_vae"), []
    z = input_for(vae, False, 8, 8)
    wanted = outcome(ht.tile(vae, "1GiB"), z, False)

    def preview_beside(done):
        if threading.current_thread() not in others:
            others.append(threading.Thread(target=vae.decode, args=(z,)))
            others[-1].start()
            others[-1].join(0.01)

    found = outcome(ht.tile(vae, "1GiB", progress=preview_beside), z, False)
    for thread in others:
        thread.join()
    assert found.errors(wanted) == (0, 0, 0)
    with pytest.raises(halotile.InvalidArgument, match="progress calls the VAE"):
        ht.tile(vae, progress=lambda done: vae.decode(z)).decode(z)


def test_a_refusal_mentions_no_grad_and_del_frees_the_weights():
    vae = ht.tile(shallow("kl_vae"), 1000)
    with pytest.raises(halotile.OutOfMemory, match=r"with its backward.*torch\.no_grad"):
        vae.decode(noise(1, 4, 2, 2))
    vae = ht.tile(shallow("kl_vae"))
    vae.decode(noise(1, 4, 2, 2))
    weight = weakref.ref(vae.decoder.conv_in.weight)
    del vae
    assert weight() is None


def overflowing():
    """Its first layers are large, which the GroupNorms that follow undo."""
    vae = shallow("kl_vae")
    with torch.no_grad():
        for layer in (vae.encoder.conv_in, vae.decoder.conv_in):
            layer.weight *= 5e4 / layer.weight.abs().max()
    return vae.half()


@pytest.mark.parametrize("encode", [False, True])
@torch.no_grad()
def test_v4_an_overflow_is_named_with_its_cure(encode):
    vae = overflowing()
    x = input_for(vae, encode, 6, 6).half()
    wanted = apply(copy.deepcopy(vae).float(), x.float(), encode)
    with pytest.raises(halotile.NotFinite, match=r"overflowed fp16.*set dtype to bf16 or fp32"):
        apply(ht.tile(vae), x, encode)
    with pytest.raises(halotile.NotFinite), torch.autocast(DEVICE, torch.float16):
        apply(ht.tile(copy.deepcopy(vae).float()), x.float(), encode)
    assert relative_error(apply(ht.tile(vae, dtype=torch.float32), x, encode), wanted) < 1e-3


@torch.no_grad()
def test_v4_neither_a_clamp_nor_bad_latents_pass_for_a_picture():
    vae = ht.tile(shallow("wan_vae"))
    z = input_for(vae, False, 2, 2)
    z[0, 0, 1, 1, 1] = torch.inf
    with pytest.raises(halotile.NotFinite, match="the latents hold NaN or infinity"):
        vae.decode(z)
    vae.decoder.conv_out.bias[0] = 1e5
    with pytest.raises(halotile.NotFinite, match="overflowed fp16"):
        ht.tile(vae, dtype=torch.float16).decode(torch.ones_like(z))


@torch.no_grad()
def test_progress_cancels_and_its_errors_come_through():
    vae = shallow("kl_vae")
    z, seen = input_for(vae, False, 8, 8), []
    with pytest.raises(halotile.Cancelled):
        ht.tile(vae, progress=lambda done: seen.append(done) or done == 0).decode(z)
    assert len(seen) == 2 and 0 < seen[1] < 1
    with pytest.raises(ZeroDivisionError):
        ht.tile(vae, progress=lambda done: 1 / 0).decode(z)


@torch.no_grad()
def test_ctrl_c_stops_a_long_decode():
    vae, seen = build("kl_vae"), []

    def interrupt_soon(done):
        if not seen:
            threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
        seen.append(done)

    with pytest.raises(KeyboardInterrupt):
        ht.tile(vae, progress=interrupt_soon).decode(noise(16, 4, 64, 64))
    assert seen[-1] < 1


@torch.no_grad()
def test_copies_patches_and_compiling_keep_it_tiled():
    vae, calls = shallow("kl_vae"), []
    z = input_for(vae, False, 5, 4)
    wanted = ht.tile(vae, band_rows=2, progress=calls.append).decode(z).sample
    twin, thawed = copy.deepcopy(vae), pickle.loads(pickle.dumps(vae))
    vae.decoder.conv_out.bias += 1
    ht.patch(twin)
    thawed.fuse_qkv_projections()
    thawed.decoder = torch.compile(thawed.decoder, backend="eager")
    for decode in (twin.decode, thawed.decode, torch.compile(twin.decode, backend="eager")):
        assert torch.equal(decode(z).sample, wanted)
    assert calls.count(1) == 3
    assert torch.equal(
        twin.to(memory_format=torch.channels_last).decode(z.mT.contiguous().mT)[0], wanted
    )
    assert relative_error(ht.untile(vae).decode(z).sample, wanted + 1) < TOLERANCE
    assert calls.count(1) == 4


@pytest.mark.parametrize(
    ("name", "shape", "phrases"),
    [
        ("kl_vae", (1, 3, 17, 16), "height must be a multiple of 8; pad it to 24 or crop it to 16"),
        ("dc_ae", (1, 3, 8, 4), "width must be a multiple of 8; pad it to 8$"),
        ("wan_vae", (1, 3, 8, 8, 8), "1 more than a multiple of 4; pad it to 9 or crop it to 5"),
        ("wan_vae", (1, 3, 8, 8), r"\[1,3,8,8\], but the model takes \[N,C,T,H,W\]"),
        ("kl_vae", (1, 4, 8, 8), "with C = 3"),
        ("kl_vae", (1, 3, 0, 8), "height is 0"),
    ],
)
def test_a_size_that_does_not_fit_is_never_cropped(name, shape, phrases):
    with pytest.raises(halotile.InvalidArgument, match=phrases):
        ht.tile(build(name)).encode(noise(*shape))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("kl_vae", {"act_fn": "gelu"}),
        ("kl_vae", {"up_block_types": ["AttnUpDecoderBlock2D"] * 4}),
        ("dc_ae", {"decoder_norm_types": "batch_norm"}),
        ("wan_vae", {"dropout": 0.1}),
        ("wan_vae", {"attn_scales": [0.25]}),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(name, changes):
    with pytest.raises(halotile.Unsupported, match=next(iter(changes))):
        ht.tile(build(name, **changes))


def test_what_the_engine_would_skip_is_refused():
    import peft

    changes = {
        "padding_mode 'circular'": lambda vae: setattr(
            vae.decoder.conv_in, "padding_mode", "circular"
        ),
        "decoder.mid_block: it has hooks": lambda vae: vae.decoder.mid_block.register_forward_hook(
            print
        ),
        "merge and unload": lambda vae: vae.add_adapter(peft.LoraConfig(target_modules=["to_q"])),
        "conv_act: it is a ReLU": lambda vae: setattr(vae.decoder, "conv_act", torch.nn.ReLU()),
        "its eps is 0.1": lambda vae: setattr(vae.decoder.conv_norm_out, "eps", 0.1),
        "must be float32": lambda vae: vae.double(),
    }
    for phrase, change in changes.items():
        vae = ht.tile(shallow("kl_vae"))
        change(vae)
        with pytest.raises(halotile.Unsupported, match=phrase):
            vae.decode(noise(1, 4, 2, 2))
    with pytest.raises(halotile.Unsupported, match="vae is a Linear"):
        ht.tile(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    "setting",
    [
        {"memory": "lots"},
        {"memory": 0},
        {"band_rows": 0},
        {"chunk_frames": 1.5},
        {"spatial": 2},
        {"spill": "/no/such/folder"},
        {"dtype": torch.int8},
        {"group": 2},
        {"progress": True},
    ],
    ids=str,
)
def test_a_wrong_setting_is_named_and_changes_nothing(setting):
    vae = shallow("kl_vae")
    with pytest.raises(halotile.InvalidArgument, match=f"^{next(iter(setting))} is"):
        ht.tile(vae, **setting)
    assert "_decode" not in vars(vae)


def test_the_scratch_file_leaves_nothing_behind(tmp_path):
    vae = shallow("kl_vae")
    z = input_for(vae, False, 24, 24)
    ht.tile(vae, least_memory(vae, z, backward=True), spill=tmp_path)
    assert ht.schedule(vae, z.shape, backward=True).spilled > 0
    outcome(vae, z, False)
    before = os.listdir("/proc/self/fd")
    loss = vae.decode(z).sample.sum()
    assert len(os.listdir("/proc/self/fd")) == len(before) + 1
    del loss
    assert (os.listdir("/proc/self/fd"), os.listdir(tmp_path)) == (before, [])


def with_own_latents():
    group = ht.init(device=DEVICE)
    vae = ht.tile(shallow("kl_vae"), group=group)
    with pytest.raises(halotile.RankMismatch, match="rank 0 and rank 1 have different latents"):
        vae.decode(noise(1, 4, 4, 4, seed=group.rank))
    with pytest.raises(halotile.RankMismatch, match="different latents"):
        vae.decode(noise(2, 4, 4, 4).round().roll(group.rank, 0))
    pixels = vae.decode(noise(1, 4, 4, 4)).sample
    with pytest.raises(halotile.RankMismatch, match="different gradients of the result"):
        pixels.backward(noise(*pixels.shape, seed=group.rank), retain_graph=True)
    pixels.backward(noise(*pixels.shape) * (1 + 1e-4 * group.rank))
    return pixels.sum().item(), vae.decoder.conv_in.weight.grad.sum().item()


def test_ranks_with_different_latents_or_losses_are_told_and_can_go_on():
    first, second = run_ranks(2, with_own_latents)
    assert first == second


def leave_with_a_pass_waiting():
    group = ht.init(device=DEVICE)
    vae = ht.tile(shallow("kl_vae"), group=group)
    loss = vae.decode(noise(1, 4, 4, 4)).sample.sum()
    if group.rank == 0:
        with pytest.raises(halotile.RankFailed, match=r"rank 1 .*left"):
            loss.backward()
    else:
        group.close()
        with pytest.raises(halotile.InvalidArgument, match="the group is closed"):
            loss.backward()


def test_a_tiled_vae_does_not_keep_its_rank_in_the_job():
    run_ranks(2, leave_with_a_pass_waiting)


@pytest.mark.full
def test_the_example_decodes_a_video_over_ranks(tmp_path):
    (vae := build("wan_vae")).save_pretrained(tmp_path / "vae")
    save_file({"latents": torch.randn(1, vae.config.z_dim, 3, 7, 5)}, tmp_path / "clip.safetensors")
    for ranks in (1, 3):
        options = options_of_job("wan-video", "wan_video.py", tmp_path / "vae")
        options += ["--memory=64MiB", f"--latents={tmp_path / 'clip.safetensors'}"]
        subprocess.run(
            [
                *TORCHRUN,
                f"--nproc-per-node={ranks}",
                ROOT / "examples/wan_video.py",
                *options,
                f"--out={tmp_path}/{ranks}.png",
            ],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HALOTILE_DEVICE": DEVICE},
            check=True,
        )
    assert (tmp_path / "1.png").read_bytes() == (tmp_path / "3.png").read_bytes()
