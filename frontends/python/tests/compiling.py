"""What the tests of the PyTorch back end share."""

import sys

import pytest
import torch
from opweld.__main__ import main


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def compiled(function, dynamic=None, **options):
    options = {"fallback": False, **options}
    return torch.compile(function, backend="opweld", dynamic=dynamic, options=options)


def command(monkeypatch, *arguments):
    """The exit status of the command that the package installs, run in this process."""
    monkeypatch.setattr(sys, "argv", ["opweld", *map(str, arguments)])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return main()
