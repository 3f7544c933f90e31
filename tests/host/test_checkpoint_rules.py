"""A checkpoint loads rightly or not at all: its description, its scales, its shards, and its fit."""

import copy
import functools
import json
import random
import warnings

import pytest
import torch
from safetensors.torch import save_file

import cutjit
from cutjit.nn import load_checkpoint

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
X = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))


def stored(rows=24, signs=1):
    """The tensors of the layer `proj` under ModelOpt's names, and its values."""
    generator = torch.Generator().manual_seed(rows)
    codes = torch.randint(16, (rows, 64), dtype=torch.uint8, generator=generator)
    scales = (signs * (1 + 7 * torch.rand(rows, 4, generator=generator))).to(torch.float8_e4m3fn)
    tensors = {
        "proj.weight": codes[:, ::2] | codes[:, 1::2] << 4,
        "proj.weight_scale": scales,
        "proj.weight_scale_2": torch.tensor(0.125),
    }
    return tensors, E2M1[codes.long()] * scales.float().repeat_interleave(16, 1) / 8


def comfy(tensors):
    data, scales = tensors["proj.weight"], tensors["proj.weight_scale"].view(torch.uint8)
    r, c = torch.meshgrid(torch.arange(len(data)), torch.arange(4), indexing="ij")
    tile = torch.zeros(512, dtype=torch.uint8)
    tile[r % 32 * 16 + r // 32 * 4 + c] = scales
    data = torch.nn.functional.pad(data << 4 | data >> 4, (0, 0, 0, -len(data) % 16))
    return tensors | {"proj.weight": data, "proj.weight_scale": tile.view(128, 4)}


def marker(**fields):
    return {"proj.comfy_quant": torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)}


def compressed(weights=None, **fields):
    groups = {"group_0": {"targets": ["Linear"], "weights": FP4 | (weights or {})}}
    config = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "config_groups": groups}
    return config | fields


def transform(location):
    return {"config_groups": {"v": {"type": "hadamard", "apply": [{"location": location}]}}}


def write(folder, tensors, config=None, **metadata):
    save_file(tensors, folder / "model.safetensors", {k: json.dumps(v) for k, v in metadata.items()} or None)
    if config is not None:
        text = json.dumps({"quantization_config": config})
        (folder / "config.json").write_text(text, encoding="utf-8-sig")
    return folder


def make_model(rows=24, **others):
    return torch.nn.ModuleDict({"proj": torch.nn.Linear(64, rows, False), **others})


def assert_serves(path, values):
    torch.testing.assert_close(load_checkpoint(path, make_model(len(values))).proj(X), X @ values.T)


def assert_refused(path, message, model=None, **options):
    model = model or make_model()
    before = copy.deepcopy(model.state_dict())
    for strict in (True, False):
        with pytest.raises(cutjit.OperandError, match=message) as caught:
            load_checkpoint(path, model, strict=strict, **options)
        assert "strict=" not in str(caught.value)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [24, 128])
@pytest.mark.parametrize("by_header", [False, True])
def test_comfy_files_with_and_without_padding(rows, by_header, tmp_path):
    tensors, values = stored(rows)
    if by_header:
        write(tmp_path, comfy(tensors), _quantization_metadata={"layers": {"proj": {"format": "nvfp4"}}})
    else:
        write(tmp_path, comfy(tensors) | marker(format="nvfp4", full_precision_matrix_mult=True))
    assert_serves(tmp_path, values)


def test_a_comfy_header_may_leave_out_a_prefix_but_not_a_layer(tmp_path):
    tensors, values = stored(128)
    tensors = {f"model.{name}": tensor for name, tensor in comfy(tensors).items()}
    write(tmp_path, tensors, _quantization_metadata={"layers": {"proj": "nvfp4"}})
    assert torch.equal(load_checkpoint(tmp_path)["model.proj.weight"].dequantize(), values)
    assert_refused(write(tmp_path, tensors, _quantization_metadata={"layers": {"x": "nvfp4"}}), "ComfyUI")


def test_modelopts_header_is_read_only_where_shapes_show_the_layout(tmp_path):
    assert_serves(write(tmp_path, stored()[0], quantization_config=MODELOPT), stored()[1])
    assert_refused(write(tmp_path, stored(128)[0], quantization_config=MODELOPT), "swizzled")


def test_a_pre_quant_scale_is_applied_and_saved(tmp_path):
    (tensors, values), factors = stored(), torch.linspace(0.25, 4, 64).bfloat16()
    write(tmp_path, tensors | {"proj.pre_quant_scale": factors}, MODELOPT | {"quant_algo": "NVFP4_AWQ"})
    assert_serves(tmp_path, values * factors)
    assert_serves(write(tmp_path, load_checkpoint(tmp_path, make_model()).state_dict()), values * factors)


@pytest.mark.parametrize(
    ("config", "extra"),
    [
        (None, {"self_attn.k_scale": torch.tensor(0.1), "attn.v_proj.v_scale": torch.tensor(0.1)}),
        (
            MODELOPT | {"kv_cache_scheme": "NVFP4"},
            {"k_proj.k_bias": torch.ones(8), "a.q_scale": torch.ones(2)},
        ),
        (compressed(transform_config=transform("weight_input"), sparsity_config={"format": "dense"}), {}),
        (compressed({"actorder": "weight"}), {"proj.weight_g_idx": torch.arange(64) // 16}),
        (None, {"proj.weight_zero_point": torch.zeros(24, 4), "proj.weight_shape": torch.tensor([24, 64])}),
        (MODELOPT, {"proj.weight_scale": stored()[0]["proj.weight_scale"].view(torch.uint8)}),
        (MODELOPT, {"proj.input_scale": torch.tensor(torch.nan)}),
    ],
)
def test_what_leaves_the_arithmetic_alone_passes_a_strict_load(config, extra, tmp_path):
    tensors, values = stored()
    assert_serves(write(tmp_path, tensors | extra, config), values)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (compressed(transform_config=transform("input")), r"transform_config.*location='input'"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed({"symmetric": False}), "symmetric=False"),
        (compressed({"actorder": "group"}), "actorder='group'"),
        (compressed({"group_size": 32}), "group_size=32"),
        (compressed({"strategy": "block"}), "strategy='block'"),
        (compressed({"type": "int"}), "type='int'"),
        (compressed({"group_size": 32}, format="mxfp4-pack-quantized"), "describes mxfp4"),
        (MODELOPT | {"quant_algo": "NVFP4_SVD"}, "NVFP4_SVD"),
        (MODELOPT | {"has_zero_point": True}, "has_zero_point"),
        (MODELOPT | {"quantized_layers": {"other": {"quant_algo": "INT8"}}}, "other.quant_algo='INT8'"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("nvfp4", "must be an object"),
    ],
)
def test_a_description_that_cannot_be_honoured_is_refused(config, message, tmp_path):
    assert_refused(write(tmp_path, stored()[0], config), message)
    assert_refused(tmp_path / "model.safetensors", message)


def test_each_place_of_a_description_is_read(tmp_path):
    bad = MODELOPT | {"group_size": 32}
    assert_refused(write(tmp_path, stored()[0], quantization_config=bad), "header.*group_size=32")
    write(tmp_path, stored()[0])
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": bad}), encoding="utf-16")
    assert_refused(tmp_path, "hf_quant_config.json.*group_size=32")
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"quantization_config": bad}}))
    assert_refused(tmp_path, "text_config.*group_size=32")
    (tmp_path / "config.json").write_text('{"quantization_config": ')
    assert_refused(tmp_path, "config.json is not valid JSON")


def test_another_scheme_is_read_by_name_but_goes_into_no_model(tmp_path):
    write(tmp_path, {"proj.weight": torch.ones(24, 64)}, {"quant_method": "gptq"})
    assert list(load_checkpoint(tmp_path)) == ["proj.weight"]
    assert_refused(tmp_path, "gptq")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"weight_scale_2": torch.tensor(0.0)}, "global scale is zero"),
        ({"weight_scale_2": torch.arange(24.0)}, "global scale is zero"),
        ({"weight_scale_2": torch.tensor(torch.inf)}, "proj.weight.*global.scale"),
        ({"weight_scale_2": torch.tensor(torch.nan)}, "proj.weight.*global.scale"),
        ({"weight_scale": torch.full((24, 4), 0xFF, dtype=torch.uint8)}, "block scales are NaN"),
        ({"input_scale": torch.tensor(0.0)}, "proj: input_scale=0.0"),
        ({"pre_quant_scale": torch.full((64,), torch.inf)}, "proj: pre_quant_scale holds"),
        ({"pre_quant_scale": torch.ones(24)}, "pre_quant_scale has shape"),
        ({"weight_zero_point": torch.ones(24, 4)}, "zero_point is not zero"),
        ({"weight_g_idx": torch.arange(64) % 4}, "g_idx reorders"),
        ({"weight_shape": torch.tensor([24, 48])}, "weight_shape disagrees"),
        ({"svdquant_lora_a": torch.ones(2, 64)}, "no place for proj.svdquant_lora_a"),
        ({"v_input.weight": torch.ones(64, 64)}, "no place for proj.v_input.weight"),
        ({"bias": torch.ones(24)}, "no place for proj.bias"),
        ({"comfy_quant": marker(format="nvfp4", convrot=True)["proj.comfy_quant"]}, "convrot=True"),
        ({"comfy_quant": marker(format="int4")["proj.comfy_quant"]}, "int4"),
    ],
)
def test_a_layers_tensor_that_cannot_be_served_is_refused(extra, message, tmp_path):
    tensors = stored()[0] | {f"proj.{name}": tensor for name, tensor in extra.items()}
    assert_refused(write(tmp_path, tensors), message, quantize_a=True)


def test_a_layer_of_zeros_may_have_a_global_scale_of_zero(tmp_path):
    dead = {"proj.weight": torch.zeros(24, 32, dtype=torch.uint8), "proj.weight_scale_2": torch.tensor(0.0)}
    assert_serves(write(tmp_path, stored()[0] | dead), torch.zeros(24, 64))


def test_the_signs_of_block_scales_move_to_the_elements(tmp_path):
    tensors, values = stored(signs=torch.tensor([1, -1, -1, 1]))
    weight = load_checkpoint(write(tmp_path, tensors))["proj.weight"]
    assert torch.equal(weight.dequantize(), values) and weight.scales.max() < 0x80


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"b.weight": torch.zeros(2, 2)}, "a.weight and b.weight are tied"),
        ({"a.weight": torch.full((2, 2), 1e5).bfloat16()}, "torch.float16 cannot hold"),
        ({"a.weight": torch.ones(2, 2, dtype=torch.int32)}, "quantised to torch.int32"),
        ({"a.weight_scale": torch.ones(1)}, "no place for a.weight_scale"),
    ],
)
def test_plain_tensors_lose_no_value(extra, message, tmp_path):
    model = make_model(a=torch.nn.Embedding(2, 2), b=torch.nn.Linear(2, 2, False)).half()
    model.b.weight = model.a.weight
    tensors = stored()[0] | {"a.weight": torch.ones(2, 2)}
    assert_refused(write(tmp_path, tensors | extra), message, model)
    load_checkpoint(write(tmp_path, tensors | {"b.weight": torch.ones(2, 2).half()}), model)
    assert (model.b.weight == 1).all()


def test_a_lenient_load_does_not_pass_over_weights_under_other_names(tmp_path):
    renamed = {f"module.{name}": tensor for name, tensor in stored()[0].items()}
    assert_refused(write(tmp_path, renamed), "no place for module.proj.weight")
    model = make_model(norm=torch.nn.RMSNorm(2))
    assert_refused(write(tmp_path, renamed | {"norm.weight": torch.zeros(2)}), "module.proj.weight", model)
    with pytest.warns(UserWarning, match="no place for module.proj.weight"):
        load_checkpoint(write(tmp_path, renamed | stored()[0]), make_model(), strict=False)


def shard(number, count=3):
    return f"model-{number:05}-of-{count:05}.safetensors"


@pytest.mark.parametrize(
    ("files", "index", "message"),
    [
        ([shard(1), shard(3)], None, "lacks shard 2 of 3"),
        ([shard(1), shard(2)], None, "lacks shard 3 of 3"),
        ([shard(1, 1), shard(2, 1)], None, "shard 2 of only 1"),
        ([shard(1, 1), shard(1, 2), shard(2, 2)], None, "two saves"),
        ([shard(1, 1), "model.safetensors"], {"0": shard(1, 1)}, "two saves"),
        ([shard(1, 2), shard(2, 2)], {"0": shard(1, 2)}, "leaves out the shard"),
        ([shard(1, 2), shard(2, 2)], {"1": shard(1, 2), "0": shard(2, 2)}, "which lacks it"),
        ([], {"0": "x" * 300}, "cannot be read|does not exist"),
    ],
)
def test_shards_that_are_not_one_whole_set_are_refused(files, index, message, tmp_path):
    for number, name in enumerate(files):
        save_file({str(number): torch.ones(1)}, tmp_path / name)
    if index:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    with pytest.raises(cutjit.OperandError, match=message):
        load_checkpoint(tmp_path)


def test_shards_from_zero_and_tensors_that_the_index_omits_are_read(tmp_path):
    for number in range(3):
        save_file({str(number): torch.ones(1), f"extra{number}": torch.ones(1)}, tmp_path / shard(number, 2))
    assert len(load_checkpoint(tmp_path)) == 6
    index = {"weight_map": {str(number): shard(number, 2) for number in range(3)}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert len(load_checkpoint(tmp_path)) == 6


def test_what_was_loaded_outlives_a_rewrite_of_the_file(tmp_path):
    tensors, values = stored()
    file = write(tmp_path, tensors | {"norm.weight": torch.ones(2)}) / "model.safetensors"
    weights = load_checkpoint(file)
    model = load_checkpoint(file, make_model(norm=torch.nn.RMSNorm(2)).to("meta"))

    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))

    for weight, norm in [
        (weights["proj.weight"], weights["norm.weight"]),
        (model.proj.weight, model.norm.weight),
    ]:
        assert torch.equal(weight.dequantize(), values) and (norm == 1).all()


ODD_VALUES = [None, True, 0, -1, 16.0, 10**40, float("nan"), "", "nvfp4", "\0é", [], [[]], [{}], {}, {"": []}]


def mutated(value, rng):
    """`value` with one of its parts, at any depth, replaced."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    value = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = mutated(value[key], rng)
    return value


def test_no_description_or_tensor_gives_a_traceback(tmp_path):
    rng, outcomes = random.Random(0), set()
    config = compressed({"actorder": None}, transform_config=transform("weight_input"), sparsity_config={})
    layers = {"proj": {"quant_algo": "NVFP4", "group_size": 16}}
    texts = {
        "config.json": {"quantization_config": config},
        "hf_quant_config.json": {
            "quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        },
        "model.safetensors.index.json": {"weight_map": {"proj.weight": "model.safetensors"}},
    }
    headers = {
        "quantization_config": MODELOPT | {"config_groups": {"NVFP4": ["Linear"]}},
        "_quantization_metadata": {"format_version": "1.0", "layers": {"proj": {"format": "nvfp4"}}},
    }
    leaves = ["weight", "weight_scale", "weight_scale_2", "weight_packed", "weight_g_idx", "weight_shape"]
    leaves += ["weight_zero_point", "input_scale", "pre_quant_scale", "comfy_quant", "x_blocks", "bias"]
    dtypes = [torch.uint8, torch.bool, torch.int64, torch.float32, torch.float8_e4m3fn, torch.complex64]
    dtypes += [torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.uint16]
    for trial in range(1200):
        folder, tensors, metadata = tmp_path / str(trial), stored()[0], {}
        folder.mkdir()
        name = rng.choice([*texts, *headers, *[None] * 4])
        if name in texts:
            text = json.dumps(mutated(texts[name], rng)).encode()
            (folder / name).write_bytes(text[: rng.randrange(len(text))] if rng.random() < 0.1 else text)
        elif name in headers:
            metadata[name] = mutated(headers[name], rng)
        else:
            shape, dtype = (
                rng.choice([(1,), (0,), (24,), (64,), (24, 4), (24, 32), (1, 0, 2)]),
                rng.choice(dtypes),
            )
            tensor = torch.ones(*shape, dtype.itemsize, dtype=torch.uint8).view(dtype).squeeze(-1)
            tensors[f"proj.{rng.choice(leaves)}"] = tensor
        model = torch.nn.ModuleDict({"proj": torch.nn.Linear(64, 24)})
        load = functools.partial(load_checkpoint, write(folder, tensors, **metadata), model, strict=False)
        try:
            with warnings.catch_warnings(action="ignore"):
                outcomes.add(type(load()))
        except cutjit.OperandError as error:
            outcomes.add(type(error))
    assert outcomes == {torch.nn.ModuleDict, cutjit.OperandError}
