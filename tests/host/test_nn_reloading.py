"""Layers own their memory, and loads write into it."""

import pickle

import pytest
import torch
from quantize_inputs import normal
from safetensors.torch import save_file

import cutjit
from cutjit.nn import Linear, load_checkpoint, packed

X = normal(3, 64, dtype=torch.float32)
BY_ROW = torch.linspace(0.01, 0.1, 24)


def make_model(seed, format="nvfp4", global_scale=None, **keywords):
    weight = cutjit.quantize(normal(24, 64, seed=seed) * (seed + 1), format, global_scale=global_scale)
    return torch.nn.Sequential(Linear.from_weight(weight, normal(24, seed=seed), **keywords))


def addresses(model):
    return {name: t.data_ptr() for name, t in [*model.named_buffers(), *model.named_parameters()]}


@pytest.fixture(params=["load_state_dict", "load_checkpoint"])
def load(request, tmp_path):
    def through_a_file(model, state):
        save_file(state, tmp_path / "model.safetensors")
        load_checkpoint(tmp_path, model)

    return through_a_file if request.param == "load_checkpoint" else torch.nn.Module.load_state_dict


@pytest.fixture
def has_graphs(monkeypatch):
    monkeypatch.setattr(packed, "_has_graphs", lambda device: True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {}),
        ({"format": "mxfp4"}, {"format": "mxfp4"}),
        ({"global_scale": BY_ROW}, {"global_scale": BY_ROW * 2}),
        ({"global_scale": BY_ROW}, {}),
        ({}, {"global_scale": torch.full((24,), 0.02)}),
        ({"quantize_a": True, "input_scale": 0.5}, {"quantize_a": True, "input_scale": 0.01}),
        ({"pre_quant_scale": X[0]}, {"pre_quant_scale": X[1]}),
        ({"pre_quant_scale": X[0]}, {}),
    ],
)
def test_a_load_writes_in_place(old, new, load, has_graphs):
    model, source = make_model(0, **old), make_model(1, **new)
    layer, before = model[0], addresses(model)

    load(model, source.state_dict())

    assert model[0] is layer and addresses(model) == before
    assert torch.equal(model(X), source(X))


@pytest.mark.parametrize("new", [{"global_scale": BY_ROW}, {"pre_quant_scale": X[0]}, {"input_scale": 0.01}])
def test_a_load_that_needs_new_memory_is_refused_only_under_graphs(new, load, monkeypatch):
    model, source = make_model(0, quantize_a=True), make_model(1, quantize_a=True, **new)
    before = model(X)
    with (
        monkeypatch.context() as patch,
        pytest.raises((RuntimeError, cutjit.OperandError), match="CUDA graph"),
    ):
        patch.setattr(packed, "_has_graphs", lambda device: True)
        load(model, source.state_dict())
    assert torch.equal(model(X), before)

    load(model, source.state_dict())

    assert torch.equal(model(X), source(X))


def test_a_load_does_not_depend_on_what_new_memory_holds(load):
    source = make_model(1, global_scale=BY_ROW)
    torch.use_deterministic_algorithms(True)  # Which fills new memory with NaN.
    try:
        model = torch.nn.Sequential(Linear(64, 24, device="meta")).to_empty(device="cpu")
        load(model, source.state_dict())
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(model(X), source(X))


def save_experts(folder, **weights):
    parts = {f"{name}_blocks": w.data.unflatten(-1, (-1, 16)) for name, w in weights.items()}
    save_file(parts | {f"{name}_scales": w.scales for name, w in weights.items()}, folder / "m.safetensors")


def test_a_block_scaled_attribute_is_written_in_its_layouts(tmp_path, has_graphs):
    model, new = torch.nn.Module(), cutjit.quantize(normal(2, 8, 64, seed=1), "mxfp4")
    model.up = held = cutjit.prepare(cutjit.quantize(normal(2, 8, 64), "mxfp4"))
    save_experts(tmp_path, up=new)

    assert load_checkpoint(tmp_path, model).up is held
    assert torch.equal(held.dequantize(), new.dequantize())


def test_one_placeholder_for_two_attributes_is_not_written_twice(tmp_path):
    model, (up, down) = (
        torch.nn.Module(),
        (cutjit.quantize(normal(2, 8, 64, seed=s), "mxfp4") for s in (1, 2)),
    )
    model.up = model.down = cutjit.quantize(normal(2, 8, 64), "mxfp4")
    save_experts(tmp_path, up=up, down=down)

    load_checkpoint(tmp_path, model)

    assert torch.equal(model.up.dequantize(), up.dequantize())
    assert torch.equal(model.down.dequantize(), down.dequantize())


def test_a_layer_shares_no_memory_with_its_sources():
    weight, bias, scale, factors = (
        cutjit.quantize(normal(24, 64), "nvfp4"),
        normal(24),
        torch.ones(()),
        X[0] + 0,
    )
    made = Linear.from_weight(weight, bias, quantize_a=True, input_scale=scale, pre_quant_scale=factors)
    state = {name: tensor.clone() for name, tensor in made.state_dict().items()}
    assigned, expected = Linear(64, 24, quantize_a=True, device="meta"), made(X)
    assigned.load_state_dict(state, assign=True)

    for tensor in (weight.data, weight.scales, weight.global_scale, bias, scale, factors, *state.values()):
        tensor.zero_()

    assert torch.equal(made(X), expected) and torch.equal(assigned(X), expected)


def test_layers_pickled_by_the_first_version_stop_sharing_their_scale():
    model, source = (make_model(seed) + make_model(seed + 1) for seed in (0, 2))
    model[1].weight_scale_2, model[1].bias.data = model[0].weight_scale_2, model[0].bias.data
    for layer in model:
        del layer.pre_quant_scale, layer._may_share_memory
    model = pickle.loads(pickle.dumps(model))

    model.load_state_dict(source.state_dict())

    assert all(torch.equal(layer(X), other(X)) for layer, other in zip(model, source, strict=True))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale_2": torch.tensor(0.0)}, "global scale is zero"),
        ({"weight_scale_2": torch.tensor(torch.nan)}, "global.scale"),
        ({"comfy_quant": torch.ones(1)}, "comfy_quant changes"),
        (
            dict.fromkeys(["weight", "weight_scale", "weight_scale_2"]) | {"pre_quant_scale": X[0]},
            "only with",
        ),
    ],
)
def test_a_lenient_state_dict_load_refuses_what_would_be_wrong(changes, message):
    [layer], state = make_model(0), make_model(1)[0].state_dict() | changes
    before = layer(X)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({name: t for name, t in state.items() if t is not None}, strict=False)
    assert torch.equal(layer(X), before)


def test_a_layer_made_in_inference_mode_takes_a_checkpoint(tmp_path):
    with torch.inference_mode():
        model = make_model(0)
    save_file(make_model(1).state_dict(), tmp_path / "model.safetensors")
    assert torch.equal(load_checkpoint(tmp_path, model)(X), make_model(1)(X))
