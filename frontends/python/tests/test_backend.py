"""`torch.compile(backend="opweld")` against eager PyTorch."""

import copy
import pickle
import runpy
import warnings

import opweld
import pytest
import torch
from opweld.torch import runner, translate, version
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from compiling import compiled, fresh  # noqa: F401  (a fixture)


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
    opaque = torch.compiler.allow_in_graph(f)
    assert_close(compiled(lambda x: opaque(x), fallback=True)(x), f(x), rtol=0, atol=0)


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


def test_python_integers_have_no_width():
    def f(x, n):
        values = n * n // 10**9, -(n**3) % 1000003, min(n**4, 7), n * n // -(n + 1), n**5 / n**4
        sizes = 2 + n * n % 5, 2 + n * 10**30 % 7
        return [x + value for value in values], [torch.arange(size) for size in sizes]

    ours, x = compiled(f, dynamic=True), torch.zeros(2, dtype=torch.int64)
    for n in (6, 5 * 10**9 + 1, -7 * 10**10 - 2):
        assert_close(ours(x, n), f(x, n), rtol=0, atol=0)


def test_arithmetic_on_sizes_has_no_width():
    def f(x):
        rows = x.shape[0]
        return x[:2] + rows**5 // 10**20, x[: 2 + rows**5 % 7] * 2

    ours = compiled(f, dynamic=True)
    for rows in (11, 100_003):
        x = torch.arange(rows)
        assert_close(ours(x), f(x))


def test_bounds_beyond_any_size():
    def f(x, n):
        return x[:n] * 2, x[-n:] * 2

    ours, x = compiled(f, dynamic=True), torch.arange(6)
    for n in (7, 2**62):
        assert_close(ours(x, n), f(x, n))


def test_a_python_integer_meets_a_tensor_as_in_eager():
    def arithmetic(x, n):
        return x + n, x.float() * n, x.to(torch.int8) + n

    def fill(x, n):
        return torch.full_like(x, n, dtype=torch.int8)

    ours, x = compiled(arithmetic, dynamic=True), torch.tensor([1, -1])
    for n in (1000, 2**63 + 5, -(2**63)):
        assert_close(ours(x, n), arithmetic(x, n))
    with pytest.raises(RuntimeError, match=r"(?i)overflow"):
        fill(x, 1000)
    ours = compiled(fill, dynamic=True)
    assert_close(ours(x, 100), fill(x, 100))
    with pytest.raises(RuntimeError, match=r"(?i)overflow"):
        ours(x, 1000)


def test_a_derived_size_of_one_broadcasts():
    def f(x):
        pooled, half = functional.avg_pool1d(x, 4), x[..., ::5]
        convolved = functional.conv1d(x, torch.ones(3, 3, 3), stride=3)
        chosen = torch.where(half > 0, x, pooled)
        return x * pooled, convolved + x, chosen, half.expand_as(x).sin(), x.clone().copy_(pooled)

    ours = compiled(f, dynamic=True)
    for length in (4, 5):
        x, dy = torch.randn(2, 3, length, requires_grad=True), torch.randn(2, 3, length)
        results = ours(x), f(x)
        assert_close(*((ys, torch.autograd.grad(ys, x, [dy] * 5)) for ys in results))


@pytest.mark.parametrize(
    ("shape", "dynamic"), [((2, 4, 1, 3), True), ((1, 4, 3, 5), False), ((2, 4, 1, 1), False)]
)
def test_axes_of_one_have_eagers_strides(shape, dynamic):
    def f(x):
        return x.relu(), x.sin() + 1, x + 1, x.clone(), functional.max_pool2d(x, 1), x.double()

    x = torch.empty(shape, memory_format=torch.channels_last).normal_()
    assert_close(compiled(f, dynamic)(x), f(x), check_stride=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_as_strided_sees_eagers_storage(dynamic):
    def f(x):
        rows, columns = x.shape
        gapped = torch.empty_strided((rows, columns), (columns + 1, 1)).copy_(x)
        transposed = x.T.cos()
        return (
            gapped,
            gapped.as_strided((rows,), (columns + 1,), 1) * 2,
            transposed.as_strided((3,), (1,), 2),
            transposed[1:].as_strided((2,), (2,)) + 1,
            x.as_strided((2, 2), (1, 1)) * 2,
        )

    ours = compiled(f, dynamic)
    for x in (torch.randn(2, 3), torch.randn(5, 4)[1:]):
        assert_close(ours(x), f(x), check_stride=True)


def test_as_strided_sees_around_an_input_that_is_updated():
    def f(x):
        return x.add_(1).as_strided((3,), (2,), 1) * 2

    ours = compiled(f)
    for part in (slice(None), slice(2, 8), slice(4, 10), slice(None, None, 2)):
        own, other = torch.arange(12.0), torch.arange(12.0)
        assert_close((ours(own[part]), own), (f(other[part]), other))


def test_a_tensor_keeps_its_gaps_when_it_is_updated():
    def f(x):
        y = torch.empty_strided((2, 3), (5, 1)).zero_().add_(x)
        return y, y.as_strided((2,), (5,), 1)

    x = torch.randn(2, 3)
    with pytest.warns(match="opweld lacks a graph that updates a tensor with gaps"):
        assert_close(compiled(f, fallback=True)(x), f(x), check_stride=True)


def test_updates_of_inputs_with_an_axis_of_one():
    def f(*tensors):
        return [x.add_(1) * 2 for x in tensors]

    def tensors():
        image = torch.arange(24.0).view(2, 4, 1, 3).contiguous(memory_format=torch.channels_last)
        return torch.arange(5.0).view(1, 5).T, image, torch.arange(12.0).view(3, 4)[:, 1:2]

    ours, theirs = tensors(), tensors()
    assert_close((compiled(f)(*ours), ours), (f(*theirs), theirs))


PAIRS = {
    "separate": lambda t: (t[:, :3].clone(), t[:, 3:].clone()),
    "shifted": lambda t: (t.view(-1)[:12].view(4, 3), t.view(-1)[2:14].view(4, 3)),
    "shifted back": lambda t: (t.view(-1)[5:17].view(4, 3), t.view(-1)[:12].view(4, 3)),
    "two storages": lambda t: tuple(
        torch.from_numpy(t.numpy().ravel()[start:][:12].reshape(4, 3)) for start in (0, 1)
    ),
    "adjacent": lambda t: tuple(t.view(2, 4, 3)),
    "interleaved": lambda t: (t[:, :3], t[:, 3:]),
    "a column in common": lambda t: (t[:, :3], t[:, 2:5]),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("first", ["separate", "shifted"])
def test_inputs_may_overlap_at_any_call(first, dynamic):
    def f(a, b):
        return a.mul_(3) - b

    ours = compiled(f, dynamic)
    for name in (first, *PAIRS):
        own, other = (torch.arange(24.0).view(4, 6) for _ in range(2))
        assert_close((ours(*PAIRS[name](own)), own), (f(*PAIRS[name](other)), other))
        with torch.autograd.profiler.profile() as profile:
            ours(*PAIRS[name](own))
        ran_in_eager = any(event.name == "aten::mul_" for event in profile.function_events)
        assert ran_in_eager == (name not in ("separate", "adjacent", "interleaved")), name


def test_gradients_pass_through_inputs_that_overlap():
    def f(a, b):
        return a.mul_(3) - b

    ours, x = compiled(f), torch.randn(12, requires_grad=True)
    for start in (2, 6, 3):
        results = []
        for function in (ours, f):
            t = x * 2
            y = function(t[:6], t[start : start + 6])
            results.append((y, t, torch.autograd.grad((y.square().sum(), t.sum()), x)))
        assert_close(*results)


@pytest.mark.filterwarnings("ignore:opweld lacks")
def test_a_policy_for_one_op_serves_its_gradient_and_no_other_op():
    def f(x, a, b):
        # The fallback cuts each pass in two.
        return x @ a, x.sort().values @ b

    def rounded(x):
        return x.bfloat16().float()

    x, dy = torch.randn(2, 8, 8)
    a, b = (torch.randn(8, 8, requires_grad=True) for _ in range(2))
    ys = compiled(f, fallback=True, precision=["bf32", "op:mm_1=fp32"])(x, a, b)
    ordered = x.sort().values
    assert_close(ys, (rounded(x) @ rounded(a), ordered @ b))
    gradients = torch.autograd.grad(ys, (a, b), (dy, dy))
    assert_close(gradients, (rounded(x).T @ rounded(dy), ordered.T @ dy))


def test_a_policy_for_one_convolution_serves_both_its_gradients():
    tensors = [torch.randn(2, 2, size, size, requires_grad=True) for size in (5, 3)]
    rounded, dy = [x.bfloat16().float() for x in tensors], torch.randn(2, 2, 3, 3)
    ours = compiled(lambda x, w: functional.conv2d(x, w), precision="op:convolution=bf32")
    found = ours(*tensors)
    expected = functional.conv2d(*rounded)
    assert_close(found, expected)
    gradients = torch.autograd.grad(expected, rounded, dy.bfloat16().float())
    assert_close(torch.autograd.grad(found, tensors, dy), gradients)


def test_a_policy_for_an_op_that_a_graph_lacks():
    def f(x):
        y = x @ x
        torch._dynamo.graph_break()
        return y, torch.bmm(x[None], x[None])[0]

    x = torch.randn(8, 8)
    with pytest.warns(match=r"`op:bmm` names nothing in this graph, whose products are \[mm\]"):
        found = compiled(f, precision="op:bmm=bf32")(x)
    assert_close(found, (x @ x, x.bfloat16().float() @ x.bfloat16().float()))
    with pytest.raises(Exception, match="`op:admm=bf32` names no product"):
        compiled(lambda x: x @ x, precision="op:admm=bf32")(x)


@pytest.mark.filterwarnings("ignore:opweld lacks")
def test_draws_of_one_shape_are_independent_in_training():
    def uniform(x):
        return x.detach().clone().uniform_()

    def integers(x):
        return torch.randint_like(x, 1 << 20)

    def f(x):
        draws = torch.randn_like, uniform, integers
        return [x * (draw(x) - draw(x)) for draw in draws]

    x = torch.ones(1000, requires_grad=True)
    for y in compiled(f, fallback=True)(x):
        assert (y != 0).float().mean() > 0.99
        assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], y)


def test_an_older_pytorch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(opweld.Error, match=r"needs PyTorch 2\.11 or later, but found 2\.9\.1"):
        runpy.run_path(version.__file__, run_name=version.__name__)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x, i: functional.embedding(-i, x), "`embedding`: the index -4 .* 3 entries"),
        (lambda x, i: x[i, i - 4], "`index`: the index 4 .* 3 entries"),
        (lambda x, i: x[i - 4, i + 3], "`index`: the index 7 .* 5 entries"),
        (lambda x, i: x.gather(1, -i[None]), "`gather`: the index -4 .* 5 entries"),
        (lambda x, i: x.scatter(0, i[None], 1.0), "`scatter`: the index 4 .* 3 entries"),
    ],
)
def test_an_index_error_names_the_op_the_index_and_the_bound(f, message):
    with pytest.raises(opweld.Error, match=message):
        compiled(f)(torch.ones(3, 5), torch.tensor([4]))


def test_the_sizes_of_the_first_call_are_hints(monkeypatch):
    hints = []

    class Spy(runner.Runner):
        def __init__(self, *args):
            hints.extend(args[-1].values())
            super().__init__(*args)

    monkeypatch.setattr(translate, "Runner", Spy)
    ours = compiled(lambda x: x.softmax(1), dynamic=True)
    for x in torch.randn(300, 7), torch.randn(2, 500):
        assert_close(ours(x), x.softmax(1))
    assert sorted(hints) == [7, 300]


def test_an_assertion_cuts_no_segment_and_still_comes_before_an_update():
    def f(x):
        torch._assert_async((x > 0).all(), "not positive")
        return x * 2

    before = compiles()
    assert compiled(f)(torch.ones(2)).tolist() == [2, 2]
    assert compiles() == before + 1

    totals = torch.ones(2)
    with pytest.raises(RuntimeError, match="not positive"):
        compiled(lambda x, totals: totals.add_(f(x)))(-torch.ones(2), totals)
    assert totals.tolist() == [1, 1]
