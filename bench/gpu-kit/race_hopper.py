"""Races the kernels of sm_90a, as they come and as the tuner leaves them, on an H100."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from kit import Settings, SkippedError, run_cases
from race_gpu import Options, Workload, attention, rms_norm, run

# For each graph. Its products take a millisecond, so most of that goes to compiling.
TUNE_SECONDS = 4


def scaled_product(x: Tensor, w: Tensor) -> Tensor:
    """cuBLAS wants the summed axis last in both, as a linear layer has it."""
    if x.dtype == torch.float64:
        return x @ w.T
    one = torch.ones((), device=x.device)
    return torch._scaled_mm(x, w.T, one, one, out_dtype=torch.bfloat16)


def norm_linear(x: Tensor, gain: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return functional.gelu(functional.linear(rms_norm(x, gain), w, b))


def swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)


def workloads(shrink: int) -> dict[str, Workload]:
    side = 4096 // shrink
    square, wide = (side, side), (3 * side, side)
    heads: list[tuple[int, ...]] = [(1, 16, side, 128)] * 3
    return {
        "matmul-bf16": Workload(torch.matmul, [square, square]),
        "attention": Workload(attention, heads),
        "matmul-fp8": Workload(scaled_product, [square, square], torch.float8_e4m3fn),
        "train-attention": Workload(attention, heads, trains=True),
        "norm-linear-gelu": Workload(norm_linear, [square, (side,), square, (side,)]),
        "swiglu": Workload(swiglu, [square, wide, wide]),
    }


def race_on_hopper(workload: Workload, settings: Settings) -> str:
    if not settings.has_hopper():
        raise SkippedError("only sm_90 runs code for sm_90a")
    plain: Options = {"precision": "attention=bf32"}
    named = plain | {"target": "cuda:sm_90a"}
    contenders = {"opweld": named, "sm_90": plain}
    if not settings.is_quick:
        contenders["tuned"] = named | {"tune": True, "tune_seconds": TUNE_SECONDS}
    return run(workload, settings, contenders)


if __name__ == "__main__":
    own = Settings.of_process()
    chosen = workloads(shrink=32 if own.rehearses else 1)
    run_cases(own, {name: partial(race_on_hopper, case, own) for name, case in chosen.items()})
