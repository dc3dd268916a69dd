"""The race's training steps: a norm's forward and backward pass, through `torch.compile`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Step:
    """The norm and the dtypes go by PyTorch's names, so that listing steps does not import it."""

    norm: str
    shape: tuple[int, ...]
    dtype: str
    parameters: str

    def build(self, backend: str | None, *, exact: bool = False) -> Callable[[], Any]:
        """A call gives the result and each gradient. `exact` takes the same values in float64."""
        import torch

        torch.manual_seed(0)
        norm = getattr(torch.nn, self.norm)(self.shape[1], eps=1e-5)
        for parameter in norm.parameters():
            torch.nn.init.normal_(parameter)
        norm.to(getattr(torch, self.parameters))
        x, dy = (torch.randn(self.shape).to(getattr(torch, self.dtype)) for _ in range(2))
        if exact:
            norm, x, dy = norm.double(), x.double(), dy.double()
        variables = [x.requires_grad_(), *norm.parameters()]
        forward = torch.compile(norm, backend=backend, dynamic=False) if backend else norm

        def call() -> tuple[Any, ...]:
            y = forward(x)
            return y, *torch.autograd.grad(y, variables, dy)

        return call


STEPS = {
    "train-layernorm-262144x64-f32": Step("LayerNorm", (262144, 64), "float32", "float32"),
    "train-layernorm-4096x1024-f32": Step("LayerNorm", (4096, 1024), "float32", "float32"),
    "train-layernorm-4097x1023-f16": Step("LayerNorm", (4097, 1023), "float16", "float16"),
    "train-rmsnorm-4096x4096-bf16": Step("RMSNorm", (4096, 4096), "bfloat16", "bfloat16"),
    "train-batchnorm-32x64x56x56-f32": Step("BatchNorm2d", (32, 64, 56, 56), "float32", "float32"),
    "train-batchnorm-4x32x16x32x32-bf16": Step(
        "BatchNorm3d", (4, 32, 16, 32, 32), "bfloat16", "float32"
    ),
}
