"""Small models, and a training loop that runs them with or without sharding."""

import contextlib
import hashlib

import torch
from forks import run_ranks
from torch import nn
from zoo import DEVICE, noise

import halotile.torch as ht
from halotile.examples import flat_output
from halotile.torch.sharding.engine import PIECES

STRATEGIES = ["all", "gradients", "none"]


def on_ranks(size, body, *arguments, late=False, **options):
    """If `late`, the shards' own stream holds its work back until something waits for it."""
    variables = {"HALOTILE_DEVICE": DEVICE} | ({"HALOTILE_SHUFFLE_SEED": 3} if late else {})
    return run_ranks(size, body, *arguments, variables=variables, **options)


def chain(width=101, layers=4):
    """Each matrix has over two of the engine's blocks, and divides by neither 2 nor 3."""
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers))
    return nn.Sequential(*blocks).to(DEVICE)


def plain_loss(model, step, number):
    return (model(noise(3, 101, seed=100 * step + number)).float() - 1).square().mean()


def loss_on(inputs_of):
    def loss(model, step, number):
        return (
            (flat_output(model(**inputs_of(model, 100 * step + number))).float() - 1)
            .square()
            .mean()
        )

    return loss


def is_sharded(model):
    return "_call_impl" in model.__dict__


def accumulate(model, total, loss, step=0):
    with ht.microbatches(model, total) if is_sharded(model) else contextlib.nullcontext() as own:
        for number in range(total) if own is None else own:
            (loss(model, step, number) / (total if own is None else 1)).backward()


def train(model, loss=plain_loss, total=3, steps=range(3), optimizer=None, clip=None, ema=None):
    """Returns the weights."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05)
    for step in steps:
        accumulate(model, total, loss, step)
        if clip:
            ht.clip_grad_norm_(model, clip)
        optimizer.step()
        optimizer.zero_grad()
        if ema:
            ema.update()
    return weights(model)


def weights(model):
    return {name: each.cpu().clone() for name, each in ht.full_state_dict(model).items()}


def error(found, wanted):
    """Relative, of all the tensors taken together."""
    assert found.keys() == wanted.keys()
    ours, theirs = (
        torch.cat([each[k].double().flatten() for k in wanted]) for each in (found, wanted)
    )
    return float((ours - theirs).norm() / theirs.norm())


def digest(tensors):
    hashed = hashlib.sha256()
    for name, each in tensors.items():
        hashed.update(f"{name} {each.dtype} {each.shape}".encode())
        hashed.update(each.detach().cpu().double().numpy().tobytes())
    return hashed.hexdigest()


def whole_bytes():
    """Of the units that are gathered now."""
    return sum(unit.storage.nbytes() for unit in {piece.unit for piece in PIECES.values()})


def matches_unsharded(build, loss=plain_loss, tolerance=1e-6, **options):
    """Returns a digest of the result."""
    start, wanted = weights(build()), train(build(), loss)
    found = train(ht.shard(build(), **options), loss)
    assert error(found, wanted) < tolerance < error(start, wanted) / 100
    return digest(found)


def same_bits_on_any_ranks(body, *arguments, sizes=(1, 2, 3)):
    assert len({each for size in sizes for each in on_ranks(size, body, *arguments)}) == 1
