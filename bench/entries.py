"""The files that contenders read for a workload: an ONNX model, inputs and expected outputs.

As a script, `entries.py WORKLOAD FOLDER` exports one PyTorch workload.
"""

import hashlib
import shutil
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import common

# These run the published ONNX file as it is, so PyTorch has no part in them.
PUBLISHED = {"xenova-minilm-1x16": (1, 16), "xenova-minilm-8x128": (8, 128)}


@dataclass(frozen=True)
class Entry:
    name: str
    model: Path
    folder: Path

    @property
    def inputs(self) -> Path:
        return self.folder / "inputs.npz"

    @property
    def expected(self) -> Path:
        """The outputs, in the model's order."""
        return self.folder / "expected.npz"


def prepare(name: str, cache: Path, minilm: Path | None) -> Entry:
    if name in PUBLISHED:
        return published(Entry(name, common.published_minilm(minilm), cache / name))

    # An export holds as long as the code that made it does.
    sources = [Path(__file__), Path(__file__).with_name("workloads.py")]
    recipe = "".join(source.read_text() for source in sources) + version("torch")
    stamp = hashlib.sha256(recipe.encode()).hexdigest()
    folder = cache / name
    if not (folder / stamp).exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        common.output_of(sys.executable, __file__, name, folder)
        (folder / stamp).touch()
    return Entry(name, folder / "model.onnx", folder)


def published(entry: Entry) -> Entry:
    """ONNX Runtime gives the expected outputs."""
    import onnxruntime

    inputs = common.minilm_inputs(*PUBLISHED[entry.name], padded=False)
    session = onnxruntime.InferenceSession(entry.model, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    entry.folder.mkdir(parents=True, exist_ok=True)
    common.save_arrays(entry.inputs, inputs)
    common.save_arrays(entry.expected, dict(zip(names, session.run(None, inputs), strict=True)))
    return entry


def export(entry: Entry) -> None:
    """Eager PyTorch gives the expected outputs."""
    import torch

    import workloads

    case = workloads.build(entry.name)
    arguments = tuple(case.inputs.values())
    results = case.module(*arguments)
    results = results if isinstance(results, tuple) else (results,)
    outputs = {f"output_{number}": result.numpy() for number, result in enumerate(results)}
    torch.onnx.export(
        case.module, arguments, entry.model, input_names=[*case.inputs], output_names=[*outputs]
    )
    common.save_arrays(entry.inputs, {name: value.numpy() for name, value in case.inputs.items()})
    common.save_arrays(entry.expected, outputs)


if __name__ == "__main__":
    export(Entry(sys.argv[1], Path(sys.argv[2], "model.onnx"), Path(sys.argv[2])))
