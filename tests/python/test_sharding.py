"""ht.shard on models that are not from diffusers: the cases, strategies and dtypes."""

import gc
import time
import weakref

import pytest
import torch
from sharded import (
    STRATEGIES,
    accumulate,
    chain,
    digest,
    error,
    on_ranks,
    plain_loss,
    same_bits_on_any_ranks,
    train,
    weights,
    whole_bytes,
)
from torch import nn
from zoo import DEVICE, noise

import halotile.torch as ht


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.base = nn.Parameter(torch.randn(33, 17).bfloat16(), requires_grad=False)
        self.down, self.up = nn.Parameter(torch.randn(4, 17)), nn.Parameter(torch.randn(33, 4))
        self.norm = nn.LayerNorm(33, bias=False)

    def forward(self, x):
        return self.norm(x @ self.base.T.float() + x @ self.down.T @ self.up.T)


def s1(kind):
    def loss(model, step, number):
        return (model(noise(2, 17, seed=10 * step + number)) - 1).square().mean()

    plain, model = Lora().to(DEVICE), ht.shard(Lora(), unit_size=10**6)
    wanted = train(
        plain, loss, 4, range(5), torch.optim.AdamW(plain.parameters(), weight_decay=0.1)
    )
    optimizer = kind(model.parameters(), weight_decay=0.1)
    found = train(model, loss, 4, range(5), optimizer)
    assert [each.dtype for each in found.values()] == [each.dtype for each in wanted.values()]
    assert torch.equal(found["base"], Lora().base) and model.base not in optimizer.state
    assert error(found, wanted) < 1e-6
    return digest(found)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, ht.AdamW])
def test_s1_a_frozen_half_weight_shares_a_unit_with_trainable_ones(kind):
    same_bits_on_any_ranks(s1, kind, sizes=(1, 2))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rare, self.never, self.middle, self.last = chain(layers=5)
        self.last[0].weight = self.first[0].weight

    def forward(self, x, takes_branch):
        x = self.middle(self.first(x))
        return self.last(self.middle(self.rare(x) if takes_branch else x))


def s2(strategy, folder):
    def loss(model, step, number):
        return model(noise(3, 101, seed=10 * step + number), number == 0).square().mean()

    def sharded():
        model = Branching()
        return ht.shard(model, strategy=strategy, units=list(model.children()))

    def run(model):
        return train(
            model, loss, 2, optimizer=torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
        )

    model, loaded = sharded(), sharded()
    found = run(model)
    assert error(found, run(Branching())) < 1e-6
    assert torch.equal(found["never.0.weight"], Branching().never[0].weight.cpu())
    accumulate(model, 2, loss)
    assert model.never[0].weight.grad is None and model.rare[0].weight.grad is not None
    ht.save(folder, model).wait()
    ht.load(folder, loaded)
    assert loaded.last[0].weight is loaded.first[0].weight
    assert digest(weights(loaded)) == digest(found)
    return digest(found)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_s2_tied_weights_a_branch_of_rank_0_and_one_that_never_runs(strategy, tmp_path):
    same_bits_on_any_ranks(s2, strategy, tmp_path)


def s3(microbatch, clip):
    def loss(model, step, number):
        x = noise(12, 101, seed=step)[number * microbatch :][:microbatch]
        return 15 * (model(x) - 1).square().mean()

    model, plain, norms = ht.shard(chain()), chain(), []
    for step in range(3):
        for each in (model, plain):
            accumulate(each, 12 // microbatch, loss, step)
            norms.append(float(clip(each.parameters(), 1.0)))
            torch.optim.SGD(each.parameters(), 0.1).step()
            each.zero_grad()
    assert norms[::2] == pytest.approx(norms[1::2], rel=1e-5) and 3 < norms[0] < 7
    assert error(weights(model), weights(plain)) < 1e-6
    return tuple(norms[::2])


@pytest.mark.parametrize("clip", [ht.clip_grad_norm_, torch.nn.utils.clip_grad_norm_])
def test_s3_clipping_uses_the_whole_accumulated_gradient(clip):
    found = [on_ranks(size, s3, each, clip) for size, each in [(1, 12), (1, 3), (2, 2), (3, 1)]]
    for by_rank in found:
        assert len(set(by_rank)) == 1 and by_rank[0] == pytest.approx(found[0][0], rel=1e-5)


def s4(offload):
    model = ht.shard(chain(layers=1).bfloat16())
    for value in (1.0, 2.0):
        for each in model.parameters():
            nn.init.constant_(each, value)
        if value == 1:
            ema = ht.EMA(model, 0.9999, offload=offload)
    for _ in range(1000):
        ema.update()
    with ema.applied():
        assert all((each == 1.09375).all() for each in weights(model).values())
    assert all((each == 2).all() for each in weights(model).values())
    averages = torch.cat([each.flatten() for each in ema.averages.values()])
    assert len(averages) < 7000 and (averages - 1.0952).abs().max() < 2e-4


@pytest.mark.parametrize("offload", [False, True])
def test_s4_an_average_of_half_weights_keeps_its_small_updates(offload):
    on_ranks(2, s4, offload)


def with_late_streams(strategy):
    def build():
        model = chain()
        model[1].requires_grad_(False)
        return model

    def run(model):
        return train(model, total=3, steps=range(2), clip=0.1)

    assert error(run(ht.shard(build(), strategy=strategy, offload=True)), run(build())) < 1e-6


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_transfers_that_run_as_late_as_they_may_change_nothing(strategy):
    on_ranks(2, with_late_streams, strategy, late=True)


def mean_over_ranks(strategy):
    """Without ht.microbatches, and with gradients that add up over two passes."""
    group, plain, model = ht.init(), chain(), ht.shard(chain(), strategy=strategy)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step in range(3):
        for turn in range(2):
            loss = plain_loss(model, step, 2 * group.rank + turn) / 2
            if turn == 0:
                optimizer.zero_grad(set_to_none=step != 1)
            loss.backward()
        optimizer.step()
    assert error(weights(model), train(plain, total=2 * group.size)) < 1e-6


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_plain_loop_averages_over_the_ranks(strategy):
    on_ranks(3, mean_over_ranks, strategy)


def bounded():
    model, most = ht.shard(chain(layers=12), unit_size=11_000), []
    for block in model:
        block[1].register_forward_hook(lambda *_: most.append(whole_bytes()))
        block[1].register_full_backward_hook(lambda *_: most.append(whole_bytes()))
    train(model, total=2)
    unit = 4 * 101 * 102
    assert 2 * unit <= max(most) < 2.1 * unit and whole_bytes() == 0
    assert most[-40:].count(max(most)) > 30  # so the next unit is on its way
    assert sum(each.numel() for each in model.parameters()) < 0.61 * 12 * 101 * 102
    assert [each.ndim for each in model[0].parameters()] == [2, 1]
    parameter = weakref.ref(model[0][0].weight)
    model = block = None
    gc.collect()
    ht.init().barrier()
    gc.collect()
    assert parameter() is None


def test_two_units_are_whole_at_a_time_and_a_dropped_model_is_freed():
    on_ranks(2, bounded)


def in_turn(strategy):
    """As DMD2 keeps them: the frozen teacher and the critic are one module."""

    def run(shard):
        generator = shard(chain())
        guidance = shard(nn.ModuleList([chain().half().requires_grad_(False), chain(layers=2)]))
        teacher, critic = guidance
        optimizers = [ht.AdamW(each.parameters(), eps=1e-3) for each in (generator, critic)]

        def generator_loss(_, step, number):
            sample = generator(noise(3, 101, seed=10 * step + number))
            return (teacher(sample.half()).float() - critic(sample)).square().mean()

        def critic_loss(_, step, number):
            with torch.inference_mode():
                sample = generator(noise(3, 101, seed=10 * step + number))
            return (critic(sample.clone()) - 1).square().mean()

        for step in range(3):
            critic.requires_grad_(False)
            train(generator, generator_loss, 2, [step], optimizers[0])
            assert all(each.grad is None for each in guidance.parameters())
            critic.requires_grad_(True)
            train(critic, critic_loss, 2, [step], optimizers[1])
        return weights(nn.ModuleList([generator, guidance]))

    found = run(lambda m: ht.shard(m, strategy=strategy, offload=len(m) == 2, unit_size=31_000))
    assert error(found, run(lambda model: model)) < 1e-4
    return digest(found)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_models_and_optimizers_train_in_turn(strategy):
    same_bits_on_any_ranks(in_turn, strategy, sizes=(1, 2))


def in_half(strategy):
    def autocast_loss(*arguments):
        with torch.autocast(DEVICE, torch.bfloat16):
            return plain_loss(*arguments)

    wanted = train(chain(), autocast_loss, total=2)
    model = ht.shard(chain(), strategy=strategy, compute_dtype=torch.bfloat16)
    seen = []
    model[0][0].register_forward_hook(lambda m, *_: seen.append((m.weight.dtype, m.bias.dtype)))
    assert digest(train(model, total=2)) == digest(wanted)
    assert set(seen) == {(torch.bfloat16, torch.float32)}
    if strategy == "all":
        with pytest.warns(UserWarning, match="compute_dtype=torch.bfloat16"):
            assert digest(train(ht.shard(chain()), autocast_loss, total=2)) == digest(wanted)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_compute_dtype_gives_the_bits_of_autocast(strategy):
    on_ranks(2, in_half, strategy)


def from_rank_0():
    group, wanted = ht.init(), weights(chain())
    with torch.device("meta" if group.rank == 2 else DEVICE):
        other = nn.Sequential(*(nn.Sequential(nn.Linear(101, 101), nn.Tanh()) for _ in range(4)))
    model = ht.shard(other if group.rank else chain())
    assert digest(weights(model)) == digest(wanted)
    model.load_state_dict({name: 2 * each for name, each in wanted.items()}, assign=True)
    x = noise(3, 101)
    if group.rank == 0:  # the others serve it from the barrier, and then from their exit
        torch.testing.assert_close(model[0](x), torch.tanh(2 * chain()[0][0](x)))
    group.barrier()
    if group.rank == 0:
        time.sleep(0.2)
        assert error(model.state_dict(), wanted) == 1


def test_rank_0_gives_the_first_weights_and_may_use_the_model_alone():
    on_ranks(3, from_rank_0)
