"""Dense calls have PyTorch's gradients. For any other call, backward raises."""

import contextlib

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close

import jointmatrix as jm
from jointmatrix.arrays.libraries import as_view
from jointmatrix.runtime.device import device_of
from jointmatrix.torch import convert, ops

MATMULS = [
    ((3, 4), (4, 5), (5,)),
    ((2, 3, 4), (4, 5), (3, 1)),
    ((3, 4), (2, 4, 5), None),
    ((2, 1, 3, 4), (3, 4, 2), (2, 3, 3, 2)),
    ((4,), (2, 4, 5), ()),
    ((2, 3, 4), (4,), (3,)),
    ((4,), (4,), ()),
    ((0, 4), (4, 5), (5,)),
    ((0, 3, 4), (1, 4, 5), None),
    ((3, 0), (0, 5), (5,)),
]
CONVOLUTIONS = [
    ((2, 3, 6, 5), (4, 3, 3, 2), {}),
    ((2, 3, 8, 7), (4, 3, 3, 2), {"stride": (2, 3), "padding": (1, 2), "dilation": (2, 1)}),
    ((2, 4, 5, 6), (6, 2, 1, 2), {"stride": 2, "padding": 2, "groups": 2}),
    ((2, 3, 5, 6), (3, 1, 3, 3), {"padding": 1, "groups": 3}),
    ((1, 3, 5, 6), (3, 1, 3, 3), {"padding": "valid", "groups": 3}),
    ((3, 5, 6), (2, 3, 2, 3), {"padding": "same", "dilation": (3, 2)}),
    ((300, 4, 4, 3), (6, 2, 2, 2), {"stride": 2, "groups": 2}),
    ((0, 3, 5, 6), (2, 3, 2, 3), {"stride": 2}),
]
OPCHECKS = "test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"


def leaves(*shapes, dtype=torch.float64, device="cpu"):
    return [
        x if x is None else torch.randn(x, dtype=dtype, device=device, requires_grad=True) for x in shapes
    ]


def assert_same_gradients(ours, theirs, inputs, tolerance=1e-12):
    """`theirs` gets the inputs in float64."""
    wide = [x if x is None else x.detach().double().requires_grad_() for x in inputs]
    result, expected = ours(*inputs), theirs(*wide)
    seed = torch.randn_like(result)
    result.backward(seed)
    expected.backward(seed.double())
    for x, y in [(result, expected), *[(x.grad, y.grad) for x, y in zip(inputs, wide) if x is not None]]:
        assert_close(x.double(), y, rtol=0, atol=tolerance * (y.abs().max().item() if y.numel() else 0))


@pytest.mark.parametrize("shapes", MATMULS, ids=str)
def test_matmul(shapes):
    assert_same_gradients(
        lambda a, b, c: jm.matmul(a, b, c, alpha=np.float32(0.5), beta=-3),
        lambda a, b, c: 0.5 * (a @ b) + (0 if c is None else -3 * c),
        leaves(*shapes),
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("x", "w", "options"), CONVOLUTIONS, ids=str)
def test_conv2d(x, w, options):
    assert_same_gradients(
        lambda *args: jm.conv2d(*args, **options),
        lambda *args: functional.conv2d(*args, **options),
        leaves(x, w, w[:1]),
    )


@pytest.mark.parametrize("count", [8, pytest.param(200, marks=pytest.mark.thorough)])
def test_windows_of_any_stride_padding_and_dilation(count):
    """The padding may pass the window, and a stride the image."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        taps, stride, dilation, padding = rng.integers((1, 1, 1, 0), (5, 6, 4, 5), (2, 4)).T
        size = np.maximum((taps - 1) * dilation + 1 - 2 * padding, 1) + rng.integers(0, 7, 2)
        options = [x.tolist() for x in (stride, padding, dilation)]
        assert_same_gradients(
            lambda x, w: jm.conv2d(x, w, None, *options),
            lambda x, w: functional.conv2d(x, w, None, *options),
            leaves((2, 3, *size.tolist()), (4, 3, *taps.tolist())),
        )


@pytest.mark.thorough
def test_a_weights_gradient_is_summed_in_parts_with_the_chips_bits(device):
    """Four groups share a tile, and an infinity stays in its own."""
    x, w = leaves((3, 64, 20, 20), (64, 16, 3, 3), dtype=torch.float16)
    x, seed = x.detach(), torch.randn(3, 64, 20, 20).half()
    x[0, 0, 0, 0] = torch.inf

    def gradient(device):
        return torch.autograd.grad(
            jm.conv2d(x.to(device), w.to(device), None, 1, 1, 1, 4), w, seed.to(device)
        )[0]

    chip = "sm_90" if device == "cpu" else device_of([as_view(x.to(device), "x")]).target.name
    with jm.emulate(chip):
        emulated = gradient("cpu")
    with jm.emulate(chip, check=True) if device == "cpu" else contextlib.nullcontext():
        assert torch.equal(gradient(device).view(torch.int16), emulated.view(torch.int16))
    exact = torch.nn.grad.conv2d_weight(x.double(), w.shape, seed.double(), 1, 1, 1, 4)
    assert_close(emulated[16:].double(), exact[16:], rtol=1e-3, atol=1e-3)
    assert emulated[:16, 0, 0, 0].isinf().all()


@pytest.mark.thorough
def test_a_strided_layers_backward_pass_compiles_once_for_all_sizes(device):
    def loss(x, w):
        return jm.conv2d(x, w, None, 2, 1, 1, 2).square().sum()

    fast, (w,) = (
        torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager"),
        leaves((6, 2, 3, 3), device=device),
    )
    for shape, stance in ((5, 4, 9, 11), "default"), ((7, 4, 14, 8), "fail_on_recompile"):
        inputs = [*leaves(shape, device=device), w]
        with torch.compiler.set_stance(stance):
            assert_close(*(torch.autograd.grad(f(*inputs), inputs) for f in (fast, loss)))


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_finite_differences(check):
    assert check(lambda *args: jm.matmul(*args, alpha=0.5, beta=-3), leaves(*MATMULS[1]))
    x, w, options = CONVOLUTIONS[1]
    assert check(lambda *args: jm.conv2d(*args, **options), leaves(x, w, w[:1]), fast_mode=True)


@pytest.mark.parametrize("checks", [OPCHECKS[:3], pytest.param(OPCHECKS[3:], marks=pytest.mark.thorough)])
def test_opcheck(checks, device):
    a, b, c = leaves(*MATMULS[1], dtype=torch.float32, device=device)
    torch.library.opcheck(ops.matmul, (a, b, c, 0.5, 2, None, None), test_utils=checks)
    x, w, bias = leaves((2, 3, 8, 7), (4, 3, 3, 2), (4,), dtype=torch.float32, device=device)
    torch.library.opcheck(
        ops.conv2d, (x, w, bias, (2, 1), (1, 2), (1, 2), 1, None, None, False), test_utils=checks
    )
    (grad,) = leaves((2, 4, 4, 9), dtype=torch.float32, device=device)
    arguments = grad, x, (3, 2), (2, 1), (1, 2), (1, 2), 1, None, torch.float32
    torch.library.opcheck(ops.weight_gradient, arguments, test_utils=checks)
    torch.library.opcheck(ops.input_gradient, (grad, w, (8, 7), *arguments[3:], True), test_utils=checks)


def test_each_gradient_has_its_tensors_type(device):
    inputs = [*leaves((40, 24), (24, 16), dtype=torch.float16, device=device), *leaves((16,), device=device)]
    assert_same_gradients(
        lambda *args: jm.matmul(*args, out_dtype=jm.float32), lambda a, b, c: a @ b + c, inputs, 1e-3
    )


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["planes", "pixels"])
@pytest.mark.parametrize(("channels", "taps", "stride"), [(64, 3, 1), (3, 7, 2)])
def test_layers_of_a_real_size(layout, channels, taps, stride):
    x, w = leaves((16, channels, 56, 56), (128, channels, taps, taps), dtype=torch.float16, device="cuda")
    assert_same_gradients(
        lambda x, w: jm.conv2d(x.contiguous(memory_format=layout), w, None, stride, taps // 2),
        lambda x, w: functional.conv2d(x, w, None, stride, taps // 2),
        [x, w],
        1e-3,
    )


def test_gradients_use_none_of_pytorchs_products():
    x, w, b = leaves((2, 3, 6, 5), (4, 3, 3, 2), (4, 5))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        jm.matmul(jm.conv2d(x, w), b).sum().backward()
    names = [event.name for event in profile.events()]
    assert names.count("ProductBackward") == 2
    assert not [x for x in names if x.startswith("aten::") and any(y in x for y in ("mm", "matmul", "conv"))]


def test_a_changed_operand_is_noticed():
    a, b = leaves((3, 4), (4, 5))
    b = b.clone()
    result = jm.matmul(a, b)
    b += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


WITHOUT_GRADIENT = {
    "epilogue": lambda w, x: jm.matmul(x, w, epilogue=lambda v: v),
    "on_a": lambda w, x: jm.matmul(x, w, on_a=jm.BitMask()),
    "on_b": lambda w, x: jm.matmul(w, x, on_b=lambda v: v),
    "captured": lambda w, x: jm.matmul(x, x, epilogue=lambda v, i, j: v * w[i, j]),
    "captured by on_a": lambda w, x: jm.matmul(x, x, on_a=lambda v, i, j: v * w[i, j]),
    "beside a Sparse": lambda w, x: jm.matmul(jm.compress(jm.prune(x)), w),
    "compress": lambda w, x: jm.matmul(jm.compress(w * (jm.prune(x) != 0)), x),
    "prune": lambda w, x: jm.matmul(jm.prune(w), x),
    "beside a Packed": lambda w, x: jm.matmul(jm.pack(x > 0, jm.bit), jm.pack(x > 0, jm.bit, 0), w),
    "beside NumPy's": lambda w, x: jm.matmul(w, x.numpy()),
    "on_weight": lambda w, x: jm.conv2d(w[None], x[None, None], on_weight=lambda v: v),
    "captured by conv2d": lambda w, x: jm.conv2d(x[None], x[None, None], epilogue=lambda v: v * w[0, 0]),
}


@pytest.mark.thorough(but="epilogue|captured|compress")
@pytest.mark.parametrize("call", WITHOUT_GRADIENT.values(), ids=WITHOUT_GRADIENT)
def test_backward_raises_where_there_is_no_gradient(call):
    w, x = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8)
    result = call(w, x)
    assert torch.equal(result, call(w.detach(), x))
    with pytest.raises(RuntimeError, match="jointmatrix has no gradient"):
        (result.relu_().sum() + w.sum()).backward()


def test_calls_whose_result_could_not_carry_a_gradient():
    w = torch.ones(4, 4, requires_grad=True)
    out = torch.zeros(4, 4)
    for call in lambda: jm.matmul(out.numpy(), w), lambda: jm.matmul(w, w, out=out):
        with pytest.raises(TypeError, match="no_grad"):
            call()
    assert not out.any()
    with pytest.raises(TypeError, match="alpha must be"):
        jm.matmul(w, w, alpha=w[0, 0])


@pytest.mark.parametrize("options", [{}, {"epilogue": lambda v: v}])
def test_forward_mode_raises(options):
    x = torch.ones(4, 4)
    with forward_ad.dual_level():
        assert jm.matmul(x, x, **options)[0, 0] == 4
        with pytest.raises(NotImplementedError, match="forward-mode"):
            jm.matmul(x, forward_ad.make_dual(x, x), **options)


@pytest.mark.parametrize(
    "after",
    [lambda y: y.sgn(), lambda y: (torch.complex(y.detach(), y).conj() * (1 + 2j)).real],
    ids=["zeros", "negated"],
)
def test_a_gradient_whose_values_are_not_in_memory(after):
    for ours, theirs, shapes in [
        (jm.matmul, torch.matmul, [(3, 4), (4, 5)]),
        (jm.conv2d, functional.conv2d, [(2, 3, 6, 5), (4, 3, 3, 2)]),
    ]:
        inputs = leaves(*shapes)
        assert_close(*[torch.autograd.grad(after(op(*inputs)).sum(), inputs) for op in (ours, theirs)])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jm.matmul(x, x),
        lambda x: jm.matmul(x, x, epilogue=lambda v: v),
        lambda x: jm.conv2d(x[None], x[None, None]),
    ],
    ids=["matmul", "epilogue", "conv2d"],
)
def test_a_traced_program_refuses_forward_mode(call):
    program = make_fx(call)(x := torch.ones(4, 4))
    assert torch.equal(program(x), call(x))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(program, (x,), (x,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        program(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.jacrev])
def test_a_model_in_training_refuses_a_transform_by_name(transform):
    layer, x = convert(torch.nn.Linear(4, 4)), torch.ones(2, 4)
    layer(x)
    with pytest.raises(NotImplementedError, match=r"jointmatrix's ops do not run under torch\.func"):
        transform(layer)(x)


def test_a_tensor_that_has_outlived_a_transform_is_a_plain_one():
    layer, x, kept = convert(torch.nn.Linear(4, 4)), torch.randn(2, 4), []
    torch.func.grad(lambda z: kept.append(2 * z) or z.sum())(x)
    assert_close(layer(kept[0]), functional.linear(2 * x, layer.weight, layer.bias))


@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_linear_layers_gradients(shape, is_frozen):
    layer, (x,) = convert(torch.nn.Linear(4, 5).double()), leaves(shape)
    layer.weight.requires_grad_(not is_frozen)
    wanted = [z for z in (x, *layer.parameters()) if z.requires_grad]
    results = layer(x), functional.linear(x, layer.weight, layer.bias)
    assert_close(*(torch.autograd.grad(y.square().sum(), wanted) for y in results))


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_an_attribute_that_shadows_a_parameter_counts(name):
    layer, x = convert(torch.nn.Linear(4, 4)), torch.randn(2, 4)
    vars(layer)[name] = 2 * getattr(layer, name)
    assert_close(layer(x), functional.linear(x, layer.weight, layer.bias))


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: jm.matmul(x, x),
        lambda: lambda x: jm.matmul(x, x, epilogue=lambda v: v + 1),
        lambda: convert(torch.nn.Linear(4, 4)),
        lambda: convert(torch.nn.Conv2d(4, 4, 3)),
    ],
    ids=["plain", "hook", "Linear", "Conv2d"],
)
def test_a_trace_before_dispatch_holds_the_op(make):
    function, (x, y) = make(), torch.randn(2, 1, 4, 4, 4)
    function(x)
    assert_close(make_fx(function, pre_dispatch=True)(x)(y), function(y))


def test_a_plain_call_refuses_a_transform_by_name():
    with pytest.raises(TypeError, match=r"torch\.func"):
        torch.vmap(jm.matmul)(torch.ones(2, 4, 4), torch.ones(2, 4, 4))
