"""PyTorch's fused attention and its gradient, as the IR's one op."""

from functools import partial
from typing import Any

import torch
from torch import fx

from .. import dropped_attention
from ..builder import Shape, UnsupportedError, Value, product
from .table import LOWERINGS, Context, lowers, operands

_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
# What PyTorch's kernels keep for their gradients. opweld's gradient computes the weights again.
_UNREAD = ("out", "logsumexp", "cum_seq_q", "cum_seq_k", "philox_seed", "philox_offset")
_BACKWARD = set()


def _attention(
    args: dict[str, Any], q: Value, k: Value, v: Value, mask: Value | None = None
) -> Value:
    seed, p = args.get("seed"), args["dropout_p"]
    if p != 0 and seed is None:
        raise UnsupportedError("with dropout")
    shape, heads, shared = (*q.shape[:-1], v.shape[-1]), q.shape[-3], k.shape[-3]
    v, k = v.reshape(*k.shape[:-1], v.shape[-1]), k.reshape(*k.shape[:-1], q.shape[-1])
    masks = [] if mask is None else [mask.matching((*q.shape[:-1], k.shape[-2])).at_least(q.rank)]
    if any(mask.dtype not in (q.dtype, torch.bool) for mask in masks):
        q, k, v, masks = q.wide(), k.wide(), v.wide(), [mask.wide() for mask in masks]
    if seed is not None:
        masks = masks or [q.g.operand(True, torch.bool).at_least(q.rank)]
        masks.append(_kept(seed, (*q.shape[:-1], k.shape[-2]), p))
    if shared not in (heads, 1):
        # Each head of keys serves a group of heads of queries, over which it broadcasts.
        def grouped(x: Value) -> Value:
            sizes = (shared, heads // shared) if x.shape[-3] == heads else (x.shape[-3], 1)
            return x.with_axes(x.rank - 3, 1, *sizes)

        q, k, v, *masks = map(grouped, (q, k, v, *masks))
    causal = args["is_causal"]
    queries, keys = q.shape[-2], k.shape[-2]
    if causal and args["aligns_lower_right"] and queries != keys:
        # The last query sees the last key. The IR's own mask lines up the first with the first.
        last_seen = q.g.iota(queries).reshape(queries, 1) + (keys - queries)
        masks = [(q.g.iota(keys).reshape(1, keys) <= last_seen).at_least(q.rank)]
        causal = False
    scale = {} if args["scale"] is None else {"scale": args["scale"]}
    y = q.op("attention", k, v, *masks, causal=causal, **scale).reshape(*shape)
    return y if seed is None else y.wide() * dropped_attention.gain(p)


def _kept(seed: Value, shape: Shape, p: float) -> Value:
    counters = seed.g.iota(product(shape)).to(torch.uint64)
    bits = seed.to(torch.uint64).op("random_bits", counters)
    drawn = bits / (1 << 64 - dropped_attention.DRAWN_BITS)
    return (drawn >= dropped_attention.threshold(p)).reshape(*shape)


def _tensors(args: dict[str, Any]) -> list[Value]:
    mask = args.get("attn_mask", args.get("attn_bias"))
    return [args["query"], args["key"], args["value"], *([] if mask is None else [mask])]


def _arguments(op: Any, values: tuple[Any, ...]) -> dict[str, Any]:
    args = {own.name: value for own, value in zip(op._schema.arguments, values, strict=True)}
    # CUDA's flash attention alone does. It takes no other mask.
    name = op.overloadpacket.__name__.removesuffix("_backward")
    return args | {"aligns_lower_right": name.endswith("flash_attention")}


def _forward(op: Any, g: Context, *values: Any) -> tuple[Value]:
    args = _arguments(op, values)
    return (_attention(args, *_tensors(args)),)


def _backward(op: Any, g: Context, *values: Any) -> list[Value]:
    args = _arguments(op, values)
    tensors = _tensors(args)
    variables = [x for x in tensors if x.dtype.is_floating_point]
    bools = tensors[len(variables) :]
    return g.gradients(lambda *own: _attention(args, *own, *bools), variables, values[0])


@lowers("opweld::attention")
def attention(g: Context, *values: Any) -> Value:
    return _forward(torch.ops.opweld.attention.default, g, *values)[0]


@lowers("opweld::attention_backward")
def attention_backward(g: Context, *values: Any) -> list[Value]:
    return _backward(torch.ops.opweld.attention_backward.default, g, *values)


for _kernel in _KERNELS:
    for _suffix, _lowering in (("", _forward), ("_backward", _backward)):
        _op = getattr(torch.ops.aten, f"_scaled_dot_product_{_kernel}{_suffix}").default
        LOWERINGS[_op] = partial(_lowering, _op)
    _BACKWARD.add(_op)


def drop_unread_operands(joint: fx.Graph) -> None:
    """Keeps the forward pass from computing and saving what opweld's gradient does not read."""
    for node in joint.nodes:
        args = operands(node) if node.target in _BACKWARD else {}
        if args.get("dropout_p") == 0 and isinstance(args["scale"], float | None):
            for position, name in enumerate(args):
                if name in _UNREAD:
                    node.update_arg(position, None)
