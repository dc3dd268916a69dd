"""The back end `opweld` of `torch.compile`, which PyTorch finds by its entry point."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, SubclassGetAttrAOTInput
from torch._functorch.compile_utils import rand_ops
from torch._functorch.partitioners import min_cut_rematerialization_partition

from .._native import Error
from . import (
    bypass,
    dropped_attention,
    fallback,
    offsets,
    overlap,
    policies,
    recompute,
    saved,
    storage,
)
from .decompositions import decompositions
from .ops import operands
from .ops.attention import drop_unread_operands
from .runner import Settings
from .translate import is_updated, translate, translate_backward
from .whole import keeping_whole

# AOTAutograd passes such a function its arguments in a list.
Boxed = Callable[[list[Any]], Any]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """`mode` and `name` are Inductor's, and change nothing here."""
    known = [field.name for field in dataclasses.fields(Settings)]
    if unknown := [option for option in options or {} if option not in known]:
        raise Error(f"there is no option `{unknown[0]}`; opweld's are [{', '.join(known)}]")
    settings = Settings(**(options or {}))
    general, by_name = policies.split(settings.precision)
    settings = dataclasses.replace(settings, precision=general)
    if storage.updates_a_tensor_with_gaps(module.graph):
        fallback.report(settings, "a graph that updates a tensor with gaps between its elements")
        eager: Callable[..., Any] = module.forward
        return eager

    input_count = len(example_inputs)
    updated: set[int] = set()
    unwrapped: Callable[..., Any] | None = None

    def compile_forward(graph: fx.GraphModule, _: Sequence[Any]) -> Boxed:
        updated.update(overlap.updated_inputs(input_count))
        offsets.cancel(graph.graph)
        run = translate(graph, settings, {})
        return _boxed(lambda args: run(*args))

    def compile_backward(graph: fx.GraphModule, _: Sequence[Any]) -> Boxed:
        return _boxed(translate_backward(graph, settings))

    def compile_inference(graph: fx.GraphModule, examples: Sequence[Any]) -> Boxed:
        nonlocal unwrapped
        updated.update(overlap.updated_inputs(input_count))
        policies.mark(graph.graph, by_name)
        offsets.cancel(graph.graph)
        if settings.freeze:
            return _boxed(_frozen(graph, settings, _parts_of_parameters(graph, example_inputs)))
        run = translate(graph, settings, {})
        if bypass.is_wrapper_idle(example_inputs, examples):
            unwrapped = run
        return _boxed(lambda args: run(*args))

    def partition(joint: fx.GraphModule, *args: Any, **keywords: Any) -> Any:
        policies.mark(joint.graph, by_name)
        drop_unread_operands(joint.graph)
        recompute.skip_detaching(joint.graph)
        recompute.forbid_dear_ops(joint.graph)
        with config.patch(cse=config.cse and not any(map(_is_unlisted_draw, joint.graph.nodes))):
            forward, backward = min_cut_rematerialization_partition(joint, *args, **keywords)
        saved.keep_channels_last(forward, backward, keywords["num_fwd_outputs"])
        return forward, backward

    trace = aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=compile_backward,
        inference_compiler=compile_inference,
        partition_fn=partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    with keeping_whole(module), dropped_attention.keeping_whole():
        compiled = trace(module, overlap.held_apart(example_inputs))
    return _guarded(unwrapped or compiled, module, example_inputs, updated)


def _guarded(
    compiled: Callable[..., Any], module: fx.GraphModule, examples: Sequence[Any], updated: set[int]
) -> Callable[..., Any]:
    """Sends to eager the calls whose inputs share memory in ways that the graph cannot see."""
    tensors = [position for position, x in enumerate(examples) if overlap.has_memory(x)]
    may_overlap = bool(updated) and len(tensors) > 1
    read_around = storage.inputs_read_around(module.graph, updated) & set(tensors)
    if not may_overlap and not read_around:
        return compiled

    def run(*args: Any) -> Any:
        if may_overlap and overlap.any_overlap(args, tensors, updated):
            return module.forward(*args)
        for position in read_around:
            if not storage.fills_storage(args[position]):
                return module.forward(*args)
        return compiled(*args)

    return run


def _boxed(function: Boxed) -> Boxed:
    # A method could not be given an attribute.
    marked = partial(function)
    marked._boxed_call = True  # type: ignore[attr-defined]
    return marked


def _is_unlisted_draw(node: fx.Node) -> bool:
    """Whether it draws random numbers, but is missing from the partitioner's list of such ops.

    PyTorch 2.11 takes two of those with the same arguments for a common subexpression.
    """
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return node.target.overloadpacket not in rand_ops and operands(node).get("dropout_p") != 0


def _parts_of_parameters(module: fx.GraphModule, inputs: Sequence[Any]) -> set[fx.Node]:
    """The plain tensors inside parameters of a subclass, such as torchao's codes and scales."""
    parts = set()
    for node in module.graph.find_nodes(op="placeholder"):
        whole = part = node.meta.get("desc")
        while isinstance(whole, SubclassGetAttrAOTInput):
            whole = whole.base
        is_part = whole is not part and isinstance(whole, PlainAOTInput)
        if is_part and isinstance(inputs[whole.idx], torch.nn.Parameter):
            parts.add(node)
    return parts


def _frozen(module: fx.GraphModule, settings: Settings, parts: set[fx.Node]) -> Boxed:
    """Compiles on the first call with each set of parameters: equal models share a graph."""
    placeholders = module.graph.find_nodes(op="placeholder")
    positions: list[int] | None = None
    compiled: dict[tuple[int, ...], tuple[Callable[..., Any], list[Any]]] = {}

    def can_freeze(node: fx.Node, arg: Any) -> bool:
        return (
            (node in parts or isinstance(arg, torch.nn.Parameter))
            and not is_updated(node)
            and all(isinstance(size, int) for size in node.meta["val"].shape)
        )

    def run(args: list[Any]) -> Any:
        nonlocal positions
        if positions is None:
            positions = [i for i, node in enumerate(placeholders) if can_freeze(node, args[i])]
        key = tuple([id(args[i]) for i in positions])
        if key not in compiled:
            function = translate(module, settings, {placeholders[i]: args[i] for i in positions})
            # An id means a parameter only while that lives.
            watchers = [weakref.ref(args[i], lambda _: compiled.pop(key, None)) for i in positions]
            compiled[key] = function, watchers
        return compiled[key][0](*args)

    return run
