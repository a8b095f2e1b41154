"""Each kind of fault has a planted example, and a twin without it that passes."""

import re

import pytest
from simulator import FAULT, HERE, needs_programs, passes, program, run

pytestmark = needs_programs

SEEDS = range(4)
SMALL = {"gpus": 2, "sms": 2, "max_polls": 500, "max_instructions": 1_000_000}

IN_KERNELS = [
    ("ampere", "past_the_end", "out of range: 4 bytes at byte 400 of an allocation of 400 bytes"),
    ("ampere", "past_shared", "out of range: 4 bytes at byte 128 of 128 bytes of shared memory"),
    ("ampere", "after_free", "out of range: .* a freed allocation"),
    ("ampere", "misaligned", "misaligned: .* multiple of 16 is byte 4"),
    ("ampere", "unwritten_global", "unwritten memory: a read of byte 15 "),
    ("ampere", "unwritten_shared", "unwritten memory: a read of byte 124 "),
    ("ampere", "unwritten_local", "unwritten memory: a read of byte 16 of the thread's memory"),
    ("ampere", "between_warps", "race in shared memory|unwritten memory"),
    ("ampere", "between_lanes", "race in shared memory"),
    ("ampere", "between_blocks", "race in global memory"),
    ("ampere", "relaxed_read", "race in global memory"),
    ("ampere", "relaxed_write", "race in global memory"),
    ("ampere", "no_fence", "race in global memory"),
    ("ampere", "own_atomic_last", "race in global memory: a read"),
    ("ampere", "unfenced_sum", "race in global memory: a read"),
    ("ampere", "unfenced_clear", "race in global memory: a write"),
    ("ampere", "no_copy_wait", "race in shared memory(?s:.*)in flight"),
    ("ampere", "no_end", "copy in flight"),
    ("ampere", "two_barriers", "divergent barrier: other warps wait at another"),
    ("ampere", "half_a_warp", "divergent barrier: lanes"),
    ("ampere", "outside_mask", "divergent barrier: the lane is not in its own mask"),
    ("ampere", "too_few_arrive", "deadlock"),
    ("ampere", "crowd", r"deadlock.*\n  16 blocks fill the device, so the other 1 cannot start"),
    ("ampere", "long_poll", "deadlock: .* --max-polls"),
    ("ampere", "busy_wait", "endless loop: .* --max-instructions"),
    ("ampere", "plain_wait", "endless loop"),
    ("ampere", "peer_pointer", "wrong device: a kernel on GPU 1 accesses .* on GPU 0"),
    ("ampere", "unknown_instruction", "unsupported: .* pmevent"),
    ("ampere", "call", "unsupported: a call of the device function vprintf"),
    ("ampere", "address_in_variable", "unsupported: the variable second"),
    ("hopper", "no_proxy_fence", "missing proxy fence"),
    ("hopper", "no_store_wait", "copy in flight"),
    ("hopper", "no_retry", "race in shared memory(?s:.*)in flight"),
    ("hopper", "wrong_byte_count", "deadlock"),
    ("hopper", "no_wgmma_fence", "missing wgmma fence"),
    ("hopper", "no_wgmma_wait", "missing wgmma wait"),
    ("hopper", "no_cluster_barrier", "race in shared memory|unwritten memory"),
    ("hopper", "neighbour_gone", "out of range: .* which has exited"),
    ("hopper", "no_registers", "deadlock"),
]

ON_THE_HOST = [
    ("host_access", "host access to device memory: byte 0 of an allocation of 4 bytes on GPU 0"),
    ("foreign_stream", "wrong device: a launch on GPU 1 is given a stream of GPU 0"),
    ("foreign_event", "wrong device: an event of GPU 0 is recorded on a stream of GPU 1"),
    ("foreign_time", "wrong device: the time between an event of GPU 0 and one of GPU 1"),
    ("destroyed_stream", "stale handle: a stream"),
    ("destroyed_event", "stale handle: an event"),
    ("destroyed_graph", "stale handle: a graph"),
    ("destroyed_replay", "stale handle: an instantiated graph"),
    ("freed_too_early", "out of range: .* a freed allocation"),
    ("long_copy", "out of range: a copy of 5 bytes"),
    ("unknown_call", "unsupported: the simulator lacks the call cudaMallocManaged"),
    ("address_in_symbol", "unsupported: the variable pointer"),
]


def planted_lines(source, example):
    """A mark is on its line, or alone on the line before."""
    lines = (HERE / "examples" / f"{source}.cu").read_text().splitlines()
    return [
        f"{source}.cu:{number + line.lstrip().startswith('//')}"
        for number, line in enumerate(lines, 1)
        if re.search(rf"// Planted: .*\b{example}\b", line)
    ]


@pytest.mark.parametrize(("source", "example", "message"), IN_KERNELS, ids=lambda x: x[:20])
def test_a_kernels_fault_is_found_and_placed(source, example, message):
    for seed in SEEDS:
        passes(program(f"examples/{source}"), example, seed=seed, **SMALL)
        result = run(program(f"examples/{source}"), example, "broken", seed=seed, **SMALL)
        assert result.returncode == FAULT
        assert re.match(f"gpusim: ({message})", result.stderr), result.stderr
        assert re.search(r"in kernel (void )?\w+[<(]", result.stderr)
        assert re.search(r"block \(\d+,0,0\), thread \(\d+,0,0\)", result.stderr)
        assert set(re.findall(rf"{source}\.cu:\d+", result.stderr)) & set(
            planted_lines(source, example)
        ), result.stderr


def test_a_report_names_the_very_thread():
    report = run(program("examples/ampere"), "past_the_end", "broken").stderr
    assert "in kernel fill(int*, int)\n  by block (3,0,0), thread (4,0,0)" in report


def test_a_trap_is_the_programs_error_as_on_hardware():
    passes(program("examples/ampere"), "trap")
    result = run(program("examples/ampere"), "trap", "broken")
    assert result.returncode == 1
    assert "cudaDeviceSynchronize() = 719" in result.stdout
    assert planted_lines("ampere", "trap")[0] in result.stderr


@pytest.mark.parametrize(("example", "message"), ON_THE_HOST, ids=lambda x: x[:20])
def test_a_hosts_fault_is_found(example, message):
    passes(program("examples/host"), example, **SMALL)
    result = run(program("examples/host"), example, "broken", **SMALL)
    assert result.returncode == FAULT
    assert re.match(f"gpusim: {message}", result.stderr), result.stderr


@pytest.mark.parametrize("build", ["host", "host.per_thread"])
@pytest.mark.parametrize(
    "example", ["two_streams", "host_reads_early", "host_reuses_early", "graph", "two_devices"]
)
def test_a_missing_wait_gives_a_wrong_answer(build, example):
    def answers(*variant):
        path = program(f"examples/{build}")
        return [passes(path, example, *variant, seed=seed, **SMALL) for seed in range(8)]

    assert set(answers()) == {"7\n"}
    broken = answers("broken")
    assert broken[0] != "7\n"
    assert broken == answers("broken"), "a seed must fix the order"
    if example in ("two_streams", "graph", "two_devices"):
        assert len(set(broken)) > 1, "seeds must differ in their order"
