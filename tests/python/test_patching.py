"""ht.patch beside the rest of PyTorch and its libraries."""

import copy
import io
import os

import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor
from torch import nn
from zoo import CONFIGS, DEVICE, build, inputs_of, relative_error

import halotile.torch as ht
from halotile.check import TOLERANCE, Results, step


def same(first, second):
    return first.errors(second) == (0, 0)


def close(first, second):
    return max(first.errors(second)) < TOLERANCE


def plain_model():
    layers = [
        nn.Conv2d(3, 8, 4, padding="same"),
        nn.GroupNorm(2, 8),
        nn.SiLU(),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(8, 8, 3, padding=1),
    ]
    layers += [
        nn.ReLU(inplace=True),
        nn.ZeroPad2d((0, 1, 2, 0)),
        nn.Conv2d(8, 4, 3, 2, groups=2, bias=False),
        nn.Unflatten(1, (2, 2)),
        nn.Conv3d(2, 3, 2),
    ]
    return nn.Sequential(*layers, nn.LayerNorm(5), nn.RMSNorm(5)).to(DEVICE)


def picture():
    return {"input": torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(1)).to(DEVICE)}


def test_plain_layers_match_and_keep_pytorchs_layout():
    model = plain_model()
    reference = Results.of(model, picture())
    report = ht.patch(model)
    assert list(report.swapped) == ["", "0", "1", "4", "7", "9", "10", "11"] and not report.left
    assert close(Results.of(model, picture()), reference)
    assert model[0](picture()["input"]).view(2, -1).shape == (2, 288)
    assert model[0](picture()["input"][0]).shape == (8, 6, 6)


def test_what_we_cannot_swap_is_left_and_the_report_says_why():
    class Scaled(nn.Conv2d):
        pass

    layers = {
        "dilated": nn.Conv2d(2, 2, 3, dilation=2),
        "circular": nn.Conv2d(2, 2, 3, padding_mode="circular"),
        "wide": nn.LayerNorm([2, 2]),
        "subclass": Scaled(2, 2, 1),
        "hooked": nn.GroupNorm(1, 2),
        "overridden": nn.LayerNorm(2),
        "linear": nn.Linear(2, 2),
    }
    layers["hooked"].register_forward_hook(lambda *_: None)
    layers["overridden"].forward = lambda x: x
    kinds = [type(each) for each in layers.values()]
    report = ht.patch(nn.ModuleDict(layers))
    assert not report.swapped and [type(each) for each in layers.values()] == kinds
    reasons = [
        "dilation",
        "'circular'",
        "2 dimensions",
        "subclass of Conv2d",
        "hooks",
        "overridden",
    ]
    assert all(reason in said for reason, said in zip(reasons, report.left.values(), strict=True))
    assert "left dilated: Conv2d: dilation (2, 2)" in str(report)
    with pytest.raises(TypeError, match="patch its unet"):
        ht.patch(object())


def test_a_fallback_at_run_time_warns():
    model = plain_model().double()
    reference = model(picture()["input"].double())
    ht.patch(model)
    with pytest.warns(UserWarning, match="runs in PyTorch, since its input is torch.float64"):
        assert torch.equal(model(picture()["input"].double()), reference)


@pytest.mark.parametrize("name", CONFIGS)
def test_state_copies_and_files_are_unchanged_and_unpatch_undoes_it(name, tmp_path):
    model = build(name)
    inputs, state, text = inputs_of(name, model), copy.deepcopy(model.state_dict()), repr(model)
    reference = Results.of(model, inputs)
    assert str(ht.patch(model)) == str(ht.patch(model))
    assert repr(model) == text and list(model.state_dict()) == list(state)
    assert all(
        torch.equal(each, state[key]) and each.stride() == state[key].stride()
        for key, each in model.state_dict().items()
    )
    patched = Results.of(model, inputs)
    assert not same(patched, reference) and same(Results.of(copy.deepcopy(model), inputs), patched)
    model.save_pretrained(tmp_path)
    assert same(
        Results.of(type(model).from_pretrained(tmp_path).to(DEVICE).train(), inputs), reference
    )
    ht.unpatch(model)
    assert same(Results.of(model, inputs), reference)


def test_a_pickled_model_comes_back_patched():
    model, file = plain_model(), io.BytesIO()
    ht.patch(model)
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(loaded[0]) is type(model[0]) and same(
        Results.of(loaded, picture()), Results.of(model, picture())
    )


@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in ("dc_ae", "wan_vae")])
def test_gradient_checkpointing_changes_nothing(name):
    model = build(name)
    ht.patch(model)
    inputs = inputs_of(name, model)
    plain = Results.of(model, inputs)
    model.enable_gradient_checkpointing()
    checkpointed = Results.of(model, inputs)
    assert same(checkpointed, plain) and checkpointed.saved_bytes < plain.saved_bytes


def test_saved_tensors_may_come_back_with_other_strides():
    model = build("sd2_unet")
    ht.patch(model)
    inputs = inputs_of("sd2_unet", model)
    plain = Results.of(model, inputs)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: each.detach().contiguous(), lambda each: each
    ):
        step(model, inputs)
    assert all(
        relative_error(each.grad.cpu(), plain.gradients[key]) < 1e-2
        for key, each in model.conv_in.named_parameters("conv_in")
    )


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("name", ["sd2_unet", "sana", "flux", "wan", "kl_vae"])
def test_lora_added_before_or_after(name, order):
    peft = pytest.importorskip("peft", reason="the GPU kit does not carry peft")

    def add_lora(model):
        torch.manual_seed(1)
        targets = r".*\.(to_q|to_v|to_out\.0|proj|conv1|conv_shortcut|conv|linear|conv_point)"
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False), model
        )

    theirs, ours = build(name), build(name)
    add_lora(theirs)
    for change in (add_lora, ht.patch) if order == "before" else (ht.patch, add_lora):
        change(ours)
    inputs = inputs_of(name, ours)
    found, reference = Results.of(ours, inputs), Results.of(theirs, inputs)
    assert all("lora" in key for key in found.gradients)
    assert close(found, reference) and not same(found, reference)


def test_hooks_processors_and_dropout_that_come_later_take_effect():
    model = build("sd2_unet", dropout=0.5).eval()
    inputs = inputs_of("sd2_unet", model)
    ht.patch(model)
    block = model.down_blocks[0]
    block.resnets[0].conv1.register_forward_hook(lambda _, __, y: 2 * y)
    block.attentions[0].transformer_blocks[0].norm2.register_forward_pre_hook(lambda _, x: -x[0])
    block.attentions[0].transformer_blocks[0].attn1.set_processor(AttnProcessor())
    with pytest.warns(UserWarning, match="its processor, AttnProcessor, is not one that we know"):
        found = Results.of(model, inputs)
        assert not close(Results.of(model.train(), inputs), found)
    ht.unpatch(model)
    assert close(found, Results.of(model.eval(), inputs))


@pytest.mark.parametrize("frozen", ["conv", "norm", ""])
def test_any_part_may_be_frozen(frozen):
    model = build("kl_vae")
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(frozen not in key or key == "encoder.conv_in.bias")
    inputs = inputs_of("kl_vae", model)
    reference = Results.of(model, inputs)
    ht.patch(model)
    assert close(Results.of(model, inputs), reference)


def check_compiled(name, dtype=torch.float32, sides=(None,), **options):
    torch._dynamo.reset()
    model = build(name)
    ht.patch(model)
    compiled = torch.compile(model, fullgraph=True, **options)
    for side in sides:
        inputs = inputs_of(name, model, side=side)
        output = step(compiled, inputs, dtype).cpu()
        gradients = {
            key: each.grad.cpu() for key, each in model.named_parameters() if each.grad is not None
        }
        found = Results(output, {key: each.clone() for key, each in gradients.items()}, 0)
        if dtype == torch.float32:
            assert max(found.errors(Results.of(model, inputs))) < TOLERANCE
            continue
        # Two runs in bf16 can be far apart at Sana's ReLUs, so each is held against fp32.
        exact, theirs = (Results.of(build(name), inputs, each) for each in (torch.float32, dtype))
        for ours, limit in zip(found.errors(exact), theirs.errors(exact), strict=True):
            assert ours < 2 * limit


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=pytest.mark.slow if name in ("sd2_unet", "flux") else pytest.mark.full
        )
        for name in CONFIGS
    ],
)
def test_compiles_as_one_graph(name):
    check_compiled(name, backend="aot_eager")


@pytest.mark.full
@pytest.mark.parametrize("name", ["sd2_unet", "sana", "wan"])
def test_compiles_with_inductor_under_autocast(name):
    check_compiled(name, torch.bfloat16)


@pytest.mark.full
@pytest.mark.parametrize("name", ["sd2_unet", "flux"])
def test_compiles_for_changing_sizes(name):
    check_compiled(name, sides=(8, 12, 16), backend="aot_eager")


def test_runs_on_the_meta_device():
    model = plain_model().to("meta")
    ht.patch(model)
    model(torch.empty(2, 3, 6, 6, device="meta")).sum().backward()
    assert model[0].weight.grad.shape == (8, 3, 4, 4)


def train_a_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2
    )
    model = build("sd2_unet")
    inputs = inputs_of("sd2_unet", model)
    model(**inputs)[0].square().mean().backward()
    wanted = {key: each.grad.cpu() for key, each in model.named_parameters()}
    ht.patch(model)
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    own = {
        key: each[rank : rank + 1] if torch.is_tensor(each) else each
        for key, each in inputs.items()
    }
    for _ in range(2):  # the buckets are rebuilt after the first
        model.zero_grad()
        wrapped(**own)[0].square().mean().backward()
    found = {key: each.grad.cpu() for key, each in model.named_parameters()}
    assert close(Results(torch.ones(1), found, 0), Results(torch.ones(1), wanted, 0))
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_ddp_on_two_ranks_equals_one_unpatched(tmp_path):
    torch.multiprocessing.spawn(train_a_rank, (tmp_path,), nprocs=2)
