"""The workloads of the race, as PyTorch modules with seeded inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Case:
    """A module and the arguments of one call. Its parameters are constants to every contender."""

    module: nn.Module
    inputs: dict[str, Tensor]


class Formula(nn.Module):
    """A function of the inputs followed by the weights."""

    def __init__(self, function: Callable[..., Any], *weights: Tensor) -> None:
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(weights)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs, *self.weights)


class LastLogits(nn.Module):
    """A language model's prediction of the next token."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor) -> Any:
        return self.model(input_ids=input_ids, use_cache=False, logits_to_keep=1).logits


class HiddenStates(nn.Module):
    """A model's last layer, for inputs of these names."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state


def weight(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns) * float(columns**-0.5)


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * gain


def residual_rms_norm(rows: int, width: int) -> Case:
    def forward(x: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        h = x + residual
        return rms_norm(h, gain), h

    inputs = {"x": torch.randn(rows, width), "residual": torch.randn(rows, width)}
    return Case(Formula(forward, torch.randn(width)), inputs)


def layer_norm(rows: int, width: int) -> Case:
    def forward(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, (width,), gain, bias)

    module = Formula(forward, torch.randn(width), torch.randn(width))
    return Case(module, {"x": torch.randn(rows, width)})


def masked_softmax(rows: int, width: int) -> Case:
    mask = torch.where(torch.rand(rows, width) < 0.1, -1e4, 0.0)
    module = Formula(lambda x, mask: torch.softmax(x * 0.125 + mask, -1))
    return Case(module, {"x": torch.randn(rows, width), "mask": mask})


def group_norm_pad(channels: int, side: int) -> Case:
    def forward(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        y = functional.silu(functional.group_norm(x, 32, gain, bias))
        return functional.pad(y, (1, 1, 1, 1), mode="reflect")

    module = Formula(forward, torch.randn(channels), torch.randn(channels))
    return Case(module, {"x": torch.randn(4, channels, side, side)})


def matmul(m: int, k: int, n: int) -> Case:
    return Case(Formula(torch.matmul), {"a": torch.randn(m, k), "b": torch.randn(k, n)})


def linear(m: int, k: int, n: int) -> Case:
    return Case(Formula(functional.linear, weight(n, k), torch.randn(n)), {"x": torch.randn(m, k)})


def swiglu(rows: int, width: int, hidden: int) -> Case:
    def forward(x: Tensor, gain: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        h = rms_norm(x, gain)
        gated = functional.silu(functional.linear(h, gate)) * functional.linear(h, up)
        return x + functional.linear(gated, down)

    weights = (weight(hidden, width), weight(hidden, width), weight(width, hidden))
    return Case(Formula(forward, torch.randn(width), *weights), {"x": torch.randn(rows, width)})


def causal_attention(heads: int, length: int, depth: int) -> Case:
    def forward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    return Case(Formula(forward), {name: torch.randn(1, heads, length, depth) for name in "qkv"})


def conv_instance_norm(channels: int, side: int) -> Case:
    module = nn.Sequential(
        nn.ReflectionPad2d(1),
        nn.Conv2d(channels, channels, 3),
        nn.InstanceNorm2d(channels, affine=True),
        nn.ReLU(),
    )
    return Case(module, {"x": torch.randn(1, channels, side, side)})


def image_model(name: str, side: int) -> Case:
    import timm

    return Case(timm.create_model(name, pretrained=True), {"x": torch.randn(1, 3, side, side)})


def mobilenet(batch: int) -> Case:
    """Its weights are random. One batch sets its statistics, or its activations would vanish."""
    import torchvision

    model = torchvision.models.mobilenet_v2(norm_layer=partial(nn.BatchNorm2d, momentum=None))
    model(torch.randn(4, 3, 224, 224))
    return Case(model, {"x": torch.randn(batch, 3, 224, 224)})


def pretrained(name: str, part: str = "", **inputs: Tensor) -> Case:
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    return Case(HiddenStates(model.get_submodule(part), *inputs), inputs)


def text_encoder(name: str, batch: int, length: int) -> Case:
    tokens = torch.randint(1000, 30000, (batch, length))
    return pretrained(name, input_ids=tokens, attention_mask=torch.ones_like(tokens))


minilm = partial(text_encoder, "sentence-transformers/all-MiniLM-L6-v2")
bert = partial(text_encoder, "google-bert/bert-base-uncased")


def dinov2(batch: int, side: int) -> Case:
    return pretrained("facebook/dinov2-small", pixel_values=torch.randn(batch, 3, side, side))


def whisper_encoder(batch: int) -> Case:
    return pretrained("openai/whisper-tiny", "encoder", input_features=torch.randn(batch, 80, 3000))


def wav2vec2(batch: int, samples: int) -> Case:
    return pretrained("facebook/wav2vec2-base-960h", input_values=torch.randn(batch, samples))


def t5(batch: int, length: int) -> Case:
    source, target = torch.randint(1000, 30000, (2, batch, length))
    return pretrained("google-t5/t5-small", input_ids=source, decoder_input_ids=target)


def language_model(name: str, length: int) -> Case:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return Case(LastLogits(model), {"input_ids": torch.randint(1000, 30000, (1, length))})


WORKLOADS: dict[str, Callable[[], Case]] = {
    "add-rmsnorm-4096x4096": lambda: residual_rms_norm(4096, 4096),
    "add-rmsnorm-1x4096": lambda: residual_rms_norm(1, 4096),
    "layernorm-2048x768": lambda: layer_norm(2048, 768),
    "softmax-4096x512": lambda: masked_softmax(4096, 512),
    "groupnorm-pad-4x128x64x64": lambda: group_norm_pad(128, 64),
    "matmul-1024x1024x1024": lambda: matmul(1024, 1024, 1024),
    "matmul-1000x777x1111": lambda: matmul(1000, 777, 1111),
    "linear-16x2048x2048": lambda: linear(16, 2048, 2048),
    "gemv-1x4096x11008": lambda: linear(1, 4096, 11008),
    "swiglu-256x576x1536": lambda: swiglu(256, 576, 1536),
    "attention-12x1024x64": lambda: causal_attention(12, 1024, 64),
    "conv-instancenorm-1x128x64x64": lambda: conv_instance_norm(128, 64),
    "minilm-1x16": lambda: minilm(1, 16),
    "minilm-8x128": lambda: minilm(8, 128),
    "distilgpt2-128": lambda: language_model("distilbert/distilgpt2", 128),
    "smollm2-128": lambda: language_model("HuggingFaceTB/SmolLM2-135M-Instruct", 128),
    "resnet18-1x224": lambda: image_model("resnet18.a1_in1k", 224),
    # Models of other kinds, at batches of 1 and 8 and at odd lengths.
    "other-bert-1x128": lambda: bert(1, 128),
    "other-bert-8x77": lambda: bert(8, 77),
    "other-dinov2-1x224": lambda: dinov2(1, 224),
    "other-dinov2-8x154": lambda: dinov2(8, 154),
    "other-whisper-encoder-1": lambda: whisper_encoder(1),
    "other-whisper-encoder-8": lambda: whisper_encoder(8),
    "other-wav2vec2-1x50001": lambda: wav2vec2(1, 50001),
    "other-wav2vec2-8x16001": lambda: wav2vec2(8, 16001),
    "other-t5-1x53": lambda: t5(1, 53),
    "other-t5-8x53": lambda: t5(8, 53),
    "other-mobilenetv2-1": lambda: mobilenet(1),
    "other-mobilenetv2-8": lambda: mobilenet(8),
}


def build(name: str) -> Case:
    """The same weights and inputs in every process."""
    torch.manual_seed(0)
    case = WORKLOADS[name]()
    case.module.eval().requires_grad_(False)
    return case
