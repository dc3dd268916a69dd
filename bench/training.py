"""The race's steps through `torch.compile`: forward and backward, of a norm or of a whole model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class NormStep:
    """The norm and the dtypes go by PyTorch's names, so that listing steps does not import it."""

    norm: str
    shape: tuple[int, ...]
    dtype: str
    parameters: str

    @property
    def tolerance(self) -> float:
        return {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}[self.dtype]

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


@dataclass(frozen=True)
class WholeStep:
    model: str
    # A ReLU or a maximum that rounding tips the other way changes a whole term of a gradient.
    tolerance: float = 1e-4
    autocast: bool = False

    def build(self, backend: str | None, *, exact: bool = False) -> Callable[[], Any]:
        import whole_steps

        if self.model == "generate":
            return whole_steps.generation(backend)
        return whole_steps.training(self.model, backend, exact=exact, autocast=self.autocast)


WHOLE_STEPS = {
    "step-attention-8x1024x64": WholeStep("attention"),
    "step-conv1d-4x1024x256": WholeStep("subsampler", 1e-2),
    "step-llama-2x512": WholeStep("llama"),
    "step-minilm-8x64": WholeStep("minilm"),
    "step-resnet18-8x112": WholeStep("resnet", 5e-2),
    "step-mobilenetv2-8x112": WholeStep("mobilenet", 5e-2),
    "step-vit-tiny-8x128": WholeStep("vit"),
    "step-generate-distilgpt2": WholeStep("generate"),
}
AUTOCAST_STEPS = {
    "autocast-attention-8x1024x64": WholeStep("attention", 2e-2, autocast=True),
    "autocast-conv1d-4x1024x256": WholeStep("subsampler", 1e-1, autocast=True),
    "autocast-llama-2x512": WholeStep("llama", 5e-2, autocast=True),
    "autocast-minilm-8x64": WholeStep("minilm", 5e-2, autocast=True),
    # Batch norms of random weights magnify each rounding, eager's as much as any.
    "autocast-resnet18-8x112": WholeStep("resnet", 5e-1, autocast=True),
}
NORM_STEPS = {
    "train-layernorm-262144x64-f32": NormStep("LayerNorm", (262144, 64), "float32", "float32"),
    "train-layernorm-4096x1024-f32": NormStep("LayerNorm", (4096, 1024), "float32", "float32"),
    "train-layernorm-4097x1023-f16": NormStep("LayerNorm", (4097, 1023), "float16", "float16"),
    "train-rmsnorm-4096x4096-bf16": NormStep("RMSNorm", (4096, 4096), "bfloat16", "bfloat16"),
    "train-batchnorm-32x64x56x56-f32": NormStep(
        "BatchNorm2d", (32, 64, 56, 56), "float32", "float32"
    ),
    "train-batchnorm-4x32x16x32x32-bf16": NormStep(
        "BatchNorm3d", (4, 32, 16, 32, 32), "bfloat16", "float32"
    ),
}
STEPS: dict[str, NormStep | WholeStep] = {**NORM_STEPS, **WHOLE_STEPS, **AUTOCAST_STEPS}
