"""Names for the tensors in a program's arguments and results, which may be nested."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.export import ExportedProgram


def _keys(spec: Any) -> list[str]:
    """The keys or fields of a container's items, or else their positions."""
    context = spec.context
    if hasattr(context, "_fields"):
        return list(context._fields)
    # A dataclass lists the fields that it has, and then those that are `None`.
    if isinstance(context, list) and context and isinstance(context[0], list):
        context = context[0]
    if isinstance(context, list) and len(context) == spec.num_children:
        return list(map(str, context))
    return list(map(str, range(spec.num_children)))


def _paths(spec: Any, path: str) -> Iterator[str]:
    if spec.is_leaf():
        yield path
        return
    for position, key in enumerate(_keys(spec)):
        yield from _paths(spec.child(position), f"{path}_{key}" if path else key)


def unused(name: str, taken: Iterable[str]) -> str:
    taken = set(taken)
    while name in taken:
        name += "_"
    return name


def _distinct(names: Iterable[str]) -> list[str]:
    found: list[str] = []
    for name in names:
        found.append(unused(name, found))
    return found


def of_inputs(program: ExportedProgram) -> list[str]:
    """One for each of the user's inputs: `forward`'s parameter, and then the keys within it."""
    positional = program.call_spec.in_spec.child(0)
    keywords = program.call_spec.in_spec.child(1)
    parameters = program.module_call_graph[0].signature.forward_arg_names or []
    names: list[str] = []
    for position in range(positional.num_children):
        parameter = parameters[position] if position < len(parameters) else f"input_{position}"
        names += _paths(positional.child(position), parameter)
    return _distinct([*names, *_paths(keywords, "")])


def of_outputs(program: ExportedProgram) -> list[str]:
    """One for each of the user's outputs. Those that have no key are `output`, or `output_N`."""
    paths = _paths(program.call_spec.out_spec, "")
    return _distinct(
        path if path and not path[0].isdigit() else f"output_{path}".removesuffix("_")
        for path in paths
    )
