"""The library's functions, and the structs of launch.cc and machine/counts.h."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_uint32, c_uint64, c_void_p
from pathlib import Path

CLASSES = (
    *("matrix", "VALU", "transcendental", "SALU"),
    *("LDS", "global", "scratch", "scalar load"),
    *("wait", "barrier", "branch", "hint"),
)
TOTALS = (
    *("waves", "multiply_adds", "bytes_loaded", "bytes_stored"),
    *("round_trips", "overlapped_trips", "bytes_in_flight"),
)


class Allocation(ctypes.Structure):
    _fields_ = (("address", c_uint64), ("size", c_uint64))


class Counts(ctypes.Structure):
    _fields_ = (("by_class", c_uint64 * len(CLASSES)), *((name, c_uint64) for name in TOTALS))


Finder = ctypes.CFUNCTYPE(c_bool, c_uint64, c_uint64, POINTER(Allocation))


class Launch(ctypes.Structure):
    _fields_ = (
        ("image", Allocation),
        ("descriptor", c_void_p),
        ("arguments", Allocation),
        ("blocks", c_uint32),
        ("threads", c_uint32),
        ("seed", c_uint64),
        ("allows_unwritten_lds", c_bool),
        ("find", Finder),
        ("executions", POINTER(c_uint64)),
        ("counts", Counts),
    )


# `decode` returns a line for each instruction that it does not know, and `run` a fault or None.
_library = ctypes.CDLL(str(Path(__file__).with_name("libinterpreter.so")))
decode = ctypes.CFUNCTYPE(c_char_p, c_char_p, c_uint32, c_char_p, POINTER(c_void_p))(
    ("opkiln_decode", _library)
)
size = ctypes.CFUNCTYPE(c_uint64, c_void_p)(("opkiln_size", _library))
run = ctypes.CFUNCTYPE(c_char_p, c_void_p, POINTER(Launch))(("opkiln_run", _library))
free = ctypes.CFUNCTYPE(None, c_void_p)(("opkiln_free", _library))
