"""The goldens with gradients. Each gives the forward outputs, and autograd does the rest.

Half floats are widened by hand, so that the reference rounds just where the graph does.
"""

from math import inf, nan
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recipe import FOLDER, Shaping, golden
from references import Tensors, additive_mask


def positive(noise: Tensor) -> Tensor:
    return noise.abs() + 0.5


def whole(noise: Tensor) -> Tensor:
    return noise.round()


def starting_with(*values: float) -> Shaping:
    return lambda noise: torch.cat([torch.tensor(values), noise[len(values) :]])


def first_row_zero_second_small(noise: Tensor) -> Tensor:
    return noise * torch.tensor([0, 0.01, 1])[:, None]


def numpy_pad(
    x: Tensor, pads: list[tuple[int, int]], mode: Literal["reflect", "edge", "wrap", "symmetric"]
) -> Tensor:
    """NumPy says where each element comes from, and PyTorch differentiates the copy."""
    offsets = np.pad(np.arange(x.numel()).reshape(x.shape), pads, mode)
    return x.flatten()[torch.tensor(offsets)]


# Norms


@golden(
    dict(leading=(2, 2), h=3, n=19),
    dict(leading=(0,), h=2, n=3),
    wrt="x gain bias row shift",
    x=lambda x: x + 5,
)
def grad_layer_norm(x: Tensor, gain: Tensor, bias: Tensor, row: Tensor, shift: Tensor) -> Tensors:
    return (
        functional.layer_norm(x, gain.shape, gain, bias),
        functional.layer_norm(x, row.shape, row),
        functional.layer_norm(x, row.shape, None, shift),
        functional.layer_norm(x, gain.shape, eps=1e-3),
    )


@golden(dict(leading=(2, 3), n=67), dict(leading=(), n=5), dict(leading=(0,), n=4), wrt="x gain")
def grad_rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain, eps=1e-6)


@golden(dict(rows=7), wrt="x u z v t w")
def grad_rms_norm_halves(
    x: Tensor, u: Tensor, z: Tensor, v: Tensor, t: Tensor, w: Tensor
) -> Tensors:
    def unit(x: Tensor) -> Tensor:
        return functional.rms_norm(x.double(), [37], eps=1e-6)

    return (
        (unit(x) * u.double()).bfloat16(),
        (unit(z).half().double() * v.double()).half(),
        (unit(t) * (w.double() + 1)).bfloat16(),
    )


@golden(dict(batch=2, h=3, w=7), dict(batch=0, h=1, w=2), wrt="x z gain bias")
def grad_group_norm(x: Tensor, z: Tensor, gain: Tensor, bias: Tensor) -> Tensors:
    last = functional.group_norm(z.mT.contiguous(), 3, gain).mT
    return functional.group_norm(x, 2, gain, bias), last


@golden(dict(batch=2, h=3, w=19), wrt="x z gain bias")
def grad_instance_norm(x: Tensor, z: Tensor, gain: Tensor, bias: Tensor) -> Tensors:
    last = functional.instance_norm(z.mT.contiguous()).mT
    return functional.instance_norm(x, weight=gain, bias=bias), last


@golden(dict(batch=3, h=3, w=7), dict(batch=0, h=2, w=2), wrt="x gain bias", variance=positive)
def grad_batch_norm(
    x: Tensor, gain: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> Tensors:
    mean, variance = mean.clone(), variance.clone()
    return functional.batch_norm(x, mean, variance, gain, bias, training=True), mean, variance


@golden(dict(rows=37, w=9), wrt="line image volume gain bias", variance=positive)
def grad_batch_norm_halves(
    line: Tensor, image: Tensor, volume: Tensor, gain: Tensor, bias: Tensor, variance: Tensor
) -> Tensors:
    gain, bias, variance = gain.double(), bias.double(), variance.double()
    y1 = functional.batch_norm(line.double(), None, None, gain, bias, training=True)
    first, mean = image.double().movedim(-1, 1), torch.zeros_like(variance)
    y2 = functional.batch_norm(first, mean, variance, gain, bias, training=True, momentum=0.3)
    y3 = functional.batch_norm(volume.double(), None, None, gain, training=True)
    return y1.half(), y2.movedim(1, -1).bfloat16(), y3.half(), variance.float()


@golden(dict(batch=2, n=11), wrt="x z gain bias", variance=positive)
def grad_frozen_batch_norm(
    x: Tensor, z: Tensor, mean: Tensor, variance: Tensor, gain: Tensor, bias: Tensor
) -> Tensors:
    parameters = [parameter.double() for parameter in (mean, variance, gain, bias)]
    last = functional.batch_norm(z.double().movedim(-1, 1), *parameters).movedim(1, -1)
    return functional.batch_norm(x.double(), *parameters).float(), last.bfloat16()


@golden(
    dict(leading=(2, 3), n=21),
    wrt="x residual gain",
    folder=FOLDER.parent.parent / "examples",
    x=first_row_zero_second_small,
    residual=first_row_zero_second_small,
)
def scale_norm(x: Tensor, residual: Tensor, gain: Tensor) -> Tensor:
    return gain * functional.normalize(x + residual, dim=-1, eps=0.25)


# Pads and windows


@golden(dict(rows=3, n=19), dict(rows=1, n=2), wrt="x fill")
def grad_pad_modes(x: Tensor, fill: Tensor) -> Tensors:
    pads = [(1, 2), (3, 9)]
    filled = functional.pad(x - fill, (3, 9, 1, 2)) + fill
    copied = (numpy_pad(x, pads, mode) for mode in ("reflect", "edge", "wrap", "symmetric"))
    return filled, *copied


@golden(dict(rows=4, n=21), wrt="x")
def grad_pad_negative(x: Tensor) -> Tensors:
    modes = ("constant", "reflect", "replicate", "circular")
    mirrored = numpy_pad(x, [(0, 0), (0, 2), (3, 0)], "symmetric")[:, 1:, :-5]
    return *(functional.pad(x, (3, -5, -1, 2), mode) for mode in modes), mirrored


@golden(dict(batch=2, h=6, w=9), dict(batch=0, h=3, w=3), wrt="x filters bias")
def grad_conv(x: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
    padded = functional.pad(x, (2, 2, 1, 1), "reflect")
    return functional.conv2d(padded, filters, bias, stride=(2, 1), dilation=(1, 2), groups=2)


@golden(dict(n=12), wrt="line taps volume cubes")
def grad_conv_ranks(line: Tensor, taps: Tensor, volume: Tensor, cubes: Tensor) -> Tensors:
    y1 = functional.conv1d(line, taps, stride=3, groups=3)
    return y1, functional.conv3d(volume, cubes, stride=(1, 2, 2))


@golden(dict(batch=2, h=5, w=18), wrt="x z", x=whole)
def grad_pooling(x: Tensor, z: Tensor) -> Tensors:
    return functional.max_pool2d(x, 3, 2, padding=1), functional.avg_pool2d(z, (2, 3), (1, 2))


# Ties, special values and indices


@golden(dict(rows=3, n=37), wrt="x z", x=whole, z=whole)
def grad_ties(x: Tensor, z: Tensor) -> Tensors:
    corners = x.maximum(z) + 2 * x.minimum(z) + 4 * x.relu() + 8 * x.abs()
    return corners, x.amax(1), x.amin(0), x.prod(0)


@golden(
    dict(n=19),
    wrt="base exponent x z",
    base=lambda noise: starting_with(0, 0, 0, 0, 0, -2, 3)(positive(noise)),
    exponent=starting_with(0, 1, 2, 0.5, -1, 2, 0),
    x=starting_with(1, -1, nan, 1, nan, 0, 2),
    z=starting_with(nan, nan, 1, 1, -1, 0, -inf),
)
def grad_special_values(base: Tensor, exponent: Tensor, x: Tensor, z: Tensor) -> Tensors:
    pooled = functional.max_pool1d(z[None], 3, 1)[0]
    return base**exponent, x.where(x > 0, z), x.maximum(z) + z.relu(), pooled


@golden(dict(n=19, k=9), wrt="x updates", x=whole, updates=whole, i=lambda i: i.fmod(7))
def grad_indexing(x: Tensor, i: Tensor, updates: Tensor) -> Tensors:
    places = (i % 7)[:, None].expand_as(updates)
    reduced = (x.scatter_reduce(0, places, updates, kind) for kind in ("sum", "amax", "prod"))
    return x[i], *reduced, x.index_put((torch.tensor([-2, 1]),), updates[:2]).cumsum(1), x.argmax(1)


# Activations and attention


@golden(dict(rows=3, n=41), wrt="x z", x=lambda x: x**3, mask=lambda x: x.where(x > 0, -inf))
def grad_activations(x: Tensor, z: Tensor, mask: Tensor) -> Tensors:
    smooth = (torch.sigmoid, functional.silu, functional.softplus, functional.gelu, torch.tanh)
    total = sum(function(x) for function in smooth) + functional.gelu(x, approximate="tanh")
    return total, torch.softmax(z + mask, -1)


@golden(dict(s=7, t=19), wrt="q k v bias", bias=additive_mask)
def grad_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensors:
    attention = functional.scaled_dot_product_attention
    return attention(q, k, v, is_causal=True), attention(q, k, v, bias, scale=0.5)
