"""Contenders as the race sees them: processes that check a result, then time it when asked."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import peers
from common import ContenderError
from entries import Entry


class Contender:
    """A process that lives through all rounds, since starting it can take a minute.

    Between its turns it is stopped, so that none of its threads can spin on a core.
    """

    def __init__(self, name: str, entry: Entry, settings: dict[str, str], logs: Path) -> None:
        self.log = logs / f"{entry.name}.{name}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, peers.__file__, name, entry.name, entry.model, entry.folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **settings},
                text=True,
            )
        self.start = peers.Start(**self.answer())

    def median_ms(self, seconds: float) -> float:
        self.process.send_signal(signal.SIGCONT)
        print(seconds, file=self.process.stdin, flush=True)
        return float(self.answer())

    def answer(self) -> Any:
        assert self.process.stdout
        line = self.process.stdout.readline()
        if not line:
            raise ContenderError(f"it ended with {self.process.wait()}; see {self.log}")
        self.process.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
