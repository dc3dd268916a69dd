"""`torch.compile` and the norm modules on PyTorch's tensors, forward and backward.

Each case runs on the default stream, on a side stream, and as the replay of a CUDA graph.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import opweld
import opweld.torch
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from accuracy import require_accuracy, widened
from kit import Case, Settings, run_cases

Step = Callable[[], list[Tensor]]


class Formula(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, **options)


def training_step(module: Callable[..., Tensor], own: nn.Module, inputs: list[Tensor]) -> Step:
    """It gives the result, and the gradients of the inputs and of `own`'s parameters."""
    variables = [*(x for x in inputs if x.requires_grad), *own.parameters()]

    def step() -> list[Tensor]:
        y = module(*inputs)
        dy = torch.arange(y.numel(), device=y.device).view(y.shape) % 7 - 3
        return [y.detach(), *torch.autograd.grad(y, variables, dy.to(y.dtype))]

    return step


def on_side_stream(step: Step) -> list[Tensor]:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results = step()
    torch.cuda.current_stream().wait_stream(stream)
    return results


def replayed(step: Step) -> list[Tensor]:
    on_side_stream(step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for _ in range(2):
        for result in results:
            result.fill_(torch.nan)
        graph.replay()
    return [result.clone() for result in results]


def check(
    settings: Settings,
    module: nn.Module,
    dtype: torch.dtype,
    *inputs: Tensor,
    ours: nn.Module | None = None,
) -> None:
    """`ours` is a module of opweld's with the same parameters. Otherwise `module` is compiled."""
    torch.compiler.reset()
    module.to(settings.device, dtype)
    placed = [x.to(settings.device, dtype if x.is_floating_point() else x.dtype) for x in inputs]
    given = [x.requires_grad_(x.is_floating_point()) for x in placed]
    wide = copy.deepcopy(module).double()
    exact = training_step(wide, wide, [widened(x) for x in given])()
    eager = training_step(module, module, given)()
    if ours is None:
        compiled = torch.compile(module, backend="opweld", options={"fallback": False})
        step = training_step(compiled, module, given)
    else:
        ours.to(settings.device, dtype).load_state_dict(module.state_dict())
        step = training_step(ours, ours, given)

    first = step()
    require_accuracy(first, eager, exact)
    # PyTorch has neither streams nor graphs on a CPU.
    for way in [lambda step: step()] if settings.rehearses else [on_side_stream, replayed]:
        torch.testing.assert_close(way(step), first, rtol=0, atol=0)
    opweld.synchronize()


def check_bad_index(settings: Settings) -> None:
    table = torch.ones(5, 8, device=settings.device)
    look_up = torch.compile(functional.embedding, backend="opweld")
    try:
        look_up(torch.tensor([1, 7], device=settings.device), table)
        opweld.synchronize()
    except opweld.Error as error:
        if "the index 7" not in str(error):
            raise
    else:
        raise AssertionError("an index out of range went unreported")
    assert look_up(torch.tensor([1, 4], device=settings.device), table).sum() == 16


def check_update(settings: Settings) -> None:
    def append(cache: Tensor, positions: Tensor, new: Tensor) -> Tensor:
        return cache.index_copy_(1, positions, new.cos()).sum(1)

    cache, new = (torch.randn(4, length, 64, device=settings.device) for length in (300, 2))
    positions = torch.tensor([299, 17], device=settings.device)
    ours = cache.clone()
    found = torch.compile(append, backend="opweld")(ours, positions, new)
    torch.testing.assert_close(found, append(cache, positions, new), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours, cache)


def cases(settings: Settings) -> dict[str, Case]:
    torch.manual_seed(0)
    # Convolutions would otherwise be allowed TF32, whose errors vary too much to compare.
    torch.backends.cudnn.allow_tf32 = False
    run = partial(check, settings)
    f32, bf16, randn = torch.float32, torch.bfloat16, torch.randn
    mlp = nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 200), nn.GELU(), nn.Linear(200, 96))
    convolution = nn.Sequential(nn.Conv2d(8, 24, 3, padding=1), nn.GroupNorm(4, 24), nn.SiLU())
    heads = [randn(2, 4, 130, 64) for _ in range(3)]
    cache = [randn(1, 2, length, 64) for length in (1, 5000, 5000)]
    bias = causal_lower_right(30, 130)
    tokens = (torch.rand(4, 700) ** 4 * 1000).long()
    rms_norm, layer_norm = opweld.torch.RMSNorm(1024, 1e-6), opweld.torch.LayerNorm(1023)

    # A partial would be copied with its module, and the bias cannot be.
    def lower_right(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v, attn_mask=bias)

    return {
        "RMSNorm": partial(run, nn.RMSNorm(1024, 1e-6), bf16, randn(3, 70, 1024), ours=rms_norm),
        "mlp": partial(run, mlp, f32, randn(3, 50, 96)),
        "LayerNorm": partial(run, nn.LayerNorm(1023), f32, randn(257, 1023), ours=layer_norm),
        "mlp-bf16": partial(run, copy.deepcopy(mlp), bf16, randn(3, 50, 96)),
        "embedding": partial(run, nn.Embedding(1000, 72), f32, tokens),
        "bad-index": partial(check_bad_index, settings),
        "update": partial(check_update, settings),
        "causal-attention": partial(run, Formula(partial(attend, is_causal=True)), bf16, *heads),
        "one-query": partial(run, Formula(attend), bf16, *cache),
        "long-rows": partial(run, Formula(lambda x: x.sin().softmax(-1)), f32, randn(2, 300_001)),
        "convolution": partial(run, convolution, f32, randn(2, 8, 19, 21)),
        "lower-right": partial(run, Formula(lower_right), bf16, randn(2, 4, 30, 64), *heads[1:]),
    }


if __name__ == "__main__":
    own = Settings.of_process()
    run_cases(own, cases(own))
