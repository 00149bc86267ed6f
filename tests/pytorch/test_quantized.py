"""Quantised layers, their state dicts, and their hooks and faults."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, save
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import jointmatrix as jm
from jointmatrix.runtime import kernel
from jointmatrix.torch import Fault, convert, inject, random_faults
from jointmatrix.torch.activations import quantize_rows, round_rows

INPUTS, OUTPUTS = 301, 24
KINDS = "int4", "int8", "float8", "ordered int4", "sparse int8", "sparse float8", "gpt2 int4", "gpt2 float8"
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def dense(kind):
    if "gpt2" in kind:
        from transformers.pytorch_utils import Conv1D

        return Conv1D(OUTPUTS, INPUTS)
    layer = nn.Linear(INPUTS, OUTPUTS)
    if "sparse" in kind:
        layer.weight[:, ::2] = 0
    return layer


def build(kind, device="cpu", dtype=torch.float32):
    """The layer, the weight that it was made of, and an input."""
    layer = dense(kind).to(device, dtype)
    weight = layer.weight.clone()
    convert(layer, sparse="sparse" in kind, quantize=kind.split()[-1])
    if "ordered" in kind:
        order = torch.randperm(INPUTS)
        layer.load_state_dict(layer.state_dict() | {"weight_order": order.int()})
        weight = weight[:, order.argsort()]
    return layer, weight, torch.randn(2, 3, INPUTS).to(device, dtype)


def reference(layer, kind, x, weight=None):
    weight, x = layer.weight.dequantize() if weight is None else weight, x.float()
    if "float8" in kind:
        x = quantize_rows(x.flatten(0, -2), None).dequantize().view_as(x)
    return x @ (weight if "gpt2" in kind else weight.T) + layer.bias


def assert_near(x, y, tolerance=1e-3):
    assert x.shape == y.shape and (x.float() - y).abs().max() <= tolerance * y.abs().max()


@pytest.mark.thorough(but="cpu-(int4|float8)")
@each_kind
def test_it_multiplies_by_the_rounded_weights(device, kind):
    layer, weight, x = build(kind, device)
    assert_near(
        layer.weight.dequantize(), weight, {"4": 1 / 15, "8": 1 / 250 if "int" in kind else 1 / 27}[kind[-1]]
    )
    assert_near(layer(x), reference(layer, kind, x))
    assert layer(x[:0]).shape == (0, 3, OUTPUTS)
    with pytest.raises(ValueError, match="302"):
        layer(x.new_ones(2, INPUTS + 1))
    with torch.enable_grad(), pytest.raises(RuntimeError, match="no gradient"):
        layer(x.requires_grad_()).sum().backward()


@pytest.mark.thorough
@each_kind
def test_it_compiles_exports_and_casts(device, kind):
    layer, _, x = build(kind, device, torch.bfloat16)
    expected, state = layer(x), copy.deepcopy(layer.state_dict())
    assert expected.dtype == torch.bfloat16
    assert_near(expected, reference(layer, kind, x), 0.01)
    assert_near(layer(x[0, 0]), expected[0, 0].float(), 0.01)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), expected) and torch.equal(compiled(x[:1]), layer(x[:1]))
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), expected)
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert counter.get_total_flops() == 2 * 6 * INPUTS * OUTPUTS
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        assert torch.equal(layer(x.float()), expected) and torch.equal(compiled(x.float()), expected)
    assert_near(layer.type(torch.float16).to(device)(x.half()), expected.float(), 0.01)
    assert all(x.equal(state[key]) for key, x in layer.state_dict().items() if key.startswith("weight"))


@pytest.mark.gpu
@each_kind
def test_the_card_gives_the_emulated_bits_also_in_a_graph(kind):
    from support import card_target

    layer, _, x = build(kind, "cuda", torch.float16)
    with jm.emulate(card_target()):
        expected = copy.deepcopy(layer).cpu()(x.cpu())
    assert torch.equal(layer(x).cpu(), expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layer(x)
    other = build(kind, "cuda", torch.float16)[0]
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(result, other(x))


@pytest.mark.thorough(but="cpu")
@pytest.mark.parametrize("width", [None, 128])
def test_inputs_are_rounded_by_token(width, backend, rng):
    x = torch.randn(5, INPUTS) * torch.tensor([1, 0, 1e30, 1e-30, 1])[:, None]
    x[4, 0] = torch.inf
    data, scales = torch.empty(5, INPUTS, dtype=torch.float8_e4m3fn), torch.empty(5, 3 if width else 1)
    backend.run(round_rows, jm.persistent, x, data, scales, width or INPUTS, (32, 128))
    result = jm.Quantized(data, scales, block=(1, width)).dequantize()
    assert ((result - x)[:4].abs() <= x[:4].abs() / 16 + x[:4].abs().amax(1, True) / 448 / 1024).all()
    assert (data[[0, 2, 3]].float().abs().amax(1) == 448).all() and result[4, 0].isnan()


@pytest.mark.thorough(but="cpu-(int4|float8)")
@each_kind
def test_it_is_copied_saved_and_loaded(device, kind):
    layer, _, x = build(kind, device)
    torch.save(layer.state_dict(), file := io.BytesIO())
    states = load(save(layer.state_dict())), torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    others = [copy.deepcopy(layer).cpu().to(device), pickle.loads(pickle.dumps(layer))]
    base = "gpt2" * ("gpt2" in kind)
    for target in (
        convert(dense(base).to(device)),
        build(f"{base} int4", device)[0],
        copy.deepcopy(layer).to("meta").to_empty(device=device),
    ):
        target.load_state_dict(states[0])
        others.append(target)
    others.append(convert(dense(base).to("meta")))
    others[-1].load_state_dict(states[1], assign=True)
    assert all(torch.equal(other(x), layer(x)) for other in others)
    with pytest.raises(TypeError, match="use load_state_dict"):
        torch.func.functional_call(layer, states[1], x)


def test_it_rounds_a_dense_weight_that_it_loads():
    layer, original = build("int4")[0], dense("")
    address = layer.weight_data.data_ptr()
    layer.load_state_dict(original.state_dict())
    assert_close(layer.state_dict(), convert(original, quantize="int4").state_dict(), rtol=0, atol=0)
    assert layer.weight_data.data_ptr() == address
    missing, unexpected = layer.load_state_dict({"bias": layer.bias, "other": layer.bias}, strict=False)
    assert "weight_data" in missing and unexpected == ["other"]


def test_the_first_formats_state_dict_still_loads():
    state = load_file(Path(__file__).parents[1] / "data/quantized_linear_v1.safetensors")
    model = convert(nn.Sequential(*[nn.Linear(131, 2, bias=False) for _ in range(3)]))
    expected = state.pop("expected")
    model.load_state_dict(state)
    assert torch.equal(torch.stack([layer.weight.dequantize() for layer in model]), expected)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        (
            "weight_scales",
            lambda x: x[:, :2],
            r"weight_scales must be floats of shape \(24, 3\), not .* \(24, 2\)",
        ),
        ("weight_scales", lambda x: x / 0, "weight_scales .* has a NaN"),
        ("weight_zeros", lambda x: x.T, r"weight_zeros must be uint8 of shape \(24, 3\)"),
        ("weight_zeros", None, "weight_zeros is missing"),
        ("weight_data", lambda x: x.half(), r"weight_data must be uint8 of shape \(24, 151\), not float16"),
        ("weight_order", lambda x: x // 2, "must hold each of 0 to 300 once"),
        ("weight_format", lambda x: x + 1, "has version 2; upgrade"),
        ("weight_format", lambda x: -x, "is no format"),
    ],
    ids=lambda x: x.split()[0] if isinstance(x, str) else "",
)
def test_a_damaged_state_dict_leaves_its_layer_as_it_was(key, change, message):
    state = build("ordered int4")[0].state_dict()
    damaged = state.pop(key)
    for layer in build("int4")[0], convert(dense("")):
        before = copy.deepcopy(layer.state_dict())
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state | ({key: change(damaged)} if change else {}))
        assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_what_is_not_quantised_is_named():
    model = nn.Sequential(nn.Embedding(OUTPUTS, INPUTS), *[dense("") for _ in range(4)])
    model[1].weight, model[3].weight = model[0].weight, model[2].weight
    model[4].weight[0, 0] = torch.inf
    with pytest.raises(ValueError, match=r"NaN or an infinity cannot be quantised: 4, of shape \(24, 301\)"):
        convert(model, quantize="int4")
    with pytest.raises(ValueError, match="quantize must be"):
        convert(model, quantize="int3")
    assert all(type(layer) is nn.Linear for layer in model[1:])
    model[4].weight[0, :128] = 0
    with pytest.warns(UserWarning, match="1: not quantised, since another kind of layer shares its weight"):
        convert(model, quantize="int4")
    assert model[2].weight_data is model[3].weight_data
    assert not model[4].weight.dequantize()[0, :128].any()
    with pytest.warns(UserWarning, match=r"the model: not quantised, since its weights are uint4 .* already"):
        convert(model[2], quantize="int8")


@pytest.mark.thorough
@pytest.mark.parametrize(("scheme", "bits"), [("int4", 4 + 16 / 128), ("int8", 8), ("float8", 8)])
def test_a_layer_takes_little_more_than_its_packed_bytes(scheme, bits):
    layer = convert(nn.Linear(1024, 256, bias=False).half(), quantize=scheme)
    held = sum(x.untyped_storage().nbytes() for x in (*layer.parameters(), *layer.buffers()))
    assert 1 <= 8 * held / (1024 * 256 * bits) < 1.02


def test_a_sparse_int8_layer_keeps_its_metadata_once():
    layer = nn.Linear(512, 128, bias=False).half()
    layer.weight.data = jm.prune(layer.weight.data)
    convert(layer, sparse=True, quantize="int8")
    held = sum(x.untyped_storage().nbytes() for x in layer.buffers())
    assert 1 <= held / (512 * 128 * 5 / 8) < 1.02

    # Hopper's plain sparse kernel reads the other copy, so these values must not share its plan.
    own, x = layer.weight.data, torch.randint(-9, 9, (16, 512), dtype=torch.int8)
    with jm.emulate("sm_90", check=True):
        for w in jm.Sparse(own.values, own.metadata, own.shape, own.dtype), own:
            assert torch.equal(jm.matmul(w, x.T), own.to_dense().int() @ x.T.int())


@pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated")
def test_pytorchs_quantiser_is_refused():
    with pytest.raises(TypeError, match="quantise the model before convert"):
        torch.ao.quantization.quantize_dynamic(convert(nn.Sequential(nn.Linear(32, 32))))


@pytest.mark.thorough
def test_torchao_is_refused_after_convert_and_works_before_it():
    """It is no part of the dev extra, since transformers would then import it in each test process."""
    pytest.importorskip("torchao")
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, x = convert(nn.Sequential(nn.Linear(32, 32))), torch.randn(2, 32)
    expected = model(x)
    with pytest.raises(TypeError, match="quantise the model before convert"):
        quantize_(model, Int8WeightOnlyConfig())
    assert torch.equal(model(x), expected)
    quantize_(other := nn.Sequential(nn.Linear(32, 32)), Int8WeightOnlyConfig())
    expected = other(x)
    with pytest.warns(UserWarning, match="its weight is not a plain tensor"):
        assert torch.equal(convert(other)(x), expected)


@pytest.mark.thorough
def test_a_traced_product_of_quantized_operands(device):
    x = torch.randn(5, 256, device=device).half()
    p, q = (jm.quantize(z, jm.float8_e4m3fn) for z in (x, torch.randn(7, 256, device=device)))
    for a, b in (x, q), (p, q), (p.data, q), (p.data, q.data), (x, q.data), (q, x):
        torch.compiler.reset()
        compiled = torch.compile(lambda a, b: jm.matmul(a, b.T) * 2, fullgraph=True, backend="aot_eager")
        assert_close(compiled(a, b), jm.matmul(a, b.T) * 2, rtol=0, atol=0)


@pytest.mark.thorough(but="cpu-ordered")
@each_kind
def test_a_weights_fault_lands_in_the_stored_bits(device, kind):
    layer, _, x = build(kind, device)
    clean, bits, (row, k) = layer(x), int(kind[-1]), (7, 133)
    at = (k, row) if "gpt2" in kind else (row, k)
    state = copy.deepcopy(layer.state_dict())
    place = int((state["weight_order"] == k).nonzero()) if "ordered" in kind else k
    byte, shift = (place // 2, place % 2 * 4) if bits == 4 else (place // 2 if "sparse" in kind else place, 0)
    state["weight_data"].view(torch.uint8)[row, byte] ^= 1 << bits - 1 + shift
    (by_hand := copy.deepcopy(layer)).load_state_dict(state)
    assert (by_hand.weight.dequantize() != layer.weight.dequantize()).nonzero().tolist() == [[*at]]
    with inject(layer, Fault("", "weight", at, bits - 1)):
        assert torch.equal(layer(x), by_hand(x))
    assert torch.equal(layer(x), clean) and not torch.equal(by_hand(x), clean)
    with pytest.raises(ValueError, match=f"0 to {bits - 1}"), inject(layer, Fault("", "weight", at, bits)):
        pass


@pytest.mark.thorough
@each_kind
def test_faults_and_hooks_have_a_plain_layers_coordinates(device, kind):
    layer, _, x = build(kind, device)
    clean, index, steps = layer(x), (1, 2, 7), 2 if "sparse" in kind else 3
    weight, bits = (133, 7) if "gpt2" in kind else (7, 133), int(kind[-1])
    flips = torch.zeros(layer.weight.shape, dtype=torch.uint8, device=device)
    flips[weight] = 1 << bits - 1
    for fault, hook in [
        (Fault("", "weight", weight, bits - 1), jm.BitMask(flip=flips)),
        (Fault("", "input", index, 31), lambda v, *at: -v if at == index else v),
        (Fault("", "accumulator", index, 31, step=0), lambda v, *at: -v if at == (*index, 0) else v),
    ]:
        with inject(layer, fault):
            expected = layer(x)
        setattr(layer, f"on_{fault.site}", hook)
        assert_near(layer(x), expected, 1e-5)
        setattr(layer, f"on_{fault.site}", None)
    assert (expected != clean).nonzero().tolist() == [[*index]]
    with inject(layer, Fault("", "accumulator", index, 31)):
        result = layer(x)
        assert_close(result[index], 2 * layer.bias[7] - clean[index])
        if device != "cpu":
            from support import card_target

            with jm.emulate(card_target()):
                assert torch.equal(layer.cpu()(x.cpu()), result.cpu())
            layer.to(device)
    with (
        pytest.raises(ValueError, match=f"0 to {steps - 1}"),
        inject(layer, Fault("", "accumulator", index, 0, step=steps)),
    ):
        layer(x)

    compiled = kernel._executable.cache_info().misses
    for site in "weight", "input", "accumulator", "output":
        for fault in random_faults(layer, x, 50, site):
            with inject(layer, fault):
                layer(x)
    assert kernel._executable.cache_info().misses == compiled
