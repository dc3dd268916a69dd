"""Whole steps of models through `torch.compile`: forward and backward, with no optimiser."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from workloads import Case, Formula


class Loss(nn.Module):
    """A number, which `function` makes of a model and the inputs."""

    def __init__(self, model: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model = model
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(self.model, *inputs)


class Subsampler(nn.Module):
    """The front of a speech encoder, on `[batch, time, channels]`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv1d(width, width, 9, 2, 4) for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = norm(convolution(x.mT).mT).relu()
        return x


def attention(heads: int, length: int) -> Case:
    def loss(upstream: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (functional.scaled_dot_product_attention(q, k, v, is_causal=True) * upstream).sum()

    upstream, *operands = (torch.randn(1, heads, length, 64) for _ in range(4))
    return Case(Formula(loss, *operands), {"upstream": upstream})


def subsampler() -> Case:
    module = Loss(Subsampler(256), lambda model, x: model(x).square().mean())
    return Case(module, {"x": torch.randn(4, 1024, 256)})


def llama() -> Case:
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": 8192}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model("llama", use_cache=False, **sizes, **counts)
    model = AutoModelForCausalLM.from_config(config)
    module = Loss(model, lambda model, tokens: model(input_ids=tokens, labels=tokens).loss)
    return Case(module, {"tokens": torch.randint(8192, (2, 512))})


def minilm() -> Case:
    from transformers import AutoModel

    def loss(model: nn.Module, tokens: Tensor) -> Any:
        return model(input_ids=tokens).last_hidden_state.square().mean()

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = AutoModel.from_pretrained(name, add_pooling_layer=False).eval()
    return Case(Loss(model, loss), {"tokens": torch.randint(1000, 30000, (8, 64))})


def classifier(name: str, side: int, **settings: Any) -> Case:
    import timm

    model = timm.create_model(name, **settings).train()
    module = Loss(model, lambda model, x, labels: functional.cross_entropy(model(x), labels))
    return Case(module, {"x": torch.randn(8, 3, side, side), "labels": torch.randint(1000, (8,))})


MODELS: dict[str, Callable[[], Case]] = {
    "attention": lambda: attention(8, 1024),
    "subsampler": subsampler,
    "llama": llama,
    "minilm": minilm,
    "resnet": lambda: classifier("resnet18", 112, zero_init_last=False),
    "mobilenet": lambda: classifier("mobilenetv2_100", 112),
    "vit": lambda: classifier("vit_tiny_patch16_224", 128, img_size=128),
}


def training(model: str, backend: str | None, *, exact: bool, autocast: bool) -> Callable[[], Any]:
    """A call gives the loss, and then a list of the gradients."""
    torch.manual_seed(0)
    case = MODELS[model]()
    module = case.module.double() if exact else case.module
    inputs = [x.double() if exact and x.is_floating_point() else x for x in case.inputs.values()]
    parameters = [*module.parameters()]
    forward = torch.compile(module, backend=backend, dynamic=False) if backend else module

    def call() -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast and not exact):
            loss = forward(*inputs)
        return loss, list(torch.autograd.grad(loss, parameters))

    return call


def generation(backend: str | None) -> Callable[[], Any]:
    """A call gives 16 tokens after 16."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model: Any = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    prompt = torch.randint(1000, 30000, (1, 16))
    if backend:
        model.forward = torch.compile(model.forward, backend=backend)
    settings = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)
