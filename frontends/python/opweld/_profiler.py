"""Shows a call's launches in `torch.profiler`. The native module calls this while that records.

A call's launches run without the GIL, so they are reported afterwards, with the times that they
took. PyTorch has a function for back ends to do so, but only in C++.
"""

import ctypes
import time
from collections.abc import Sequence

import torch

# torch::autograd::profiler::reportBackendEventToActiveKinetoProfiler
_REPORT = (
    "_ZN5torch8autograd8profiler40reportBackendEventToActiveKinetoProfiler"
    "ElllN2at11RecordScopeERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESB_"
)
_NO_DEBUG_HANDLE = -1


class _String(ctypes.Structure):
    """libstdc++'s `std::string`, for a function that only reads it."""

    _fields_ = (
        ("start", ctypes.c_char_p),
        ("length", ctypes.c_size_t),
        ("capacity", ctypes.c_size_t * 2),
    )


def _string(text: str) -> _String:
    encoded = text.encode()
    return _String(encoded, len(encoded), (len(encoded), 0))


# A build of PyTorch for another C++ library lacks it, and its profiles then show no launches.
_report = getattr(ctypes.CDLL(torch._C.__file__), _REPORT, None)
if _report:
    _report.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_uint8, *[ctypes.POINTER(_String)] * 2]
    _report.restype = None


def report(launches: Sequence[tuple[str, str, int]]) -> None:
    """Each is a kind, a name and nanoseconds. The last has just ended."""
    if not _report:
        return
    scope = int(torch._C._profiler.RecordScope.USER_SCOPE)
    start = time.time_ns() - sum(nanoseconds for _, _, nanoseconds in launches)
    for kind, name, nanoseconds in launches:
        end = start + nanoseconds
        event = _string(f"opweld::{kind} {name}")
        _report(start // 1000, end // 1000, _NO_DEBUG_HANDLE, scope, event, _string("opweld"))
        start = end
