"""Runs PyTorch's own OpInfo samples through `torch.compile(backend="opweld")`, with no fallback.

It fails if any result is wrong, or if fewer than 95% of the samples compile.
"""

import argparse
import collections
import fnmatch
import sys
import warnings
from pathlib import Path

import opweld
import torch
from opweld.torch.builder import DTYPES
from opweld.torch.decompositions import decompositions
from opweld.torch.ops import LOWERINGS
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

# The OpInfos that reach the Core ATen ops which opweld has.
NAMES = Path(__file__).with_name("opinfo.txt").read_text().split()
OPTIONS = {"fallback": False}
# The relative L2 error that a float result may have.
LIMITS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def core_ops():
    """Core ATen's ops, and whether each has a lowering or a decomposition."""
    known = LOWERINGS.keys() | decompositions().keys()
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = name.partition("::")
        packet, _, overload = name.partition(".")
        if namespace == "aten":
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if torch.Tag.core in op.tags:
                yield op, op in known


def is_right(found, expected, exact):
    """Close to eager's result, or about as close as that is to the one in float64."""
    if not isinstance(expected, torch.Tensor):
        return found == expected
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return False
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    if expected.dtype.itemsize == 1:
        return torch.allclose(found.float(), expected.float(), 0, 0, equal_nan=True)
    rtol, atol = torch.testing._comparison.default_tolerances(expected)
    if torch.allclose(found, expected, rtol, atol, equal_nan=True):
        return True
    exact = exact().double()
    finite = exact.to(expected.dtype).isfinite()
    if not torch.allclose(found[~finite], exact[~finite].to(found.dtype), equal_nan=True):
        return False
    ours, eager = ((x.double() - exact)[finite].norm() for x in (found, expected))
    return bool(ours <= max(LIMITS[expected.dtype] * exact[finite].norm(), 2 * eager))


def evaluate(function, tensors, backward):
    tensors = [x.detach().clone() for x in tensors]
    variables = [x.requires_grad_() for x in tensors if backward and x.is_floating_point()]
    results = pytree.tree_leaves(function(*tensors))
    outputs = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
    if outputs:
        seeds = [torch.arange(y.numel()).sin().view(y.shape).to(y.dtype) for y in outputs]
        results += torch.autograd.grad(outputs, variables, seeds, materialize_grads=True)
    return [*results, *tensors]


def outcome(info, sample, backward, dynamic):
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def call(*tensors):
        filled = dict(zip(places, tensors, strict=True))
        first, args, keywords = pytree.tree_unflatten(
            [filled.get(i, leaf) for i, leaf in enumerate(leaves)], structure
        )
        return info.op(first, *args, **keywords)

    try:
        expected = evaluate(call, tensors, backward)
    except Exception:
        return "refused by eager", ""

    # Dynamo need not trace the plumbing above. AOTAutograd still traces the op.
    torch._dynamo.reset()
    opaque = torch.compiler.allow_in_graph(call)

    def through(**how):
        function = torch.compile(lambda *x: opaque(*x), fullgraph=True, dynamic=dynamic, **how)
        return evaluate(function, tensors, backward)

    try:
        found = through(backend="opweld", options=OPTIONS)
    except Exception as error:
        return "not compiled", repr(getattr(error, "inner_exception", error))[:300]

    def exact(position):
        wide = [x.double() if x.is_floating_point() else x for x in tensors]
        return lambda: evaluate(call, wide, backward)[position]

    for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if not is_right(ours, theirs, exact(position)):
            # Some ops are decomposed, not quite exactly, before any back end sees them.
            if is_right(ours, through(backend="aot_eager")[position], exact(position)):
                return "changed by tracing", f"result {position}"
            return "wrong", f"result {position}: {ours!r:.200} for {theirs!r:.200}".replace(
                "\n", ""
            )
    return "right", ""


def sweep(patterns, dtypes, most=None, backward=False, dynamic=False):
    counts = collections.Counter()
    for info in op_db:
        name = info.full_name
        if name not in NAMES or not any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            continue
        supported = info.supported_backward_dtypes if backward else info.supported_dtypes
        for turn, dtype in enumerate(dtype for dtype in dtypes if dtype in supported("cpu")):
            torch.manual_seed(0)
            # Dropout's random numbers are not PyTorch's.
            samples = [s for s in info.sample_inputs("cpu", dtype) if not s.kwargs.get("dropout_p")]
            step = -(-len(samples) // most) if most and samples else 1
            # Each dtype takes other samples.
            for number in range(turn % step, len(samples), step):
                verdict, detail = outcome(info, samples[number], backward, dynamic)
                counts[verdict] += 1
                if detail:
                    print(f"{verdict}: {name} {dtype} sample {number}: {detail}", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of OpInfos")
    parser.add_argument("--dtypes", nargs="+", help="such as float32 [default: all of opweld's]")
    parser.add_argument("--most", type=int, help="samples for each op and dtype [default: all]")
    parser.add_argument("--backward", action="store_true", help="check the gradients too")
    parser.add_argument("--dynamic", action="store_true", help="make the sizes symbolic")
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    covered = {op.overloadpacket for op, is_known in core_ops() if is_known}
    every = {op.overloadpacket for op, _ in core_ops()}
    print(f"{len(covered)} of Core ATen's {len(every)} ops are lowered or decomposed")
    dtypes = [getattr(torch, name) for name in args.dtypes] if args.dtypes else list(DTYPES)
    counts = sweep(args.patterns, dtypes, args.most, args.backward, args.dynamic)
    total = counts.total() - counts["refused by eager"]
    print(f"{dict(counts)}: {counts['right'] / max(total, 1):.1%} right")
    print(f"{opweld.stats()['compiles']} graphs were compiled")
    return counts["wrong"] > 0 or counts["right"] < 0.95 * total


if __name__ == "__main__":
    sys.exit(main())
