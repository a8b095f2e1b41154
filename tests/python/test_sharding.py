"""ht.shard on models that are not from diffusers."""

import copy
import gc
import pickle
import time
import weakref
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from sharded import (
    STRATEGIES,
    accumulate,
    chain,
    digest,
    error,
    noise,
    on_ranks,
    plain_loss,
    train,
    weights,
    whole_bytes,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from zoo import DEVICE

import halotile
import halotile.torch as ht


def matches_unsharded(build, loss=plain_loss, tolerance=1e-6, **options):
    """Returns a digest of the result."""
    start, wanted = weights(build()), train(build(), loss)
    found = train(ht.shard(build(), **options), loss)
    assert error(found, wanted) < tolerance < error(start, wanted) / 100
    return digest(found)


def same_bits_on_any_ranks(body, *arguments, sizes=(1, 2, 3)):
    assert len({each for size in sizes for each in on_ranks(size, body, *arguments)}) == 1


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


def after_an_exception(folder):
    model = ht.shard(chain())
    loss = model[2:](hidden := model[:2](noise(3, 101))).sum()
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    ht.save(folder, model).wait()
    assert error(train(model), train(chain())) < 1e-6


def test_a_model_can_be_saved_and_trained_after_an_exception_in_backward(tmp_path):
    on_ranks(2, after_an_exception, tmp_path)


def test_our_adamw_starts_afresh_when_its_state_is_cleared():
    parameter = nn.Parameter(noise(5))
    parameter.grad, optimizer = torch.ones_like(parameter), ht.AdamW([parameter])
    optimizer.step()
    old = optimizer.state.pop(parameter)
    optimizer.step()
    assert optimizer.state[parameter]["exp_avg"].tolist() == old["exp_avg"].tolist() != [0] * 5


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


def from_rank_0(path):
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


def test_rank_0_gives_the_first_weights_and_may_use_the_model_alone(tmp_path):
    on_ranks(3, from_rank_0, tmp_path)


def misuse(folder):
    model, x = ht.shard(chain()), noise(3, 101)
    half_frozen = chain()
    half_frozen[0].requires_grad_(False)
    ht.shard(half_frozen).requires_grad_(True)
    save_file({"weight": torch.ones(3, 2)}, path := folder / f"{ht.init().rank}.safetensors")
    stale = plain_loss(model, 0, 0)
    start = train(model, steps=[0])
    for kind, pattern, call in [
        (TypeError, "model is a dict", lambda: ht.shard({})),
        (ValueError, "strategy is 'zero3'", lambda: ht.shard(chain(), strategy="zero3")),
        (ValueError, "compute_dtype is 'bf16'", lambda: ht.shard(chain(), compute_dtype="bf16")),
        (ValueError, "units holds a type", lambda: ht.shard(chain(), units=[nn.Linear])),
        (ValueError, "offload is for frozen", lambda: ht.shard(chain(), offload=True)),
        (ValueError, "not sharded already", lambda: ht.shard(model)),
        (NotImplementedError, "torch.float64", lambda: ht.shard(chain().double())),
        (ValueError, "needs weights=PATH", lambda: ht.shard(chain().to("meta"))),
        (ValueError, r"weight is \[3, 2\] in the", lambda: ht.shard(nn.Linear(3, 2), weights=path)),
        (
            ValueError,
            "bias, which .* lacks",
            lambda: ht.shard(nn.Linear(2, 3, device="meta"), weights=path),
        ),
        (ValueError, "cannot read", lambda: ht.shard(chain(), weights=folder / "absent")),
        (
            halotile.RankMismatch,
            "rank 1 shards 4",
            lambda: ht.shard(chain(layers=1 + ht.init().rank)),
        ),
        (ValueError, "was frozen when it was sharded", lambda: half_frozen(x)),
        (ValueError, "convert the model before", model.half),
        (ValueError, "cannot be pickled", lambda: pickle.dumps(model)),
        (ValueError, "total is 0", lambda: accumulate(model, 0, plain_loss)),
        (ValueError, r"call ht.shard\(model\)", ht.microbatches(chain(), 2).__enter__),
        (RuntimeError, r"must be \[101\]", lambda: model.load_state_dict({"0.0.bias": x}, False)),
        (RuntimeError, "shapes cannot be multiplied", lambda: model(x.T)),
        (RuntimeError, "modified by an inplace", stale.backward),
        (
            NotImplementedError,
            "read .grad",
            lambda: torch.autograd.grad(model(x).sum(), model[0][0].weight),
        ),
        (
            NotImplementedError,
            "Adafactor needs whole",
            torch.optim.Adafactor(model.parameters()).step,
        ),
    ]:
        with pytest.raises(kind, match=pattern):
            call()
    assert model.to(DEVICE).float() is model
    plain = chain()
    plain.load_state_dict(start)
    assert error(train(model), train(plain)) < 1e-6
    model.append(nn.Linear(101, 101))
    with pytest.raises(ValueError, match=r"4\.weight was added after ht\.shard"):
        model(x)


def test_misuse_is_named_and_leaves_the_model_usable(tmp_path):
    on_ranks(2, misuse, tmp_path)


def disagreeing(fault):
    model, rank = ht.shard(chain()), ht.init().rank
    with pytest.raises(halotile.Error) as raised:
        if fault == "totals":
            accumulate(model, 2 + rank, plain_loss)
        elif fault == "steps":
            if rank == 0:
                torch.optim.SGD(model.parameters()).step()
            plain_loss(model, 0, 0)
        elif fault == "collective":
            model(noise(3, 101)) if rank == 0 else ht.init().all_reduce(torch.ones(1))
        else:
            with ht.microbatches(model, 2):
                for _ in range(1 + rank):
                    plain_loss(model, 0, 0).backward()
    return str(raised.value)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("totals", "rank 1 is in a step of 3 microbatches"),
        ("steps", "rank 1 has taken 0 optimizer steps"),
        ("collective", "ranks wait for each other"),
        ("backwards", "rank 1 ran 2 backward passes"),
    ],
)
def test_ranks_that_disagree_all_hear_why(fault, words):
    said = on_ranks(2, disagreeing, fault)
    assert all(words in each for each in said), said
