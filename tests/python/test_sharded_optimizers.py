"""Optimizers and loss scaling on shards."""

import copy

import pytest
import torch
from sharded import (
    chain,
    digest,
    error,
    on_ranks,
    plain_loss,
    same_bits_on_any_ranks,
    train,
    weights,
)
from torch import nn
from zoo import DEVICE, noise

import halotile.torch as ht


def test_our_adamw_starts_afresh_when_its_state_is_cleared():
    parameter = nn.Parameter(noise(5))
    parameter.grad, optimizer = torch.ones_like(parameter), ht.AdamW([parameter])
    optimizer.step()
    old = optimizer.state.pop(parameter)
    optimizer.step()
    assert optimizer.state[parameter]["exp_avg"].tolist() == old["exp_avg"].tolist() != [0] * 5


def with_optimizer(name):
    options = {"SGD": {"momentum": 0.9, "nesterov": True, "lr": 0.1}}.get(name, {})
    digests = []
    for foreach in (False, True):
        plain, model = chain(), ht.shard(chain())
        wanted, found = (
            train(
                each,
                total=2,
                optimizer=getattr(torch.optim, name)(each.parameters(), foreach=foreach, **options),
            )
            for each in (plain, model)
        )
        assert error(found, wanted) < 1e-5
        digests.append(digest(found))
    return tuple(digests)


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop", "Adagrad", "NAdam", "Adamax"])
def test_any_elementwise_optimizer(name):
    same_bits_on_any_ranks(with_optimizer, name, sizes=(1, 3))


@pytest.mark.parametrize("offload", [False, True])
def test_our_adamw_follows_pytorchs_and_keeps_masters_of_half_weights(offload):
    start = noise(4, 6, 3, 3).bfloat16().to(memory_format=torch.channels_last)
    half, single, theirs = (nn.Parameter(x) for x in (start.clone(), start.float(), start.float()))
    ours, reference = (
        ht.AdamW([half, single], 1e-4, offload=offload),
        torch.optim.AdamW([theirs], 1e-4),
    )
    for step in range(30):
        gradient = (1 + noise(4, 6, 3, 3, seed=step)).bfloat16()
        half.grad, single.grad, theirs.grad = gradient, gradient.float(), gradient.float()
        ours.step()
        reference.step()
        if step == 10:
            state, ours = (
                copy.deepcopy(ours.state_dict()),
                ht.AdamW([half, single], offload=offload),
            )
            ours.load_state_dict(state)
    torch.testing.assert_close(single, theirs, rtol=1e-5, atol=1e-6)
    assert torch.equal(half, single.bfloat16()) and not torch.equal(half, start)


def overflowing():
    model, scaler = ht.shard(chain(layers=1)), torch.amp.GradScaler(DEVICE)
    optimizer, start = torch.optim.AdamW(model.parameters(), fused=True), weights(model)
    for overflows in (True, False):
        scaler.scale(plain_loss(model, 0, 0)).backward()
        if overflows and ht.init().rank == 1:
            model[0][0].weight.grad[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert (digest(weights(model)) == digest(start)) == overflows
    assert scaler.get_scale() == 2**15


def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks():
    on_ranks(2, overflowing)
