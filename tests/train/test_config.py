"""Configs as people type them: ordinary variants change nothing, and mistakes are explained."""

import json
import shutil

import pytest
from support import TINY_MODEL, WEIGHTS, halotile

SPELLINGS = {
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "windows line ends": lambda text: text.replace("\n", "\r\n").encode(),
    "old mac line ends": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "markers and comments": lambda text: f"# café\n---\n{text}\n\n...\n".encode(),
    "exponents": lambda text: text.replace("0.002", "2e-3").replace("h: 9", "h: 0.9e1").encode(),
    "quoted numbers": lambda text: text.replace("steps: 8", "steps: '8'").encode(),
    "capitals": lambda text: text.replace("cosine", "Cosine").encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_ordinary_variants_give_the_same_weights(work, unbroken, spelling):
    text = work.config.read_text()
    assert SPELLINGS[spelling](text) != text.encode()
    work.config.write_bytes(SPELLINGS[spelling](text))
    assert (work.train().out / WEIGHTS).read_bytes() == (unbroken.out / WEIGHTS).read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_model_may_be_a_diffusers_config_file(work, unbroken, encoding):
    path = work.folder / "my unet.json"
    model = TINY_MODEL | {"_class_name": "UNet2DModel", "dropout": 0.0, "sample_size": None}
    path.write_text(json.dumps(model), encoding=encoding)
    assert work.train(model=path).results() == unbroken.results()


def test_fine_tuning_without_a_scheduler_says_what_it_assumes(work, unbroken):
    said = work.train(model=unbroken.out / "model" / "unet", steps=1).said
    assert "no scheduler, so it is taken to use squaredcos_cap_v2 and v_prediction" in said
    assert "no scheduler" not in work.train(model=unbroken.out / "model", steps=2).said


def test_paths_stay_text(work):
    for name in ["007", "a: b #c", 'quote"d=é']:
        halotile(*work.arguments({"out": name, "steps": 1}), cwd=work.folder)
        assert (work.folder / name / WEIGHTS).exists()
    work.train(out="~/home-run", steps=1, env={"HOME": str(work.folder)})
    assert (work.folder / "home-run" / WEIGHTS).exists()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("stpes", "steps"),
        ("batch_size", "batch"),
        ("learning_rate", "lr"),
        ("micro_batch", "microbatch"),
        ("Seed", "seed"),
        ("save-every", "save_every"),
        ("layers_per_block", "model.layers_per_block"),
        ("model.layer_per_block", "model.layers_per_block"),
    ],
)
def test_an_unknown_key_suggests_the_nearest(work, typed, meant):
    said = work.refusal(**{typed: 4})
    assert f"the command line: there is no key '{typed}'; did you mean '{meant}'?" in said
    assert not work.out.exists()


def test_a_misspelt_required_key_gets_the_suggestion_too(work):
    work.config.write_text(work.config.read_text().replace("model:", "modle:"))
    assert f"{work.config}: there is no key 'modle'; did you mean 'model'?" in work.refusal()


@pytest.mark.parametrize(
    ("key", "value", "advice"),
    [
        ("steps", "ten", "whole number from 1"),
        ("steps", "2.5", "whole number"),
        ("steps", "1,000", "whole number"),
        ("batch", "0", "from 1 to"),
        ("lr", "0,002", "such as 0.5 or 1e-4"),
        ("lr", "nan", "number from 0"),
        ("lr", "[1, 2]", "single value"),
        ("ranks", "65", "from 1 to 64"),
        ("seed", "-1", "from 0 to"),
        ("resume", "true", "latest, or the step of a checkpoint"),
        ("model.block_out_channels", "16,24", "list in brackets"),
        ("trace", "maybe", "true or false"),
        ("device", "tpu", "auto, cpu or cuda"),
        ("device", "cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("precision", "fp8", "bf16"),
        ("lr_schedule", "cosin", "constant, linear or cosine"),
        ("sample_steps", "1001", "from 1 to 1000"),
        ("data", "null", "path of the pictures"),
        ("data", "/no/such/folder", "does not exist"),
        ("model", "/no/such/config.json", "does not exist"),
        ("model.dropout", "0.1", "implements only 0"),
        ("model.act_fn", "mish", "implements only silu"),
        ("model._class_name", "UNet3DConditionModel", "UNet2DModel or UNet2DConditionModel"),
        ("model.class_embed_type", "identity", "implements only null"),
        ("model.down_block_types", "[DownBlock2D, SkipDownBlock2D]", "DownBlock2D or AttnDown"),
        ("model.up_block_types", "[UpBlock2D]", "each of the 2"),
        ("model.norm_num_groups", "5", "divide a block's 16 channels"),
        ("model.attention_head_dim", "16", "divide a block's 24 channels"),
        ("model.sample_size", "9", "multiple of 2"),
        ("model.out_channels", "2", "must equal in_channels"),
    ],
)
def test_a_wrong_value_is_named_before_anything_is_written(work, key, value, advice):
    said = work.refusal(**{key: value})
    assert f"{key} is " in said and advice in said
    assert not work.out.exists()


def test_keys_that_do_not_fit_together(work):
    assert "label_dropout" in work.refusal(guidance=3, label_dropout=0)
    assert "no classes to drop" in work.refusal(**{"model.num_class_embeds": "null"})
    assert "must be at least 4" in work.refusal(**{"model.num_class_embeds": 3})
    assert "[8,8,1] ([H,W,C]), but the model takes [16,16,1]" in work.refusal(
        **{"model.sample_size": 16}
    )
    assert "could not make the folder" in work.refusal(out=work.config / "below a file")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 1\nsteps: 2\n", "line 2: steps is given twice"),
        ("steps: [1\nlr: 2\n", "not valid YAML"),
        ("model:\n\tin_channels: 1\n", "not tabs"),
        ("steps=1\n", "must hold keys with values"),
        ("", "model is not set"),
        ("steps: 1\n---\nlr: 2\n", "second YAML document"),
        ("a: " + "[" * 100 + "]" * 100, "nests more than 16"),
        ("a: " + "[" * 100_000, "not valid YAML"),
        ("a: &a [*a]", "nests more than 16"),
        ("a: &a [" + "1," * 200 + "]\nb: [" + "*a," * 200 + "]", "more than 10000 values"),
        ("#" * 2**21, "larger than 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_config_is_explained(work, text, message):
    work.config.write_text(text)
    said = work.refusal()
    assert message in said and "config.yaml" in said


def test_command_line_mistakes(work):
    assert "not of the form key=value" in halotile("train", work.config, "steps", "5", status=1)
    assert "has no value" in halotile("train", work.config, "steps=", status=1)
    assert "No such file" in halotile("train", work.folder / "absent.yaml", status=1)
    assert "Is a directory" in halotile("train", work.folder, status=1)
    assert "HALOTILE_CPU_ISA is 'sse'" in work.train(status=1, env={"HALOTILE_CPU_ISA": "sse"}).said
    assert "train" in halotile(status=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--labels", "1,4"], "labels go from 0 to 3"),
        (["--steps", "1001"], "has only 1000"),
        (["--guidance", "nan"], "from 0 to 100"),
        (["--out", "grid.jpg"], "must end in .png or .safetensors"),
    ],
)
def test_sample_refuses_wrong_options(unbroken, tmp_path, options, message):
    assert message in halotile("sample", unbroken.out, *options, status=1, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_sample_refuses_a_folder_as_its_output_before_it_starts(unbroken, tmp_path):
    (tmp_path / "samples.png").mkdir()
    said = halotile("sample", unbroken.out, status=1, cwd=tmp_path)
    assert "is a folder" in said and "sample [" not in said


def test_sample_reads_padded_numbers_as_decimal(unbroken, tmp_path):
    def grid(seed, rows):
        options = ["--seed", seed, "--rows", rows, "--labels", "00", "--steps", 1]
        halotile("sample", unbroken.out, *options, cwd=tmp_path)
        return (tmp_path / "samples.png").read_bytes()

    assert grid("010", "09") == grid("10", "9")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (WEIGHTS, lambda data: data[:-4], "its table needs"),
        (WEIGHTS, lambda data: data[:100], "cut short"),
        (WEIGHTS, lambda data: b"version 1\noid sha256:0\nsize 5\n", "not a safetensors file"),
        (WEIGHTS, lambda data: data.replace(b'"F32"', b'"I32"', 1), "must be F32, F16 or BF16"),
        (WEIGHTS, lambda data: data.replace(b"[64,16]", b"[16,64]", 1), "model needs [64,16]"),
        (WEIGHTS, lambda data: data.replace(b"[64,16]", b"[64,17]", 1), "does not fit its bytes"),
        (WEIGHTS, lambda data: data.replace(b"conv_in.bias", b"conv_in.bees"), "lacks the tensor"),
        (WEIGHTS, lambda data: data.replace(b'"shape"', b'"shope"', 1), "lacks a sound"),
        (WEIGHTS, lambda data: data[:-4] + b"\xff" * 4, "holds NaN or infinity"),
        ("model/unet/config.json", lambda data: data[:50], "not valid JSON"),
        ("model/unet/config.json", lambda data: b"[" * 10**5, "nests more than 16"),
        ("model/halotile.json", lambda data: b'{"format_version": 2}', "upgrade"),
    ],
)
def test_a_damaged_model_is_named(work, unbroken, name, damage, message):
    shutil.copytree(unbroken.out / "model", work.folder / "model")
    path = work.folder / name
    path.write_bytes(damage(path.read_bytes()))
    sampling = halotile("sample", work.folder / "model", status=1, cwd=work.folder)
    for said in (sampling, work.refusal(model=work.folder / "model")):
        assert message in said and path.name in said
