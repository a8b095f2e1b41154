"""Compares a diffusers model with and without ht.patch: output, gradients, time and memory. With
--ranks, compares its sharded with its unsharded training."""

import argparse
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import halotile.torch as ht
from halotile._model_folders import DTYPES, configs_in, load
from halotile._sharding_trial import Trial
from halotile.examples import example_inputs, flat_output

TOLERANCE = 1e-4
MOST_RANKS = 64


@contextmanager
def counting_saved(model: torch.nn.Module) -> Iterator[dict[int, int]]:
    """The bytes of each block of memory that autograd keeps, parameters aside."""
    parameters = {each.untyped_storage().data_ptr() for each in model.parameters()}
    blocks: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in parameters:
            blocks[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield blocks


def step(model: Any, inputs: dict[str, Any], dtype: torch.dtype = torch.float32) -> Tensor:
    """Forward and backward, under autocast unless in fp32. Returns the output."""
    model.zero_grad()
    with torch.autocast(
        next(model.parameters()).device.type, dtype, enabled=dtype != torch.float32
    ):
        output = flat_output(model(**inputs))
    # Weights that vary, so that no gradient is zero by symmetry.
    (output.float() * torch.arange(len(output), device=output.device).cos()).sum().backward()
    return output.detach()


@dataclass
class Results:
    output: Tensor
    gradients: dict[str, Tensor]
    saved_bytes: int

    @staticmethod
    def of(model: Any, inputs: dict[str, Any], dtype: torch.dtype = torch.float32) -> "Results":
        with counting_saved(model) as blocks:
            output = step(model, inputs, dtype)
        gradients = {
            name: each.grad.cpu()
            for name, each in model.named_parameters()
            if each.grad is not None
        }
        return Results(output.cpu(), gradients, sum(blocks.values()))

    def errors(self, reference: "Results") -> tuple[float, float]:
        """Relative, of the output and of the worst gradient. Some gradients are truly zero, so
        each is judged against at least 1% of the whole."""

        def norm(tensor: Tensor) -> float:
            return float(tensor.double().norm())

        if self.gradients.keys() != reference.gradients.keys():
            return float("inf"), float("inf")
        least = 0.01 * sum(norm(each) ** 2 for each in reference.gradients.values()) ** 0.5
        errors = [
            norm(self.gradients[name] - each) / max(norm(each), least, 1e-30)
            for name, each in reference.gradients.items()
        ]
        return norm(self.output - reference.output) / max(norm(reference.output), 1e-30), float(
            torch.tensor(errors).max()
        )


def seconds_a_step(model: Any, inputs: dict[str, Any], dtype: torch.dtype) -> float:
    start = time.perf_counter()
    step(model, inputs, dtype)
    next(each.grad for each in model.parameters() if each.grad is not None).sum().item()  # waits
    return time.perf_counter() - start


def compare(model: Any, inputs: dict[str, Any], dtype: torch.dtype, repeats: int) -> bool:
    """Prints a table, and says whether the results agree."""
    torch.backends.cudnn.allow_tf32 = False  # or PyTorch's fp32 would not be a reference
    reference = Results.of(model, inputs)
    theirs = reference if dtype == torch.float32 else Results.of(model, inputs, dtype)
    their_errors, their_bytes = theirs.errors(reference), theirs.saved_bytes
    del theirs
    print(ht.patch(model))
    ours = Results.of(model, inputs, dtype)
    our_errors, our_bytes = ours.errors(reference), ours.saved_bytes
    del ours, reference

    torch.backends.cudnn.allow_tf32 = True
    times: list[list[float]] = [[], []]
    for _ in range(repeats):  # in turn, so that a busy spell of the machine hits both
        for each, swap in zip(times, (ht.unpatch, ht.patch), strict=True):
            swap(model)
            each.append(seconds_a_step(model, inputs, dtype))
    before, after = (1000 * statistics.median(each) for each in times)

    print(f"{'':34}{'PyTorch':>12}{'patched':>12}")
    for name, their, our in zip(
        ("output", "worst gradient"), their_errors, our_errors, strict=True
    ):
        print(f"{name + ', error against fp32':34}{their:12.1e}{our:12.1e}")
    print(
        f"{'forward and backward, ms':34}{before:12.1f}{after:12.1f}  {before / after:.2f}x as fast"
    )
    print(
        f"{'kept for backward, MiB':34}{their_bytes / 2**20:12.1f}{our_bytes / 2**20:12.1f}  "
        f"{1 - our_bytes / their_bytes:.0%} less"
    )
    return all(
        our <= max(TOLERANCE, 2 * their)
        for our, their in zip(our_errors, their_errors, strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m halotile.check", description=__doc__)
    parser.add_argument(
        "model",
        metavar="MODEL",
        type=Path,
        nargs="?",
        help="a diffusers model or pipeline folder, or a config.json for random weights",
    )
    parser.add_argument(
        "--ranks", type=int, help="processes; without MODEL, on a small built-in one"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=DTYPES, default="fp32", help="others use autocast")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--side", type=int, help="of the input picture or latent")
    parser.add_argument("--repeats", type=int, default=3, help="timed steps")
    arguments = parser.parse_args()
    for name in ("batch", "side", "repeats", "ranks"):
        if (value := getattr(arguments, name)) is not None and value < 1:
            parser.error(f"--{name} is {value}, but must be 1 or more")
    if (arguments.ranks or 0) > MOST_RANKS:
        parser.error(f"--ranks is {arguments.ranks}, but must be at most {MOST_RANKS}")
    if arguments.model is None and arguments.ranks is None:
        parser.error("give MODEL, or --ranks")
    try:
        torch.empty(0, device=arguments.device)
    except (RuntimeError, AssertionError) as error:
        parser.error(f"--device is {arguments.device}, but PyTorch cannot use it: {error}")

    agree, dtype = True, DTYPES[arguments.precision]
    for config in configs_in(arguments.model) if arguments.model else [None]:
        print(
            f"\n{config or 'a small model'}: {arguments.precision} on {arguments.device}",
            flush=True,
        )
        build = partial(load, config, arguments.model.is_dir()) if config else None
        if arguments.ranks or build is None:
            trial = Trial(build, arguments.device, dtype, arguments.batch, arguments.side)
            agree &= trial.run(arguments.ranks)
            continue
        model = build().to(arguments.device).eval()
        inputs = example_inputs(model, arguments.batch, arguments.side)
        agree &= compare(model, inputs, dtype, arguments.repeats)
    print("\nthe results agree" if agree else "\nthe results DIFFER by more than rounding explains")
    sys.exit(not agree)


if __name__ == "__main__":
    main()
