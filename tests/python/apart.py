"""Imports halotile into a linker namespace of its own. There it finds the simulator's stand-ins,
while PyTorch holds NVIDIA's libraries of the same names."""

import ctypes
import importlib
import os
from unittest import mock

NEW_NAMESPACE = -1

dlmopen = ctypes.CDLL(None).dlmopen
dlmopen.restype, dlmopen.argtypes = ctypes.c_void_p, (ctypes.c_long, ctypes.c_char_p, ctypes.c_int)
path = os.environ["HALOTILE_LIBRARY"]
library = ctypes.CDLL(path, handle=dlmopen(NEW_NAMESPACE, path.encode(), os.RTLD_NOW))
with mock.patch("ctypes.CDLL", return_value=library):
    importlib.import_module("halotile")
