"""Shows that compile time and memory grow linearly: each kind of graph at two lengths."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

LAYER = """
function heads(x) -> (y) {
  y = transpose(reshape(x, shape=[batch, length, 4, 16]), perm=[0, 2, 1, 3])
}
function norm(x, gain) -> (y) {
  y = mul(div(x, sqrt(add(reduce_mean(mul(x, x), axes=[-1], keep=true), 1e-6))), gain)
}
function layer(x, gain, q, k, v, out, up, down) -> (y) {
  a = norm(x, gain)
  scores = matmul(heads(matmul(a, q)), transpose(heads(matmul(a, k)), perm=[0, 1, 3, 2]))
  mixed = matmul(softmax(mul(scores, 0.25)), heads(matmul(a, v)))
  h = add(x, matmul(reshape(transpose(mixed, perm=[0, 2, 1, 3]), shape=shape(x)), out))
  wide = matmul(norm(h, gain), up)
  y = add(h, matmul(mul(wide, sigmoid(wide)), down))
}
"""
WEIGHTS = {"gain": "64", **dict.fromkeys(["q", "k", "v", "out", "up", "down"], "64, 64")}


def weights(layers: int) -> dict[str, str]:
    return {f"{name}{i}": shape for i in range(layers) for name, shape in WEIGHTS.items()}


def transformer(layers: int) -> str:
    """With its norms, attention and SiLU in primitives, as an exported model has them."""
    inputs = "".join(f"{name}: f32[{shape}], " for name, shape in weights(layers).items())
    calls = (
        f"x{i + 1} = layer(x{i}, {', '.join(f'{name}{i}' for name in WEIGHTS)})"
        for i in range(layers)
    )
    header = f"graph f({inputs}x0: f32[batch, length, 64]) -> (x{layers}) {{"
    return "\n".join([LAYER, header, *calls, "}"])


def chain(ops: int) -> str:
    steps = ["add({}, 1)", "mul({}, 0.5)", "abs({})", "sub({}, x0)"]
    lines = (f"x{i + 1} = {steps[i % len(steps)].format(f'x{i}')}" for i in range(ops))
    return "\n".join([f"graph f(x0: f32[n]) -> (x{ops}) {{", *lines, "}"])


def measure(*command: str | Path) -> tuple[float, float]:
    """The processor's seconds, and the most megabytes held."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"opweld {command[1]} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("opweld", type=Path, help="the command")
    parser.add_argument("--layers", type=int, nargs="*", default=[200, 2000])
    parser.add_argument("--ops", type=int, nargs="*", default=[10_000, 100_000])
    args = parser.parse_args()

    print("| Graph | Length | Seconds | MB |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        graph, gradient, artifact = (Path(folder, name) for name in ["f.ow", "g.ow", "f.owa"])

        def row(title: str, length: int, *command: str | Path) -> None:
            seconds, megabytes = measure(args.opweld, *command)
            print(f"| {title} | {length:,} | {seconds:.1f} | {megabytes:.0f} |", flush=True)

        def compiled(title: str, length: int, source: Path, *options: str) -> None:
            row(title, length, "compile", source, "--no-cache", "-o", artifact, *options)

        for layers in args.layers:
            graph.write_text(transformer(layers))
            compiled("transformer", layers, graph)
            compiled("the same under bf32", layers, graph, "--precision", "bf32")
            wrt = [f"--wrt={name}" for name in weights(layers)]
            row("differentiating it", layers, "grad", graph, "-o", gradient, *wrt)
            compiled("its gradient", layers, gradient)
        for ops in args.ops:
            graph.write_text(chain(ops))
            compiled("elementwise chain", ops, graph)


if __name__ == "__main__":
    main()
