"""The node tests whose expected values opweld does not follow, and how to derive the right ones.

Each removes the one cause of the difference from ONNX's own evaluator. `docs/onnx.md` has the
evidence.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun


def without_counting_pads(model: Any, inputs: Any) -> Any:
    """A pool that has no pads cannot depend on whether pads count."""
    model = copy.deepcopy(model)
    attributes = {attribute.name: attribute for attribute in model.graph.node[0].attribute}
    assert not attributes.keys() & {"pads", "auto_pad"}
    attributes["count_include_pad"].i = 0
    return ReferenceEvaluator(model).run(None, inputs)


class Softmax(OpRun):
    """Rounds once. The package's own rounds the differences, their exponentials and their sum."""

    def _run(self, x: Any, axis: int = -1) -> Any:
        wide = x.astype(np.float64)
        weights = np.exp(wide - wide.max(axis, keepdims=True))
        return ((weights / weights.sum(axis, keepdims=True)).astype(x.dtype),)


def with_exact_softmax(model: Any, inputs: Any) -> Any:
    return ReferenceEvaluator(model, new_ops=[Softmax]).run(None, inputs)


def in_double_precision(model: Any, inputs: Any) -> Any:
    """NumPy's transform in f32 leaves its own rounding errors in the bins that are zero."""
    wide = {name: np.float64(x) if x.dtype == np.float32 else x for name, x in inputs.items()}
    return [np.float32(y) for y in ReferenceEvaluator(model).run(None, wide)]


DISPUTES: dict[str, Callable[[Any, Any], Any]] = {
    "test_attention_4d_causal_fp16_expanded": with_exact_softmax,
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        without_counting_pads
    ),
    "test_dft_inverse": in_double_precision,
    "test_dft_inverse_opset19": in_double_precision,
}
