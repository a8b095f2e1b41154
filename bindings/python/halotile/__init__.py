"""halotile's kernels, on NumPy and other DLPack arrays. For PyTorch, see `halotile.torch`."""

from halotile._abi import (
    Cancelled,
    Error,
    InvalidArgument,
    NotFinite,
    OutOfMemory,
    RankFailed,
    RankMismatch,
    Timeout,
    Unsupported,
    library,
)
from halotile._arrays import run
from halotile._stream import Stream

__version__: str = library.ht_version().decode()
__all__ = [
    "Cancelled",
    "Error",
    "InvalidArgument",
    "NotFinite",
    "OutOfMemory",
    "RankFailed",
    "RankMismatch",
    "Stream",
    "Timeout",
    "Unsupported",
    "run",
]
