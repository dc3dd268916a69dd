"""Races whole training steps against eager PyTorch and Inductor on the GPU, under autocast and not.

The models are made of `torch.nn` alone, since nothing else may be installed.
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from accuracy import require_accuracy
from kit import Settings, race, run_cases
from race_gpu import seconds

ROUNDS = 3

# A model whose result is its loss, and its inputs.
Step = tuple[nn.Module, list[Tensor]]


class Attention(nn.Module):
    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.operands = nn.ParameterList(torch.randn(shape) for _ in "qkv")

    def forward(self, upstream: Tensor) -> Tensor:
        y = functional.scaled_dot_product_attention(*self.operands, is_causal=True)
        return (y * upstream).sum()


class Subsampler(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(width, width, 9, 2, 4), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.norm(self.convolution(x.mT).mT))


class LlamaLayer(nn.Module):
    """With heads of 64, two of which share their keys, and no positions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        linear = partial(nn.Linear, bias=False)
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-6) for _ in range(2))
        self.qkv = nn.ModuleList(linear(width, width // share) for share in (1, 2, 2))
        self.out, self.down = linear(width, width), linear(3 * width, width)
        self.gate, self.up = linear(width, 3 * width), linear(width, 3 * width)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norms[0](x)
        q, k, v = (own(h).unflatten(2, (-1, 64)).transpose(1, 2) for own in self.qkv)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        y: Tensor = x + self.down(functional.silu(self.gate(h)) * self.up(h))
        return y


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (normalised_convolution(width, width, 3, 1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(x + self.second(self.first(x).relu()))


class Classifier(nn.Sequential):
    """The cross-entropy of its layers' last axis."""

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(super().forward(x).flatten(0, -2), labels.flatten())


def normalised_convolution(channels: int, outputs: int, side: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(channels, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def steps(shrink: int) -> dict[str, Callable[[], Step]]:
    length, width, words = 2048 // shrink, max(1024 // shrink, 128), 32768 // shrink
    batch = max(8 // shrink, 1)

    def attention() -> Step:
        shape = (batch, 16, length, 64)
        return Attention(*shape), [torch.randn(shape)]

    def language(layer: Callable[[], nn.Module]) -> Step:
        model = Classifier(nn.Embedding(words, width), layer(), layer(), nn.Linear(width, words))
        return model, [*torch.randint(words, (2, batch, length // 2))]

    def encoder_layer() -> nn.Module:
        return nn.TransformerEncoderLayer(
            width, width // 64, 4 * width, 0, "gelu", batch_first=True
        )

    def speech() -> Step:
        labels = torch.randint(width, (batch, length // 4))
        model = Classifier(Subsampler(width), Subsampler(width))
        return model, [torch.randn(batch, length, width), labels]

    def vision() -> Step:
        stem = normalised_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        stages = Residual(64), normalised_convolution(64, 128, 3, 2), Residual(128)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 1000)
        side = max(224 // shrink, 32)
        inputs = [torch.randn(8 * batch, 3, side, side), torch.randint(1000, (8 * batch,))]
        return Classifier(*stem, *stages, *head), inputs

    return {
        "attention": attention,
        "llama": partial(language, partial(LlamaLayer, width)),
        "encoder": partial(language, encoder_layer),
        "conv1d": speech,
        "resnet": vision,
    }


def run(make: Callable[[], Step], settings: Settings, *, autocast: bool) -> str:
    torch.compiler.reset()
    torch.manual_seed(0)
    model, inputs = make()
    model, inputs = model.to(settings.device), [x.to(settings.device) for x in inputs]

    def step(function: nn.Module, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        with torch.autocast(settings.device, torch.bfloat16, enabled=autocast):
            loss = function(*inputs)
        return tuple(torch.autograd.grad(loss, [*function.parameters()]))

    def joined(gradients: tuple[Tensor, ...]) -> list[Tensor]:
        """Alone, a gradient that cancels to nearly nothing would be all rounding."""
        return [torch.cat([gradient.flatten() for gradient in gradients])]

    backends = {"opweld": "opweld"} | ({} if settings.is_quick else {"Inductor": "inductor"})
    models = {
        name: torch.compile(model, backend=own, dynamic=False) for name, own in backends.items()
    }
    calls = {name: partial(step, own, inputs) for name, own in (models | {"eager": model}).items()}
    wide_inputs = [x.double() if x.is_floating_point() else x for x in inputs]
    exact = step(copy.deepcopy(model).double(), wide_inputs)
    require_accuracy(joined(calls["opweld"]()), joined(calls["eager"]()), joined(exact))

    timers = {name: partial(seconds, call, settings) for name, call in calls.items()}
    times = race(timers, 1 if settings.rehearses else ROUNDS)
    return f"raced {', '.join(calls)} on the CPU" if settings.rehearses else times


if __name__ == "__main__":
    own = Settings.of_process()
    cases = {
        f"{name}-{dtype}": partial(run, make, own, autocast=dtype == "bf16")
        for dtype in ("bf16", "f32")
        for name, make in steps(shrink=32 if own.rehearses else 1).items()
    }
    run_cases(own, cases)
