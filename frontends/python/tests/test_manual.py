"""Runs the Python in the README and the manual, on the files and names that it takes as given."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx.reference
import opweld
import pytest
import torch
from opweld.torch import MixtureOfExperts
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional
from torch.testing import assert_close

from compiling import command
from test_distributed import Block

ROOT = Path(__file__).resolve().parents[3]


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def after(block, **given):
    names = {"opweld": opweld, "torch": torch, **given}
    exec(block, names)
    return names


def run_commands(page, monkeypatch):
    """Those that need files which Python has made. The command's own tests run the `sh` blocks."""
    for line in "".join(blocks(page, "shell")).splitlines():
        assert command(monkeypatch, *line.split()[1:]) == 0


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
    tested = {
        "README",
        "export",
        "fused-op",
        "modules",
        "python",
        "pytorch",
        "language-models",
        "serving",
    }
    assert {page.stem for page in pages if blocks(page)} == tested


def test_the_readme():
    (block,), model = blocks("README.md"), torch.nn.Linear(512, 3)
    (x, res), g, w = torch.randn(2, 5, 512), torch.randn(512), torch.randn(512, 7) / 20
    names = after(block, x=x, res=res, g=g, w=w, model=model)
    assert_close(names["y"], functional.gelu(functional.rms_norm(x + res, [512], g, 1e-6) @ w))
    assert_close(names["model"](x), model(x))


def test_the_package():
    compiling, updating, differentiating, explaining, profiling = blocks("docs/python.md")
    trace = after(explaining + profiling)["trace"]
    assert "opweld::row y" in {event.name for event in trace.events()}
    assert after(differentiating)["leaf"].grad.tolist() == [2, 2, 2]
    ids, mask = np.array([[1, 0, 3]]), np.array([[1, 1, 0]])
    names, inputs = after(compiling, ids=ids, mask=mask), {"input_ids": ids, "attention_mask": mask}
    (expected,) = onnx.reference.ReferenceEvaluator("model.onnx").run(None, inputs)
    assert_close([names["y"], names["module"](ids, mask)], [expected] * 2)

    (q, k, v), (keys, values) = torch.randn(3, 2, 1, 16), torch.zeros(2, 2, 5, 16)
    names = after(updating, q=q, k=k, v=v, keys=keys, values=values, position=torch.tensor([0]))
    # The first token attends to itself alone.
    assert_close([names["y"], keys[:, :1], values[:, :1]], [v, k, v])


def under(page, heading):
    """The Python of one section."""
    section = (ROOT / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"^```python\n(.*?)^```", section, re.M | re.S)


@pytest.mark.filterwarnings("ignore:.*[Pp]rofiler")
def test_the_back_end():
    model, x = torch.nn.Linear(4, 3), torch.randn(2, 4)

    def result_of(heading):
        before = opweld.stats()["compiles"]
        names = after(*under("docs/pytorch.md", heading), model=model, x=x)
        assert opweld.stats()["compiles"] > before
        torch._dynamo.reset()
        return names.get("y")

    assert_close(result_of("Compile a model"), model(x))
    assert_close(result_of("Run inference"), model(x))
    assert_close(result_of("Find what was not compiled"), 2 * model(x))
    assert Path("dump/fallbacks.txt").read_text() == ""
    rounded = functional.linear(x.bfloat16().float(), model.weight.bfloat16().float(), model.bias)
    assert_close(result_of("Trade precision for speed"), rounded)
    loss = model(x).square().mean()
    result_of("Train")
    assert model(x).square().mean() < loss


def test_quantised_weights():
    pytest.importorskip("torchao")
    model, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
    (block,) = under("docs/pytorch.md", "Run quantised weights")
    assert_close(after(block, model=model, x=x)["y"], model(x))


def test_several_processes(tmp_path, monkeypatch):
    """Here there is one. `test_distributed.py` has two."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, x = torch.nn.Sequential(Block()), torch.randn(2, 16)
    expected = model(x)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1, 1), mesh_dim_names=("dp", "tp"))
        after(*under("docs/pytorch.md", "Use several processes"), model=model, mesh=mesh)
        assert_close(model(x), expected)
    finally:
        torch.distributed.destroy_process_group()


def test_the_modules():
    *calls, _ = blocks("docs/modules.md")
    names = after("".join(calls))
    x, norm, layer = names["x"], names["norm"], names["layer"]
    for found, exact in (
        (names["result"].dequantize(), functional.rms_norm(x, [512], eps=1e-6)),
        (layer(x), layer.linear(layer.norm(x))),
    ):
        assert 0 < (found - exact).norm() < 0.05 * exact.norm()
    assert all(own.weight.grad.any() for own in (norm, layer.linear, names["router"]))


def test_a_mixture_of_experts():
    """It compiles whole, and has eager's gradients. Then its experts are quantised."""
    config = pytest.importorskip("transformers").MixtralConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
    )
    tokens = torch.randint(32, (2, 13))
    (block,) = under("docs/pytorch.md", "Run a mixture of experts")
    strict = block.replace("fullgraph=True", 'fullgraph=True, options={"fallback": False}')
    model = after(strict, config=config, tokens=tokens)["model"]
    eager = model(tokens, labels=tokens)
    parameters = tuple(model.parameters())
    assert_close([own.grad for own in parameters], torch.autograd.grad(eager.loss, parameters))

    after(blocks("docs/modules.md")[-1], model=model, MixtureOfExperts=MixtureOfExperts)
    assert 0 < (model(tokens).logits - eager.logits).norm() < 0.01 * eager.logits.norm()


def test_shipping_a_model(monkeypatch):
    exporting, with_keywords, saving, remembering = blocks("docs/export.md")
    names = after(exporting + with_keywords + saving)
    x, expected = names["x"], names["model"](names["x"]).detach()
    assert_close(names["module"](x), expected)
    for found, exact in ((names["small"](x), expected), (names["single"](x[:1]), expected[:1])):
        assert 0 < (found - exact).norm() < 0.03 * exact.norm()

    np.savez("inputs.npz", input=x)
    run_commands("docs/export.md", monkeypatch)
    assert_close(torch.from_numpy(np.load("outputs.npz")["output"]), expected)
    assert after(remembering)["mean"].tolist() == [0.75] * 16


def test_writing_a_fused_op(monkeypatch):
    Path("gated_norm.ow").write_text(blocks("docs/fused-op.md", "ow")[0])
    calling, building, tracing, dumping = blocks("docs/fused-op.md")
    names = after(calling)
    x, residual, gate, gain = inputs = [names[name] for name in ("x", "residual", "gate", "gain")]

    def eager(x):
        return functional.rms_norm(x + residual, [64], gain, 1e-6) * functional.silu(gate)

    assert_close(names["y"], eager(x))
    assert_close((gain.grad,), torch.autograd.grad(eager(x).sum(), gain))
    assert len(names["gated_norm"].explain()["launches"]) == 1

    names = after(building + tracing + dumping, **names)
    assert_close(names["with_opweld"](*inputs), eager(x * 0.5).tanh())
    assert "1 launch " in Path("dump/graph_0.explain.txt").read_text()
    run_commands("docs/fused-op.md", monkeypatch)


def test_serving():
    opweld.compile("model.onnx").save("model.owa")
    ids, mask = np.array([[1, 0, 3]]), np.array([[1, 1, 0]])
    names = after("".join(blocks("docs/serving.md")), ids=ids, mask=mask)
    assert names["needed"] >= 8 * 512 * 2 * 4
    assert_close(names["y"], names["module"](ids, mask))


def test_a_language_model():
    # Its next token is the sum of all so far, modulo 7.
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21]>
        g (int64[b, s] input_ids, int64[b, all] attention_mask, int64[b, t] past)
            => (float[b, s, 7] logits, int64[b, ?] present)
        <int64 one = {1}, int64[1] ones = {1}, int64 seven = {7}, float[2] values = {0, 1}> {
            present = Concat<axis=1>(past, input_ids)
            before = ReduceSum(past, ones)
            running = CumSum(input_ids, one)
            sums = Add(before, running)
            next = Mod(sums, seven)
            logits = OneHot(next, seven, values)
        }"""
    )
    Path("smollm2").mkdir()
    onnx.save(model, "smollm2/model.onnx")
    names = after("".join(blocks("docs/language-models.md")))
    tokens = [504, 1296, 4314]
    for _ in range(20):
        tokens.append(sum(tokens) % 7)
    assert names["text"] == tokens[3:]
    assert [names["session"].length, names["other"].length] == [3, 0]
