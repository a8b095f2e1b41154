"""ht.shard on diffusers' models."""

import copy

import diffusers
import pytest
import torch
from sharded import STRATEGIES, digest, error, loss_on, on_ranks, train, weights
from zoo import CONFIGS, DEVICE, build, inputs_of, noise

import halotile.torch as ht
from halotile.examples import flat_output


def loss_of(name):
    return loss_on(lambda model, seed: inputs_of(name, model, 1, 16 if "ae" in name else 4, seed))


def trained(name, settings):
    torch.backends.cudnn.deterministic = True
    digests = {}
    for strategy, total in settings:
        found = train(ht.shard(build(name), strategy=strategy), loss_of(name), total)
        digests[strategy, total] = digest(found)
    if ht.init().size == 1:
        wanted = train(build(name), loss_of(name), total)
        assert error(found, wanted) < 1e-5 < error(weights(build(name)), wanted) / 10
    return digests


def compare_ranks(name, settings):
    """One rank is within 1e-5 of PyTorch, and more have the same bits."""
    totals = {total for each in settings.values() for _, total in each}
    alone = {
        total: on_ranks(1, trained, name, [("all", total)])[0]["all", total] for total in totals
    }
    for size, own in settings.items():
        for digests in on_ranks(size, trained, name, own):
            assert digests == {(strategy, total): alone[total] for strategy, total in own}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_each_model_trains_as_without_sharding(name):
    other = STRATEGIES[1 + len(name) % 2]
    compare_ranks(name, {2: [(other, 2)], 3: [("all", 2)]})


@pytest.mark.parametrize(
    "name",
    [pytest.param(each, marks=[] if each == "sana" else pytest.mark.full) for each in CONFIGS],
)
def test_every_strategy_and_count_of_microbatches_gives_the_same_bits(name):
    every = [(strategy, total) for strategy in STRATEGIES for total in (2, 4)]
    compare_ranks(name, {2: every, 3: every})


def composed(name, patches_first):
    def prepared(shard):
        model = build(name).to(memory_format=torch.channels_last)
        model.enable_gradient_checkpointing()
        if patches_first:
            ht.patch(model)
        report = ht.patch(shard(model))
        return model, report

    (plain, usual), (model, report) = prepared(lambda each: each), prepared(ht.shard)
    assert report == usual
    assert digest(train(model, loss_of(name), 2)) == digest(train(plain, loss_of(name), 2))


@pytest.mark.parametrize(("name", "patches_first"), [("sdxl_unet", True), ("sana", False)])
def test_it_composes_with_patching_recomputation_and_channels_last_weights(name, patches_first):
    on_ranks(2, composed, name, patches_first)


def with_lora(shards_first):
    import peft

    def prepared(shard):
        model = build("sana").bfloat16().requires_grad_(False)
        if shards_first:
            shard(model)
        torch.manual_seed(1)
        model.add_adapter(
            peft.LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False)
        )
        for each in model.parameters():
            if each.requires_grad:
                each.data = each.data.float()
        return shard(model)

    found = train(prepared(ht.shard), loss_of("sana"), 2)
    assert digest(found) == digest(train(prepared(lambda each: each), loss_of("sana"), 2))
    assert digest(found) != digest(weights(prepared(lambda each: each)))


@pytest.mark.parametrize("shards_first", [False, True])
def test_lora(shards_first):
    pytest.importorskip("peft")
    on_ranks(2, with_lora, shards_first)


def by_any_method():
    plain = build("kl_vae").requires_grad_(False)
    vae = ht.shard(copy.deepcopy(plain), offload=True)
    pixels = noise(1, 3, 16, 16, seed=ht.init().rank)
    latents = vae.encode(pixels).latent_dist.mode()
    assert torch.equal(latents, plain.encode(pixels).latent_dist.mode())
    slopes = [
        torch.autograd.grad(each.decode(latents.requires_grad_()).sample.square().sum(), latents)[0]
        for each in (vae, plain)
    ]
    assert torch.equal(*slopes)


def test_encode_and_decode_of_an_offloaded_vae():
    on_ranks(2, by_any_method)


def copied_and_saved(folder):
    model = ht.shard(build("sana"), verbose=True)
    start, average = weights(model), copy.deepcopy(model).requires_grad_(False)
    found = train(model, loss_of("sana"), 2)
    assert digest(weights(average)) == digest(start) != digest(found)
    with torch.no_grad():
        for own, trained in zip(average.parameters(), model.parameters(), strict=True):
            own.lerp_(trained, 1.0)
        inputs = inputs_of("sana", model)
        assert torch.equal(average(**inputs)[0], model(**inputs)[0])
    if ht.init().rank == 0:
        average.save_pretrained(folder)
    return digest(found)


def test_deepcopy_for_an_average_and_save_pretrained(tmp_path):
    wanted, _ = on_ranks(2, copied_and_saved, tmp_path)
    assert digest(diffusers.SanaTransformer2DModel.from_pretrained(tmp_path).state_dict()) == wanted


def test_the_units_are_printed_on_request(capsys):
    ht.shard(build("sana"), verbose=True, unit_size=45_000)
    ht.init().close()
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "SanaTransformer2DModel over 1 ranks, sharding all:"
    assert any(
        "transformer_blocks.1.scale_shift_table to transformer_blocks.1." in x for x in lines
    )


def from_files(name, path):
    plain = build(name).to(memory_format=torch.channels_last if name != "wan" else None)
    with ht.empty_parameters():
        model = type(plain).from_config(plain.config)
    assert all(each.is_meta for each in model.parameters())
    ht.shard(model.to(memory_format=torch.channels_last if name != "wan" else None), weights=path)
    assert digest(weights(model)) == digest(weights(plain))
    inputs = inputs_of(name, plain)
    assert torch.equal(flat_output(model(**inputs)), flat_output(plain(**inputs)))
    assert next(model.parameters()).device.type == DEVICE


@pytest.mark.parametrize("name", ["sdxl_unet", "wan"])
def test_an_empty_model_loads_from_safetensors_into_shards(name, tmp_path):
    build(name).save_pretrained(tmp_path, max_shard_size="100KB" if name == "wan" else "1GB")
    build(name).half().save_pretrained(tmp_path, variant="fp16")
    on_ranks(3, from_files, name, tmp_path)
    if name == "wan":
        on_ranks(2, from_files, name, tmp_path / "diffusion_pytorch_model.safetensors.index.json")
