"""`convert` and its dense layers."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import jointmatrix as jm
from jointmatrix.torch import convert

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def small_model():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, (2, 3), padding=(1, 2), groups=2, bias=False, padding_mode="reflect"),
        nn.Flatten(2),
        nn.Linear(30, 8),
        nn.ReLU(inplace=True),
    ).double()


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_model_keeps_its_parameters_and_trains_alike(compiles, device):
    model, x = small_model().to(device), torch.randn(2, 3, 7, 7, dtype=torch.float64, device=device)
    original, parameters = copy.deepcopy(model), dict(model.named_parameters())
    assert convert(convert(model)) is model and repr(model).count("jointmatrix.") == 3
    assert [*model.state_dict()] == [*original.state_dict()]
    assert all(x is parameters[name] for name, x in model.named_parameters())
    assert_close(model(x), original(x))
    expected = torch.autograd.grad(original(x).square().sum(), [*original.parameters()])
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiles else model
    assert_close(torch.autograd.grad(run(x).square().sum(), [*parameters.values()]), expected)


def test_ties_hooks_and_copies_survive():
    model, calls = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10)), []
    model[1].weight = model[0].weight
    handle = model[1].register_forward_hook(lambda *_: calls.append(1))
    result = convert(model)(tokens := torch.arange(10))
    handle.remove()
    torch.save(model, file := io.BytesIO())
    for other in model, copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert other[1].weight is other[0].weight and type(other[1]) is type(model[1]) is not nn.Linear
        assert torch.equal(other(tokens), result)
    assert calls == [1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_emulation_reaches_a_layer(mode):
    layer, x = convert(nn.Linear(256, 64).half()), torch.randn(64, 256).half()
    with mode(), jm.emulate("sm_90"):
        result, expected = layer(x), jm.matmul(x, layer.weight.detach().T, layer.bias.detach())
    assert torch.equal(result, expected) and not torch.equal(result, layer(x))


SIGN = torch.zeros(5, 8, dtype=torch.int32)
SIGN[1, 6] = -(2**31)


@pytest.mark.thorough(but="function-dense|^mask-dense")
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("hook", "changed"),
    [
        (lambda v, out, k: -v if (out, k) == (1, 6) else v, (1, 6)),
        (jm.BitMask(flip=SIGN), (1, 6)),
        (jm.BitMask(flip=SIGN[1]), (slice(None), 6)),
        (lambda v: -v, ...),
    ],
    ids=["function", "mask", "row of a mask", "value alone"],
)
@torch.no_grad()
def test_a_linear_layers_hooks_get_its_tensors_coordinates(hook, changed, sparse):
    layer, x = nn.Linear(8, 5), torch.randn(2, 3, 8)
    layer.weight[:, 1::2] = 0
    faulty, faulty_x = copy.deepcopy(layer), x.clone()
    faulty.weight[changed] *= -1
    faulty_x[1, 2, 4] = 0
    convert(layer, sparse).on_weight = hook
    layer.on_input = lambda v, batch, row, k: 0 if (batch, row, k) == (1, 2, 4) else v
    assert layer.on_weight is hook
    assert_close(layer(x), faulty(faulty_x))
    assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x), faulty(faulty_x))
    layer.on_input = layer.on_weight = None
    assert not torch.allclose(layer(x), faulty(x))
    with pytest.raises(ValueError, match=r"\(8, 5\), which does not broadcast to \(5, 8\)"):
        layer.on_weight = jm.BitMask(flip=SIGN.T)


def test_a_convolutions_hooks():
    layer, x = nn.Conv2d(3, 4, 3, padding=1), torch.randn(2, 3, 5, 5)
    expected = nn.functional.conv2d(
        x + 1, layer.weight * (torch.arange(4) != 2).view(4, 1, 1, 1), layer.bias, 1, 1
    )
    convert(layer).on_input, layer.on_weight = lambda v: v + 1, lambda v, k, c, r, s: 0 if k == 2 else v
    assert_close(layer(x), expected)
    with pytest.raises(RuntimeError, match="no gradient"):
        layer(x).sum().backward()


@pytest.mark.parametrize("padding", [2, "same"])
@pytest.mark.parametrize("mode", ["zeros", "circular"])
def test_conv1d(padding, mode):
    layer = nn.Conv1d(4, 6, 4, 1, padding, groups=2, padding_mode=mode).double()
    ours = convert(copy.deepcopy(layer))
    for x in torch.randn(2, 9, 4).double().mT, torch.randn(4, 9).double():
        with warnings.catch_warnings(action="ignore"):  # that "same" pads unevenly
            assert_close(ours(x), layer(x), check_stride=True)
            assert_close(*(torch.autograd.grad(y(x).sin().sum(), y.weight) for y in (ours, layer)))


@torch.no_grad()
def test_gpt2_is_converted_compressed_saved_and_loaded(tmp_path):
    from transformers import GPT2Config, GPT2Model

    def new_model():
        return GPT2Model(GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=9, n_positions=4)).eval()

    model, tokens = new_model(), torch.arange(4)[None]
    layers = [x for x in model.modules() if type(x).__name__ == "Conv1D"]
    for layer in layers:
        layer.weight.copy_(jm.prune(layer.weight.T).T)
    dense, expected = copy.deepcopy(model.state_dict()), model(tokens)[0]
    assert_close(convert(model)(tokens)[0], expected)
    assert repr(model).count("jointmatrix.Conv1D") == 4
    assert torch.equal(pickle.loads(pickle.dumps(model))(tokens)[0], model(tokens)[0])

    convert(model, sparse=True).save_pretrained(tmp_path)
    assert layers[0].weight.shape == (16, 48) and layers[0].weight_values.shape == (48, 8)
    assert_close(GPT2Model.from_pretrained(tmp_path).state_dict(), dense, rtol=0, atol=0)
    loaded = convert(new_model())
    for state in model.state_dict(), dense:
        loaded.load_state_dict(state)
        assert_close(copy.deepcopy(loaded)(tokens)[0], expected)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.filterwarnings("error")
def test_a_layer_that_is_parametrized_later_stays_converted():
    layer = nn.utils.parametrizations.weight_norm(convert(nn.Linear(4, 4, bias=False)))
    layer.on_weight = lambda v: 0
    assert not convert(layer)(torch.ones(4)).any()


def test_layers_that_are_left_are_named():
    layers = {
        "plain": nn.Linear(4, 4),
        "own": Doubled(4, 4),
        "complex": nn.Linear(4, 4, dtype=torch.complex64),
        "normed": nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
        "lazy": nn.LazyLinear(4),
        "wrapped": nn.Linear(4, 4),
    }
    layers["wrapped"].forward = lambda x: x
    before = {name: type(layer) for name, layer in layers.items()}
    with pytest.warns(UserWarning) as caught:
        convert(nn.ModuleDict(layers))
    named = [line.split(":")[0].strip() for line in str(caught[0].message).splitlines()[1:]]
    assert named == [name for name, layer in layers.items() if type(layer) is before[name]] == [*layers][1:]
    with pytest.raises(TypeError, match="not OrderedDict"):
        convert(layers["plain"].state_dict())


@torch.no_grad()
def test_pytorchs_encoder_does_not_skip_the_converted_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False] * 3, [False, False, True]])
    expected = model(x)
    with pytest.warns(UserWarning, match="layers.0.self_attn.out_proj: not converted"):
        convert(model)
    assert_close(model(x, src_key_padding_mask=padding)[0], expected[0])
    model.layers[0].linear1.on_weight = lambda v: 0
    assert not torch.allclose(model(x), expected)


@torch.no_grad()
@pytest.mark.parametrize(
    "padding", [None, torch.tensor([[False] * 3, [False, False, True]])], ids=["full", "padded"]
)
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: nn.ModuleList([x])], ids=["alone", "listed"])
def test_pytorchs_encoder_does_not_skip_a_layer_that_was_converted_without_it(wrap, padding):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, zeroed = torch.randn(2, 3, 8), copy.deepcopy(model)
    zeroed.layers[0].linear1.weight.zero_()
    convert(wrap(model.layers[0].linear1))
    model.layers[0].linear1.on_weight = lambda v: 0
    with warnings.catch_warnings(action="ignore"):  # that PyTorch's nested tensors are a prototype
        assert_close(model(x, src_key_padding_mask=padding), zeroed(x, src_key_padding_mask=padding))


@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "image",
    [
        lambda: torch.randn(5, 6, 3).permute(2, 0, 1),
        lambda: torch.randn(5, 6, 3).permute(2, 0, 1)[None],
        lambda: torch.randn(1, 5, 6, 3).permute(0, 3, 1, 2),
        lambda: torch.randn(2, 5, 6, 3).permute(0, 3, 2, 1),
        lambda: torch.randn(2, 5, 3, 6).transpose(1, 2),
    ],
    ids=["HWC", "HWC as a batch", "NHWC", "NWHC", "NHCW"],
)
def test_a_convolutions_result_has_pytorchs_layout(image, weights):
    layer, x = nn.Conv2d(3, 4, 3).to(memory_format=weights), image()
    expected = layer(x)
    assert_close(convert(layer)(x), expected, check_stride=True)


@pytest.mark.parametrize("name", ["on_input", "on_weight", "on_accumulator", "on_output"])
@pytest.mark.thorough(but="input|weight")
def test_a_hook_is_never_ignored(name):
    for layer in nn.Linear(4, 4, bias=False), nn.Conv1d(4, 4, 1, bias=False), nn.Conv2d(4, 4, 1, bias=False):
        setattr(layer, name, lambda v: 0)
        assert not convert(layer)(torch.ones(4, 4, 4)).any()
        with pytest.raises(TypeError, match=f"{name} must be a function .* not the module ReLU"):
            setattr(layer, name, nn.ReLU())


@pytest.mark.parametrize("name", ["epilogue", "on_a", "on_b", "on_weights"])
@pytest.mark.parametrize("hook", [jm.BitMask(flip=1), lambda x: 0], ids=["mask", "function"])
def test_a_hook_that_a_layer_lacks_is_refused(name, hook):
    for layer in convert(nn.Linear(4, 4)), convert(nn.Conv2d(1, 1, 1)), convert(nn.Linear(1, 1), sparse=True):
        with pytest.raises(AttributeError, match=f"no hook {name}, only on_input, on_weight, on_acc"):
            setattr(layer, name, hook)
        layer.on_loan = True
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    setattr(model[1], name, hook)
    with pytest.raises(AttributeError, match=f"no hook {name}"):
        convert(model)
    assert type(model[0]) is nn.Linear
