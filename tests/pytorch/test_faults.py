"""A layer's hooks on its sums and its output, and `Fault`, `inject` and `random_faults`."""

import copy
import dataclasses
from collections import Counter

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import jointmatrix as jm
from jointmatrix.runtime import kernel
from jointmatrix.torch import Fault, convert, inject, random_faults

WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def gpt2(inputs, outputs):
    from transformers.pytorch_utils import Conv1D

    layer = Conv1D(outputs, inputs)
    nn.init.normal_(layer.weight)
    return layer


def pruned(layer):
    weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.T
    weight[:, ::2] = 0
    return layer


def integers(layer):
    layer.weight = nn.Parameter(torch.randint(-9, 9, layer.weight.shape, dtype=torch.int8), False)
    return layer


def float8(layer):
    layer.weight = nn.Parameter((8 * layer.weight).to(torch.float8_e4m3fn), False)
    return layer


# Each has an index of its weight, and one that its input and its output both have.
LAYERS = {
    "linear": (lambda: nn.Linear(80, 9), (2, 5, 80), (7, 33), (1, 4, 7)),
    "half": (lambda: nn.Linear(80, 9).half(), (5, 80), (7, 33), (4, 7)),
    "double": (lambda: nn.Linear(80, 9).double(), (80,), (7, 33), (7,)),
    "int8": (lambda: integers(nn.Linear(80, 9, bias=False)), (5, 80), (7, 33), (4, 7)),
    "float8": (lambda: float8(nn.Linear(300, 9)), (5, 300), (7, 33), (4, 7)),
    "float8 conv": (lambda: float8(nn.Conv1d(12, 9, 3, padding=1)), (12, 10), (7, 3, 2), (7, 4)),
    "sparse": (lambda: pruned(nn.Linear(80, 9).half()), (5, 80), (7, 39), (4, 7)),
    "gpt2": (lambda: gpt2(80, 9), (2, 5, 80), (33, 7), (1, 4, 7)),
    "sparse gpt2": (lambda: pruned(gpt2(80, 9)), (2, 5, 80), (33, 7), (1, 4, 7)),
    "conv1d": (lambda: nn.Conv1d(12, 9, 3, padding=1), (12, 10), (7, 3, 2), (7, 4)),
    "conv2d": (lambda: nn.Conv2d(8, 9, 3, 2, 1).half(), (2, 8, 9, 9), (7, 3, 2, 1), (1, 7, 2, 4)),
    "reflecting": (
        lambda: nn.Conv2d(8, 9, (3, 2), 1, "same", padding_mode="reflect"),
        (8, 5, 5),
        (7, 3, 2, 1),
        (7, 4, 4),
    ),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def build(name, device="cpu"):
    """The layer before `convert`, an input, and the indices."""
    make, shape, *indices = LAYERS[name]
    layer = make().to(device)
    return layer, (4 * torch.randn(shape)).to(layer.weight.dtype).to(device), *indices


def converted(layer, name):
    return convert(copy.deepcopy(layer), sparse="sparse" in name)


def bits(x):
    return x.detach().view(WORDS[x.itemsize])


def by_hand(x, index, bit, kind):
    word, mask = int(bits(x)[index]) % 256**x.itemsize, 1 << bit
    word = {"flip": word ^ mask, "set": word | mask, "clear": word & ~mask}[kind]
    bits(x)[index] = word - (word >> 8 * x.itemsize - 1) * 256**x.itemsize
    return x


def same(x, y):
    return torch.equal(bits(x).cpu(), bits(y).cpu())


@pytest.mark.thorough(but="linear|sparse gpt2")
@each_layer
def test_a_fault_equals_changing_that_bit_by_hand(name, device):
    original, x, weight, index = build(name, device)
    layer, given = converted(original, name), x.clone()
    clean, top = layer(x), 8 * x.itemsize - 1
    for bit, kind in (top, "flip"), (top - 2, "set"), (top - 2, "clear"):
        changed = copy.deepcopy(original)
        by_hand(changed.weight, weight, bit, kind)
        for site, at, expected in [
            ("weight", weight, converted(changed, name)(x)),
            ("input", index, layer(by_hand(x.clone(), index, bit, kind))),
            ("output", index, by_hand(clean.clone(), index, bit, kind)),
        ]:
            with inject(layer, Fault("", site, at, bit, kind)):
                assert same(layer(x), expected), (site, kind)
            assert kind != "flip" or not same(expected, clean)
            assert same(layer(x), clean) and same(x, given)


@pytest.mark.thorough(but="linear")
@each_layer
def test_a_fault_in_a_partial_sum_changes_only_its_output(name, device):
    original, x, _, index = build(name, device)
    layer, sign = converted(original, name), 63 if name == "double" else 31
    clean, results = layer(x), []
    for step in 0, None:
        with inject(layer, Fault("", "accumulator", index, sign, step=step)):
            results.append(layer(x))
        assert (results[-1] != clean).nonzero().tolist() == [[*index]]
    if clean.is_floating_point():
        bias = original.bias[7]
        assert_close(results[1][index], 2 * bias - clean[index], atol=1e-2, rtol=1e-2)
        assert not same(*results)
    if device != "cpu":
        from support import card_target

        with inject(layer, Fault("", "accumulator", index, 22, step=1)):
            on_card = layer(x)
            with jm.emulate(card_target()):
                assert same(layer.cpu()(x.cpu()), on_card)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["linear", "conv1d"])
def test_the_last_step_of_tf32x3(name):
    original, x, _, index = build(name)
    original.bias.zero_()
    layer = convert(original, precision="tf32x3")
    with inject(layer, Fault("", "accumulator", index, 31)):
        result = layer(x)
    assert result[index] == -layer(x)[index]


def test_many_faults_act_in_order_after_the_layers_own_hook():
    layer, x = convert(nn.Linear(48, 9, bias=False)), torch.ones(2, 5, 48)
    layer.weight.fill_(1)
    first, second = (
        Fault("", "accumulator", (0, 1, 2), 31, step=0),
        Fault("", "accumulator", (1, 4, 0), 31, "set"),
    )
    expected = torch.full((2, 5, 9), 48.0)
    expected[0, 1, 2], expected[1, 4, 0] = 16, -48
    with inject(layer, first), inject(layer, second, second):
        assert torch.equal(layer(x), expected)
    with inject(layer, first, first, second, dataclasses.replace(second, kind="clear")):
        assert (layer(x) == 48).all()
    layer.on_accumulator = lambda v: 2 * v
    with inject(layer, first):
        assert layer(x)[0, 1, 1:3].tolist() == [224, -32]


def test_a_weights_fault_reaches_what_is_tied_to_it_and_ends_with_an_exception():
    model, tokens = nn.Sequential(nn.Embedding(10, 80), nn.Linear(80, 10)), torch.arange(10)[None]
    model[1].weight = model[0].weight
    clean, before = convert(model)(tokens), model[0].weight.clone()
    faults = (
        Fault("1", "weight", (3, 5), 30),
        Fault("1", "weight", (3, 5), 2),
        Fault("1", "output", (0, 0, 0), 3),
    )
    with pytest.raises(KeyError), inject(model, *faults):
        assert (model[0].weight != before).nonzero().tolist() == [[3, 5]]
        raise KeyError
    assert same(model[0].weight, before) and same(model(tokens), clean)


def small_model():
    return convert(nn.Sequential(nn.Conv1d(12, 4, 3), nn.BatchNorm1d(4), nn.Linear(8, 9))), torch.randn(
        2, 12, 10
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (Fault("3", "input", 0, 0), "no such module; its converted layers are '0', '2'"),
        (Fault("1", "input", 0, 0), "a BatchNorm1d there, which is not converted"),
        (Fault("2", "weight", (9, 0), 0), r"shape \(9, 8\), so the index must be \(0 to 8, 0 to 7\)"),
        (Fault("2", "weight", (0, -1), 0), "0 to 7"),
        (Fault("2", "weight", (0, 0), 32), "bit must be 0 to 31"),
        (Fault("2", "input", (0, 0), 0), r"\(0 to 1, 0 to 3, 0 to 7\)"),
        (Fault("2", "output", (0, 0, 0), -1), "bit must be 0 to 31"),
        (Fault("0", "accumulator", (0, 0, 8), 0), r"\(0 to 1, 0 to 3, 0 to 7\)"),
        (Fault("0", "accumulator", (0, 0, 0), 0, step=3), "step must be 0 to 2"),
        (Fault("2", "accumulator", (0, 0, 0), 32), "bit must be 0 to 31"),
    ],
)
def test_a_bad_fault_has_the_valid_range(fault, message):
    model, x = small_model()
    clean = model(x)
    with pytest.raises(ValueError, match=message), inject(model, Fault("0", "weight", (0, 0, 0), 30), fault):
        model(x)
    assert same(model(x), clean)


def test_other_bad_faults():
    model, _ = small_model()
    with (
        pytest.raises(ValueError, match=r"never applied.*: '2'"),
        inject(model, Fault("2", "weight", (0, 0), 0)),
    ):
        pass
    sparse = convert(pruned(nn.Linear(8, 2)), sparse=True)
    with pytest.raises(ValueError, match="was pruned"), inject(sparse, Fault("", "weight", (0, 4), 0)):
        pass
    with pytest.raises(TypeError, match=r"\*faults"), inject(model, [Fault("2", "weight", (0, 0), 0)]):
        pass
    for arguments, error, message in [
        (("bias", 0, 0), ValueError, "site must be one of 'weight', 'input'"),
        (("input", 0, 0, "stuck"), ValueError, "kind must be one of 'flip'"),
        (("input", 0, 0, "flip", 1), ValueError, "only a fault in an accumulator has a step"),
        (("input", (0.5,), 0), TypeError, "must be integers"),
    ]:
        with pytest.raises(error, match=message):
            Fault("2", *arguments)


@pytest.mark.parametrize(
    ("site", "sizes"),
    [("weight", (144, 72)), ("input", (240, 64)), ("accumulator", (192, 72)), ("output", (64, 72))],
)
def test_random_faults_are_even_and_compile_nothing(site, sizes, device):
    model, x = (part.to(device) for part in small_model())
    before = copy.deepcopy(model.state_dict())
    faults = random_faults(model, x, 1000, site)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert (
        faults
        == random_faults(model, {"input": x}, 1000, site)
        != random_faults(model, (x,), 1000, site, seed=1)
    )
    assert Counter(fault.layer for fault in faults)["0"] / 1000 == pytest.approx(
        sizes[0] / sum(sizes), abs=0.05
    )
    assert {fault.bit for fault in faults} == {*range(32)}

    with inject(model, *{fault.layer: fault for fault in faults}.values()):
        model(x)
    compiled = kernel._executable.cache_info().misses
    for chosen in *zip(faults[: 100 if device == "cpu" else None]), faults[:7], faults:
        with inject(model, *chosen):
            model(x)
    assert kernel._executable.cache_info().misses == compiled


def test_random_faults_keep_to_stored_weights_and_the_given_bits():
    layer, x = convert(pruned(nn.Linear(9, 2)), sparse=True), torch.ones(9)
    faults = random_faults(layer, x, 200, "weight", kind="set", bits=range(23, 25))
    assert {(fault.bit, fault.kind) for fault in faults} == {(23, "set"), (24, "set")}
    assert {fault.index[1] for fault in faults} == {1, 3, 5, 7, 8}
    with pytest.raises(ValueError, match="bits must be some of 0 to 31"):
        random_faults(layer, x, 1, "weight", bits=[32])
    with pytest.raises(ValueError, match="call convert first"):
        random_faults(nn.Linear(9, 2), x, 1, "input")


@pytest.mark.thorough(but="half")
@pytest.mark.parametrize("name", ["half", "sparse gpt2", "conv1d", "conv2d"])
def test_hooks_get_their_tensors_coordinates_and_type(name, request):
    original, x, weight, index = build(name)
    layer, at, sign = (
        converted(original, name),
        (0, *index) if name == "conv1d" else index,
        8 * x.itemsize - 1,
    )
    flips = torch.zeros_like(bits(layer(x)))
    by_hand(flips, index, sign, "flip")
    for site, place, hook in [
        ("weight", weight, lambda v, *where: -v if where == weight else v),
        ("input", index, lambda v, *where: -v if where == at else v),
        ("accumulator", index, lambda v, *where: -v if where == (*at, 1) else v),
        ("output", index, lambda v, *where: -v if where == at else v),
        ("output", index, jm.BitMask(flip=flips)),
    ]:
        is_sum = site == "accumulator"
        with inject(layer, Fault("", site, place, 31 if is_sum else sign, step=1 if is_sum else None)):
            expected = layer(x)
        setattr(layer, f"on_{site}", hook)
        assert_close(layer(x), expected, rtol=0, atol=0, check_stride=True)
        if request.config.getoption("thorough"):
            torch.compiler.reset()
            assert same(torch.compile(layer, fullgraph=True, backend="eager")(x), expected)
        setattr(layer, f"on_{site}", None)


@pytest.mark.thorough
def test_a_fault_reaches_a_compiled_model():
    model, x = small_model()
    compiled, fault = torch.compile(model, backend="eager"), Fault("0", "accumulator", (0, 1, 2), 31)
    clean = compiled(x)
    with inject(model, fault):
        assert same(compiled(x), model(x)) and not same(model(x), clean)
    assert same(compiled(x), clean)
