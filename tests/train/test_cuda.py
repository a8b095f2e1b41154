"""The program on a GPU: a real one if there is one, and otherwise the simulator's."""

import re
import shutil

import pytest
import torch
from caches import precompute, read_store, text_workspace, write_photos
from gpu_runs import ON_A_GPU, WIDE_MODEL, on_gpu, without_gpu, workspace
from replays import HALVES, TOLERANCE, errors_against_fp64, read_trace, relative_error
from safetensors.torch import load_file
from simulator import GPUSIM
from support import BUILD, HAS_GPU, TINY_MODEL, WEIGHTS, halotile, write_pictures

pytestmark = ON_A_GPU


def copy_of_the_build(folder):
    for name in ("bin/gpusim", "bin/halotile"):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(BUILD / name, folder / name)
    shutil.copytree(BUILD / "lib", folder / "lib", symlinks=True)
    return ("env", f"LD_LIBRARY_PATH={folder / 'lib'}", folder / "bin" / "gpusim")


def test_three_steps_match_the_cpu(tmp_path, data):
    gpu = workspace(tmp_path / "gpu", data, trace=True).train()
    cpu = workspace(tmp_path / "cpu", data, trace=True, device="cpu").train()
    assert "cuda:0" in gpu.said and "on the CPU" in cpu.said
    for ours, theirs in zip(gpu.metrics(), cpu.metrics(), strict=True):
        for key in ("loss", "gradient_norm"):
            assert ours[key] == pytest.approx(theirs[key], rel=TOLERANCE)
        ours_traced, theirs_traced = (read_trace(work, ours["step"]) for work in (gpu, cpu))
        for key, wanted in theirs_traced.items():
            error = relative_error(ours_traced[key], wanted, 0.01 * theirs["gradient_norm"])
            assert error < TOLERANCE, (ours["step"], key)
    ours, theirs = (
        torch.cat([each.flatten() for each in load_file(work.out / WEIGHTS).values()])
        for work in (gpu, cpu)
    )
    assert relative_error(ours, theirs) < TOLERANCE
    ours, theirs = (work.evaluations()[-1]["loss"] for work in (gpu, cpu))
    assert ours == pytest.approx(theirs, rel=TOLERANCE)


def test_stable_diffusion_matches_the_cpu(tmp_path, cache):
    settings = {"steps": 3, "batch": 1, "eval_samples": 1, "eval_every": 2, "sample_rows": 0}
    settings |= {"ema_decay": 0.9, "gradient_checkpointing": True, "trace": True}
    gpu = text_workspace(tmp_path / "gpu", cache, device="cuda", **settings)
    gpu.under = on_gpu()
    gpu.train()
    cpu = text_workspace(tmp_path / "cpu", cache, **settings).train()
    for line in cpu.metrics():
        ours, theirs = (read_trace(work, line["step"]) for work in (gpu, cpu))
        for key, wanted in theirs.items():
            assert relative_error(ours[key], wanted, 0.01 * line["gradient_norm"]) < TOLERANCE, key
    ours, theirs = ([line["loss"] for line in work.evaluations()] for work in (gpu, cpu))
    assert ours == pytest.approx(theirs, rel=TOLERANCE) and len(ours) == 2

    options = ["--prompt=photo 1", "--rows=1", "--steps=2", "--sampler=dpm++", "--guidance=1"]
    for device, under in (("cuda", on_gpu()), ("cpu", ())):
        out = tmp_path / f"{device}.safetensors"
        halotile("sample", gpu.out, "-o", out, "--device", device, *options, under=under)
    ours, theirs = (load_file(tmp_path / f"{each}.safetensors") for each in ("cuda", "cpu"))
    assert relative_error(ours["pixels"], theirs["pixels"]) < TOLERANCE


def test_precomputed_latents_match_the_cpus(tmp_path, cache):
    photos = write_photos(tmp_path / "photos", 1)
    for device, under in (("cuda", on_gpu()), ("cpu", ())):
        precompute(cache, photos, tmp_path / device, "--device", device, size=16, under=under)
    ours, theirs = (read_store(tmp_path / each / "latents")[2] for each in ("cuda", "cpu"))
    assert len(theirs) == 2
    assert all(relative_error(ours[key], wanted) < TOLERANCE for key, wanted in theirs.items())


@pytest.mark.parametrize("precision", HALVES)
def test_half_precision_errs_less_than_twice_pytorchs_autocast(tmp_path, data, precision):
    work = workspace(tmp_path, data, "--exact", microbatch=5, sample_rows=0, eval_samples=0)
    for ours, theirs in errors_against_fp64(work, precision):
        assert 1e-4 < ours < 2 * theirs


@without_gpu
def test_three_steps_on_hopper_follow_the_cpu_and_a_restart_changes_no_bit(tmp_path):
    data = write_pictures(tmp_path / "data", shape=(26, 20))
    model = TINY_MODEL | WIDE_MODEL | {"sample_size": [26, 20]}
    model |= {"down_block_types": ["AttnDownBlock2D", "DownBlock2D"]}
    settings = {"model": model, "batch": 1, "sample_rows": 0, "eval_samples": 1, "trace": True}
    cpu = workspace(tmp_path / "cpu", data, device="cpu", **settings).train()
    gpu = workspace(tmp_path / "gpu", data, precision="bf16", **settings)
    gpu.under = on_gpu("--sms=3", arch="sm_90a")
    gpu.train(env={"HALOTILE_LOG": "kernels"})
    assert len(set(re.findall(r"halotile: (\w+) .* -> sm90 ", gpu.said))) == 5
    for step in (1, 2, 3):
        ours, theirs = (
            torch.cat(
                [
                    each.flatten()
                    for key, each in sorted(read_trace(work, step).items())
                    if "gradient" in key
                ]
            )
            for work in (gpu, cpu)
        )
        assert relative_error(ours, theirs) < 0.03
    unbroken = gpu.results()
    assert gpu.train(resume=2).results() == unbroken


def test_a_resumed_run_equals_an_unbroken_one_in_any_stream_order(tmp_path, data):
    unbroken = workspace(tmp_path / "unbroken", data, precision="bf16").train()
    shutil.copytree(unbroken.folder, tmp_path / "resumed")
    resumed = workspace(tmp_path / "resumed", data, "--seed", 3, precision="bf16").train(resume=1)
    assert "resuming from step 1" in resumed.said
    assert resumed.results() == unbroken.results()


def test_a_picture_in_a_batch_equals_that_picture_alone(unbroken, tmp_path):
    def sample(labels):
        out = tmp_path / f"{labels}.safetensors"
        options = ["--labels", labels, "--rows", 1, "--steps", 1, "--guidance", 1, "-o", out]
        assert "cuda:0" in halotile("sample", unbroken.out, *options, under=on_gpu())
        return load_file(out)["pixels"]

    assert torch.equal(sample("1,2,0")[:1], sample("1"))


def test_auto_picks_the_gpu_and_a_cpu_checkpoint_goes_on_there(tmp_path, data):
    work = workspace(tmp_path, data, batch=1, sample_rows=0, eval_samples=0)
    work.train(device="cpu", steps=1).train(device="auto", steps=2, ranks=2, precision="tf32")
    for phrase in (
        "device from cpu to cuda",
        "picks the GPU",
        "in tf32, with cuda:0",
        "resuming from step 1",
    ):
        assert phrase in work.said


@without_gpu
def test_without_a_driver_or_with_an_old_card_the_message_says_which(work, tmp_path):
    work.configure(steps=1)
    for under, reason in [((), "no NVIDIA driver"), ((GPUSIM, "--arch", "sm_75"), "is too old")]:
        work.under = under
        assert reason in work.refusal(device="cuda")
        assert re.search(f"auto picks the CPU, since .*{reason}", work.train(device="auto").said)
        assert re.search(
            f"{reason}.*no GPU was checked", halotile("doctor", under=under), re.DOTALL
        )
    work.under = copy_of_the_build(tmp_path)
    (tmp_path / "lib" / "libhalotile_cuda.so").unlink()
    assert "libhalotile_cuda.so, is not there" in work.refusal(device="cuda")


def test_ops_and_phases_have_ranges_and_a_graph_replaces_the_ops(tmp_path, data):
    work = workspace(tmp_path, data, batch=1, steps=4, sample_rows=0, eval_samples=0)
    work.train(env={"NVTX_INJECTION64_PATH": str(BUILD / "lib" / "librange_printer.so")})
    ranges = re.findall(r"^range (.*)", work.said, re.MULTILINE)
    assert {"data", "backward", "save", "ht_conv2d_forward", "ht_adamw_step"} <= set(ranges)
    assert [ranges.count(name) for name in ("step", "optimizer", "forward")] == [4, 4, 2]


@without_gpu
def test_a_short_microbatch_takes_little_more_memory(tmp_path, data):
    def peak(batch):
        work = workspace(tmp_path / str(batch), data, "--dry", batch=batch, microbatch=256)
        work.train(sample_rows=0, eval_samples=0, vendor_gemm=False)
        return max(map(int, re.findall(r"held at most (\d+)", work.said)))

    assert peak(511) < 1.2 * peak(512)
    tight = workspace(tmp_path / "tight", data, "--dry", "--memory=4MiB", batch=512, microbatch=512)
    assert "lower microbatch" in tight.refusal()


@pytest.mark.parametrize("arch", ["sm_90a"] if HAS_GPU else ["sm_86", "sm_90a"])
def test_the_doctor_checks_every_op_on_the_gpu(arch):
    said = halotile("doctor", under=on_gpu(arch=arch))
    assert re.search(r"cuda:0 .*cuBLASLt \d+\.\d+.*AdamW.*all checks passed", said, re.DOTALL)


@without_gpu
def test_the_doctor_finds_a_wrong_kernel_and_does_without_cublaslt(tmp_path):
    under = copy_of_the_build(tmp_path)
    (tmp_path / "lib/gpusim/libcublasLt.so.13").unlink()
    (tmp_path / "lib/gpusim/libcublasLt.so.13").touch()
    backend = tmp_path / "lib" / "libhalotile_cuda.so"
    code = backend.read_bytes()
    start = re.search(rb"\.entry \w+adamw\w+\(\n", code).end()
    end = code.index(b"\0", start)
    backend.write_bytes(
        code[:start] + code[start:end].replace(b"mul.rn.f32", b"add.rn.f32") + code[end:]
    )
    said = halotile("doctor", under=under, status=1)
    assert "cuBLASLt not found" in said
    assert re.findall(r"^  (\w+).*WRONG", said, re.MULTILINE) == ["AdamW"]
