"""Each operation of LLVM's IR, on each type, as its NVPTX back end lowers it."""

import itertools
import os
import re
import subprocess
from fractions import Fraction
from functools import reduce
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from samples import COUNT, assert_same, operands, rounded, unsigned

LLC = Path(os.environ.get("LLVM_SYS_221_PREFIX", "/usr/lib/llvm-22")) / "bin/llc"
INTEGERS = {"i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64}
FLOATS = {
    "half": np.float16,
    "bfloat": ml_dtypes.bfloat16,
    "float": np.float32,
    "double": np.float64,
}
TYPES = INTEGERS | FLOATS
# Scalars, and vectors, for which the later GPUs have packed instructions and wider accesses.
SHAPES = [(80, 1), (90, 2), (100, 4)]


def width(values):
    return 8 * values.itemsize


def on_ints(function):
    """Of Python's integers, and first the number of bits."""

    def wrapped(*columns):
        results = [
            function(width(columns[0]), *map(int, row)) for row in zip(*columns, strict=True)
        ]
        return np.array([result % (1 << 64) for result in results], np.uint64)

    return wrapped


def fused(*columns):
    def one(a, b, c):
        if not np.isfinite([a, b]).all():
            return a * b + c
        if not np.isfinite(c):
            return c
        exact = Fraction(a) * Fraction(b) + Fraction(c)
        return rounded(exact, columns[0].dtype) if exact else a * b + c

    return [one(*map(float, row)) for row in zip(*columns, strict=True)]


def extreme(pick, sign):
    """With -0 below +0."""
    return lambda a, b: np.where(a == b, np.where(np.signbit(a) == sign, a, b), pick(a, b))


def quotient(a, b):
    return int(Fraction(a, b))


# `T` is the type, `C` its condition, and `S(n)` a constant of it. A divisor is made positive.
DIVISOR = "%u = lshr T %b, S(1); %d = or T %u, S(1)"
SHIFT = "%n = and T %b, S(TOP)"
INTEGER_CASES = {
    "%r = add T %a, %b": np.add,
    "%r = sub T %a, %b": np.subtract,
    "%m = mul T %a, %b; %r = add T %m, %c": lambda a, b, c: a * b + c,
    "%x = xor T %a, S(-1); %y = and T %x, %b; %r = or T %y, %c": lambda a, b, c: ~a & b | c,
    f"{DIVISOR}; %r = udiv T %a, %d": lambda a, b: unsigned(a) // (unsigned(b) >> 1 | 1),
    f"{DIVISOR}; %r = srem T %a, %d": lambda a, b: np.fmod(a, (unsigned(b) >> 1 | 1).view(a.dtype)),
    f"{DIVISOR}; %r = sdiv T %a, %d": on_ints(lambda n, a, b: quotient(a, b % 2**n >> 1 | 1)),
    "%r = sdiv T %a, S(-7)": on_ints(lambda n, a: quotient(a, -7)),
    "%r = urem T %a, S(11)": lambda a: unsigned(a) % 11,
    f"{SHIFT}; %r = shl T %a, %n": lambda a, b: a << (b % width(a)),
    f"{SHIFT}; %r = ashr T %a, %n": lambda a, b: a >> (b % width(a)),
    f"{SHIFT}; %r = lshr T %a, %n": lambda a, b: unsigned(a) >> (unsigned(b) % width(a)),
    "%s = lshr T %a, S(3); %r = and T %s, S(7)": lambda a: a >> 3 & 7,
    "%s = shl T %a, S(2); %r = ashr T %s, S(5)": lambda a: a << 2 >> 5,
    "%r = call T @llvm.smin(T %a, T %b)": np.minimum,
    "%r = call T @llvm.umax(T %a, T %b)": lambda a, b: np.maximum(unsigned(a), unsigned(b)),
    "%r = call T @llvm.abs(T %a, i1 false)": np.abs,
    "%r = call T @llvm.ctpop(T %a)": lambda a: np.bitwise_count(unsigned(a)),
    "%r = call T @llvm.ctlz(T %a, i1 false)": on_ints(lambda n, a: n - (a % 2**n).bit_length()),
    "%r = call T @llvm.bitreverse(T %a)": on_ints(lambda n, a: int(f"{a % 2**n:0{n}b}"[::-1], 2)),
    "%r = call T @llvm.fshl(T %a, T %b, T %c)": on_ints(
        lambda n, a, b, c: (a << n | b % 2**n) << c % n >> n
    ),
    "%r = call T @llvm.fshr(T %a, T %b, T %c)": on_ints(
        lambda n, a, b, c: (a << n | b % 2**n) >> c % n
    ),
    "%p = icmp slt T %a, %b; %r = select C %p, T %c, T %a": lambda a, b, c: np.where(a < b, c, a),
    "%p = icmp uge T %a, %b; %q = icmp ne T %b, %c; %x = xor C %p, %q; %r = sext C %x to T": (
        lambda a, b, c: -((unsigned(a) >= unsigned(b)) ^ (b != c)).astype(a.dtype)
    ),
}
FLOAT_CASES = {
    "%r = fadd T %a, %b": np.add,
    "%r = fsub T %a, %b": np.subtract,
    "%r = fmul T %a, %b": np.multiply,
    "%r = fdiv T %a, %b": np.divide,
    "%r = fneg T %a": np.negative,
    "%r = call T @llvm.fma(T %a, T %b, T %c)": fused,
    "%r = call T @llvm.sqrt(T %a)": np.sqrt,
    "%r = call T @llvm.fabs(T %a)": np.abs,
    "%r = call T @llvm.copysign(T %a, T %b)": np.copysign,
    "%r = call T @llvm.floor(T %a)": np.floor,
    "%r = call T @llvm.ceil(T %a)": np.ceil,
    "%r = call T @llvm.trunc(T %a)": np.trunc,
    "%r = call T @llvm.roundeven(T %a)": np.rint,
    "%r = call T @llvm.minnum(T %a, T %b)": extreme(np.fmin, True),
    "%r = call T @llvm.maximum(T %a, T %b)": extreme(np.maximum, False),
    "%m = call T @llvm.maxnum(T %a, T %b); %r = call T @llvm.maxnum(T %m, T %c)": (
        lambda a, b, c: reduce(extreme(np.fmax, False), (a, b, c))
    ),
}
RELATIONS = {
    "oeq": np.equal,
    "olt": np.less,
    "oge": np.greater_equal,
    "one": lambda a, b: (a < b) | (a > b),
    "une": np.not_equal,
    "ugt": lambda a, b: ~(a <= b),
    "ule": lambda a, b: ~(a > b),
    "uno": lambda a, b: np.isnan(a) | np.isnan(b),
}


def check(driver, shape, body, source, result, inputs, expected):
    capability, lanes = shape

    def vector(name):
        return name if lanes == 1 else f"<{lanes} x {name}>"

    names = "abc"[: len(inputs)]
    lines = [
        "%thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()",
        "%block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()",
        "%first = mul i32 %block, 128",
        "%at = add i32 %first, %thread",
        *(
            f"%{x}.at = getelementptr T, ptr %{x}.in, i32 %at; %{x} = load T, ptr %{x}.at"
            for x in names
        ),
        body,
        "%r.at = getelementptr R, ptr %out, i32 %at; store R %r, ptr %r.at; ret void",
    ]
    text = "\n".join(lines).replace("; ", "\n").replace("TOP", str(width(inputs[0]) - 1))
    text = re.sub(r"S\((.+?)\)", r"\1" if lanes == 1 else rf"splat ({source} \1)", text)
    for letter, name in {"T": source, "R": result, "C": "i1"}.items():
        text = text.replace(letter, vector(name))
    parameters = ", ".join(["ptr %out", *(f"ptr %{x}.in" for x in names)])
    module = f"define ptx_kernel void @kernel({parameters}) {{\n{text}\n}}"
    command = [LLC, "-mtriple=nvptx64-nvidia-cuda", f"-mcpu=sm_{capability}", "-mattr=+ptx88"]
    ptx = subprocess.check_output(command, input=module, text=True)
    output = np.empty(COUNT, TYPES[result])
    driver.run(capability, ptx, "kernel", output, inputs, [COUNT // lanes // 128], 128)
    assert_same(output, expected, inputs)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("name", "body"),
    [(name, body) for name in INTEGERS for body in INTEGER_CASES]
    + [(name, body) for name in FLOATS for body in FLOAT_CASES],
)
def test_arithmetic(driver, random, shape, name, body):
    inputs = operands(random, [TYPES[name]] * sum(f"%{x}" in body for x in "abc"))
    expected = (INTEGER_CASES | FLOAT_CASES)[body](*inputs)
    check(driver, shape, body, name, name, inputs, expected)


@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.parametrize("relation", RELATIONS)
def test_comparison(driver, random, shape, name, relation):
    inputs = operands(random, [TYPES[name]] * 2)
    body = f"%p = fcmp {relation} T %a, %b; %r = zext C %p to R"
    check(driver, shape, body, name, "i8", inputs, RELATIONS[relation](*inputs))


def conversions():
    for source, result in itertools.permutations(TYPES, 2):
        growth = np.dtype(TYPES[result]).itemsize - np.dtype(TYPES[source]).itemsize
        ops = {
            (True, True): ["sext", "zext"] if growth > 0 else ["trunc"],
            (True, False): ["sitofp", "uitofp"],
            (False, True): ["fptosi", "fptoui"],
            (False, False): ["fpext"] if growth > 0 else ["fptrunc"] * (growth < 0),
        }
        for op in ops[source in INTEGERS, result in INTEGERS]:
            yield source, op, result


@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
@pytest.mark.parametrize(("source", "op", "result"), list(conversions()))
def test_conversion(driver, random, shape, source, op, result):
    dtype = TYPES[result]
    (values,) = operands(random, [TYPES[source]])
    if op.startswith("fpto"):
        # LLVM leaves the rest undefined.
        limits = np.iinfo(dtype if op == "fptosi" else f"u{np.dtype(dtype).itemsize}")
        values[~((values.astype(float) > limits.min - 1) & (values.astype(float) < limits.max))] = 0
    numbers = (unsigned(values) if op in ("zext", "uitofp") else values).astype(object)
    if result in INTEGERS:
        expected = np.array([int(number) % (1 << 64) for number in numbers], np.uint64)
    else:
        expected = [
            rounded(Fraction(x), dtype) if x and np.isfinite(float(x)) else x for x in numbers
        ]
    check(driver, shape, f"%r = {op} T %a to R", source, result, [values], expected)
