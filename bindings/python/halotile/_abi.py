"""The C ABI: its library, its structs and its statuses."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import (
    POINTER,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

CPU, CUDA, CUDA_HOST = 1, 2, 3
FLOAT32, FLOAT16, BFLOAT16, BOOL = 0x12002, 0x11002, 0x11004, 0x10806
NO_ACTIVATION, SILU, GELU = 0, 1, 2


def bytes_each(dtype: int) -> int:
    return (dtype >> 8 & 0xFF) // 8


class Error(RuntimeError):
    """A call failed."""


class InvalidArgument(Error, ValueError):
    """The call is wrong."""


class Unsupported(Error, NotImplementedError):
    """The call is sound, but this build or machine cannot do it."""


class OutOfMemory(Error, MemoryError):
    pass


class RankFailed(Error):
    """A rank died, froze, left or gave up."""


class RankMismatch(Error):
    """Ranks disagree about a call."""


class Timeout(Error, TimeoutError):
    """A rank never joined, or never made its call."""


class Cancelled(Error):
    """A progress callback asked to stop."""


class NotFinite(Error, FloatingPointError):
    """An input holds NaN or infinity, or a result overflowed."""


KINDS = dict(
    enumerate((InvalidArgument, Unsupported, OutOfMemory, RankFailed, RankMismatch, Timeout), 1)
) | {9: Cancelled, 10: NotFinite}


def check(status: int) -> None:
    if status != 0:
        raise KINDS.get(status, Error)(library.ht_last_error().decode(errors="replace"))


class Device(ctypes.Structure):
    _fields_ = (("type", c_int32), ("index", c_int32))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", Device),
        ("rank", c_int32),
        ("dtype", c_uint32),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


def tensor_at(
    address: int, device: tuple[int, int], dtype: int, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    sizes = c_int64 * len(shape)
    return Tensor(address, device, len(shape), dtype, sizes(*shape), sizes(*strides))


class Workspace(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_size_t))


class Step(ctypes.Structure):
    _fields_ = (("op", c_char_p), ("args", c_void_p))


TensorPointer = POINTER(Tensor)
STRUCTS: dict[str, Any] = {}


class Split(ctypes.Structure):
    _fields_ = (("whole", TensorPointer), ("part", TensorPointer), ("counts", POINTER(c_int64)))


class Message(ctypes.Structure):
    _fields_ = (("tensor", TensorPointer), ("peer", c_int32), ("receives", c_int32))


def _define(name: str, *runs: tuple[str, Any]) -> Any:
    """A struct that opens with its size. Each run is some fields' names, and their one type."""
    fields = [("struct_size", c_uint32)]
    fields += [(field, kind) for names, kind in runs for field in names.split()]
    STRUCTS[name] = type(f"ht_{name}", (ctypes.Structure,), {"_fields_": fields})
    return STRUCTS[name]


def new(struct: str, /, **fields: object) -> Any:
    return STRUCTS[struct](ctypes.sizeof(STRUCTS[struct]), **fields)


def _define_ops(
    op: str, head: tuple[str, Any], forward: str, backward: str, *tail: tuple[str, Any]
) -> None:
    _define(f"{op}_forward_args", head, (forward, TensorPointer))
    _define(f"{op}_backward_args", head, (backward, TensorPointer), *tail)


def _desc(op: str, *runs: tuple[str, Any]) -> tuple[str, Any]:
    return "desc", POINTER(_define(f"{op}_desc", *runs))


_define(
    "stream_desc",
    ("device", Device),
    ("threads isa", c_int32),
    ("shuffle_seed", c_uint64),
    ("cuda_stream", c_void_p),
    ("tf32 immediate", c_int32),
    ("run_in_parallel", c_void_p),
)
Watcher = ctypes.CFUNCTYPE(
    None,
    POINTER(_define("kernel_report", ("problem kernel reason candidates line", c_char_p))),
    c_void_p,
)
_define("sequence", ("step_count", c_int32), ("steps", POINTER(Step)), ("address_count", c_int32))
_define_ops(
    "attention",
    _desc("attention", ("scale", c_float), ("causal", c_int32), ("causal_offset", c_int64)),
    "q k v mask out lse",
    "q k v mask out lse dout dq dk dv",
)
_define_ops(
    "conv2d",
    _desc(
        "conv2d",
        ("stride_h stride_w pad_top pad_bottom pad_left pad_right groups algorithm", c_int32),
        ("whole_height x_first_row y_first_row", c_int64),
        ("upsample input_activation allow_vendor", c_int32),
    ),
    "x weight bias sample_bias residual y",
    "x weight dy dx_residual dx dweight dbias dsample_bias",
)
_define_ops(
    "conv3d",
    _desc(
        "conv3d",
        ("stride_t pad_front pad_back", c_int32),
        ("frame", POINTER(STRUCTS["conv2d_desc"])),
    ),
    "x weight bias residual y",
    "x weight dy dx dweight dbias",
)
_define_ops("glu", ("activation", c_int32), "x gate y", "x gate dy dx dgate")
_define_ops(
    "group_norm",
    _desc("group_norm", ("groups", c_int32), ("eps", c_float), ("activation", c_int32)),
    "x weight bias y stats",
    "x weight bias stats dy dx_residual dx dweight dbias sums whole_sums",
    ("whole_height", c_int64),
)
_define_ops(
    "layer_norm",
    _desc("layer_norm", ("rms", c_int32), ("eps", c_float)),
    "x branch gate weight bias scale shift cos sin sum y stats",
    "x branch gate weight bias scale cos sin stats dy dsum dx dbranch dgate dweight dbias "
    "dscale dshift",
)
_define_ops("linear_attention", ("eps", c_float), "q k v out state", "q k v state dout dq dk dv")
_define("gemm_args", ("a b bias residual c", TensorPointer), ("prefer_vendor", c_int32))
_define("channel_sums_args", ("x per_sample total", TensorPointer))

# The struct of each op that a sequence may hold, or the names of its tensors if it has none.
OPS: dict[str, Any] = {
    name.removesuffix("_args"): struct for name, struct in STRUCTS.items() if name.endswith("_args")
}
OPS |= {"group_norm_apply": OPS["group_norm_forward"], "copy": ("x", "y"), "add": ("a", "b", "y")}

Listener = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
_define(
    "group_desc",
    ("rank size", c_int32),
    ("name address token settings", c_char_p),
    ("device", Device),
    ("use_gloo inexact", c_int32),
    ("buffer_bytes", c_int64),
    ("join_seconds heartbeat_seconds warning_seconds late_seconds", c_double),
    ("listener", Listener),
    ("listener_data allocator", c_void_p),
)
_define(
    "group_subset_desc",
    ("count", c_int32),
    ("ranks", POINTER(c_int32)),
    ("name", c_char_p),
    ("late_seconds", c_double),
)
_define("group_info", ("rank size", c_int32), ("cpu_transport gpu_transport", c_char_p))
_define(
    "launcher_info",
    ("rank size local_rank local_size", c_int32),
    ("name", c_char * 68),
    ("address", c_char * 272),
    ("token", c_char * 260),
)
_define(
    "halo_args",
    ("dim", c_int32),
    ("before after", c_int64),
    ("zero_pads", c_int32),
    ("part padded", TensorPointer),
)
# The ops of spatial.h, and the names of their structs.
SPATIAL_OPS = {
    f"{op}_{way}": "halo_args" if op == "halo" else f"{op.removeprefix('sharded_')}_{way}_args"
    for op in ("halo", "sharded_conv2d", "sharded_group_norm", "sharded_attention")
    for way in ("forward", "backward")
}


class ParameterDesc(ctypes.Structure):
    _fields_ = (
        ("elements", c_int64),
        ("dtype", c_uint32),
        ("unit", c_int32),
        ("frozen", c_int32),
        ("compute_dtype", c_uint32),
        ("offloaded", c_int32),
        ("reserved", c_int32),
    )


Allocate = ctypes.CFUNCTYPE(c_void_p, c_void_p, Device, c_size_t)
Free = ctypes.CFUNCTYPE(None, c_void_p, Device, c_void_p)
Lend = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_int32, c_int32, c_size_t)
TakeBack = ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_int32)


class Allocator(ctypes.Structure):
    _fields_ = (("context", c_void_p), ("allocate", Allocate), ("free", Free))


class Lender(ctypes.Structure):
    _fields_ = (("context", c_void_p), ("lend", Lend), ("take_back", TakeBack))


class AdamWTensors(ctypes.Structure):
    _fields_ = tuple(
        (name, Tensor)
        for name in ("parameter", "gradient", "first_moment", "second_moment", "average", "copy")
    )


_define(
    "shards_desc",
    ("parameter_count", c_int32),
    ("parameters", POINTER(ParameterDesc)),
    ("states strategy", c_int32),
    ("allocator", POINTER(Allocator)),
    ("lender", POINTER(Lender)),
    ("agenda", c_void_p),
    ("key", c_uint64),
)
_define(
    "shards_needs",
    ("values gradients states offloaded whole_values whole_gradients scratch", c_int64),
    ("gathered reduced", c_int64),
)
_define(
    "parameter_place",
    ("is_in_place", c_int32),
    ("whole_value whole_gradient local_gradient copy copy_bytes", c_int64),
)
_define(
    "adamw_args",
    ("count", c_int32),
    ("tensors", POINTER(AdamWTensors)),
    ("rate step gradient_scale gradient_norm", TensorPointer),
    ("beta1 beta2 eps weight_decay max_norm", c_double),
    ("average_decay", TensorPointer),
)


class Config(ctypes.Structure):
    _fields_ = (("key", c_char_p), ("text", c_char_p), ("items", c_void_p), ("count", c_int64))


# Without C's second argument, so that a generator's send can be one.
Progress = ctypes.CFUNCTYPE(c_int32, c_double)
_define(
    "vae_info",
    ("is_video weight_count", c_int32),
    ("input_channels output_channels latent_channels scale time_scale", c_int64),
)
_define(
    "vae_weight_info",
    ("encodes", c_int32),
    ("name", c_char_p),
    ("rank", c_int32),
    ("shape", c_int64 * 6),
)
_define(
    "vae_plan_desc",
    ("encodes", c_int32),
    ("input", TensorPointer),
    ("dtype", c_uint32),
    ("memory_bytes", c_int64),
    ("spill", c_int32),
    ("spill_bytes band_rows chunk_frames", c_int64),
    ("input_gradient", c_int32),
    ("weight_gradients", c_char_p),
    ("group", c_void_p),
    ("spatial only_rank_0", c_int32),
    ("allocator", POINTER(Allocator)),
)
_define(
    "vae_plan_info",
    ("output_rank", c_int32),
    ("output_shape", c_int64 * 6),
    ("memory_bytes spill_bytes bands chunk_frames", c_int64),
    ("spatial", c_int32),
    ("multiply_adds", c_double),
)
_define(
    "vae_args",
    ("weights x y dy dx gradients", TensorPointer),
    ("scratch_file", c_int32),
    ("progress", Progress),
    ("progress_data", c_void_p),
)

LIBRARY_PATH = Path(
    os.environ.get("HALOTILE_LIBRARY") or Path(__file__).with_name("lib") / "libhalotile.so"
)


def _load() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(str(LIBRARY_PATH))  # unlike PyDLL, this lets other threads run
    except OSError as error:
        raise ImportError(
            f"{error}; install halotile with pip, or set HALOTILE_LIBRARY to a built libhalotile.so"
        ) from None
    loaded.ht_last_error.restype = loaded.ht_version.restype = c_char_p
    if not (version := loaded.ht_version().decode()).startswith("1."):
        raise ImportError(f"{LIBRARY_PATH} is version {version}, but this package needs version 1")
    for name, arguments in {
        "allocate": (Device, c_size_t, c_void_p),
        "free": (Device, c_void_p),
        "stream_create": (c_void_p, c_void_p),
        "stream_describe": (c_void_p, c_void_p),
        "stream_destroy": (c_void_p,),
        "stream_sync": (c_void_p,),
        "stream_watch": (c_void_p, Watcher, c_void_p),
        "stream_load_tuning": (c_void_p, c_char_p, c_size_t),
        "group_history": (c_void_p, c_char_p, c_size_t, c_void_p),
        "sharded_conv2d_rows": (c_void_p, c_int64, c_void_p, c_void_p, c_void_p),
        "agenda_declare": (c_void_p, c_int64, c_int64),
        "shards_copy": (c_void_p, c_int32, c_void_p, c_size_t, c_void_p),
        "sequence_workspace": (c_void_p, c_void_p, c_void_p, c_void_p),
        "sequence_run": (c_void_p, c_void_p, Workspace, c_void_p),
    }.items():
        getattr(loaded, f"ht_{name}").argtypes = arguments
    return loaded


library = _load()
