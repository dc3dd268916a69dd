"""One of PyTorch's OpInfo samples for each op. `make opinfo` runs them all."""

import pytest
import torch

import opinfo

pytestmark = pytest.mark.filterwarnings("ignore")


def test_every_name_is_an_opinfo():
    assert set(opinfo.NAMES) <= {info.full_name for info in opinfo.op_db}


def test_core_aten_is_covered_broadly():
    assert len({op.overloadpacket for op, is_known in opinfo.core_ops() if is_known}) >= 120


def test_a_sample_of_each_op():
    counts = opinfo.sweep(["*"], [torch.float32], most=1)
    assert counts.keys() == {"right"}
