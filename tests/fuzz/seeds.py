"""Writes a first corpus for each fuzz target, from the goldens and the onnx package's tests."""

import struct
import subprocess
import sys
import warnings
from pathlib import Path

from onnx.backend.test.case.node import collect_testcases

ROOT = Path(__file__).resolve().parents[2]
LONGEST = 4096


def main(opweld: str, corpus: Path) -> None:
    def keep(target: str, name: str, seed: bytes) -> None:
        if 0 < len(seed) <= LONGEST:
            (corpus / target).mkdir(parents=True, exist_ok=True)
            (corpus / target / name).write_bytes(seed)

    def compiled(graph: Path, *options: str) -> bytes:
        command = [opweld, "compile", str(graph), *options]
        return subprocess.run(command, capture_output=True, check=False).stdout

    for graph in [*ROOT.glob("examples/*.ow"), *ROOT.glob("tests/golden/*.ow")]:
        keep("text", graph.name, graph.read_bytes())
        keep("text", f"{graph.stem}.json", b"".join(compiled(graph, "--emit=json").split()))
        artifact = compiled(graph, "--backend=cranelift", "--out=/dev/stdout")
        if artifact:
            (length,) = struct.unpack_from("<Q", artifact, 16)
            keep("artifact", graph.stem, artifact[32 : 32 + length])

    # Some cases overflow on purpose as they compute what they expect.
    warnings.simplefilter("ignore")
    for case in collect_testcases(None):
        keep("onnx", case.name, case.model.SerializeToString())


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
