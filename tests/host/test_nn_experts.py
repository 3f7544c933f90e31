"""`cutjit.nn.Experts` as a torch module, on the CPU, and the activations that it takes over."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from emulated_gpu import EmulatedGpu
from quantize_inputs import normal
from tiny_models import build, layers_of
from torch.nn import functional
from transformers.activations import ACT2FN

import cutjit
from cutjit.deploy import models, prewarm_plan
from cutjit.nn import Experts, activations, load_checkpoint, packed, quantize_model
from cutjit.runtime.schedule import winners
from cutjit.runtime.tensors import epilogues

X = normal(5, 64, dtype=torch.float32)
IDS, WEIGHTS = torch.tensor([[0, 2], [1, 0], [2, 1], [2, -1], [3, 0]]), normal(5, 2, seed=1).float()


def make_layer(format="nvfp4", rows=64, seed=0, **keywords):
    weights = (cutjit.quantize(normal(3, *shape, seed=seed) / 8, format) for shape in ((rows, 64), (64, 32)))
    return Experts.from_weights(*weights, normal(3, rows).float(), normal(3, 64).float(), **keywords)


def by_definition(layer, activation, x=X):
    y = torch.zeros_like(x)
    for t, j in (IDS.ge(0) & IDS.lt(3)).nonzero():
        e = IDS[t, j]
        hidden = activation(layer.gate_up.weight.dequantize()[e] @ x[t] + layer.gate_up.bias[e])
        y[t] += WEIGHTS[t, j] * (layer.down.weight.dequantize()[e] @ hidden + layer.down.bias[e])
    return y


@pytest.mark.parametrize(
    ("keywords", "activation"),
    [
        ({}, lambda h: functional.silu(h[:32]) * h[32:]),
        (
            {"gating": "interleaved", "activation": "gelu(gate) * up"},
            lambda h: functional.gelu(h[::2]) * h[1::2],
        ),
        ({"gating": None, "activation": "relu(up)", "rows": 32}, functional.relu),
    ],
)
def test_the_layer_computes_its_definition_with_any_leading_dimensions(keywords, activation):
    layer = make_layer(**keywords)
    y = layer(X[None], IDS[None], WEIGHTS[None], residual=X[None])
    torch.testing.assert_close(y, (by_definition(layer, activation) + X)[None], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_rowwise", "fp8_128x128"])
def test_the_weights_survive_casts_copies_and_files(format, tmp_path):
    layer, model = make_layer(format), torch.nn.Sequential(make_layer(format, seed=1))
    safetensors.torch.save_file(torch.nn.Sequential(layer).state_dict(), tmp_path / "model.safetensors")
    empty = Experts(3, 64, 32, bias=True, format=format, device="meta")
    empty.load_state_dict(layer.state_dict(), assign=True)

    for other in (
        empty,
        load_checkpoint(tmp_path, model)[0],
        pickle.loads(pickle.dumps(layer)),
        copy.deepcopy(layer).bfloat16().float(),
    ):
        assert other.format == format
        assert torch.equal(other(X, IDS, WEIGHTS), layer(X, IDS, WEIGHTS))


def test_a_reload_leaves_both_weights_in_one_format(tmp_path):
    def load(gate_up, down, **keywords):
        tensors = {
            f"0.{name}": tensor
            for part, format in (("gate_up", gate_up), ("down", down))
            if format
            for name, tensor in make_layer(format).state_dict().items()
            if name.startswith(part)
        }
        safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
        return load_checkpoint(tmp_path, model, **keywords)[0]

    model = torch.nn.Sequential(make_layer(seed=1))
    before = model[0](X, IDS, WEIGHTS)
    for gate_up in ("nvfp4", None):
        with pytest.raises(cutjit.OperandError, match="would hold mxfp4 and nvfp4"):
            load(gate_up, "mxfp4", strict=False)
    assert torch.equal(model[0](X, IDS, WEIGHTS), before)

    layer = load("fp8_rowwise", "fp8_128x128")

    assert layer.gate_up.format == layer.down.format == "fp8_1x128"
    assert torch.equal(layer.gate_up_proj * 1, make_layer("fp8_rowwise").gate_up_proj * 1)
    assert torch.equal(layer.down_proj * 1, make_layer("fp8_128x128").down_proj * 1)


def test_activations_are_rounded_only_on_request():
    plain = make_layer()
    weights = plain.gate_up.weight, plain.down.weight
    biases = {"gate_up_bias": plain.gate_up.bias, "down_bias": plain.down.bias}
    for keywords, same in [
        ({"quantize_a": True}, {"quantize_a": True, "a_global_scale": (0.01, 0.02)}),
        ({"a_format": "fp8_rowwise"}, {"a_format": "fp8_rowwise"}),
    ]:
        y = make_layer(input_scales=(0.01, 0.02), **keywords)(X, IDS, WEIGHTS)
        assert torch.equal(y, cutjit.moe(X, *weights, IDS, WEIGHTS, **biases, **same))
        assert not torch.equal(y, plain(X, IDS, WEIGHTS))


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        ("gpt_oss", {"format": "mxfp4"}),
        ("nemotron_h", {"format": "nvfp4"}),
        ("llama4_text", {"format": "nvfp4"}),
        ("qwen3_moe", {"format": "nvfp4", "quantize_a": True}),
        ("qwen3_moe", {"format": "fp8_128x128"}),
    ],
)
def test_in_a_gpus_layouts_experts_launch_only_what_was_prewarmed(kind, keywords, monkeypatch):
    gpu = EmulatedGpu().install(monkeypatch)
    model = build(kind, **{"intermediate_size": 48} if kind == "llama4_text" else {}).bfloat16()
    quantize_model(model, filter=lambda name, layer: name.endswith(".experts"), **keywords)
    built = prewarm_plan.expand(models.manifest_of(model, 96, ["H100"]), winners.current())
    (experts,) = layers_of(model).values()
    for part in (experts.gate_up, experts.down):
        part._hold(packed.in_layouts(part._held(), *part._gpu_layouts()))

    with torch.no_grad():
        for tokens in (1, 7, 96):
            model(torch.arange(tokens)[None] + 1, use_cache=False)

    assert gpu.launches and gpu.launched <= {kernel.resolved.config for kernel in built}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: make_layer(rows=32), r"gate_up has shape \[3, 32, 64\]"),
        (lambda: make_layer(gating=None), "function of up alone"),
        (lambda: make_layer(activation="relu(acc)"), "function of gate and up"),
        (lambda: Experts(3, 64, 24), "multiple of 16"),
        (lambda: Experts.from_weights(X, X), "gate_up must be a BlockScaled stack"),
        (lambda: make_layer()(X[:, :32], IDS, WEIGHTS), "hidden_size is 64"),
        (lambda: cutjit.prewarm(make_layer(), max_tokens=1, gpu="H100"), "top_k"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(cutjit.CutjitError, match=message):
        make()


@pytest.mark.parametrize(
    "name", ["silu", "gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu2", "gelu_10"]
)
def test_an_activation_becomes_an_epilogue_with_its_values(name):
    def function(h):
        return ACT2FN[name](h[..., ::2].clamp(max=7)) * (1 - h[..., 1::2].float().clamp(-7, torch.inf))

    with torch.inference_mode():
        text, gating = activations.trace(function, is_gated=True)

    h = 6 * X
    assert gating == "interleaved"
    torch.testing.assert_close(epilogues.evaluate(text, {"gate": h[:, ::2], "up": h[:, 1::2]}), function(h))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda h: h.chunk(2, -1)[0].softmax(-1), "it calls _softmax"),
        (lambda h: h.chunk(2, -1)[0] * X[0, 0], "neither the gate nor the up"),
        (lambda h: torch.rsub(h[..., ::2], 1, alpha=2), "it calls rsub"),
        (lambda h: h[..., :3], "neither the gate nor the up"),
        (lambda h: h[..., ::2] * h.chunk(2, -1)[1], "neither halves"),
    ],
)
def test_experts_with_an_activation_that_no_epilogue_has_are_left_alone(function, reason):
    model = build("qwen3_moe")
    model.model.layers[0].mlp.experts._apply_gate = function
    assert reason in quantize_model(model, "nvfp4").skipped["model.layers.0.mlp.experts"]
