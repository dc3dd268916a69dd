"""The back end `opweld` of `torch.compile`, which PyTorch finds by its entry point."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from .._native import Error
from .decompositions import decompositions
from .ops.attention import drop_unread_operands
from .resizing import exact_resizing
from .runner import Settings
from .translate import is_updated, translate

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

    def compiler(graph: fx.GraphModule, _: Sequence[Any]) -> Boxed:
        run = translate(graph, settings, {})
        return _boxed(lambda args: run(*args))

    def freezer(graph: fx.GraphModule, _: Sequence[Any]) -> Boxed:
        return _boxed(_frozen(graph, settings))

    trace = aot_autograd(
        fw_compiler=compiler,
        inference_compiler=freezer if settings.freeze else compiler,
        partition_fn=_partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    with exact_resizing(module):
        compiled: Callable[..., Any] = trace(module, example_inputs)
    return compiled


def _boxed(function: Boxed) -> Boxed:
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def _partition(joint: fx.GraphModule, *args: Any, **keywords: Any) -> Any:
    drop_unread_operands(joint.graph)
    return min_cut_rematerialization_partition(joint, *args, **keywords)


def _frozen(module: fx.GraphModule, settings: Settings) -> Boxed:
    """Compiles on the first call with each set of parameters: equal models share a graph."""
    placeholders = module.graph.find_nodes(op="placeholder")
    positions: list[int] | None = None
    compiled: dict[tuple[int, ...], tuple[Callable[..., Any], list[Any]]] = {}

    def can_freeze(node: fx.Node, arg: Any) -> bool:
        return (
            isinstance(arg, torch.nn.Parameter)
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
