"""Runs the Python in the README and the manual, on the files and names that it takes as given."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx.reference
import opweld
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

ROOT = Path(__file__).resolve().parents[3]


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def after(block, **given):
    names = {"opweld": opweld, "torch": torch, **given}
    exec(block, names)
    return names


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "block.ow").write_text(blocks("README.md", "ow")[0])
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    shutil.copy(ROOT / "frontends/cli/tests/fixtures/model.onnx", tmp_path)
    torch._dynamo.reset()
    torch.manual_seed(0)


def test_no_page_is_left_out():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    assert {page.stem for page in pages if blocks(page)} == {"README", "python", "pytorch"}


def test_the_readme():
    (block,), model = blocks("README.md"), torch.nn.Linear(512, 3)
    (x, res), g, w = torch.randn(2, 5, 512), torch.randn(512), torch.randn(512, 7) / 20
    names = after(block, x=x, res=res, g=g, w=w, model=model)
    assert_close(names["y"], functional.gelu(functional.rms_norm(x + res, [512], g, 1e-6) @ w))
    assert_close(names["model"](x), model(x))


def test_the_package():
    compiling, updating, differentiating = blocks("docs/python.md")
    assert after(differentiating)["leaf"].grad.tolist() == [2, 2, 2]
    ids, mask = np.array([[1, 0, 3]]), np.array([[1, 1, 0]])
    names, inputs = after(compiling, ids=ids, mask=mask), {"input_ids": ids, "attention_mask": mask}
    (expected,) = onnx.reference.ReferenceEvaluator("model.onnx").run(None, inputs)
    assert_close([names["y"], names["module"](ids, mask)], [expected] * 2)

    (q, k, v), (keys, values) = torch.randn(3, 2, 1, 16), torch.zeros(2, 2, 5, 16)
    names = after(updating, q=q, k=k, v=v, keys=keys, values=values, position=torch.tensor([0]))
    # The first token attends to itself alone.
    assert_close([names["y"], keys[:, :1], values[:, :1]], [v, k, v])


@torch.no_grad()
def test_the_back_end():
    compiling, importing = blocks("docs/pytorch.md")
    model, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
    for line in compiling.splitlines():
        before = opweld.stats()["compiles"]
        assert_close(after(line, model=model)["model"](x), model(x))
        assert opweld.stats()["compiles"] == before + 1
    assert_close(after(importing)["LayerNorm"](4)(x), functional.layer_norm(x, [4]))
