"""Runs PyTorch's own OpInfo samples through `torch.compile(backend="opweld")`, with no fallback.

It fails if any result is wrong, or if fewer than 95% of the samples compile.
"""

import argparse
import collections
import fnmatch
import sys
import warnings
from functools import partial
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
# The most samples in one graph, and the ops of which one sample is hundreds of nodes.
TOGETHER, ALONE = 24, {"grid_sampler_2d"}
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


class Case:
    """A sample, as a function of its tensors."""

    def __init__(self, info, sample, name):
        self.op, self.name = info.op, name
        arguments = sample.input, sample.args, sample.kwargs
        self.leaves, self.structure = pytree.tree_flatten(arguments)
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def __call__(self, tensors):
        """It takes what it needs from an iterator."""
        leaves = [next(tensors) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        first, args, keywords = pytree.tree_unflatten(leaves, self.structure)
        return pytree.tree_leaves(self.op(first, *args, **keywords))


def evaluate(cases, backward, *, wide=False, **how):
    """Each case's results, gradients and arguments afterwards: eager's, unless `how` says."""

    def own(x):
        x = x.detach().to(torch.float64 if wide and x.is_floating_point() else x.dtype, copy=True)
        return x.requires_grad_(backward and x.is_floating_point())

    def call(*tensors):
        tensors = iter(tensors)
        return [case(tensors) for case in cases]

    function, groups = call, [[own(x) for x in case.tensors] for case in cases]
    if how:
        # Dynamo need not trace the plumbing above. AOTAutograd still traces the ops.
        torch._dynamo.reset()
        opaque = torch.compiler.allow_in_graph(call)
        function = torch.compile(lambda *x: opaque(*x), fullgraph=True, **how)
    found = function(*pytree.tree_leaves(groups))
    for results, tensors in zip(found, groups, strict=True):
        outputs = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
        if outputs:
            seeds = [torch.arange(y.numel()).sin().view(y.shape).to(y.dtype) for y in outputs]
            variables = [x for x in tensors if x.requires_grad]
            results += torch.autograd.grad(outputs, variables, seeds, materialize_grads=True)
        results += tensors
    return found


def outcomes(cases, backward, dynamic):
    """The cases share a graph, since tracing one costs several times what a sample does."""
    expected = None
    try:
        expected = evaluate(cases, backward)
        found = evaluate(cases, backward, backend="opweld", options=OPTIONS, dynamic=dynamic)
    except Exception as error:
        if len(cases) > 1:
            return [outcome for case in cases for outcome in outcomes([case], backward, dynamic)]
        if expected is None:
            return [("refused by eager", "")]
        return [("not compiled", repr(getattr(error, "inner_exception", error))[:300])]
    return [judge(backward, *each) for each in zip(cases, found, expected, strict=True)]


def judge(backward, case, found, expected):
    def exact(position):
        return evaluate([case], backward, wide=True)[0][position]

    for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if not is_right(ours, theirs, partial(exact, position)):
            return "wrong", f"result {position}: {ours!r:.200} for {theirs!r:.200}"
    return "right", ""


def sweep(patterns, dtypes, most=None, backward=False, dynamic=False):
    counts = collections.Counter()
    for info in op_db:
        name = info.full_name
        if name not in NAMES or not any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            continue
        # Symbolic sizes would tie samples together, and a backward graph runs for all at once.
        together = 1 if backward or dynamic or name in ALONE else TOGETHER
        supported = info.supported_backward_dtypes if backward else info.supported_dtypes
        for turn, dtype in enumerate(dtype for dtype in dtypes if dtype in supported("cpu")):
            torch.manual_seed(0)
            # Dropout's random numbers are not PyTorch's.
            samples = [s for s in info.sample_inputs("cpu", dtype) if not s.kwargs.get("dropout_p")]
            step = -(-len(samples) // most) if most and samples else 1
            # Each dtype takes other samples.
            numbers = range(turn % step, len(samples), step)
            cases = [Case(info, samples[i], f"{name} {dtype} sample {i}") for i in numbers]
            for batch in (cases[i : i + together] for i in range(0, len(cases), together)):
                found = outcomes(batch, backward, dynamic)
                for case, (verdict, detail) in zip(batch, found, strict=True):
                    counts[verdict] += 1
                    if detail:
                        print(f"{verdict}: {case.name}:", *detail.split(), flush=True)
        if not most:
            print(f"{dict(counts)} up to {name}", file=sys.stderr, flush=True)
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
