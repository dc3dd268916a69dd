"""The experts of a mixture, whose weights stay quantised and are gathered as they are used."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._native import Error, Size
from . import formulas
from .builder import DTYPES, Dim, Value
from .formulas import as_rows, check_choice, with_leading_axes
from .ops import Context
from .ops.groups import Grouping
from .ops.products import times
from .ops.weights import Weights

# The tensors that each format has, in the order that `dequantize` takes them.
_PARTS = {
    **dict.fromkeys(("int4", "int8", "mxfp4", "mxfp8", "mxfp8_e5m2"), ("codes", "scales")),
    **dict.fromkeys(("affine4", "affine8"), ("codes", "scales", "biases")),
    **dict.fromkeys(("fp8", "fp8_e5m2"), ("codes", "tensor_scale")),
    "nvfp4": ("codes", "scales", "tensor_scale"),
}
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _attributes(format: str, group: int | None) -> dict[str, Any]:
    return {"format": format} if group is None else {"format": format, "group": group}


def _quantize(g: Context, x: Value, format: str, group: int | None) -> list[Value]:
    attributes = _attributes(format, group)
    whole = []
    if "tensor_scale" in _PARTS[format]:
        whole.append(x.op("quantize", part="tensor_scale", **attributes))
    blocked = [part for part in _PARTS[format] if part != "tensor_scale"]
    return [*(x.op("quantize", *whole, part=part, **attributes) for part in blocked), *whole]


def _present(parts: Sequence[Value | None]) -> list[Value]:
    return [part for part in parts if part is not None]


def _decoded(parts: list[Value], length: Dim, dtype: torch.dtype, *format_and_group: Any) -> Value:
    codes, *others = parts
    attributes = _attributes(*format_and_group)
    return codes.op("dequantize", *others, len=length, to=DTYPES[dtype], **attributes)


def _dequantize(g: Context, *args: Any) -> list[Value]:
    return [_decoded(_present(args[:3]), args[3], torch.float32, *args[4:])]


class _Routing:
    """Sorts the choices that the tokens have made by expert."""

    def __init__(self, g: Context, experts: Value, count: Dim) -> None:
        self.picks = experts.shape[1]
        # This gather fails the call if an expert is out of range.
        chosen = g.iota(count).op("gather", experts.reshape(experts.count).to(torch.uint64))
        self.order = chosen.op("argsort", axis=0)
        places = g.iota(chosen.count)
        self.places = places.op("scatter", self.order, places).reshape(*experts.shape)
        ends = (chosen <= g.iota(count).along(0, 2)).to(torch.int64).reduce("sum", [1])
        self.grouping = Grouping(g, ends.reshape(count), chosen.count)


def _mixer(g: Context, experts: Value, *args: Any) -> Callable[[Value, Value], Value]:
    """The function from `x` and the experts' shares to the result. Only that is differentiated."""
    gate_up = _present(args[:3])
    down = _present(args[3:6])
    format, group, activation = args[6:]
    count, doubled, _ = gate_up[0].shape
    inner = doubled // 2
    routing = _Routing(g, experts, count)

    def linear(tiles: Value, parts: list[Value], expert: Value) -> Value:
        how = tiles.shape[2], tiles.dtype, format, group
        if g.tensor_of(parts[0]) is not None:
            # In this form, constants are packed when compiling.
            weights = Weights(_decoded(parts, *how), lies_in_rows=False).picked(expert)
        else:
            own = [part.op("gather", expert) if part.rank else part for part in parts]
            weights = Weights(_decoded(own, *how), lies_in_rows=True)
        return times(tiles, weights, tiles.dtype)

    def feed(tiles: Value, expert: Value) -> Value:
        both = linear(tiles, gate_up, expert)
        hidden = both.slice(2, 0, inner).op(activation) * both.slice(2, inner, inner)
        return linear(hidden, down, expert)

    def mix(x: Value, shares: Value) -> Value:
        tokens = routing.order / Size.max(routing.picks, 1)
        y = routing.grouping.apply(x.op("gather", tokens), feed).op("gather", routing.places)
        weighted = y.wide() * shares.with_axes(2, 0, 1)
        return weighted.reduce("sum", [1]).reshape(*x.shape).to(x.dtype)

    return mix


def _mixture(g: Context, x: Value, shares: Value, *args: Any) -> Value:
    return _mixer(g, *args)(x, shares)


def _gradients(g: Context, dy: Value, x: Value, shares: Value, *args: Any) -> Sequence[Value]:
    *operands, wanted = args
    mix = _mixer(g, *operands)
    return formulas.gradients_of(lambda _, *own: mix(*own))(g, dy, x, shares, wanted)


def _parts(name: str) -> str:
    return f"Tensor {name}_codes, Tensor {name}_scales, Tensor? {name}_rest"


_FORMAT = "str format, int? group"
_QUANTIZE = formulas.define("quantize_experts", f"Tensor x, {_FORMAT}", _quantize, 0)
_DEQUANTIZE = formulas.define(
    "dequantize_experts", f"{_parts('own')}, int length, {_FORMAT}", _dequantize, 0
)
_MIXTURE = formulas.define_differentiable(
    "mixture_of_experts",
    f"Tensor x, Tensor shares, Tensor experts, {_parts('gate_up')}, {_parts('down')}, {_FORMAT},"
    " str activation",
    _mixture,
    _gradients,
    with_rows=3,
)


class _QuantizedMatrices(nn.Module):
    """A matrix for each expert. Its parameters are the parts of the format, and are not trained."""

    def __init__(self, matrices: Tensor, format: str, group: int | None) -> None:
        super().__init__()
        self.format = format
        self.group = group
        self.length = matrices.shape[-1]
        parts = _QUANTIZE(matrices.detach(), format, group)
        for name, part in zip(_PARTS[format], parts, strict=True):
            self.register_parameter(name, nn.Parameter(part, requires_grad=False))

    def parts(self) -> list[Tensor | None]:
        """Always three, of which the last may be missing."""
        return [*(getattr(self, name) for name in _PARTS[self.format]), None][:3]

    def dequantize(self) -> Tensor:
        """The matrices in float32."""
        values: Tensor = _DEQUANTIZE(*self.parts(), self.length, self.format, self.group)[0]
        return values

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`Module.to` would cast FP8 codes and scales like any floats, so it is shown integers."""

        def on_bits(part: Tensor) -> Tensor:
            return fn(part.view(_INTEGER_OF_WIDTH[part.itemsize])).view(part.dtype)

        return super()._apply(on_bits, recurse)

    def extra_repr(self) -> str:
        return f"format={self.format}, group={self.group}"


class MixtureOfExperts(nn.Module):
    """Gated feed-forward experts: each gives `down @ (activation(gate @ x) * (up @ x))`.

    `gate_up` is [experts, 2 * inner, width], with the rows of the gate first, and `down` is
    [experts, width, inner]. Both are quantised to `format` along their last axis.
    """

    def __init__(
        self,
        gate_up: Tensor,
        down: Tensor,
        *,
        format: str = "int4",
        group: int | None = None,
        activation: str = "silu",
    ) -> None:
        super().__init__()
        check_choice("format", format, _PARTS)
        check_choice("activation", activation, _ACTIVATIONS)
        fits = down.dim() == 3 and gate_up.shape == (len(down), 2 * down.shape[2], down.shape[1])
        if not fits or down.numel() == 0:
            raise Error(
                "expected `gate_up` as [experts, 2 * inner, width] and `down` as [experts, width,"
                f" inner], with no size of 0, but found {[*gate_up.shape]} and {[*down.shape]}"
            )
        self.activation = activation
        self.gate_up = _QuantizedMatrices(gate_up, format, group)
        self.down = _QuantizedMatrices(down, format, group)

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For each row of `x`, the weighted sum of the results of the experts that it has chosen.

        `x` is [..., width], and the others are [..., k].
        """
        _check_routing(x, top_k_index, top_k_weights)
        first = self.gate_up
        picks = top_k_index.shape[-1]
        y: Tensor = _MIXTURE(
            as_rows(x, first.length, "`x`"),
            as_rows(top_k_weights, picks, "`top_k_weights`"),
            as_rows(top_k_index, picks, "`top_k_index`"),
            *first.parts(),
            *self.down.parts(),
            first.format,
            first.group,
            self.activation,
        )[0]
        return with_leading_axes(y, x)


def _check_routing(x: Tensor, index: Tensor, weights: Tensor) -> None:
    if x.dtype not in _FLOATS or index.is_floating_point() or not weights.is_floating_point():
        raise Error(
            "expected `x` in float32, bfloat16 or float16, integers in `top_k_index` and floats in"
            f" `top_k_weights`, but found {x.dtype}, {index.dtype} and {weights.dtype}"
        )
    if index.dim() == 0 or index.shape != weights.shape or index.shape[:-1] != x.shape[:-1]:
        raise Error(
            "expected `top_k_index` and `top_k_weights` as [..., k], with the leading axes of `x`,"
            f" but found {[*index.shape]} and {[*weights.shape]} beside {[*x.shape]}"
        )
