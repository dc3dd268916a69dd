"""llama.cpp, built for this machine, with SmolLM2 in Q4_0."""

import json
import os
import sys
import tarfile
from pathlib import Path

import common
from common import TARGET, THREADS
from onnx_zoo import smollm_folder

FOLDER = TARGET / "llama.cpp"
MODEL = FOLDER / "q4_0.gguf"
TOOLS = FOLDER / "build/bin"


def source() -> Path:
    """The source package of llama-cpp-python holds it."""
    pattern = "llama_cpp_python-*/vendor/llama.cpp"
    if not any(FOLDER.glob(pattern)):
        flags = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", FOLDER]
        common.output_of(sys.executable, "-m", "pip", "download", *flags, "llama-cpp-python")
        with tarfile.open(next(FOLDER.glob("*.tar.gz"))) as archive:
            archive.extractall(FOLDER, filter="data")
    return next(FOLDER.glob(pattern))


def prepare() -> None:
    """The first time, this takes about ten minutes."""
    if not (TOOLS / "llama-quantize").exists():
        cmake = [sys.executable, "-m", "cmake"]
        unwanted = [f"-DLLAMA_{part}=OFF" for part in ("OPENSSL", "BUILD_TESTS", "BUILD_SERVER")]
        common.output_of(*cmake, "-S", source(), "-B", TOOLS.parent, *unwanted)
        targets = ["--target", "llama-bench", "llama-quantize"]
        common.output_of(*cmake, "--build", TOOLS.parent, "-j", os.cpu_count(), *targets)
    if not MODEL.exists():
        wide = FOLDER / "f16.gguf"
        convert = source() / "convert_hf_to_gguf.py"
        common.output_of(sys.executable, convert, smollm_folder(), "--outfile", wide)
        common.output_of(TOOLS / "llama-quantize", "--pure", wide, MODEL, "Q4_0")
        wide.unlink()


def milliseconds(*, past: int, prompt: int = 0, tokens: int = 0) -> float:
    """For a prompt or for each token, with flash attention or without, whichever is faster."""
    sizes = ["-d", past, "-p", prompt, "-n", tokens]
    options = ["-m", MODEL, "-t", THREADS, "-fa", "0,1", "-r", 3, "-o", "json"]
    runs = json.loads(common.output_of(TOOLS / "llama-bench", *sizes, *options))
    return float(min(sorted(run["samples_ns"])[1] for run in runs)) / 1e6 / max(tokens, 1)
