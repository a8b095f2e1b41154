"""halotile tune, its file and the log of kernels: on a real GPU, or else on a simulated H100."""

import os
import re
import shutil
import subprocess
import sys

import jobs
import pytest
from gpu_runs import ON_A_GPU, WIDE_MODEL, without_gpu, workspace
from simulator import GPUSIM
from support import BUILD, HAS_GPU, ROOT, TINY_MODEL, halotile

pytestmark = ON_A_GPU
LOG = {"HALOTILE_LOG": "kernels"}
ON_HOPPER = () if HAS_GPU else (GPUSIM, "--sms=4")
LAYER = "bf16 channels=48 filters=56 taps_h=3 taps_w=3 stride_h=1 stride_w=1"
SIZES = "batch=1 rows=5 biased=1 residual=1 fp32_weights=1 vendor=1"
FORWARD = f"conv_forward {LAYER} groups=1 width=6"
HEADS = "fp16 heads=1 keys=70 dim=16 value_dim=24"
LINES = [
    f"{FORWARD} | {SIZES}",
    f"conv_input_gradient {LAYER} groups=1 width=6 | {SIZES}",
    f"conv_weight_gradient {LAYER} groups=1 width=6 | {SIZES}",
    f"conv_frames {LAYER} depth=3 width=6 | {SIZES}",
    f"attention_forward {HEADS} | batch=1 queries=9 mask=1 causal=0",
    f"attention_backward {HEADS} | batch=1 queries=9 mask=0 causal=0",
]


def write_log(folder, lines):
    """As a launcher and a progress bar would leave it."""
    text = "".join(f"step 1\r[rank0]: halotile: {line} -> sm80 (a reason)\r\n" for line in lines)
    (folder / "run.log").write_text("starting\n" + text, newline="")
    return folder / "run.log"


def tune(source, out, *options, **settings):
    return halotile("tune", source, "-o", out, *options, **{"under": ON_HOPPER} | settings)


def choices(path):
    return dict(re.findall(r"(.*) -> (.*)", path.read_text()))


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, data):
    work = workspace(tmp_path_factory.mktemp("tuned"), data, precision="bf16", batch=1, steps=2)
    model = TINY_MODEL | WIDE_MODEL | {"block_out_channels": [48], "sample_size": None}
    model |= {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    work.configure(model=model, sample_rows=0, eval_samples=1)
    work.under = ON_HOPPER
    tune(work.config, work.folder / "tuning")
    return work


def test_training_takes_each_tuned_kernel_and_a_restart_changes_no_bit(tuned):
    path = tuned.folder / "tuning"
    taken = re.findall(
        r"halotile: (.*) \| .* -> (\S+) \(tuned\)", tuned.train(env=LOG, tuning=path).said
    )
    assert dict(taken) == choices(path) and len(choices(path)) >= 6
    assert "halotile: group_norm_forward -> sm80 (the only one)" in tuned.said
    unbroken = tuned.results()
    moved = shutil.copy(path, tuned.folder / "moved")
    assert "changed" not in tuned.train(tuning=moved, resume=1).said
    assert tuned.results() == unbroken
    assert re.search(r"tuning from checksum \d+ to none", tuned.train(resume=1).said)


def test_a_damaged_or_foreign_file_is_refused_before_anything_is_written(tuned, tmp_path, data):
    work, good = workspace(tmp_path, data), tuned.folder / "tuning"
    work.under = ON_HOPPER
    (tmp_path / "cut").write_text(good.read_text()[:-30])
    assert re.search("cannot use .*cut.*damaged.*tune again", work.refusal(tuning=tmp_path / "cut"))
    assert "No such file" in work.refusal(tuning=tmp_path / "absent")
    assert "does not start with 'halotile tuning 1'" in work.refusal(tuning=work.config)
    if not HAS_GPU:
        work.under = (GPUSIM, "--arch=sm_86")
        assert re.search("another device.*H100.*3090", work.refusal(tuning=good))
    assert not work.out.exists()
    assert "is not used" in work.train(tuning=good, device="cpu", steps=1).said


def test_python_loads_the_file_too(tuned, tmp_path):
    def open_stream(path):
        settings = {"HALOTILE_TUNING": str(path), "PYTHONPATH": str(ROOT / "bindings" / "python")}
        settings["HALOTILE_LIBRARY"] = str(BUILD / "lib" / "libhalotile.so")
        command = [*ON_HOPPER, sys.executable, "-c", "import halotile; halotile.Stream(0)"]
        return subprocess.run(
            command, env=os.environ | settings, capture_output=True, text=True, check=False
        ).stderr

    assert open_stream(tuned.folder / "tuning") == ""
    (tmp_path / "cut").write_text((tuned.folder / "tuning").read_text()[:-30])
    assert re.search("cannot use .*cut.*damaged", open_stream(tmp_path / "cut"))


JOIN = """
import apart, torch, devices, halotile.torch as ht
torch._C._cuda_getCurrentRawStream = lambda index: 0
ht._adapter.current = devices.Simulated()
ht.init()
"""


def test_python_ranks_with_different_choices_are_refused(tuned):
    settings = {"PYTHONPATH": os.pathsep.join(sys.path)}
    settings["HALOTILE_LIBRARY"] = BUILD / "lib" / "libhalotile.so"
    with jobs.job("nccl", 2, settings) as job:
        job.under = ON_HOPPER
        job.start(0, [sys.executable, "-c", JOIN])
        job.start(1, [sys.executable, "-c", JOIN], HALOTILE_TUNING=tuned.folder / "tuning")
        assert job.wait() == [1, 1]
        for rank in (0, 1):
            assert "rank 1 has 'HALOTILE_TUNING's choices" in job.said(rank), job.report()


def test_a_log_of_any_program_is_tuned(tmp_path):
    log = write_log(tmp_path, LINES)
    said = tune(log, tmp_path / "tuning")
    assert " us" in said and "WRONG" not in said
    if not HAS_GPU:
        assert list(choices(tmp_path / "tuning")) == sorted(line.split(" | ")[0] for line in LINES)
        assert [said.count(f" {name}: ") for name in ("sm90", "sm80", "sm90-3x8x8", "cudnn")] == [
            6,
            5,
            3,
            3,
        ]
    assert " cudnn" not in tune(log, tmp_path / "tuning", "--no-vendor")


@without_gpu
def test_a_wrong_kernel_is_named_and_never_chosen(tmp_path):
    log = write_log(tmp_path, LINES[:1])
    said = tune(log, tmp_path / "tuning", env={"GPUSIM_BREAK_CUDNN": "1"}, status=1)
    assert re.findall(r"(\S+): WRONG", said) == ["cudnn", "cudnn-2"]
    assert choices(tmp_path / "tuning")[FORWARD].startswith("sm")


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ([], "names no convolution"),
        ([LINES[0].replace("rows=5", "rows=many")], "rows=many"),
        ([LINES[0].replace(" rows=5", "")], "gives no rows"),
        ([LINES[0].replace("rows=5", "rows=2000000000").replace("batch=1", "batch=99999")], "2^40"),
        ([LINES[0].replace("bf16", "fp8")], "no such line"),
    ],
)
def test_a_bad_log_is_refused_and_an_earlier_file_stays(tmp_path, lines, complaint):
    (tmp_path / "tuning").write_text("halotile tuning, earlier")
    assert complaint in tune(write_log(tmp_path, lines), tmp_path / "tuning", status=1)
    assert (tmp_path / "tuning").read_text() == "halotile tuning, earlier"
    assert sorted(each.name for each in tmp_path.iterdir()) == ["run.log", "tuning"]


def test_awkward_calls_cost_the_others_nothing(tmp_path):
    one_key = "attention_backward bf16 heads=1 keys=1 dim=64 value_dim=64"
    lines = [f"{one_key} | batch=1 queries=32 mask={mask} causal=0" for mask in (2, 2, 0)]
    log = write_log(tmp_path, [*lines, LINES[2].replace("batch=1", "batch=0")])
    said = tune(log, tmp_path / "tuning", status=1)
    assert "cannot tune 'conv_weight_gradient" in said and "WRONG" not in said
    assert HAS_GPU or list(choices(tmp_path / "tuning")) == [one_key]
    for other in (log, tmp_path):
        assert "is not a tuning file" in tune(log, other, status=1)


def test_the_log_works_on_the_cpu_and_refuses_another_setting(work):
    assert re.search(
        r"conv2d_forward \| .*-winograd \(it takes fewer", work.train(env=LOG, steps=1).said
    )
    assert "must be kernels" in work.train(env={"HALOTILE_LOG": "all"}, status=1).said
