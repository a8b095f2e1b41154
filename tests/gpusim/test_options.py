"""The gpusim command: architectures, counters, dry runs, chosen blocks and bad arguments."""

import pytest
from simulator import FAULT, needs_programs, passes, program, records, run

pytestmark = needs_programs

SIZES = program("examples/sizes")


@pytest.mark.parametrize(
    ("arch", "shared_kib"), [("sm_80", 163), ("sm_86", 99), ("sm_89", 99), ("sm_90a", 227)]
)
def test_each_architecture_has_its_limits(arch, shared_kib):
    lines = passes(SIZES, "limits", arch=arch, gpus=3).splitlines()
    assert dict(line.split() for line in lines) == {
        "gpus": "3",
        "shared_kib": str(shared_kib),
        "all_shared": "cudaSuccess",
        "more_shared": "cudaErrorInvalidValue",
        "tall_grid": "cudaErrorInvalidValue",
        "all_registers": "cudaSuccess",
        "more_registers": "cudaErrorLaunchOutOfResources",
    }


def test_hopper_code_does_not_run_on_ampere():
    result = run(program("examples/hopper"), "no_retry", arch="sm_80")
    assert "cudaGetLastError() = 209" in result.stdout  # no kernel image for the device


def test_counters():
    result, (*gathers, products) = records("counters", SIZES, "traffic")
    assert result.returncode == 0
    # One warp reads a word a lane, 1, 2 and 32 words apart, and stores them likewise.
    assert [line["global_bytes_read"] for line in gathers] == [128, 128, 128]
    assert [line["global_sectors_read"] for line in gathers] == [4, 8, 32]
    assert [line["global_bytes_written"] for line in gathers] == [128, 128, 128]
    assert [line["global_sectors_written"] for line in gathers] == [4, 4, 4]
    assert [line["global_sectors_missed"] for line in gathers] == [8, 12, 36]
    assert [line["bank_conflicts"] for line in gathers] == [0, 1, 31]
    assert list(gathers[2]["bank_conflicts_by_line"].values()) == [31]
    assert gathers[0]["kernel"] == "gather(int*, int const*, int)"
    assert (products["matrix_instructions"], products["multiply_adds"]) == (3, 3 * 16 * 8 * 16)


def test_coverage_leaves_out_what_never_ran():
    def opcodes(example):
        _, launches = records("coverage", program("examples/ampere"), example)
        return {each["code"].split()[0] for launch in launches for each in launch["statements"]}

    assert "st.global.u32" in opcodes("no_copy_wait") - opcodes("no_end")


def test_a_dry_run_says_whether_a_large_model_fits():
    fits = run(SIZES, "large_model", dry=True, gpus=8, memory="24GiB")
    assert fits.returncode == 0
    assert f"GPU 7 held at most 24000000000 of {24 << 30} bytes" in fits.stderr
    too_few = run(SIZES, "large_model", dry=True, gpus=4, arch="sm_86")
    assert too_few.returncode == 1
    assert "cudaMalloc(&values, count * sizeof(T)) = 2" in too_few.stdout


def test_a_dry_run_checks_launches():
    wrong = run(SIZES, "large_model", "broken", dry=True, gpus=8)
    assert wrong.returncode == FAULT
    assert "wrong device: a kernel on GPU" in wrong.stderr
    assert run(SIZES, "limits", dry=True).stdout == passes(SIZES, "limits")


@pytest.mark.parametrize(
    ("example", "words"),
    [
        ("host_argument", "neither device memory nor pinned"),
        ("host_member", "neither device memory nor pinned"),
        ("stray_argument", "byte 20 of an allocation of 16 bytes"),
    ],
)
def test_a_dry_run_checks_pointers(example, words):
    passes(SIZES, example)
    assert run(SIZES, example, dry=True).returncode == 0
    wrong = run(SIZES, example, "broken", dry=True)
    assert wrong.returncode == FAULT
    assert words in wrong.stderr


def test_a_dry_run_reuses_what_a_stream_has_freed():
    assert f"held at most {1 << 30} of" in run(SIZES, "reuse_in_stream", dry=True).stderr


def test_chosen_blocks_reach_offsets_past_two_to_the_31():
    result, [launch] = records("counters", SIZES, "large_tensor", blocks="0,-1")
    assert (result.returncode, launch["grid"][0], launch["blocks_run"]) == (0, 2**21 + 4, 2)
    wrapped = run(SIZES, "large_tensor", "broken", blocks="0,-1")
    assert wrapped.returncode == FAULT
    assert "out of range" in wrapped.stderr


@pytest.mark.parametrize("block", [2**21 + 4, -(2**21) - 5])
def test_chosen_blocks_must_include_one_of_the_launch(block):
    result = run(SIZES, "large_tensor", blocks=block)
    assert result.returncode == FAULT
    assert f"--blocks names none of the {2**21 + 4} blocks" in result.stderr


def test_a_long_polling_loop_can_be_allowed():
    passes(program("examples/ampere"), "long_poll", "broken", max_polls=20000)


def test_numbers_are_decimal():
    names = ["GPUSIM_SEED", "GPUSIM_GPUS", "GPUSIM_MEMORY", "GPUSIM_BLOCKS"]
    output = passes("printenv", *names, seed="010", gpus="010", memory="010KiB", blocks="010,-010")
    assert output.split() == ["10", "10", "10240", "10", "-10"]


def test_small_launches_run_whole_beside_chosen_blocks():
    passes(program("examples/ampere"), "relaxed_read", blocks="0")


def test_the_program_gets_its_own_arguments_and_gives_its_status():
    result = run("sh", "-c", 'printf "[%s]" "$@"; exit 9', "sh", "--gpus", "a b", "")
    assert (result.returncode, result.stdout) == (9, "[--gpus][a b][]")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "no program"),
        (["--arch", "sm_70", "true"], "sm_70 not in {sm_75,sm_80,sm_86,sm_89,sm_90a}"),
        (["--gpus", "0", "true"], "--gpus"),
        (["--memory", "much", "true"], "--memory"),
        (["--exakt", "true"], "no option --exakt"),
        (["--exakt", "--dry", "true"], "no option --exakt"),
        (["--exakt", "--gpus", "2", "true"], "no option --exakt"),
        (["--memory", "-1", "true"], "--memory: -1 is not a whole number of 0 or more"),
        (["--seed", "-1", "true"], "--seed: -1 is not a whole number of 0 or more"),
        (["--seed", str(2**64), "true"], "is too large"),
        (["--blocks", "0x10", "true"], "--blocks: 0x10 is not a whole number"),
        (["--counters", "/no/such/folder/file", "true"], "cannot write /no/such/folder/file"),
        (["./no-such-program"], "cannot run ./no-such-program"),
    ],
)
def test_bad_arguments_are_named(arguments, words):
    result = run(*arguments)
    assert result.returncode != 0
    assert words in result.stderr
