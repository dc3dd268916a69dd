"""One direction of an LSTM's layer, and its gradient, as loops over the steps.

Whatever does not depend on the step before is one product for all steps. The gates are in PyTorch's
order: input, forget, cell and output.
"""

from typing import Any

import torch

from ..builder import UnsupportedError, Value
from .table import Context, lowers

_LSTM = 2


def _check(mode: int, batch_sizes: list[int]) -> None:
    if mode != _LSTM or batch_sizes:
        raise UnsupportedError("another cell than an LSTM's, or packed sequences")


def _in_order(x: Value, reverse: bool) -> Value:
    """From time's order to that of the steps, or back."""
    return x.slice(0, x.shape[0] - 1, x.shape[0], -1) if reverse else x


def _linear(x: Value, weight: Value) -> Value:
    return x.op("matmul", weight.wide().permute([1, 0]))


def _input_sums(x: Value, weight: Value, biases: list[Value]) -> Value:
    sums = _linear(x, weight)
    for bias in biases:
        sums += bias.wide()
    return sums


def _gates(sums: Value) -> list[Value]:
    size = sums.shape[-1] // 4
    activations = ["sigmoid", "sigmoid", "tanh", "sigmoid"]
    return [sums.slice(sums.rank - 1, n * size, size).op(op) for n, op in enumerate(activations)]


def _before(first: Value, steps: Value) -> Value:
    """For each step, the state that it starts from."""
    return first.at_least(3).op("concat", steps, axis=0).slice(0, 0, steps.shape[0])


def _rows(x: Value) -> Value:
    return x.with_axes(0, 2, x.shape[0] * x.shape[1])


@lowers("mkldnn_rnn_layer")
def layer(
    g: Context,
    x: Value,
    input_weight: Value,
    hidden_weight: Value,
    input_bias: Value,
    hidden_bias: Value,
    hidden: Value,
    cell: Value,
    reverse: bool,
    batch_sizes: list[int],
    mode: int,
    size: int,
    layers: int,
    has_biases: bool,
    *_: Any,
) -> list[Value]:
    _check(mode, batch_sizes)
    time, batch, _width = x.shape
    biases = [input_bias, hidden_bias] if has_biases else []
    inputs = _input_sums(_in_order(x, reverse).wide(), input_weight, biases)

    def step(
        number: Value, hidden: Value, cell: Value, inputs: Value, weight: Value
    ) -> list[Value]:
        sums = hidden.op("matmul", weight) + inputs.op("gather", number)
        admits, keeps, candidate, shows = _gates(sums)
        cell = keeps * cell + admits * candidate
        hidden = shows * cell.op("tanh")
        return [hidden, cell, hidden]

    state = [own.wide().reshape(batch, size) for own in (hidden, cell)]
    weight = hidden_weight.wide().permute([1, 0])
    hidden, cell, steps = g.loop(time, state, [inputs, weight], step)
    no_workspace = g.operand(0, torch.uint8).broadcast([0])
    return [_in_order(steps, reverse), hidden, cell, no_workspace]


@lowers("mkldnn_rnn_layer_backward")
def layer_backward(
    g: Context,
    x: Value,
    input_weight: Value,
    hidden_weight: Value,
    input_bias: Value,
    hidden_bias: Value,
    hidden: Value,
    cell: Value,
    y: Value,
    last_hidden: Value,
    last_cell: Value,
    dy: Value | None,
    d_hidden: Value | None,
    d_cell: Value | None,
    reverse: bool,
    mode: int,
    size: int,
    layers: int,
    has_biases: bool,
    train: bool,
    bidirectional: bool,
    batch_sizes: list[int],
    *_: Any,
) -> list[Value]:
    """Only `y` was saved. That gives every step's gates at once, and those give the cells."""
    _check(mode, batch_sizes)
    time, batch, _width = x.shape
    x = _in_order(x, reverse).wide()
    hidden, cell = (own.wide().reshape(batch, size) for own in (hidden, cell))
    hiddens = _before(hidden, _in_order(y, reverse).wide())
    biases = [input_bias, hidden_bias] if has_biases else []
    sums = _input_sums(x, input_weight, biases) + _linear(hiddens, hidden_weight)

    def forward(number: Value, cell: Value, sums: Value) -> list[Value]:
        admits, keeps, candidate, _shows = _gates(sums.op("gather", number))
        return [keeps * cell + admits * candidate, cell]

    def backward(number: Value, d_hidden: Value, d_cell: Value, *fixed: Value) -> list[Value]:
        sums, old_cell, dy = (steps.op("gather", -1 - number) for steps in fixed[:3])
        admits, keeps, candidate, shows = _gates(sums)
        shown = (keeps * old_cell + admits * candidate).op("tanh")
        d_hidden += dy
        d_cell += d_hidden * shows * (1 - shown * shown)
        d_sums = (d_cell * candidate * admits * (1 - admits)).op(
            "concat",
            d_cell * old_cell * keeps * (1 - keeps),
            d_cell * admits * (1 - candidate * candidate),
            d_hidden * shown * shows * (1 - shows),
            axis=1,
        )
        return [d_sums.op("matmul", fixed[3]), d_cell * keeps, d_sums]

    def or_zeros(gradient: Value | None, like: Value) -> Value:
        if gradient is None:
            return g.operand(0, like.dtype).broadcast(like.shape)
        return gradient.wide().reshape(*like.shape)

    _last, cells = g.loop(time, [cell], [sums], forward)
    state = [or_zeros(d_hidden, hidden), or_zeros(d_cell, cell)]
    fixed = [sums, cells, _in_order(or_zeros(dy, hiddens), reverse), hidden_weight.wide()]
    d_hidden, d_cell, d_sums = g.loop(time, state, fixed, backward)
    d_sums = _in_order(d_sums, True)
    dx = _in_order(d_sums.op("matmul", input_weight.wide()), reverse)
    d_weights = [_rows(d_sums).permute([1, 0]).op("matmul", _rows(own)) for own in (x, hiddens)]
    d_bias = _rows(d_sums).reduce("sum", [0])
    return [dx, *d_weights, d_bias, d_bias, d_hidden, d_cell]
