"""Sparse layers, and their state dicts."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import jointmatrix as jm
from jointmatrix.torch import convert

KEYS = ["0.weight_values", "0.bias", "0.weight_metadata", "2.weight_values", "2.weight_metadata"]


def new_model():
    return nn.Sequential(nn.Linear(42, 16), nn.ReLU(), nn.Linear(16, 8, bias=False))


@torch.no_grad()
def pruned(model):
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.copy_(jm.prune(layer.weight))
    return model


@pytest.fixture
def x(device):
    return torch.randn(3, 5, 42, device=device)


@pytest.fixture
def model(device):
    return convert(pruned(new_model().to(device)), sparse=True)


def test_it_matches_the_pruned_model(x, device):
    original = pruned(new_model().to(device))
    model = convert(copy.deepcopy(original), sparse=True)
    assert [*model.state_dict()] == KEYS
    assert torch.equal(model[0].weight.to_dense(), original[0].weight)
    assert torch.equal(model.state_dict()["0.weight_metadata"], jm.compress(original[0].weight).metadata)
    for run in model, torch.compile(model, fullgraph=True, backend="aot_eager"):
        assert_close(run(x), original(x))
        with pytest.raises(RuntimeError, match="no gradient"):
            run(x).sum().backward()
        with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
            assert_close(run(x), original(x), atol=0.02, rtol=0)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


def test_copies_and_moves(model, x, device):
    expected = model(x)
    for other in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model).cpu().to(device),
    ):
        assert torch.equal(other(x), expected)
    assert_close(copy.deepcopy(model).cpu()(x.cpu()), expected.cpu())
    assert_close(copy.deepcopy(model).type(torch.float64).to(device)(x.double()).float(), expected)
    assert_close(model.half()(x.half()).float(), expected, atol=2e-3, rtol=0)


def through_torch_save(state, folder):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state, folder):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(state, folder / "model.safetensors")
    return safetensors.load_file(folder / "model.safetensors")


@pytest.mark.parametrize("store", [through_torch_save, through_safetensors])
def test_a_state_dict_loads_into_any_converted_model(store, model, x, device, tmp_path):
    state = store(model.state_dict(), tmp_path)
    sparse = convert(pruned(new_model()), sparse=True)
    emptied = copy.deepcopy(sparse).to("meta").to_empty(device=device)
    assert set(emptied.state_dict()["0.weight_metadata"].flatten().tolist()) == {0x44}
    for other in sparse.to(device), convert(new_model().to(device)), emptied:
        other.load_state_dict(state)
        assert torch.equal(other(x), model(x))
    unmade = convert(new_model().to("meta"))
    unmade.load_state_dict(state, assign=True)
    assert torch.equal(unmade.to(device)(x), model(x))


def test_a_dense_state_dict_loads_if_it_has_the_pattern(model, x, device):
    original = new_model().to(device)
    with pytest.raises(
        RuntimeError, match=r"0.weight is loaded into a sparse layer: .* row 0, columns 0 to 3"
    ):
        model.load_state_dict(original.state_dict())
    model.load_state_dict(pruned(original).state_dict())
    assert_close(model(x), original(x))


def damaged(metadata):
    metadata[3, 2] = 0x47
    return metadata


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("0.weight_metadata", damaged, "0.weight_metadata: .* row 3, columns 16 to 19"),
        ("0.weight_metadata", torch.Tensor.half, "must be uint8, not float16"),
        ("0.weight_metadata", lambda x: x[1:], r"metadata of shape \(16, 6\), not \(15, 6\)"),
        ("0.weight_metadata", torch.Tensor.tolist, "must be a tensor"),
        ("0.weight_values", lambda x: x[:, 1:], r"0.weight_values must have shape \(16, 22\)"),
    ],
)
def test_a_damaged_state_dict_leaves_its_layer_as_it_was(key, change, message, model, x, device):
    state = convert(pruned(new_model().to(device)), sparse=True).state_dict()
    state[key] = change(state[key])
    for target in model, convert(new_model().to(device)):
        before = target[0](x)
        with pytest.raises(RuntimeError, match=message):
            target.load_state_dict(state)
        assert torch.equal(target[0](x), before)


def test_missing_and_unexpected_keys(model):
    state = model.state_dict() | {"0.other": torch.ones(1)}
    del state["2.weight_metadata"], state["0.weight_values"]
    found = model.load_state_dict(state, strict=False)
    assert (found.missing_keys, found.unexpected_keys) == (
        ["0.weight_values", "2.weight_metadata"],
        ["0.other"],
    )


def tied_model():
    model = nn.Sequential(nn.Embedding(8, 8), *(nn.Linear(8, 8) for _ in range(4)))
    model[2].weight, model[4].weight = model[1].weight, model[0].weight
    return model


def test_tied_weights_stay_tied(tmp_path):
    model = pruned(tied_model())
    nn.init.ones_(model[3].weight)
    expected = model(tokens := torch.arange(8))
    with pytest.warns(
        UserWarning, match=r"3: left dense, since its weight lacks .*\n  4: left dense, .* shares"
    ):
        convert(model, sparse=True)
    loaded = convert(tied_model())
    loaded.load_state_dict(through_torch_save(model.state_dict(), tmp_path))
    for other in model, loaded, copy.deepcopy(model):
        assert other[1].weight_values is other[2].weight_values and other[4].weight is other[0].weight
        assert_close(other(tokens), expected)


@pytest.mark.parametrize("through", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copys_tied_layers_take_a_new_pattern_together(through):
    model = through(convert(pruned(tied_model())[1:3], sparse=True))
    weight = jm.prune(torch.randn(model[0].weight.shape))
    model[0].load_state_dict({"weight": weight}, strict=False)
    with torch.no_grad():
        assert torch.equal(model[1].weight.to_dense(), weight)


def test_tied_layers_load_from_a_file_that_holds_their_values_once(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model, loaded = convert(pruned(tied_model())[1:3], sparse=True), convert(tied_model()[1:3])
    safetensors.save_model(model, path := tmp_path / "model.safetensors")
    safetensors.load_model(loaded, path, strict=False)
    assert loaded[0].weight_values is loaded[1].weight_values
    assert torch.equal(loaded(x := torch.randn(3, 8)), model(x))


def test_the_first_releases_state_dict_still_loads():
    safetensors = pytest.importorskip("safetensors.torch")
    layer = convert(nn.Linear(9, 2))
    layer.load_state_dict(
        safetensors.load_file(Path(__file__).parents[1] / "data/sparse_linear_v1.safetensors")
    )
    weight = torch.tensor([[0, 5, 0, 7, 0, 0, 3, 0, 9], [1, 2, 0, 0, 0, 0, 4, 6, 0.0]])
    assert torch.equal(layer(torch.eye(9)), weight.T + torch.tensor([10, 20]))


@pytest.mark.parametrize("sparse", [False, True])
def test_layers_that_assignment_unties_get_their_own_patterns(sparse):
    model = convert(pruned(tied_model())[1:3], sparse)
    for _ in range(2):
        untied = convert(pruned(tied_model())[2:4], sparse=True)
        model.load_state_dict(nn.ModuleDict(zip("12", untied)).state_dict(), assign=True)
        assert torch.equal(model(x := torch.randn(3, 8)), untied(x))


def test_a_functional_call_never_pairs_values_with_another_pattern(model, x, device):
    other, expected = convert(pruned(new_model().to(device)), sparse=True), model(x)
    with pytest.raises(TypeError, match="weight_metadata cannot be assigned; use load_state_dict"):
        torch.func.functional_call(model, other.state_dict(), x)
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("part", ["", "model.layers.0.mlp"], ids=["whole", "part"])
@torch.no_grad()
@pytest.mark.parametrize("gives_state", [False, True])
def test_a_hugging_face_model_survives_save_pretrained(part, gives_state, device, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
    model, tokens = pruned(model).to(device).eval(), torch.arange(8, device=device)[None]
    expected = model(tokens).logits
    convert(model.get_submodule(part), sparse=True)
    state = model.state_dict()
    model.save_pretrained(tmp_path, state_dict=state if gives_state else None)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert torch.equal(loaded(tokens).logits, expected)
    assert_close(model(tokens).logits, expected)
    assert "model.layers.0.mlp.up_proj.weight_metadata" in state.keys() & model.state_dict().keys()


def test_a_model_with_the_hubs_mixin_survives_save_pretrained(tmp_path):
    class Model(nn.Module, pytest.importorskip("huggingface_hub").PyTorchModelHubMixin):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)

    model = pruned(Model())
    weight = model.layer.weight.detach().clone()
    convert(model, sparse=True).save_pretrained(tmp_path)
    assert torch.equal(Model.from_pretrained(tmp_path).layer.weight, weight)
