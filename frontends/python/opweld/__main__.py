"""The command `opweld`. Unlike the native one it can call PyTorch, and so reads .pt2 files."""

import signal
import sys
import tempfile
from pathlib import Path

from . import _native
from ._source import exporter

# The commands that compile their graph, and so take `--state` and `--hint`.
_COMPILING = ("compile", "run", "bench", "explain")
# With any of these, the user has said what sizes to expect.
_SIZING = ("--dim", "--hint", "--inputs")


def _with_program_converted(arguments: list[str], position: int, folder: Path) -> list[str]:
    """A graph in `folder` takes the place of the .pt2 file, and options say the rest."""
    program = Path(arguments[position])
    made = exporter().convert(program)
    graph = folder / program.with_suffix(".ow").name
    graph.write_text(made.graph.text(), encoding="utf-8")

    options = []
    if arguments[0] in _COMPILING:
        options += [f"--state={old}={new}" for old, new in made.state.items()]
        if not any(argument.startswith(_SIZING) for argument in arguments):
            options += [f"--hint={name}={size}" for name, size in made.hints.items()]
    return [arguments[0], *options, *arguments[1:position], str(graph), *arguments[position + 1 :]]


def _run(arguments: list[str]) -> bool:
    for position, argument in enumerate(arguments[1:], 1):
        is_output = argument.startswith("-") or arguments[position - 1] in ("-o", "--out")
        if argument.lower().endswith(".pt2") and not is_output and arguments[0] != "inspect":
            with tempfile.TemporaryDirectory() as folder:
                converted = _with_program_converted(arguments, position, Path(folder))
                return _native.command(["opweld", *converted])
    return _native.command(["opweld", *arguments])


def main() -> int:
    # Python's own handler would wait for the command to end.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        return 0 if _run(sys.argv[1:]) else 1
    except _native.Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
