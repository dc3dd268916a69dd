"""Ctrl-C, and running out of memory. Each runs in a process of its own."""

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
    f"x{n + 1} = softmax(pad(x{n}, before=[0], after=[1]), axis=0)" for n in range(30000)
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


WEIGHTS = {
    "packed": ("x: f32[n, 4096], w: f32[4096, 4096]", "matmul(x, w)", "fp32"),
    "rounded": ("x: f32[n, 4096], w: f32[4096, 4096]", "matmul(x, w)", "bf32"),
    "quantised": ("x: f32[n, 4096], w: f32[4096, 4096]", "matmul(x, w)", "mxfp8"),
    "folded": ("x: f32[4096], w: f32[4096, 4096]", "add(x, exp(transpose(w, perm=[1, 0])))", "fp32"),
    "filters": ("x: f32[1, 1024, 56, 56], w: f32[1024, 1024, 3, 3]", "conv(x, w)", "fp32"),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_running_out_of_memory_while_compiling_is_an_error(name):
    inputs, op, policy = WEIGHTS[name]
    script = f"""
import resource, numpy as np, opweld
text = "graph f({inputs}) -> (y) {{ y = {op} }}"
w = np.random.default_rng(0).standard_normal({inputs.partition("w: f32")[2]}, "f4")
opweld.compile(text, precision="{policy}")
for room in range(24 << 20, 2 << 30, 24 << 20):
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + room, resource.RLIM_INFINITY))
    try:
        opweld.compile(text, weights={{"w": w}}, precision="{policy}")
    except opweld.Error as error:
        print(error)
    else:
        break
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "cannot allocate" in ran.stdout
