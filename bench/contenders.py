"""Contenders as the race sees them: processes that check a result, then time it when asked."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import peers
from common import THREADS, ContenderError, json_of, load_arrays, output_of, worst_error
from entries import Entry


class Opweld:
    """An artifact, driven through the command line: a new process for each round."""

    def __init__(self, binary: Path, artifact: Path, entry: Entry, precision: str) -> None:
        if not artifact.exists():
            output_of(binary, "compile", entry.model, "-o", artifact, "--precision", precision)
        self.binary = binary
        self.arguments = (artifact, "--inputs", entry.inputs, "--threads", THREADS)
        self.flops = 0.0

        result = artifact.with_suffix(".npz")
        output_of(binary, "run", *self.arguments, "--out", result)
        self.error = worst_error(load_arrays(result).values(), load_arrays(entry.expected).values())

    def median_ms(self, seconds: float) -> float:
        report = json_of(self.binary, "bench", *self.arguments, "--json", "--seconds", seconds)
        self.flops = sum(launch["flops"] for launch in report["launches"])
        return float(report["median_ms"])

    def close(self) -> None:
        """Nothing runs between rounds."""


class Peer:
    """A process that lives through all rounds, since starting it can take a minute.

    Between its turns it is stopped, so that none of its threads can spin on a core.
    """

    def __init__(self, name: str, entry: Entry, precision: str) -> None:
        settings = peers.PYTORCH_ENVIRONMENT if name in peers.PYTORCH_PEERS else {}
        settings = {**settings, peers.PRECISION_VARIABLE: peers.OPENVINO_HINTS[precision]}
        self.log = entry.folder / f"{name}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, peers.__file__, name, entry.name, entry.model, entry.folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **settings},
                text=True,
            )
        self.error = self.answer()

    def median_ms(self, seconds: float) -> float:
        self.process.send_signal(signal.SIGCONT)
        print(seconds, file=self.process.stdin, flush=True)
        return self.answer()

    def answer(self) -> float:
        assert self.process.stdout
        line = self.process.stdout.readline()
        if not line:
            raise ContenderError(f"it ended with {self.process.wait()}; see {self.log}")
        self.process.send_signal(signal.SIGSTOP)
        return float(line)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
