"""Calls a compiled graph without AOTAutograd's wrapper, where that would only pass the call on.

The wrapper is a sixth of the time that a call on small tensors takes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext

from .overlap import has_memory


def is_wrapper_idle(inputs: Sequence[Any], traced_inputs: Sequence[Any]) -> bool:
    """To be asked while AOTAutograd compiles an inference graph. `inputs` are Dynamo's."""
    about = TracingContext.get().fw_metadata
    takes_plain_tensors = len(inputs) == len(traced_inputs) and all(map(has_memory, inputs))
    updates = any(own.mutates_data or own.mutates_metadata for own in about.input_info)
    gives_new_tensors = all(
        own.output_type is OutputType.non_alias and not own.dynamic_dims
        for own in about.output_info
    )
    return (
        takes_plain_tensors
        and gives_new_tensors
        and not (updates or about.tokens or about.grad_enabled_mutation is not None)
        # The wrapper turns both of these off for the ops that PyTorch still runs.
        and not any(x.requires_grad for x in inputs)
        and not torch._C._is_any_autocast_enabled()
    )
