"""Writes the values of the goldens in this folder, or of those named, from their references."""

import json
import re
import sys
import zlib
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

import gradients  # noqa: F401 (it fills RECIPES)
import quantization  # noqa: F401 (it fills RECIPES)
import references  # noqa: F401 (it fills RECIPES)
from recipe import FOLDER, RECIPES, Recipe, Sizes

DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "f8e4m3": torch.float8_e4m3fn,
    "f8e5m2": torch.float8_e5m2,
}
# Those of the half floats lie below the error of one rounding, so that a cast that is dropped or
# moved fails, and above that of a few elements whose rounding flips.
TOLERANCES = {torch.float16: 1e-4, torch.bfloat16: 8e-4, torch.float32: 1e-5, torch.float64: 1e-12}


class Graph:
    """As much of an .ow file as it takes to call its reference."""

    def __init__(self, path: Path) -> None:
        text = re.sub("#.*", "", path.read_text()).partition("graph ")[2]
        inputs, outputs = text.partition("{")[0].split("->")
        ports = re.findall(r"(\w+): (\w+)\[(.*?)\]", inputs)
        self.inputs = {name: (DTYPES[dtype], axes.split(", ")) for name, dtype, axes in ports}
        self.outputs: list[str] = re.findall(r"\w+", outputs)
        self.is_f32_throughout = not re.search(r"\b(f16|bf16|f64)\b", text)


def shape_of(axes: list[str], sizes: Sizes) -> list[int]:
    lengths = (
        int(axis) if axis.isdigit() else sizes[axis.replace("...", "leading")]
        for axis in axes
        if axis
    )
    return [n for length in lengths for n in (length if isinstance(length, tuple) else [length])]


def draw(key: str, dtype: torch.dtype, shape: list[int]) -> Tensor:
    """Values that depend only on `key`, so that changing one golden leaves the others alone."""
    generator = np.random.default_rng(zlib.crc32(key.encode()))
    if dtype.is_floating_point:
        return torch.tensor(generator.standard_normal(shape))
    low, high = (0, 2) if dtype == torch.bool else (-100, 101)
    return torch.tensor(generator.integers(low, high, shape))


def call(
    graph: Graph, recipe: Recipe, inputs: dict[str, Tensor], case: str
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The inputs that differentiation adds, and all the outputs.

    An f32 graph is computed in f64, so that the reference's own error does not count.
    """

    def recast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        is_wide = tensor.is_floating_point() and tensor.element_size() > 1
        return tensor.to(dtype) if graph.is_f32_throughout and is_wide else tensor

    inputs = {name: recast(x, torch.float64).clone() for name, x in inputs.items()}
    variables = [inputs[name].requires_grad_() for name in recipe.wrt]
    results = recipe.reference(**inputs)
    results = results if isinstance(results, tuple) else (results,)
    outputs = {
        name: recast(y, torch.float32) for name, y in zip(graph.outputs, results, strict=True)
    }
    if not variables:
        return {}, outputs

    floats = {f"grad_{name}": y for name, y in outputs.items() if y.is_floating_point()}
    seeds = {
        name: draw(f"{case}/{name}", y.dtype, y.shape).to(y.dtype) for name, y in floats.items()
    }
    for name, y in floats.items():
        if y.requires_grad:
            y.backward(seeds[name], retain_graph=True)
    for name, x in zip(recipe.wrt, variables, strict=True):
        outputs[f"grad_{name}"] = recast(x.grad, torch.float32)
    return seeds, {name: y.detach() for name, y in outputs.items()}


def write(name: str, recipe: Recipe) -> None:
    graph = Graph(recipe.folder / f"{name}.ow")
    tensors: dict[str, Tensor] = {}
    tolerances: dict[str, float] = {}
    for number, sizes in enumerate(recipe.cases):
        inputs = {}
        for port, (dtype, axes) in graph.inputs.items():
            key = f"weights/{port}" if port in recipe.weights else f"{number}/inputs/{port}"
            values = draw(f"{name}/{key}", dtype, shape_of(axes, sizes))
            shaping = recipe.shapings.get(port)
            inputs[port] = tensors[key] = (shaping(values) if shaping else values).to(dtype)
        seeds, outputs = call(graph, recipe, inputs, f"{name}/{number}")
        tensors |= {f"{number}/inputs/{port}": seed for port, seed in seeds.items()}
        for port, tensor in outputs.items():
            key = f"{number}/outputs/{port}"
            tensors[key] = tensor
            if tensor.is_floating_point():
                usual = 0.0 if recipe.exact else TOLERANCES[tensor.dtype]
                tolerances[key] = recipe.tolerance or usual

    origin = f"PyTorch {torch.__version__.partition('+')[0]} and NumPy {np.__version__}"
    origin += "".join(f", {package} {version(package)}" for package in recipe.packages)
    header = {"version": 1, "origin": origin, "tolerances": tolerances}
    if recipe.wrt:
        header["wrt"] = recipe.wrt
    dense = {key: x.clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}
    path = recipe.folder / f"{name}.golden.safetensors"
    save_file(dense, path, {"opweld.golden": json.dumps(header)})


def main() -> None:
    graphs = {path.stem for path in FOLDER.glob("*.ow")}
    graphs |= {name for name, recipe in RECIPES.items() if recipe.folder != FOLDER}
    if unpaired := (graphs ^ RECIPES.keys()) | (set(sys.argv[1:]) - graphs):
        sys.exit(f"expected both a graph and a reference for {', '.join(sorted(unpaired))}")
    for name in sys.argv[1:] or RECIPES:
        write(name, RECIPES[name])


if __name__ == "__main__":
    main()
