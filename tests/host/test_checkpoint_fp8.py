"""fp8 checkpoints, and those that mix fp8 with FP4. fp8 is rounded and decoded here, in plain torch."""

import re

import pytest
import torch
from quantize_inputs import normal
from safetensors.torch import save_file
from tiny_models import assert_same_logits, build, layers_of, logits, modelopt, publish

import cutjit
from cutjit.nn import Linear, from_pretrained, load_checkpoint

ALL = 1 << 20
WIDE = {"hidden_size": 256, "moe_intermediate_size": 128}
DEEPSEEK = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def fp8(rows, columns, suffix="_scale", shape=lambda scales: scales):
    """Packs a matrix, or a stack of them, in blocks of this size."""

    def pack(name, weight):
        bands = [
            [part.abs().amax((-2, -1)) for part in band.split(columns, -1)] for band in weight.split(rows, -2)
        ]
        scales = 2 ** torch.stack([torch.stack(band, -1) for band in bands], -2).div(448).log2().ceil()
        n, k = weight.shape[-2:]
        spread = scales[..., torch.arange(n) // rows, :][..., torch.arange(k) // columns]
        data = (weight / spread).to(torch.float8_e4m3fn)
        key = name.removesuffix("weight") + "scale" if suffix is None else name + suffix
        return {name: data, key: shape(scales)}, data.float() * spread

    return pack


def by_modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def compressed(**weights):
    groups = {"group_0": {"weights": {"num_bits": 8, "type": "float", "symmetric": True} | weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


@pytest.mark.parametrize(
    ("pack", "quantization", "format"),
    [
        (fp8(ALL, ALL, shape=torch.squeeze), by_modelopt("FP8"), "fp8_rowwise"),
        (fp8(1, ALL, shape=torch.squeeze), by_modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "fp8_rowwise"),
        (fp8(128, 128, shape=lambda s: s[:, None, :, None]), by_modelopt("FP8_PB_WO"), "fp8_128x128"),
        (fp8(1, ALL, shape=torch.Tensor.bfloat16), compressed(strategy="channel"), "fp8_rowwise"),
        (fp8(1, 128), compressed(strategy="group", group_size=128), "fp8_1x128"),
        (fp8(128, 128), compressed(strategy="block", block_structure=[128, 128]), "fp8_128x128"),
        (fp8(128, 128, "_scale_inv"), DEEPSEEK, "fp8_128x128"),
    ],
)
def test_each_tools_fp8_goes_into_linear_layers_and_experts(pack, quantization, format, tmp_path):
    reference = publish(build("qwen3_moe", **WIDE), tmp_path, pack, quantization)

    model = from_pretrained(tmp_path)

    assert [layer.format for layer in layers_of(model).values()] == [format] * 5
    assert_same_logits(model, reference)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(model))


@pytest.mark.parametrize("quantization", [by_modelopt("FP8_PB_WO"), None])
def test_modelopt_gives_a_weight_of_one_block_a_scalar_scale(quantization, tmp_path):
    pack = fp8(128, 128, shape=lambda s: s.squeeze() if s.numel() == 1 else s[:, None, :, None])
    model = build("llama", hidden_size=128, head_dim=32, intermediate_size=256)
    reference = publish(model, tmp_path, pack, quantization)
    assert_same_logits(from_pretrained(tmp_path), reference)


def test_experts_whose_halves_would_share_a_block_lose_nothing(tmp_path):
    reference = publish(build("qwen3_moe"), tmp_path, fp8(128, 128, "_scale_inv"), DEEPSEEK)
    model = from_pretrained(tmp_path)
    assert_same_logits(load_checkpoint(tmp_path, model), reference)
    experts = model.model.layers[0].mlp.experts
    assert experts.gate_up.format == experts.down.format == "fp8_1x128"


@pytest.mark.parametrize("hidden_size", [64, 96, 192])
@pytest.mark.parametrize("rows", [ALL, 128])
def test_stacked_experts_with_k_first_also_where_one_weight_is_square(hidden_size, rows, tmp_path):
    pack = fp8(ALL, ALL, "_weight_scale", torch.squeeze) if rows == ALL else fp8(128, 128, "_scale_inv")
    quantization = by_modelopt("FP8") if rows == ALL else DEEPSEEK
    model = build("llama4_text", hidden_size=hidden_size)
    reference = publish(model, tmp_path, pack, quantization, lambda _, tensor: tensor.ndim == 3)
    assert_same_logits(from_pretrained(tmp_path), reference)


def test_a_mixed_checkpoint_keeps_each_format_and_a_format_is_for_its_fp4(tmp_path):
    def pack(name, weight):
        if "experts" in name:
            return modelopt(name, weight)
        tensors, values = fp8(ALL, ALL, shape=torch.squeeze)(name, weight)
        return tensors | {name.replace("weight", "input_scale"): torch.tensor(0.1)}, values

    layers = {"attention": {"quant_algo": "FP8"}, "experts": {"quant_algo": "NVFP4", "group_size": 16}}
    reference = publish(
        build("qwen3_moe"), tmp_path, pack, by_modelopt("MIXED_PRECISION") | {"quantized_layers": layers}
    )

    assert_same_logits(from_pretrained(tmp_path), reference)
    rounding = layers_of(from_pretrained(tmp_path, a_format="fp8_1x128")).values()
    assert {(layer.format, layer.quantize_a, layer.a_format) for layer in rounding} == {
        ("fp8_rowwise", True, None),
        ("nvfp4", True, "fp8_1x128"),
    }


def test_deepseek_v4_with_mxfp4_experts_in_int8_tensors(tmp_path):
    def pack(name, weight):
        if not re.search(r"\.experts\.", name):
            return fp8(128, 128, None, lambda scales: scales.to(torch.float8_e8m0fnu))(name, weight)
        w = cutjit.quantize(weight, "mxfp4")
        scales = w.scales.view(torch.float8_e8m0fnu)
        return {name: w.data.view(torch.int8), name.replace("weight", "scale"): scales}, w.dequantize()

    reference = publish(build("deepseek_v4"), tmp_path, pack, DEEPSEEK)

    with pytest.warns(UserWarning, match="o_a_proj.weight, which it holds decoded"):
        model = from_pretrained(tmp_path)

    assert {layer.format for layer in layers_of(model).values()} == {"mxfp4", "fp8_128x128"}
    assert_same_logits(model, reference)


@pytest.mark.parametrize(
    ("pack", "quantization", "message"),
    [
        (
            fp8(64, 64, "_scale_inv"),
            DEEPSEEK | {"weight_block_size": [64, 64]},
            r"weight_block_size=\[64, 64\]",
        ),
        (fp8(32, 32, "_scale_inv"), DEEPSEEK, r"scales \[2, 3\], which is not fp8_128x128"),
        (fp8(1, ALL), DEEPSEEK | {"fmt": "e5m2"}, "e5m2"),
        (fp8(1, ALL), compressed(strategy="channel", symmetric=False), "symmetric=False"),
        (fp8(1, 32), compressed(strategy="group", group_size=32), "group_size=32"),
        (fp8(1, ALL), by_modelopt("NVFP4"), "describes nvfp4"),
        (fp8(1, ALL, shape=lambda scales: scales / 0), by_modelopt("FP8"), "infinite or NaN"),
    ],
)
def test_other_kinds_of_fp8_are_refused(pack, quantization, message, tmp_path):
    publish(build("llama"), tmp_path, pack, quantization)
    with pytest.raises(cutjit.OperandError, match=message):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("format", "keywords", "rounded"),
    [
        ("fp8_128x128", {}, None),
        ("fp8_128x128", {"quantize_a": True}, "fp8_1x128"),
        ("fp8_rowwise", {"quantize_a": True}, "fp8_rowwise"),
        ("mxfp4", {"a_format": "fp8_rowwise"}, "fp8_rowwise"),
    ],
)
def test_a_linear_layer_rounds_its_input_as_asked_and_reloads(format, keywords, rounded, tmp_path):
    weight, x = cutjit.quantize(normal(130, 160), format), normal(3, 160, dtype=torch.float32)
    save_file(torch.nn.Sequential(Linear.from_weight(weight)).state_dict(), tmp_path / "model.safetensors")

    model = load_checkpoint(
        tmp_path, torch.nn.Sequential(torch.nn.Linear(160, 130, False)), **keywords
    ).half()

    a = cutjit.quantize(x, rounded).dequantize() if rounded else x
    assert model[0].format == format
    torch.testing.assert_close(model(x), a @ weight.dequantize().T)


def test_a_layer_and_its_config_agree_on_a_format():
    layer = Linear(128, 16, config={"a_format": "fp8_rowwise"})
    assert (layer.quantize_a, layer.a_format) == (True, "fp8_rowwise")
    with pytest.raises(
        cutjit.ConfigError, match="a_format=fp8_1x128, but the layer needs a_format=fp8_rowwise"
    ):
        layer.config = {"a_format": "fp8_1x128"}
