"""The ops under `torch.compile`, export, autocast and CUDA graphs give the bits of an eager call."""

import dataclasses
import math
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import jointmatrix as jm
from jointmatrix import erf

SHIFT = 1.5


def compiled(function, **options):
    """Inductor's code for the CPU needs a C++ compiler, and seconds. Its tracing is the same."""
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager"} | options)


def assert_identical(x, y):
    if isinstance(x, jm.Packed):
        assert (x.dtype, x.shape, x.axis) == (y.dtype, y.shape, y.axis)
        x, y = x.unpack(), y.unpack()
    torch.testing.assert_close(x, y, rtol=0, atol=0, check_stride=True)


def gelu(x):
    return 0.5 * x * (1 + erf(x / math.sqrt(2))) + SHIFT


@dataclasses.dataclass
class Settings:
    scale: float
    dtype: object = jm.float16


def scaled(settings, v):
    return jm.convert(v * settings.scale, settings.dtype)


def capturing(x, w):
    row, factor = x[0] + 1, 3
    return jm.matmul(x, w.T, epilogue=lambda v, i, j, low=-1.0: max(gelu(v) * row[j] * factor, low) + SHIFT)


def into_out(x, w):
    out = x.new_empty(16, 12)
    jm.matmul(x, w.T, out=out.T)
    return out


MASK = jm.BitMask(flip=-(2**31))
HALVED = partial(scaled, Settings(0.5))
CALLS = {
    "dense": lambda x, w: jm.matmul(x, w.T, w[0], alpha=0.5, out_dtype=jm.float16, op="mul"),
    "vector": lambda x, w: jm.matmul(x[0], w[None]),
    "integers": lambda x, w: jm.matmul(x.to(torch.int8), w.to(torch.int8), beta=1.0),
    "function": lambda x, w: jm.matmul(x, w.T, epilogue=gelu),
    "closure": capturing,
    "partial": lambda x, w: jm.matmul(x, w.T, epilogue=HALVED),
    "mask": lambda x, w: jm.matmul(x, w.T, on_a=MASK, on_b=jm.BitMask(0xFFFF, (w > 0).int())),
    "float epilogue": lambda x, w: jm.matmul(
        x.to(torch.int8), w.to(torch.int8), epilogue=lambda v: v * SHIFT
    ),
    "packed result": lambda x, w: jm.matmul(x, w[:, :13], epilogue=lambda v: v > 0, out_dtype=jm.bit),
    "out": into_out,
    "conv2d": lambda x, w: jm.conv2d(x.view(1, 4, 6, 8), w.view(16, 4, 2, 2), w[0], (2, 1), 1),
    "conv2d, same": lambda x, w: jm.conv2d(
        x.view(6, 8, 4).permute(2, 0, 1), w.view(16, 4, 2, 2), padding="same"
    ),
    "conv2d, hook": lambda x, w: jm.conv2d(
        x.view(4, 6, 8), w.view(16, 4, 2, 2), epilogue=lambda v: max(v, 0)
    ),
}


@pytest.fixture
def x(device):
    return 3 * torch.randn(12, 16, device=device)


@pytest.fixture
def w(device):
    return 3 * torch.randn(16, 16, device=device)


@pytest.mark.thorough(but="dense|closure|mask|hook")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_one_graph(call, x, w):
    assert_identical(compiled(call)(x, w), call(x, w))


def test_packed_and_sparse_operands(x, w):
    def call(x, sparse, bits):
        return jm.matmul(x, sparse.T) + jm.matmul(bits, bits.T, op="xor")[0]

    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(call, backend=counter)
    for weight in w, w.flip(0):
        operands = x, jm.compress(jm.prune(weight)), jm.pack(weight > 0, jm.bit)
        assert_identical(fast(*operands), call(*operands))
    assert counter.frame_count == 1


@pytest.mark.thorough
def test_what_a_hook_reads_is_never_stale(x, w, monkeypatch):
    def call(x, w, bit):
        return capturing(x, w) + jm.matmul(x, w.T, on_a=lambda v: v + bit)

    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(call, backend=counter)
    for bit in range(2, 12):
        assert_identical(fast(x + bit, w, bit), call(x + bit, w, bit))
    assert counter.frame_count == 2
    monkeypatch.setitem(globals(), "SHIFT", 7.0)
    assert_identical(fast(x, w, 2), call(x, w, 2))


@pytest.mark.thorough
def test_sizes_stay_symbolic(device):
    def call(x, w):
        y = jm.conv2d(jm.conv2d(x, w, stride=2), w, padding=1, epilogue=lambda v: max(v, 0))
        return jm.matmul(jm.matmul(y.flatten(2).mT, w[..., 0, 0]), w[..., 0, 0], epilogue=gelu)

    counter = CompileCounterWithBackend("aot_eager")
    fast, w = compiled(call, backend=counter, dynamic=True), torch.randn(4, 4, 3, 3, device=device)
    for shape in (2, 4, 9, 11), (5, 4, 13, 8):
        x, counter.frame_count = torch.randn(shape, device=device), 0
        assert_identical(fast(x, w), call(x, w))
    assert counter.frame_count == 0


def test_a_compiled_backward_pass(x, w):
    def loss(x, w):
        return jm.matmul(CALLS["conv2d"](x, w).flatten(2).mT, w).square().sum()

    inputs = x.requires_grad_(), w.requires_grad_()
    for grads in zip(*(torch.autograd.grad(f(*inputs), inputs) for f in (compiled(loss), loss))):
        torch.testing.assert_close(*grads)
    result = compiled(capturing)(x, w)
    with pytest.raises(RuntimeError, match="jointmatrix has no gradient"):
        result.sum().backward()


@pytest.mark.thorough
def test_the_first_call_of_a_process_may_be_compiled(tmp_path):
    """With Inductor, which has no code of its own to make here."""
    script = """if True:
        import sys, torch, jointmatrix as jm
        x = torch.ones(4, 4)
        assert jm.matmul(x, x)[0, 0] == 4 and "jointmatrix.torch" not in sys.modules
        call = lambda x: jm.matmul(jm.matmul(x, x), x, epilogue=lambda v: v + 1)
        assert torch.compile(call, fullgraph=True)(x)[0, 0] == 17
    """
    (tmp_path / "user.py").write_text(script)
    subprocess.run([sys.executable, tmp_path / "user.py"], check=True)


@jm.kernel
def double(x):
    jm.store(x, (0, 0), 2 * jm.load(x, (0, 0), (8, 8)))


@pytest.mark.thorough
@pytest.mark.filterwarnings("error::UserWarning")  # the compiler warns if it reaches into ours
def test_a_call_that_cannot_be_traced_leaves_the_graph():
    def launching(x):
        double[1](y := x + 1)
        return y + 1

    assert torch.compile(launching, backend="eager")(torch.ones(8, 8)).unique().tolist() == [5]
    x, table = torch.ones(4, 4), np.arange(4, dtype=np.float32)
    fast = torch.compile(
        lambda x: jm.matmul(x + 1, x, epilogue=lambda v, i, j: v + table[j]), backend="eager"
    )
    assert fast(x)[0].tolist() == [8, 9, 10, 11]
    with pytest.raises(TypeError, match="all its arrays are tensors"):
        make_fx(lambda x: jm.matmul(x, table))(x)
    with pytest.raises(ValueError, match="a has 4 columns, but b has 3 rows"):
        torch.compile(lambda x: jm.matmul(x, x[:3], epilogue=gelu), backend="eager")(x)


class Calling(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x, w):
        return self.call(x, w)


@pytest.mark.thorough(but="export-closure")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["dense", "closure", "conv2d"])
@pytest.mark.parametrize(
    "trace",
    [lambda f, args: make_fx(f)(*args), lambda f, args: torch.export.export(f, args).module()],
    ids=["make_fx", "export"],
)
def test_other_tracers_record_the_op(trace, name, x, w):
    model = Calling(CALLS[name])
    model(x, w)
    assert_identical(trace(model, (x, w))(x + 1, w - 1), model(x + 1, w - 1))


@pytest.mark.filterwarnings("ignore")
def test_the_jit_records_the_op(x, w):
    assert_identical(torch.jit.trace(CALLS["vector"], (x, w))(x + 1, w), CALLS["vector"](x + 1, w))


@pytest.mark.thorough(but="eager")
@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_autocast(wrap, x, w, device):
    def call(x, w, sparse):
        image = jm.conv2d(x.view(4, 6, 8), w.view(16, 4, 2, 2))
        return jm.matmul(x, w), image, jm.matmul(x, sparse.T), jm.matmul(x, w, epilogue=gelu)

    w = jm.prune(w)
    expected = call(x.bfloat16(), w.bfloat16(), jm.compress(w.bfloat16()))
    call(x, w, jm.compress(w))  # so that the next calls are repeats
    sparse = jm.compress(w)
    with torch.autocast(device, torch.bfloat16):
        for pair in zip(wrap(call)(x, w, sparse), expected):
            assert_identical(*pair)
        assert jm.matmul(x.double(), w.double()).dtype == torch.float64
        loss = wrap(lambda x, w: jm.matmul(x, w))(x, w.requires_grad_()).sum()
    loss.backward()
    assert_identical(w.grad, jm.matmul(x.T.bfloat16(), torch.ones_like(x).bfloat16()).float())


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["captured", "reduce-overhead"])
def test_cuda_graphs(how):
    def call(x):
        y = jm.conv2d(x, filters, padding=1).flatten(2).mT.contiguous()
        return jm.matmul(jm.matmul(y, w, epilogue=gelu), sparse.T)

    x, filters, w = (
        torch.randn(s, device="cuda").half() / 8 for s in [(4, 64, 32, 32), (256, 64, 3, 3), (256, 256)]
    )
    sparse = jm.compress(jm.prune(w))
    if how == "captured":
        call(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = call(x)

        def replay(x):
            graph.replay()
            return result
    else:
        replay = torch.compile(call, fullgraph=True, mode=how)
    for _ in range(4):
        x.normal_()
        assert_identical(replay(x), call(x))


@jm.kernel
def increment(x, out):
    out[0] = x[0] + 1


def incremented(x: torch.Tensor) -> torch.Tensor:
    increment[1](x, out := torch.empty_like(x))
    return out


TRACERS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "pre_dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "jit": lambda f, x: torch.jit.trace(f, x),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_launch_is_traced_only_inside_a_custom_op(tracer):
    trace = TRACERS[tracer]
    for call, x in (incremented, torch.ones(1)), (lambda w: jm.prune(w), torch.ones(4, 8).half()):
        with pytest.raises(TypeError, match="custom_op"):
            trace(call, x)
    op = torch.library.custom_op(f"tests::incremented_{tracer}", incremented, mutates_args=())
    op.register_fake(torch.empty_like)
    assert trace(lambda x: op(x), torch.ones(1))(torch.tensor([5.0])) == 6


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_the_jit_traces_a_launch_inside_an_autograd_function():
    class Increment(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return incremented(x)

    assert torch.jit.trace(lambda x: Increment.apply(x), torch.ones(1))(torch.tensor([5.0])) == 6
