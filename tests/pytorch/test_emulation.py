"""Inside `jm.emulate`, every product of a converted model runs on our ops."""

import contextlib
import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import has_torch_function
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import jointmatrix as jm
from jointmatrix.torch import convert, emulation, products

pytestmark = pytest.mark.filterwarnings("ignore:jointmatrix.torch.convert left")


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Packs(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        output, last = self.layer(pack_padded_sequence(x, [2, 5, 4], enforce_sorted=False))
        return output.data, last


def attention(**options):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **options)


def masked(kind):
    def attend(q, k, v):
        mask = torch.ones(5, 7, dtype=torch.bool, device=q.device).tril(-1)  # the first query sees no key
        return F.scaled_dot_product_attention(q, k, v, mask if kind is bool else mask.to(q.dtype).log())

    return attend


def einsum(equation):
    return lambda *operands: torch.einsum(equation, *operands)


QKV = (2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 6)
CASES = {
    "@": (lambda a, b: a @ b, (2, 3, 40), (40, 5)),
    "rmatmul": (lambda a, b: b.__rmatmul__(a), (3, 40), (40,)),
    "linalg.matmul": (torch.linalg.matmul, (3, 40), (40, 5)),
    "mm": (lambda a, b: a.mm(mat2=b), (3, 40), (40, 5)),
    "aten.mm": (torch.ops.aten.mm.default, (3, 40), (40, 5)),
    "bmm": (torch.bmm, (2, 3, 40), (2, 40, 5)),
    "mv": (torch.mv, (3, 40), (40,)),
    "dot": (torch.dot, (40,), (40,)),
    "vdot": (torch.vdot, (40,), (40,)),
    "inner": (torch.inner, (3, 40), (5, 40)),
    "vecdot": (lambda a, b: torch.linalg.vecdot(a, b, dim=0), (40, 3), (40, 1)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2), (5,), (3, 40), (40, 5)),
    "addmm_": (lambda c, a, b: c.clone().addmm_(a, b), (3, 5), (3, 40), (40, 5)),
    "addmv": (torch.addmv, (3,), (3, 40), (40,)),
    "baddbmm": (lambda c, a, b: c.baddbmm(a, b, beta=0), (1, 5), (2, 3, 40), (2, 40, 5)),
    "addbmm": (torch.addbmm, (3, 5), (2, 3, 40), (2, 40, 5)),
    "linear": (F.linear, (2, 3, 40), (5, 40), (5,)),
    "bilinear": (nn.Bilinear(6, 7, 3), (2, 6), (2, 7)),
    "multi_dot": (lambda *x: torch.linalg.multi_dot(x), (6,), (6, 7), (7, 2)),
    "tensordot": (lambda a, b: torch.tensordot(a, b, ([2, 0], [0, -1])), (3, 4, 5), (5, 2, 3)),
    "tensordot 2": (torch.tensordot, (3, 4, 5), (4, 5, 2)),
    "einsum": (einsum("bhqd, bkhd -> bhqk"), (2, 3, 4, 40), (2, 5, 3, 40)),
    "einsum implicit": (einsum("...Kb,...aK"), (2, 1, 6, 4), (3, 5, 6)),
    "einsum three": (einsum("iij,jkm,kl,l->li"), (3, 3, 4), (4, 5, 2), (5, 6), (6,)),
    "einsum broadcast": (einsum("...ij,...j->i"), (2, 3, 4), (2, 1)),
    "einsum lists": (lambda a, b: torch.einsum(a, [0, 1], b, [1, 0]), (3, 4), (4, 3)),
    "attention": (attention(), *QKV),
    "attention causal": (attention(is_causal=True, scale=0.3), *QKV),
    "attention grouped": (attention(enable_gqa=True), QKV[0], (2, 2, 7, 8), (2, 2, 7, 6)),
    "attention bool mask": (masked(bool), *QKV),
    "attention float mask": (masked(float), *QKV),
    "MultiheadAttention": (nn.MultiheadAttention(8, 2, batch_first=True).eval(), *[(2, 5, 8)] * 3),
    "Transformer": (nn.Transformer(8, 2, 1, 1, 16, 0, batch_first=True).eval(), (2, 5, 8), (2, 3, 8)),
    "conv1d": (lambda x, w: F.conv1d(x, w, None, 2, 1, 2, 2), (2, 4, 11), (6, 2, 3)),
    "conv1d same": (lambda x, w, b: F.conv1d(x, w, b, padding="same"), (4, 11), (6, 4, 3), (6,)),
    "conv2d": (lambda x, w: F.conv2d(x, w, stride=[2], padding=(1, 0)), (2, 4, 7, 6), (6, 4, 3, 2)),
    "ConvTranspose1d": (nn.ConvTranspose1d(4, 6, 3, 2, 3, 1), (4, 9)),
    "ConvTranspose2d": (nn.ConvTranspose2d(4, 6, (3, 2), (2, 1), (1, 0), 1, 2, dilation=2), (2, 4, 5, 3)),
    "LSTM": (nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True), (3, 5, 6)),
    "LSTM projected": (nn.LSTM(6, 8, 2, bias=False, proj_size=4), (5, 6)),
    "LSTM packed": (Packs(nn.LSTM(6, 8, 2, bidirectional=True)), (5, 3, 6)),
    "GRU packed": (Packs(nn.GRU(6, 8, bidirectional=True)), (5, 3, 6)),
    "RNN": (nn.RNN(6, 8), (5, 3, 6)),
    "RNN relu": (nn.RNN(6, 8, nonlinearity="relu"), (5, 3, 6), (1, 3, 8)),
    "LSTMCell": (nn.LSTMCell(6, 8), (3, 6)),
    "GRUCell": (nn.GRUCell(6, 8), (3, 6), (3, 8)),
    "RNNCell": (nn.RNNCell(6, 8, bias=False), (6,)),
}


def case(name, dtype):
    function, *shapes = CASES[name]
    model = Calls(copy.deepcopy(function) if isinstance(function, nn.Module) else function)
    return model.to(dtype), [torch.randn(shape).to(dtype) for shape in shapes]


def leaves(x):
    return [x] if isinstance(x, torch.Tensor) else [y for part in x for y in leaves(part)]


@pytest.fixture
def calls(monkeypatch):
    """Each call that stands in for one of PyTorch's: the op, its arguments and its result."""
    found = []

    def recording(op, *args, **kwargs):
        given = [x.clone() if isinstance(x, torch.Tensor) else x for x in args]  # `addmm_` overwrites one
        found.append((op, given, kwargs, result := op(*args, **kwargs)))
        return result

    for name in "matmul", "conv2d":
        monkeypatch.setattr(products, name, partial(recording, getattr(jm, name)))
    return found


@pytest.mark.thorough(but="einsum three|bool mask|Multihead|Transpose2d|LSTM packed|addmm_")
@pytest.mark.parametrize("name", CASES)
def test_a_product_means_what_it_does_in_pytorch(name, calls):
    model, inputs = case(name, torch.float64)
    expected = model(*inputs)
    with jm.emulate("cpu"):
        assert_close(convert(model)(*inputs), expected)
    assert calls


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_a_products_gradients(name):
    model, inputs = case(name, torch.float64)
    wanted = [*(x.requires_grad_() for x in inputs), *model.parameters()]

    def gradients(outputs):
        return torch.autograd.grad(sum(y.sin().sum() for y in leaves(outputs)), wanted)

    expected = gradients(model(*inputs))
    with jm.emulate("cpu"):
        outputs = convert(model)(*inputs)
    assert_close(gradients(outputs), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_product_gives_the_cards_bits(name, calls):
    """The card's softmax and gates are not the CPU's, so each product is emulated on the card's own input."""
    from support import card_target

    model, inputs = case(name, torch.float16)
    with emulation.TakeProducts():
        convert(model.cuda())(*[x.cuda() for x in inputs])
    assert calls
    for op, args, kwargs, result in calls:
        with jm.emulate(card_target()):
            emulated = op(*[x.cpu() if isinstance(x, torch.Tensor) else x for x in args], **kwargs)
        assert torch.equal(emulated, result.cpu())


def pair(k=256):
    return torch.randn(32, k).half(), torch.randn(k, 64).half()


def on(chip, a, b, **options):
    with jm.emulate(chip):
        return jm.matmul(a.detach(), b.detach(), **options)


def test_only_a_converted_model_is_emulated():
    (a, b), plain, model = pair(), Calls(torch.mm), convert(Calls(torch.mm))
    native, hopper = a @ b, on("H100", a, b)
    assert not torch.equal(native, hopper)
    with jm.emulate("A100"), jm.emulate("H100"):
        results = [model(a, b), model.forward(a, b), copy.deepcopy(model)(a, b), plain(a, b), a @ b]
        with torch.inference_mode():
            results.append(model(a, b))
    assert [torch.equal(x, hopper) for x in results] == [True, True, True, False, False, True]
    assert torch.equal(model(a, b), native)


def test_nothing_is_left_outside_the_block():
    model = convert(Calls(lambda x: 1 / 0))
    with pytest.raises(ZeroDivisionError), jm.emulate("H100"):
        model(torch.ones(1))
    assert not has_torch_function([torch.ones(1)])
    assert not any(model._forward_hooks or model._forward_pre_hooks)


@pytest.mark.thorough
def test_a_compiled_model_is_emulated():
    (a, b), graphs = pair(), []
    model = torch.compile(
        convert(Calls(torch.mm)), backend=lambda g, _: graphs.append(g) or g, fullgraph=True
    )
    native = model(a, b)
    with jm.emulate("H100"):
        emulated = model(a, b)
    assert torch.equal(emulated, on("H100", a, b)) and torch.equal(model(a, b), native)
    model(a[:7], b)
    assert len(graphs) == 2


@pytest.mark.thorough
def test_a_model_that_is_first_loaded_inside_the_block(tmp_path):
    torch.save(convert(nn.RNNCell(4, 4)), tmp_path / "model.pt")
    script = f"""
import jointmatrix as jm
with jm.emulate("H100"):
    import torch
    from torch.utils.flop_counter import FlopCounterMode
    model = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(4))
print(*counter.get_flop_counts()["Global"], torch.overrides.has_torch_function([torch.ones(1)]))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "jointmatrix.matmul False\n"


def test_a_backward_pass_uses_its_forwards_chip():
    (a, b), grad = pair(), torch.randn(32, 64).half()
    with jm.emulate("H100"):
        result = convert(Calls(torch.mm))(a.requires_grad_(), b)
    expected = on("H100", grad, b.T)
    assert not torch.equal(expected, on("cpu", grad, b.T))
    for block in contextlib.nullcontext(), jm.emulate("cpu"):
        with block:
            assert torch.equal(torch.autograd.grad(result, a, grad, retain_graph=True)[0], expected)


@pytest.mark.thorough
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_computed_again_on_the_chip(reentrant):
    (a, b), model = pair(), convert(Calls(lambda a, b: (a @ b).sin()))
    with jm.emulate("H100"):
        (expected,) = torch.autograd.grad(model(a.requires_grad_(), b).sum(), a)
        checkpoint(model, a, b, use_reentrant=reentrant).sum().backward()
    assert torch.equal(a.grad, expected)


@pytest.mark.thorough
def test_precision_and_autocast_reach_every_product():
    a, b = (x.float() * 1.001 for x in pair())
    layer = nn.Linear(256, 64, bias=False)
    layer.weight.data = b.T
    for model, inputs in (Calls(torch.mm), (a, b)), (layer, (a,)):
        expected, half = on("A100", a, b, precision="tf32"), on("A100", a.half(), b.half())
        with jm.emulate("A100"):
            assert torch.equal(convert(model, precision="tf32")(*inputs), expected)
            assert not torch.equal(convert(model)(*inputs), expected)
            with torch.autocast("cpu", torch.float16):
                assert torch.equal(model(*inputs), half)
    with pytest.raises(ValueError, match="precision must be"):
        convert(layer, precision="fast")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: F.conv3d(x[None, None, None], x[None, None, None]), "conv3d"),
        (lambda x: torch.cdist(x, x), "cdist"),
        (lambda x: x.matrix_power(3), "matrix_power"),
        (lambda x: x.cfloat() @ x.cfloat(), "matmul of torch.complex64"),
        (lambda x: torch.mm(x.to_sparse(), x), "mm of a torch.sparse_coo"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_product_that_we_cannot_take_names_itself(function, named, mode):
    model, x = convert(Calls(function)), torch.randn(30, 30)
    model(x)
    with pytest.raises(NotImplementedError, match=named), jm.emulate("H100"), mode():
        model(x)


def test_a_scripted_part_is_named():
    with pytest.warns(DeprecationWarning):
        model = nn.Sequential(torch.jit.script(nn.Linear(2, 2)))
    with pytest.warns(UserWarning, match="0: not converted, nor emulated"):
        convert(model)


def test_the_flop_counter_counts_a_layer():
    assert counted(convert(nn.Linear(8, 3)), torch.ones(5, 8)) == 2 * 5 * 8 * 3


def counted(model, *inputs):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(*inputs)
    return counter.get_total_flops()


@pytest.mark.thorough
def test_the_flop_counter_counts_a_converted_model_as_the_original():
    model, x = (
        nn.Sequential(nn.Conv2d(4, 6, 3, groups=2), nn.Flatten(2), nn.Conv1d(6, 5, 2), nn.Linear(8, 3)),
        torch.ones(2, 4, 5, 5),
    )
    model[3].weight.data[:, ::2] = 0
    expected = counted(model, x)
    assert counted(convert(model), x) == expected > 0
    convert(model, sparse=True)[0].on_weight = jm.BitMask(flip=1)
    assert counted(model, x) == expected
