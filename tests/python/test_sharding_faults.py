"""Misuse of ht.shard, exceptions, and ranks that disagree."""

import pickle

import pytest
import torch
from safetensors.torch import save_file
from sharded import (
    accumulate,
    chain,
    error,
    on_ranks,
    plain_loss,
    train,
)
from torch import nn
from zoo import DEVICE, noise

import halotile
import halotile.torch as ht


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
