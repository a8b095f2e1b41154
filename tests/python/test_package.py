"""The package without PyTorch: its ABI, DLPack arrays and the check command."""

import ctypes
import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import ROOT, python
from zoo import CONFIGS, build

import halotile
from halotile import _abi, check


def test_every_struct_is_laid_out_as_in_the_header(tmp_path):
    structs = {f"ht_{name}": struct for name, struct in _abi.STRUCTS.items()}
    structs |= {"ht_tensor": _abi.Tensor, "ht_step": _abi.Step, "ht_workspace": _abi.Workspace}
    structs |= {"ht_split": _abi.Split, "ht_message": _abi.Message, "ht_vae_config": _abi.Config}
    structs |= {"ht_allocator": _abi.Allocator, "ht_lender": _abi.Lender}
    structs |= {"ht_parameter_desc": _abi.ParameterDesc, "ht_adamw_tensors": _abi.AdamWTensors}
    lines = ["#include <halotile/halotile.h>"]
    for name, struct in structs.items():
        lines.append(f'_Static_assert(sizeof({name}) == {ctypes.sizeof(struct)}, "");')
        for field, kind in struct._fields_:
            place = getattr(struct, field)
            lines.append(
                f"_Static_assert(offsetof({name}, {field}) == {place.offset} && "
                f'sizeof((({name}*)0)->{field}) == {place.size}, "");'
            )
            lines.append(
                f"_Static_assert(_Generic((({name}*)0)->{field}, float: 1, default: 0) == "
                f'{int(kind is ctypes.c_float)}, "");'
            )
    (tmp_path / "layout.c").write_text("\n".join(lines))
    subprocess.run(
        ["cc", "-fsyntax-only", f"-I{ROOT / 'include'}", tmp_path / "layout.c"], check=True
    )
    headers = "".join(each.read_text() for each in (ROOT / "include/halotile").glob("*.h"))
    assert {*re.findall(r"ht_(\w+)_workspace\(", headers), "copy", "add"} - {"sequence"} == {
        *_abi.OPS,
        *_abi.SPATIAL_OPS,
    }


def test_arrays_of_any_strides_are_used_where_they_lie():
    random = np.random.default_rng(0)
    a, b = random.standard_normal((5, 14), np.float32)[::-1, ::2], torch.randn(3, 7).T
    whole = np.zeros((5, 6), np.float32)
    a.flags.writeable = False
    halotile.run("gemm", a=a, b=b, c=whole[:, 1::2], bias=None)
    np.testing.assert_allclose(whole[:, 1::2], a @ b.numpy(), atol=1e-5)
    assert not whole[:, ::2].any()


def test_a_desc_takes_keywords_and_a_stream_may_be_given():
    x, y = np.arange(16, dtype=np.float32).reshape(1, 4, 4, 1), np.empty((1, 2, 2, 1), np.float32)
    late = halotile.Stream(threads=3, shuffle_seed=1)
    halotile.run(
        "conv2d_forward",
        late,
        x=x,
        weight=np.ones((1, 3, 3, 1), np.float32),
        y=y,
        stride_h=2,
        stride_w=np.int64(2),
        pad_bottom=1,
        pad_right=1,
    )
    assert y.flatten().tolist() == [45, 39, 66, 50]


def test_wrong_calls_say_what_is_wrong():
    x, frozen = np.ones(3, np.float32), np.broadcast_to(np.ones(3, np.float32), 3)
    for kind, pattern, call in [
        (ValueError, "op is 'conv'.*conv2d_forward", lambda: halotile.run("conv", x=x)),
        (TypeError, "add takes no z", lambda: halotile.run("add", a=x, b=x, y=x, z=x)),
        (TypeError, "b is a list", lambda: halotile.run("add", a=x, b=[1, 2, 3], y=x)),
        (TypeError, "b is 2, but must be an array", lambda: halotile.run("add", a=x, b=2, y=x)),
        (ValueError, "y is null", lambda: halotile.run("add", a=x, b=x)),
        (ValueError, "y is read-only", lambda: halotile.run("add", a=x, b=x, y=frozen)),
        (ValueError, r"b is \[2\]", lambda: halotile.run("add", a=x, b=x[:2], y=x)),
        (
            ValueError,
            "groups is 4294967297",
            lambda: halotile.run("conv2d_forward", groups=2**32 + 1),
        ),
        (NotImplementedError, "dtype code", lambda: halotile.run("copy", x=np.ones(3, "c8"), y=x)),
        (TypeError, "a stream has no thread", lambda: halotile.Stream(thread=2)),
    ]:
        with pytest.raises(kind, match=pattern):
            call()
    assert x.tolist() == [1, 1, 1]


def test_importing_it_needs_nothing_but_the_library():
    done = python("-S", "-c", "import halotile; print(halotile.__version__)")
    assert re.fullmatch(r"\d+\.\d+\.\d+\n", done.stdout), done.stderr
    done = python("-c", "import os; os.environ['HALOTILE_LIBRARY'] = 'absent.so'; import halotile")
    assert "ImportError" in done.stderr and "install halotile with pip" in done.stderr


def run_check(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["check", "--side=8", "--repeats=1", *map(str, arguments)])
    with pytest.raises(SystemExit) as ended:
        check.main()
    return ended.value.code


def test_check_takes_a_pipeline_a_model_or_a_config(tmp_path, monkeypatch, capsys):
    build("sd2_unet").half().save_pretrained(tmp_path / "unet", variant="fp16")
    build("kl_vae").save_pretrained(tmp_path / "vae")
    (tmp_path / "model_index.json").write_text("{}")
    assert run_check(monkeypatch, tmp_path) == 0
    said = capsys.readouterr().out
    assert (
        said.count("x as fast") == 2
        and "random weights" not in said
        and "the results agree" in said
    )
    # As an editor on Windows would save it.
    (tmp_path / "flux.json").write_text(
        json.dumps(CONFIGS["flux"], indent=1), "utf-8-sig", newline="\r\n"
    )
    assert run_check(monkeypatch, tmp_path / "flux.json", "--precision=bf16") == 0
    assert "with random weights" in capsys.readouterr().out

    for contents, advice in [
        ("{", "cannot read"),
        ("[]", "can be made only for UNet2DModel"),
        ("[" * 10**5, "cannot read"),
    ]:
        (tmp_path / "bad.json").write_text(contents)
        assert advice in run_check(monkeypatch, tmp_path / "bad.json")
    assert "No such file" in run_check(monkeypatch, tmp_path / "absent")


def test_check_fails_where_one_activation_differs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("torch.nn.functional.gelu", check.torch.nn.functional.silu)
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["sd2_unet"]))
    assert run_check(monkeypatch, tmp_path) == 1
    assert "DIFFER" in capsys.readouterr().out


def test_the_log_names_each_calls_kernel(monkeypatch):
    use = "import halotile, numpy; a = numpy.ones(4, 'f'); halotile.run('add', a=a, b=a, y=a)"
    monkeypatch.setenv("HALOTILE_LOG", "kernels")
    assert re.fullmatch(r"halotile: add -> \w+ \(the only one\)\n", python("-c", use).stderr)
    monkeypatch.setenv("HALOTILE_LOG", "all")
    assert "must be kernels" in python("-c", use).stderr
