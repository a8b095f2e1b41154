"""Runs a function as each rank of a job, with torchrun's variables. The processes are forked from
one that has only imported PyTorch, since that takes seconds."""

import multiprocessing
import os
import socket
import time
import traceback

import hosts
from support import PATIENCE

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    [
        "halotile.torch",
        "torch.distributed.fsdp",
        "torch._dynamo",
        "pytest",
        "diffusers.models.transformers.sana_transformer",
    ]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _be_rank(body, arguments, variables, host, answer):
    import torch

    os.environ.update({name: str(value) for name, value in variables.items()})
    if host:
        hosts.enter(host)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        answer.send((True, body(*arguments)))
    except BaseException:
        answer.send((False, traceback.format_exc()))


def run_ranks(size, body, *arguments, variables=(), victim=None, network=None):
    """Returns what each rank returns. The victim is not waited for, and gives None."""
    common = {"WORLD_SIZE": size, "MASTER_PORT": free_port(), **dict(variables)}
    common["MASTER_ADDR"] = network.address(0) if network else "127.0.0.1"
    ranks = []
    try:
        for rank in range(size):
            own = common | {"RANK": rank, "LOCAL_RANK": 0 if network else rank}
            question, answer = _forks.Pipe(False)
            host = network and network.hosts[rank]
            process = _forks.Process(target=_be_rank, args=(body, arguments, own, host, answer))
            process.start()
            answer.close()
            ranks.append((process, question))
        deadline, outcomes = time.monotonic() + PATIENCE, {}
        for rank, (_, question) in enumerate(ranks):
            if rank != victim:
                has_answered = question.poll(max(0, deadline - time.monotonic()))
                outcomes[rank] = question.recv() if has_answered else (False, "it hangs")
        failures = [f"rank {rank}: {text}" for rank, (good, text) in outcomes.items() if not good]
        assert not failures, "\n".join(failures)
        for rank in outcomes:
            ranks[rank][0].join(PATIENCE)
            assert ranks[rank][0].exitcode == 0
        return [outcomes[rank][1] if rank in outcomes else None for rank in range(size)]
    finally:
        for process, question in ranks:
            process.kill()
            process.join()
            question.close()
