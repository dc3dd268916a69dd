"""What an exported program's inputs and outputs become.

| In the program                          | In the graph                                |
|-----------------------------------------|---------------------------------------------|
| a parameter, a buffer or a constant     | a constant                                  |
| one of those that `forward` updates     | an input and an output, paired as state     |
| an argument that `forward` updates      | an input, and the output `new_NAME`         |
| an argument that was fixed when tracing | nothing                                     |
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from ..._native import Error, Graph, Size
from ..builder import DTYPES, Dim, Type, UnsupportedError, Value
from . import guards, names
from .body import Body, Standalone
from .program import functional, input_axes, load
from .sizes import Sizes

# The state that is false only in a session's first call. No attribute can have such a name.
_HAS_STARTED = ".has_started"


@dataclass
class Converted:
    graph: Graph
    # The output for each input that is state.
    state: dict[str, str] = field(default_factory=dict)
    # The example's size for each symbol.
    hints: dict[str, int] = field(default_factory=dict)
    # The symbol for each `INPUT_AXIS`.
    aliases: dict[str, str] = field(default_factory=dict)
    # The program's example inputs, if it has kept them, and what the state starts as.
    examples: dict[str, torch.Tensor] = field(default_factory=dict)
    empty_state: dict[str, torch.Tensor] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)


def convert(source: ExportedProgram | Path) -> Converted:
    program = load(source) if isinstance(source, Path) else source
    name = source.stem if isinstance(source, Path) else "exported"
    try:
        return _Converter(program, name).run()
    except UnsupportedError as error:
        raise Error(f"opweld lacks {error}; change the model and export it again") from None


class _Converter:
    def __init__(self, original: ExportedProgram, name: str) -> None:
        self.original = original
        self.program = functional(original)
        self.g = Standalone(name)
        self.sizes = Sizes(self.g)
        self.body = Body(self.program.graph_module, self.g, self.sizes)
        self.made = Converted(self.g.graph)
        self.outputs: dict[str, Value] = {}
        # The ops that are there only for what they ask of a call's sizes.
        self.checks: list[Value] = []
        # The input for each attribute that is state.
        self.state_names: dict[str, str] = {}
        self.has_started: Value | None = None

        placeholders = self.program.graph.find_nodes(op="placeholder")
        specs = list(zip(self.program.graph_signature.input_specs, placeholders, strict=True))
        arguments = [node for spec, node in specs if spec.kind is InputKind.USER_INPUT]
        self.arguments = dict(zip(names.of_inputs(original), arguments, strict=True))
        self.attributes = {
            spec.target: node for spec, node in specs if spec.kind is not InputKind.USER_INPUT
        }

    def run(self) -> Converted:
        specs = self.program.graph_signature.output_specs
        of_user = (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION)
        self.add_arguments()
        self.check_ranges()
        for text, slack in guards.slacks(self.original, self.program, self.sizes).items():
            self.check(text, slack)
        self.add_attributes({spec.target for spec in specs if spec.kind not in of_user})

        results = list(zip(specs, self.body.run(), strict=True))
        self.add_results([own for spec, own in results if spec.kind is OutputKind.USER_OUTPUT])
        for spec, result in results:
            if spec.kind is OutputKind.USER_INPUT_MUTATION:
                self.update_argument(spec.target, result)
            elif spec.kind is not OutputKind.USER_OUTPUT:
                new = self.next_value(self.attributes[spec.target], result)
                self.update_state(self.state_names[spec.target], new)
        if self.has_started is not None:
            self.update_state(self.state_names[_HAS_STARTED], self.g.operand(True, torch.bool))

        outputs = [(name, value.index) for name, value in self.outputs.items()]
        self.made.graph = self.g.graph.with_outputs(outputs, [own.index for own in self.checks])
        self.made.outputs = list(self.outputs)
        return self.made

    def add_arguments(self) -> None:
        examples = {name: node.meta.get("val") for name, node in self.arguments.items()}
        tensors = {name: x for name, x in examples.items() if isinstance(x, torch.Tensor)}
        axes = {
            f"{name}_{axis}": size
            for name, x in tensors.items()
            for axis, size in enumerate(x.shape)
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
        }
        declared = self.name_sizes(axes)

        given = pytree.tree_leaves(self.original.example_inputs or ())
        if len(given) == len(examples):
            named = zip(examples, given, strict=True)
            self.made.examples = {
                name: torch.as_tensor(x).detach().cpu()
                for name, x in named
                if isinstance(examples[name], torch.Tensor | torch.SymInt)
            }
        for name, example in examples.items():
            if isinstance(example, torch.Tensor):
                shape = [self.sizes.size(size) for size in example.shape]
                outer = [declared.get(f"{name}_{axis}", own) for axis, own in enumerate(shape)]
                value = self.g.input(name, Type(_dtype(name, example), tuple(outer)))
                self.body.give(self.arguments[name], value.reshape(*shape))
            elif isinstance(example, torch.SymInt):
                self.g.graph.label(name)
                self.body.give(self.arguments[name], self.g.input(name, Type(torch.int64, ())))

    def name_sizes(self, axes: dict[str, torch.SymInt]) -> dict[str, Size]:
        """Gives each of PyTorch's symbols a meaning, from the first axis that shows it.

        A symbol of opweld's must be a whole axis. So if `n` is seen only as `2 * n + 1`, that axis
        is the symbol, and `n` is a formula in it. Such axes are returned.
        """
        declared = {}
        for axis, size in sorted(axes.items(), key=lambda own: not own[1].node.expr.is_Symbol):
            expression = size.node.expr
            unknown = expression.free_symbols - self.sizes.known.keys()
            if not unknown:
                continue
            symbol = Size(self.new_symbol(axis, size))
            root = unknown.pop()
            offset, term = expression.as_coeff_Add()
            scale, rest = term.as_coeff_Mul()
            if rest != root or not scale.is_Integer or scale < 1:
                raise Error(
                    f"the size of `{axis}` is {expression}, from which a call cannot find {root};"
                    " give that axis a `Dim` of its own"
                )
            self.sizes.known[root] = (symbol - int(offset)) // int(scale)
            if scale > 1:
                declared[axis] = symbol
                rounded = self.sizes.size(size)
                self.check(f"{symbol} - {offset} is a multiple of {scale}", rounded - symbol)
        for axis, size in axes.items():
            found = declared.get(axis, self.sizes.size(size))
            if isinstance(found, Size) and (name := found.symbol()):
                self.made.aliases[axis] = name
        return declared

    def new_symbol(self, axis: str, size: torch.SymInt) -> str:
        """The name of its `Dim`, which a .pt2 file has lost, or else that of the axis."""
        name = names.unused(self.dim_name(size) or axis, self.made.hints)
        if size.node.hint is not None:
            self.made.hints[name] = size.node.hint
        return name

    def dim_name(self, size: torch.SymInt) -> str | None:
        shapes = size.node.shape_env
        for source in shapes.var_to_sources.get(size.node.expr, []):
            name: str = shapes.source_name_to_debug_name.get(source.name, "")
            if name.isidentifier():
                return name
        return None

    def check(self, text: str, slack: Dim) -> None:
        """Makes a call fail, with this text, if `slack` is negative."""
        if isinstance(slack, Size):
            self.g.graph.label(f"exported for {text}")
            self.checks.append(self.g.iota(slack))

    def check_ranges(self) -> None:
        """PyTorch has traced only what the model does within them."""
        for size in input_axes(self.program):
            limits = self.original.range_constraints.get(size.node.expr)
            own = self.sizes.size(size)
            if limits is None:
                continue
            if limits.lower > guards.TRACED_MINIMUM:
                self.check(f"{own} >= {limits.lower}", own - int(limits.lower))
            if isinstance(limits.upper, sympy.Integer):
                self.check(f"{own} <= {limits.upper}", int(limits.upper) - own)

    def add_attributes(self, updated: set[str]) -> None:
        tensors = self.program.state_dict | self.program.constants
        # Tied weights are one constant.
        constants: dict[tuple[Any, ...], Value] = {}
        for target, node in self.attributes.items():
            if target not in updated and not node.users:
                continue
            tensor = tensors.get(target)
            if not isinstance(tensor, torch.Tensor):
                raise UnsupportedError(f"an input such as `{node.name}`, which is no tensor")
            if tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
                raise Error(f"`{target}` has no values; load the weights, and then export")
            ty = Type(_dtype(target, tensor), tuple(tensor.shape))
            self.g.graph.label(target)
            if target in updated:
                self.body.give(node, self.initialised(target, ty, tensor.detach().cpu()))
                continue
            place = (tensor.device, tensor.data_ptr(), tensor.stride(), ty)
            if place not in constants:
                constants[place] = self.g.constant(tensor.detach().cpu())
            self.body.give(node, constants[place])

    def initialised(self, target: str, ty: Type, initial: torch.Tensor) -> Value:
        """A session's state starts as zeros, so its first call has to put in any other values."""
        state = self.state_input(target, ty)
        # By its bits, since -0.0 equals 0.
        if not initial.contiguous().view(-1).view(torch.uint8).any():
            return state
        if self.has_started is None:
            self.has_started = self.state_input(_HAS_STARTED, Type(torch.bool, ()))
        return self.has_started.select(state, self.g.constant(initial))

    def state_input(self, target: str, ty: Type) -> Value:
        name = names.unused(target.removeprefix("."), self.g.graph.input_names())
        self.state_names[target] = name
        self.made.empty_state[name] = torch.zeros((), dtype=ty.dtype).expand(ty.shape)
        return self.g.input(name, ty)

    def add_results(self, results: list[Any]) -> None:
        for name, result in zip(names.of_outputs(self.original), results, strict=True):
            example = result.meta.get("val") if isinstance(result, fx.Node) else result
            if example is not None and not isinstance(example, str):
                self.outputs[name] = self.body.tensor(result)

    def update_argument(self, placeholder: str, result: Any) -> None:
        for name, node in self.arguments.items():
            if node.name == placeholder:
                self.add_update(name, self.next_value(node, result))

    def update_state(self, name: str, value: Value) -> None:
        self.made.state[name] = self.add_update(name, value)

    def next_value(self, placeholder: fx.Node, result: Any) -> Value:
        """As `copy_` would leave it."""
        old = self.body.tensor(placeholder)
        return self.body.tensor(result).to(old.dtype).broadcast(old.shape)

    def add_update(self, name: str, value: Value) -> str:
        output = names.unused(f"new_{name}", self.outputs)
        self.outputs[output] = value
        return output


def _dtype(name: str, tensor: torch.Tensor) -> torch.dtype:
    if tensor.dtype not in DTYPES or tensor.layout != torch.strided:
        raise UnsupportedError(f"{tensor.dtype} with {tensor.layout}, which `{name}` is")
    return tensor.dtype
