"""`torch.compile(backend="opweld")` against eager PyTorch."""

import copy
import pickle
import warnings

import opweld
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def compiled(function, dynamic=None, **options):
    options = {"fallback": False, **options}
    return torch.compile(function, backend="opweld", dynamic=dynamic, options=options)


def compiles():
    return opweld.stats()["compiles"]


def test_a_module_takes_and_gives_pytorchs_tensors():
    module = opweld.compile("graph f(x: bf16[m, n]) -> (y) { y = add(x, x) }")
    x = torch.randn(3, 5, dtype=torch.bfloat16, requires_grad=True)
    for view in (x, x.T, x[1:, ::2], x._neg_view(), x[:0]):
        assert_close(module(view), 2 * view, rtol=0, atol=0)
    with pytest.raises(opweld.Error, match="input `x`"):
        module(x.to("meta"))


def test_autograd_learns_that_a_tensor_was_written_over():
    module = opweld.compile("graph f(x: f32[n]) -> (y) { y = neg(x) }")
    saved = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * saved).sum()
    module.run_into({"y": saved}, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tuned_graph_serves_other_sizes():
    ours = compiled(lambda a, b: (a @ b).relu(), dynamic=True, tune=True, tune_seconds=0.2)
    for a, b in torch.randn(2, 24, 24), torch.randn(2, 9, 9):
        assert_close(ours(a, b), (a @ b).relu())


def test_one_row_through_a_linear_layer():
    for dtype in (torch.float32, torch.bfloat16):
        layer, x = nn.Linear(40, 9, dtype=dtype), torch.randn(1, 40, dtype=dtype)
        assert_close(compiled(layer)(x), layer(x))


def test_one_graph_serves_every_size():
    def f(x, shift):
        rows = x.shape[0]
        halves = torch.cat([x[: rows // 2], x[-1:]]).flatten() * rows**-0.5
        return halves + shift, torch.arange(rows + 1).flip(0)

    ours, before = compiled(f, dynamic=True), compiles()
    for rows, shift in ((6, 3), (9, -4), (20, 7)):
        x = torch.randn(rows, 5)
        assert_close(ours(x, shift), f(x, shift))
    assert compiles() == before + 1


def test_numbers_that_change_between_calls():
    def f(x, offset, scale):
        return x + offset, (x * scale).clamp(max=scale)

    ours, x = compiled(f), torch.arange(4)
    for numbers in ((5, 0.5), (7, 0.7), (-9, -1.9), (2**62, 3.0), (-(2**63), 4.0)):
        assert_close(ours(x, *numbers), f(x, *numbers))


def test_results_have_eagers_strides_and_aliases():
    def f(x):
        y = x.permute(0, 2, 3, 1).sin()
        return y, y[0].mT, x[1], x * 2

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    found = compiled(f)(x)
    assert_close(found, f(x), check_stride=True)
    assert (found[1].data_ptr(), found[2].data_ptr()) == (found[0].data_ptr(), x[1].data_ptr())


def test_inputs_are_updated_in_place():
    def f(cache, position, row, a, b):
        cache.index_copy_(1, position, row)
        old = a.clone()
        a.copy_(b.T)
        b.add_(old)
        return cache.sum(1)

    ours = [torch.zeros(2, 5, 3), None, None, torch.randn(4, 4).T, torch.randn(4, 8)[:, ::2]]
    theirs, function = copy.deepcopy(ours), compiled(f)
    for step in range(3):
        ours[1:3] = theirs[1:3] = torch.tensor([step]), torch.randn(2, 1, 3)
        assert_close((function(*ours), ours), (f(*theirs), theirs))


def test_an_index_out_of_range_is_an_error():
    x, f = torch.randn(3, 4), compiled(lambda x, i, j: (x[i, j], x.index_select(0, i)))
    assert_close(f(x, torch.tensor([2]), torch.tensor([-4]))[0], x[2, :1])
    for i, j in ((0, 4), (-1, 0)):
        with pytest.raises(opweld.Error, match="out of range"):
            f(x, torch.tensor([i]), torch.tensor([j]))


def test_a_missing_op_runs_in_pytorch_with_one_warning():
    def f(x):
        return (x * 2).lgamma().cos().lgamma() + x[x > 1].sum()

    x = torch.rand(9) + 0.5
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            assert_close(compiled(f, fallback=True)(x), f(x))
    assert sum("opweld lacks aten.lgamma" in str(w.message) for w in caught) == 1
    with pytest.raises(Exception, match=r"opweld lacks aten\.lgamma"):
        compiled(f)(x)
    with pytest.raises(Exception, match="there is no option `frozen`"):
        compiled(lambda x: -x, frozen=True)(x)


@pytest.mark.filterwarnings("ignore:opweld lacks")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_uint8_images_are_resized_to_the_bit(layout):
    def f(x):
        small = functional.interpolate(~x, (x.shape[2] - 4, 7), mode="bilinear")
        return small, functional.interpolate(x, scale_factor=1.7, mode="bicubic") // 2

    ours = compiled(f, fallback=True)
    for side in (13, 20):
        x = torch.randint(256, (2, 3, side, 11), dtype=torch.uint8).contiguous(memory_format=layout)
        assert_close(ours(x), f(x), rtol=0, atol=0)


@torch.no_grad()
def test_parameters_are_read_at_each_call_unless_frozen():
    x, models = torch.randn(3, 8), [nn.Linear(8, 8), nn.Linear(8, 8)]
    live, frozen = (
        [compiled(model, freeze=freeze) for model in models] for freeze in (False, True)
    )
    for ours, model in zip(live + frozen, models * 2, strict=True):
        assert_close(ours(x), model(x))
    before = models[0](x)
    models[0].weight.data.mul_(2)
    assert_close((live[0](x), frozen[0](x)), (models[0](x), before))
    assert_close(pickle.loads(pickle.dumps(live[0]))(x), models[0](x))


def test_dropout_follows_pytorchs_seed_and_its_gradient_has_its_mask():
    f = compiled(lambda x: (functional.dropout(x, 0.25), functional.dropout(x, 0.25)))
    x = torch.ones(100_000, requires_grad=True)
    torch.manual_seed(1)
    (a, b), (c, _) = f(x), f(x)
    torch.manual_seed(1)
    assert torch.equal(f(x)[0], a)
    assert_close(a.unique(), torch.tensor([0, 4 / 3]))
    for first, second in ((a, b), (a, c), (a[1:], a[:-1])):
        assert abs(((first == 0) & (second == 0)).float().mean() - 1 / 16) < 0.004
    assert_close(torch.autograd.grad(a.sum(), x)[0], a)


def test_random_numbers_have_their_distributions():
    f = compiled(lambda x: (torch.rand_like(x), torch.randn_like(x)))
    uniform, normal = (y.sort().values for y in f(torch.empty(100_000)))
    ranks = torch.linspace(0, 1, 100_000)
    assert_close((uniform, torch.special.ndtr(normal)), (ranks, ranks), rtol=0, atol=0.007)


def test_dropout_of_channels_and_random_integers():
    def f(x, p):
        return functional.dropout2d(x, 0.75), x.clone().bernoulli_(p), torch.randint(-2, 3, x.shape)

    p = torch.tensor([0.0, 0.3, 1.0])
    dropped, coins, integers = compiled(f)(torch.ones(200, 200, 1, 3), p)
    assert (dropped == dropped[..., :1]).all() and dropped.unique().tolist() == [0, 4]
    assert abs((dropped == 0).float().mean() - 0.75) < 0.01
    assert_close(coins.mean((0, 1, 2)), p, rtol=0, atol=0.01)
    shares = (integers + 2).flatten().bincount() / integers.numel()
    assert_close(shares, torch.full((5,), 0.2), rtol=0, atol=0.01)


def test_a_checkpoint_draws_the_same_dropout_again():
    def f(x):
        return checkpoint(lambda x: functional.dropout(x * 2), x, use_reentrant=False)

    x = torch.ones(1000, requires_grad=True)
    with pytest.warns(match="opweld lacks"):
        y = compiled(f, fallback=True)(x)
        assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_autocast():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32)), torch.randn(8, 32)
    results = []
    for function in (compiled(model), model):
        with torch.autocast("cpu", torch.bfloat16):
            y = function(x)
        results.append((y, torch.autograd.grad((y * x).sum(), model[0].weight)[0]))
    for found, expected in zip(*results, strict=True):
        assert found.dtype == expected.dtype
        assert (found - expected).norm() < 2**-7 * expected.norm()


def test_a_precision_is_an_order_but_pytorchs_setting_is_a_permission():
    a, b = torch.randn(8, 64), torch.randn(64, 8)
    exact, rounded = a @ b, a.bfloat16().float() @ b.bfloat16().float()
    assert_close(compiled(lambda a, b: a @ b, precision="bf32")(a, b), rounded)
    assert_close(compiled(lambda a, b: a @ b, precision="auto", tolerance=1e-6)(a, b), exact)
    has_bf16 = torch.cpu._is_avx512_bf16_supported()
    torch.set_float32_matmul_precision("medium")
    try:
        assert_close(compiled(lambda a, b: a @ b)(a, b), rounded if has_bf16 else exact)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8(dtype):
    x = torch.cat(
        [torch.randn(500) * torch.logspace(-6, 6, 500), torch.tensor([torch.inf, torch.nan])]
    )
    found = compiled(lambda x: x.to(dtype))(x)
    assert_close(found.float(), x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)

    def product(a, b, scale):
        return torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.float32)

    a, b = torch.randn(2, 16, 32).to(dtype)
    assert_close(compiled(product)(a, b, torch.tensor(0.5)), a.float() @ b.float().T / 4)


@torch.no_grad()
@pytest.mark.parametrize("variant", [False, True])
def test_the_fused_ops_of_torch_nns_transformer(variant):
    activation = "gelu" if variant else "relu"
    layer = nn.TransformerEncoderLayer(
        16, 2, 24, 0, activation, batch_first=True, norm_first=variant
    )
    for parameter in layer.eval().parameters():
        nn.init.normal_(parameter, std=0.3)

    def f(x, causal, padding):
        masks = ((None, None), (causal, None), (None, padding), (causal, padding))
        attention = layer.self_attn(x, x, x, padding, average_attn_weights=variant)
        return attention, [layer(x, *pair) for pair in masks]

    args = torch.randn(5, 5, 16), torch.ones(5, 5).triu(1) > 0, torch.ones(5, 5).triu(2) > 0
    assert_close(compiled(f)(*args), f(*args))


def test_a_compiled_optimiser_step():
    models = [nn.Linear(4, 4)]
    models.append(copy.deepcopy(models[0]))
    ours, theirs = (torch.optim.AdamW(model.parameters(), 0.1) for model in models)
    steps = compiled(ours.step), theirs.step
    for x in torch.randn(3, 5, 4):
        for model, step in zip(models, steps, strict=True):
            model.zero_grad()
            model(x).square().sum().backward()
            step()
    assert_close(*(model.state_dict() for model in models))


def test_grouped_attention_and_its_gradients():
    def f(q, k, v, mask):
        return functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    tensors = [torch.randn(2, heads, 5, 8, requires_grad=True) for heads in (6, 2, 2)]
    mask, dy = torch.ones(5, 5, dtype=torch.bool).tril(-1), torch.randn(2, 6, 5, 8)
    found, expected = compiled(f, dynamic=True)(*tensors, mask), f(*tensors, mask)
    assert_close(*((y, torch.autograd.grad(y, tensors, dy)) for y in (found, expected)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_that_are_built_from_others_hold_over_the_whole_range(dtype):
    names = "expm1 sinh cosh tan asin acos atan asinh acosh atanh log2 log10 trunc".split()  # noqa: SIM905
    pairs = ["atan2", *(["fmod", "remainder"] if dtype == torch.float32 else [])]

    def f(x):
        few = x[::20]
        results = {name: getattr(torch, name)(x) for name in names}
        return results | {name: getattr(torch, name)(few[:, None], few) for name in pairs}

    edges = torch.tensor([0, 1, torch.inf, torch.nan]).repeat_interleave(20)
    x = torch.cat([edges, torch.logspace(-15, 15, 900), torch.linspace(0, 2, 200)]).to(dtype)
    x = torch.cat([x, -x])
    expected = {name: y.to(dtype) for name, y in f(x.double()).items()}
    limits = torch.finfo(dtype)
    assert_close(compiled(f)(x), expected, rtol=6 * limits.eps, atol=limits.tiny, equal_nan=True)
