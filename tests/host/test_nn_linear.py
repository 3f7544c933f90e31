"""`cutjit.nn.Linear` and `quantize_model` as torch modules, on the CPU."""

import copy
import io

import pytest
import safetensors.torch
import torch
from quantize_inputs import normal

import cutjit
from cutjit.nn import Linear, quantize_model


def make_layer(format="nvfp4", **keywords):
    weight = cutjit.prepare(cutjit.quantize(normal(24, 64), format))
    return Linear.from_weight(weight, normal(24, seed=1), **keywords)


def assert_same_state(found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(found[name].float(), tensor.float())


@pytest.mark.parametrize("shape", [(64,), (3, 64), (2, 3, 5, 64), (2, 0, 64)])
@pytest.mark.parametrize("quantize_a", [False, True])
def test_any_leading_dimensions(shape, quantize_a):
    layer, x = make_layer(quantize_a=quantize_a, input_scale=0.05), normal(*shape, dtype=torch.float32)
    a = (
        cutjit.quantize(x.view(-1, 64), "nvfp4", global_scale=0.05).dequantize().view(shape)
        if quantize_a
        else x
    )

    torch.testing.assert_close(layer(x), a @ layer.weight.dequantize().T + layer.bias)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_the_state_dict_is_row_major_and_survives_safetensors(format):
    layer, plain = make_layer(format), cutjit.quantize(normal(24, 64), format)

    state = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))

    assert torch.equal(state["weight"], plain.data)
    assert torch.equal(state["weight_scale"].view(torch.uint8), plain.scales)
    for fresh, assign in [
        (Linear(64, 24, format=format, dtype=torch.bfloat16), False),
        (Linear(64, 24, format=format, device="meta"), True),
        (Linear(64, 24, format=format, device="meta").bfloat16().to_empty(device="cpu"), False),
    ]:
        fresh.load_state_dict(state, assign=assign)
        assert torch.equal(fresh(normal(3, 64)), layer(normal(3, 64)))


def test_loading_writes_in_place_and_takes_per_row_and_input_scales():
    weight = cutjit.quantize(normal(24, 64, seed=2), "nvfp4", global_scale=torch.linspace(0.01, 0.1, 24))
    source, layer = Linear.from_weight(weight, normal(24), input_scale=0.5), make_layer()
    address = layer.weight.data.data_ptr()

    layer.load_state_dict(source.state_dict())

    assert layer.weight.data.data_ptr() == address
    assert torch.equal(layer.weight.dequantize(), weight.dequantize())
    assert_same_state(layer.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (torch.nn.Linear(64, 24).state_dict(), "quantise plain weights first"),
        (Linear(32, 24).state_dict(), r"shape \[24, 32\], not \[24, 64\]"),
        (Linear(64, 24, format="mxfp4").state_dict(), "weight_scale_2"),
        (Linear(64, 24).state_dict() | {"extra": torch.ones(1)}, "Unexpected key"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused(state, message):
    with pytest.raises(RuntimeError, match=message):
        make_layer().load_state_dict(state)


@pytest.mark.parametrize(
    "cast", [Linear.half, lambda layer: layer.to(torch.float16), lambda layer: layer.type(torch.float16)]
)
def test_a_cast_changes_the_bias_alone(cast):
    layer = make_layer(input_scale=0.123456)
    expected = copy.deepcopy(layer.state_dict())
    expected["bias"] = expected["bias"].half()

    assert_same_state(cast(layer).state_dict(), expected)


def test_copies_own_their_weights():
    layer, file = make_layer(), io.BytesIO()
    expected = layer(normal(3, 64))
    torch.save(layer, file)
    copies = [copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]

    layer.weight_packed.zero_()

    assert all(torch.equal(other(normal(3, 64)), expected) for other in copies)


def test_the_meta_device_gives_shapes():
    assert make_layer().to("meta")(torch.empty(2, 5, 64, device="meta")).shape == (2, 5, 24)


def test_quantised_activations_refuse_a_gradient():
    y = make_layer(quantize_a=True)(normal(3, 64).requires_grad_())
    with pytest.raises(cutjit.OperandError, match="gradient"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Linear(48, 8, format="mxfp4"), "multiple of 32"),
        (lambda: Linear(64, 8, format="mxfp8"), "holds nvfp4, mxfp4, fp8_rowwise"),
        (lambda: Linear.from_weight(normal(8, 64)), "must be a BlockScaled matrix"),
        (lambda: make_layer("mxfp4", input_scale=1.0), "for nvfp4 only"),
        (lambda: make_layer()(normal(2, 32)), "in_features is 64"),
        (lambda: quantize_model(torch.nn.Linear(64, 8), "nvfp4"), "lone layer"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(cutjit.CutjitError, match=message):
        make()


def test_quantize_model_reports_what_it_left_alone():
    shared = torch.nn.Linear(32, 32)
    model = torch.nn.ModuleDict(
        {
            "first": shared,
            "again": shared,
            "ragged": torch.nn.Linear(20, 8),
            "unwanted": torch.nn.Linear(32, 8),
            "hooked": torch.nn.Linear(32, 8),
            "attention": torch.nn.MultiheadAttention(32, 2),
            "embedding": torch.nn.Embedding(8, 32),
            "head": torch.nn.Linear(32, 8),
        }
    ).eval()
    model.head.weight = model.embedding.weight
    model.hooked.register_forward_hook(lambda *arguments: None)

    report = quantize_model(model, "nvfp4", filter=lambda name, layer: name != "unwanted")

    assert report.converted == ("first",)
    assert model.first is model.again and not model.first.training
    assert torch.equal(model.first.weight.dequantize(), cutjit.quantize(shared.weight, "nvfp4").dequantize())
    assert str(report).splitlines() == [
        "Converted 1 of 6 linear layers.",
        "They held 16.4% of the weights' 24,960 bytes.",
        "Left 20,864 bytes as they were, the most in attention.in_proj_weight (12,288), "
        "attention.out_proj.weight (4,096), unwanted.weight (1,024), hooked.weight (1,024), "
        "embedding.weight (1,024).",
        "Left ragged alone: in_features=20 is not a multiple of 16.",
        "Left unwanted alone: the filter left it out.",
        "Left hooked alone: it has hooks, which would be lost.",
        "Left attention.out_proj alone: its parent, a MultiheadAttention, reads its weight directly.",
        "Left head alone: its weight is tied to another module's.",
    ]


def test_gpt2s_transposed_layers_are_converted():
    from transformers.pytorch_utils import Conv1D

    model, x = torch.nn.Sequential(Conv1D(nf=8, nx=64)), normal(3, 64, dtype=torch.float32)
    model[0].weight.data = cutjit.quantize(model[0].weight.T, "mxfp4").dequantize().T
    expected = model(x)

    assert quantize_model(model, "mxfp4").converted == ("0",)
    torch.testing.assert_close(model(x), expected)


def test_a_failed_conversion_leaves_the_model_unchanged():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))
    with pytest.raises(KeyError):
        quantize_model(model, "nvfp4", filter=lambda name, layer: {"0": True}[name])
    assert all(type(layer) is torch.nn.Linear for layer in model)


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.inf, torch.nan])
def test_an_input_scale_that_would_wipe_out_the_activations_is_refused_if_it_is_used(scale):
    weight = cutjit.quantize(torch.randn(8, 64), "nvfp4")
    unused = cutjit.nn.Linear.from_weight(weight, input_scale=scale)
    with pytest.raises(cutjit.OperandError, match="positive and finite"):
        cutjit.nn.Linear.from_weight(weight, quantize_a=True, input_scale=scale)
    with pytest.raises(RuntimeError, match="positive and finite"):
        cutjit.nn.Linear(64, 8, False, quantize_a=True).load_state_dict(unused.state_dict())


def test_a_bias_or_a_filter_of_the_wrong_kind_is_named():
    with pytest.raises(cutjit.OperandError, match="bias must be a tensor"):
        cutjit.nn.Linear.from_weight(cutjit.quantize(torch.randn(8, 64), "nvfp4"), bias=True)
    with pytest.raises(cutjit.OperandError, match="filter must be a function"):
        cutjit.nn.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 8)), "nvfp4", filter=["0"])
