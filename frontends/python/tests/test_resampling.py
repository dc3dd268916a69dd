"""The ops that reach opweld whole, and not as PyTorch would take them apart, against eager."""

import itertools

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from compiling import compiled, fresh  # noqa: F401  (a fixture)


def check(function, *inputs, dynamic=False, backward=True):
    """`function` gives a list. Values, strides and the first input's gradient must be eager's."""
    ours = compiled(function, dynamic)
    inputs[0].requires_grad_(backward)
    found, expected = ours(*inputs), function(*inputs)
    assert_close(found, expected, rtol=1e-4, atol=1e-4, check_stride=True, equal_nan=True)
    if backward:
        upstream = [torch.randn_like(result) for result in expected]
        gradients = [torch.autograd.grad(own, inputs[0], upstream) for own in (found, expected)]
        assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_images_are_interpolated(mode, layout):
    def resized(x):
        return [
            functional.interpolate(x, scale_factor=2, mode=mode),
            functional.interpolate(x, scale_factor=(1.05, 0.6), mode=mode),
            functional.interpolate(x, size=(1, 30), mode=mode, align_corners=True),
            functional.interpolate(x, size=(4, 29), mode=mode, antialias=True),
        ]

    check(resized, torch.randn(2, 5, 11, 19).contiguous(memory_format=layout))


def test_lines_and_volumes_of_any_size_are_interpolated():
    def resized(x):
        return [
            functional.interpolate(x[:, :, 0, 0], scale_factor=2.5, mode="linear"),
            functional.interpolate(x, size=(3, 9, 4), mode="trilinear"),
        ]

    check(resized, torch.randn(2, 3, 4, 5, 6), dynamic=True)


def test_an_infinity_spreads_no_further_than_in_eager():
    x = torch.randn(1, 1, 16, 16)
    x[0, 0, 7, 7] = torch.inf

    def resized(x):
        return [functional.interpolate(x, size=5, mode="bilinear", antialias=True)]

    check(resized, x, backward=False)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grids_are_sampled(mode):
    def sampled(x, grid):
        settings = itertools.product(["zeros", "border", "reflection"], [False, True])
        return [functional.grid_sample(x, grid, mode, *own) for own in settings]

    check(sampled, torch.randn(2, 3, 7, 9), 3 * torch.rand(2, 5, 18, 2) - 1.5, backward=False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_circular_pads(dynamic):
    def padded(x):
        return [
            functional.pad(x, (2, 1, 0, 4), mode="circular"),
            functional.pad(x[0], (5, 0), mode="circular"),
            functional.pad(x, (-1, 2, 1, 1), mode="circular"),
        ]

    check(padded, torch.randn(2, 3, 4, 5), dynamic=dynamic)


def test_transposed_convolutions():
    def spread(x, dense, depthwise):
        return [
            functional.conv_transpose2d(x, dense, stride=2, padding=1, output_padding=1),
            functional.conv_transpose2d(x, dense, stride=(3, 1), dilation=(2, 3), groups=2),
            functional.conv_transpose2d(x, depthwise, stride=2, groups=16),
        ]

    check(spread, torch.randn(2, 16, 9, 30), torch.randn(16, 24, 3, 4), torch.randn(16, 1, 4, 4))


def test_indices_that_are_expanded_pick_and_update_whole_rows():
    def moved(x, rows, updates):
        index = rows[:, None].expand(-1, x.shape[1])
        return [x.gather(0, index), x.scatter_add(0, index, updates)]

    check(moved, torch.randn(6, 20), torch.tensor([5, 0, 0, 3]), torch.randn(4, 20))


def test_enlarging_by_repetition():
    def resized(x):
        return [
            functional.interpolate(x, scale_factor=2),
            functional.interpolate(x, size=(5, 28), mode="nearest-exact"),
            functional.interpolate(x, scale_factor=2.5),
        ]

    for layout in torch.contiguous_format, torch.channels_last:
        check(resized, torch.randn(2, 3, 5, 7).contiguous(memory_format=layout))


def test_windows_are_unfolded_and_folded():
    def moved(x):
        settings = {"kernel_size": (3, 2), "dilation": (1, 2), "padding": 1, "stride": (2, 1)}
        columns = functional.unfold(x, **settings)
        return [columns, functional.fold(columns.square(), x.shape[-2:], **settings)]

    check(moved, torch.randn(2, 3, 8, 9))
