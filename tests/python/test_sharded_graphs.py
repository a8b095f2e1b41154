"""The ways in which a model may use its sharded parameters."""

from functools import partial

import pytest
import torch
from sharded import (
    STRATEGIES,
    accumulate,
    chain,
    error,
    matches_unsharded,
    on_ranks,
    plain_loss,
    same_bits_on_any_ranks,
    train,
    weights,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from zoo import DEVICE, noise

import halotile
import halotile.torch as ht


class Awkward(nn.Module):
    """Reads its weights in all the ways that hooks on forward would miss."""

    def __init__(self):
        super().__init__()
        self.blocks, self.tables = chain(), nn.ParameterList([torch.randn(101) for _ in range(2)])
        self.gain, self.none = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.empty(0))
        self.positions, self.words = Positions(), nn.Embedding(50, 101, sparse=True)
        self.attention, self.recurrent = nn.MultiheadAttention(101, 1), nn.GRU(101, 101)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(101, 101))
        self.to(DEVICE)

    def embed(self, x):
        return x * self.gain + self.tables[1] + self.words(torch.arange(3, device=x.device))

    def forward(self, x, order):
        x = self.embed(x) + self.positions()[:3] + self.none.sum()
        for index in order:
            x = x + self.blocks[index](x)
        x = nn.functional.linear(x, self.blocks[0][0].weight.T)
        x = self.normed(self.attention(x, x, x)[0][None]).relu_()[0]
        return {
            "y": self.recurrent(x)[0],
            "size": sum(each.square().mean() for each in self.blocks.parameters()),
        }


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(90, 101))

    def forward(self):
        return self.table


def awkward(strategy):
    def loss(model, step, number):
        order = torch.randint(4, (5,), generator=torch.Generator().manual_seed(3 * step + number))
        x = noise(3, 101, seed=number)
        outputs = model(x, order.tolist())
        return (outputs["y"] - 1).square().mean() + outputs["size"] + model.embed(x).sin().mean()

    return matches_unsharded(Awkward, loss, strategy=strategy, unit_size=11_000)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_units_may_run_twice_in_any_order_and_be_read_from_anywhere(strategy):
    same_bits_on_any_ranks(awkward, strategy)


def recomputed(model, step, number, reentrant=False):
    x = noise(3, 101, seed=number).requires_grad_()
    x = checkpoint(model[:2], x, use_reentrant=reentrant)
    return (
        checkpoint(
            model[3], checkpoint(model[2], x, use_reentrant=reentrant), use_reentrant=reentrant
        )
        .square()
        .mean()
    )


def recomputed_inside(model, step, number, reentrant):
    def forward(self, x):
        for block in self:
            x = (
                checkpoint(
                    lambda x, block=block: block(x) * block[0].bias, x, use_reentrant=reentrant
                )
                + x
            )
        return x

    model.__class__ = type("Recomputing", (nn.Sequential,), {"forward": forward})
    return (model(noise(3, 101, seed=number).requires_grad_()) - 1).square().mean()


def penalised(model, step, number):
    x = noise(3, 101, seed=number).requires_grad_()
    y = model(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return 10 * slope.square().mean() + y.square().mean()


def of_inner_features(model, step, number):
    features = []
    with model[2][0].register_forward_hook(lambda _, __, y: features.append(y)):
        model(noise(3, 101, seed=number))
    return (features[0] - 1).square().mean()


def twice(model, step, number):
    return plain_loss(model, step, number) * plain_loss(model, step + 7, number)


LOSSES = {
    "recomputed": recomputed,
    "recomputed inside": partial(recomputed_inside, reentrant=False),
    "reentrant inside": partial(recomputed_inside, reentrant=True),
    "a gradient penalty": penalised,
    "inner features": of_inner_features,
    "two forward passes": twice,
}


def with_loss(name):
    return matches_unsharded(chain, LOSSES[name], unit_size=11_000)


@pytest.mark.parametrize("name", LOSSES)
def test_other_shapes_of_graph(name):
    same_bits_on_any_ranks(with_loss, name, sizes=(1, 2))


class Storing(nn.Linear):
    def __init__(self, returns):
        super().__init__(101, 101, device=DEVICE)
        self.returns = returns

    def forward(self, x):
        y = super().forward(x)
        self.loss = (y @ self.weight - 1).square().mean()
        return y if self.returns else None


def with_a_stored_loss(returns):
    def build():
        return chain().append(Storing(returns))

    def loss(model, step, number):
        y = model(noise(3, 101, seed=number))
        return model[-1].loss + (y.square().mean() if returns else 0)

    matches_unsharded(build, loss)


@pytest.mark.parametrize("returns", [False, True])
def test_a_module_may_store_a_loss(returns):
    on_ranks(2, with_a_stored_loss, returns)


def with_a_term_on_the_shards(strategy):
    def loss(model, step, number):
        return plain_loss(model, step, number) + sum(p.square().sum() for p in model.parameters())

    model = ht.shard(chain(), strategy=strategy)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step in range(3):
        loss(model, step, ht.init().rank).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert error(weights(model), train(chain(), loss, total=2)) < 1e-6
    with pytest.raises(halotile.Error, match="outside the model"):
        accumulate(model, 2, loss)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_penalty_on_the_shards_counts_in_a_plain_loop_and_is_refused_in_microbatches(strategy):
    on_ranks(2, with_a_term_on_the_shards, strategy)


class Managing(nn.Sequential):
    def forward(self, x):
        self[0].zero_grad()
        self[1].requires_grad_(False)
        y = super().forward(x)
        self[1].requires_grad_(True)
        return y

    def training_step(self, x, optimizer):
        optimizer.step()

    def renormalise(self, x):
        with torch.no_grad():
            self[0][0].weight.mul_(2)
        return self(x)


def managing_itself():
    model, x = ht.shard(Managing(*chain())), noise(3, 101)
    model(x).sum().backward()
    assert model[0][0].weight.grad is not None and model[1][0].weight.grad is None
    model(x)
    assert model[0][0].weight.grad is None and model[2][0].weight.grad is not None
    with pytest.warns(UserWarning, match="leaves a sharded model"):
        assert torch.equal(torch.compile(model, backend="eager")(x), model(x))
    with pytest.raises(NotImplementedError, match="step outside"):
        model.training_step(x, torch.optim.SGD(model.parameters()))
    with pytest.raises(NotImplementedError, match=r"has written to 0\.0\.weight"):
        model.renormalise(x)


def test_a_model_may_manage_its_parameters_but_not_write_them():
    on_ranks(2, managing_itself)
