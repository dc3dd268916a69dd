"""Ctrl-C, and running out of memory. Each runs in a process of its own."""

import os
import signal
import subprocess
import sys

import pytest

PRODUCTS = """
steps = " ".join(f"x{n + 1} = tanh(matmul(x{n}, x{n}))" for n in range(2000))
text = f"graph f(x0: f32[n, n]) -> (x2000) {{ {steps} }}"
"""
# Each would run for ten minutes or more if it were not stopped.
LONG_WORK = {
    "call": PRODUCTS
    + "module = opweld.compile(text); work = lambda: module(np.zeros((4096, 4096), 'f4'))",
    "interpreter": """
module = opweld.compile("graph f(x: f32[n, n]) -> (y) { y = matmul(x, x) }", backend="interp")
work = lambda: module(np.zeros((12000, 12000), "f4"))
""",
    "compile": """
steps = " ".join(
    f"x{n + 1} = softmax(pad(x{n}, pads=[[0, 1]]), axis=0)" for n in range(30000)
)
work = lambda: opweld.compile(f"graph f(x0: f32[8]) -> (x30000) {{ {steps} }}", no_cache=True)
""",
}


@pytest.mark.parametrize("name", LONG_WORK)
def test_ctrl_c_stops_long_work(name):
    script = f"""
import os, signal, threading, numpy as np, opweld
signal.signal(signal.SIGINT, signal.default_int_handler)
{LONG_WORK[name]}
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    work()
except KeyboardInterrupt:
    print(opweld.compile("graph f(x: f32[]) -> (y) {{ y = neg(x) }}")(np.float32(2)))
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert ran.stdout == b"-2.0\n", ran.stderr


def test_ctrl_c_ends_the_command(tmp_path):
    names = {}
    exec(PRODUCTS, names)
    (tmp_path / "f.ow").write_text(names["text"])
    command = [sys.executable, "-m", "opweld", "bench", tmp_path / "f.ow", "--dim", "n=4096"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(2)
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == -signal.SIGINT


SQUARE = [8192, 8192]
WEIGHTS = {
    "packed": (SQUARE, "[n, 8192]", "matmul(x, w)", "fp32"),
    "rounded": (SQUARE, "[n, 8192]", "matmul(x, w)", "bf32"),
    "quantised": (SQUARE, "[n, 8192]", "matmul(x, w)", "mxfp8"),
    "filters": ([1536, 1536, 3, 3], "[1, 1536, 56, 56]", "conv(x, w)", "fp32"),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_running_out_of_memory_while_compiling_is_an_error(name):
    """There is room for the module's own copy of the weights, but for no other large tensor."""
    shape, x, op, policy = WEIGHTS[name]
    script = f"""
import resource, numpy as np, opweld
text = "graph f(x: f32{x}, w: f32{shape}) -> (y) {{ y = {op} }}"
w = np.random.default_rng(0).random({shape}, "f4")
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + w.nbytes + (60 << 20), resource.RLIM_INFINITY))
try:
    opweld.compile(text, weights={{"w": w}}, precision="{policy}", threads=1)
except opweld.Error as error:
    print(error)
"""
    # Each thread's arena would take 64 MB of addresses.
    env = os.environ | {"MALLOC_ARENA_MAX": "1"}
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    assert ran.returncode == 0, ran.stderr
    assert "cannot allocate" in ran.stdout
