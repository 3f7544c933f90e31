"""Whole transformers models on the CPU, against what transformers loads from the decoded weights."""

import json
import re
import subprocess
import sys

import pytest
import torch
import transformers
from cache_kit import command
from safetensors.torch import save_file
from tiny_models import (
    MODELOPT,
    TOKENS,
    assert_same_logits,
    build,
    layers_of,
    logits,
    modelopt,
    publish,
    rewrite,
    stored,
    without,
)
from transformers import conversion_mapping
from transformers.core_model_loading import ConversionOps, Transpose, WeightConverter

import cutjit
from cutjit.deploy import models, prewarm
from cutjit.nn import Experts, Linear, from_pretrained, load_checkpoint, quantize_model

EXPERTS = "model.layers.0.mlp.experts"


@pytest.mark.parametrize(
    ("kind", "experts"),
    [
        ("llama", 0),  # Its weights are tied,
        ("zamba2", 0),  # tied between quantised layers,
        ("mamba", 0),  # scaled in place when they are initialised,
        ("hrm_text", 0),  # split,
        ("gemma3", 0),  # renamed,
        ("mixtral", 1),  # renamed and stacked,
        ("deepseek_v3", 1),  # stacked,
        ("nemotron_h", 1),  # or without a gate.
    ],
)
def test_a_published_model_loads_saves_and_reloads(kind, experts, tmp_path):
    reference = publish(build(kind), tmp_path)

    model = from_pretrained(tmp_path)
    filled = load_checkpoint(tmp_path, build(kind, seed=1))

    assert type(model) is type(reference) and len(layers_of(model, Experts)) == experts
    assert layers_of(model).keys() == layers_of(filled).keys() and layers_of(model, Linear)
    for number, each in enumerate((model, filled)):
        each.tie_weights()
        assert_same_logits(each, reference)
        each.save_pretrained(tmp_path / str(number), max_shard_size="20KB")
        assert torch.equal(logits(from_pretrained(tmp_path / str(number))), logits(model))


def stacked_by_modelopt(name, weight):
    w = cutjit.quantize(weight.mT, "nvfp4")
    parts = {"": w.data.mT, "_weight_scale": w.scales.view(torch.float8_e4m3fn).mT}
    parts |= {"_weight_scale_2": w.global_scale, "_input_scale": torch.tensor(0.1)}
    return {name + suffix: part for suffix, part in parts.items()}, w.dequantize().mT


def in_blocks(name, weight):
    w = cutjit.quantize(weight.mT, "mxfp4")
    return {f"{name}_blocks": w.data.unflatten(-1, (-1, 16)), f"{name}_scales": w.scales}, w.dequantize().mT


def one_by_one(is_interleaved):
    """As llmcompressor, which gives each expert linear layers of its own."""

    def pack(name, weight):
        layer, _, leaf = name.rpartition(".")
        roles = leaf.partition("_proj")[0].split("_")
        tensors, decoded = {}, weight.clone()
        for e, expert in enumerate(decoded):
            halves = (expert[..., ::2], expert[..., 1::2]) if is_interleaved else expert.chunk(2, dim=-1)
            for role, part in zip(roles, halves if len(roles) == 2 else [expert], strict=True):
                if part.ndim == 1:
                    tensors[f"{layer}.{e}.{role}_proj.bias"] = part.clone()
                else:
                    parts, values = modelopt(f"{layer}.{e}.{role}_proj.weight", part.T)
                    tensors |= parts
                    part.copy_(values.T)
        return tensors, decoded

    return pack


@pytest.mark.parametrize(
    ("kind", "pack", "quantization", "names"),
    [
        ("gpt_oss", in_blocks, {"quant_method": "mxfp4"}, r"experts\.\w+proj$"),
        ("gpt_oss", stacked_by_modelopt, MODELOPT, r"experts\.\w+proj$"),
        ("gpt_oss", one_by_one(True), MODELOPT, r"experts\."),
        ("llama4_text", stacked_by_modelopt, MODELOPT, r"experts\."),
        ("llama4_text", one_by_one(False), MODELOPT, r"experts\."),
    ],
)
def test_experts_that_the_model_holds_transposed(kind, pack, quantization, names, tmp_path):
    reference = publish(
        build(kind, hidden_size=96), tmp_path, pack, quantization, lambda name, _: re.search(names, name)
    )

    model = from_pretrained(tmp_path)

    assert_same_logits(model, reference)
    assert_same_logits(load_checkpoint(tmp_path, build(kind, seed=1, hidden_size=96)), reference)
    ((name, experts),) = layers_of(model).items()
    assert torch.equal(experts.gate_up_proj[1] * 1, reference.get_submodule(name).gate_up_proj[1])
    assert experts.down_proj.size() == reference.get_submodule(name).down_proj.size()


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "llama4_text", "granitemoe", "hrm_text"])
def test_converting_while_loading_rounds_as_quantize_model_does(kind, tmp_path):
    plain = build(kind)
    plain.save_pretrained(tmp_path, max_shard_size="50KB")
    model = from_pretrained(tmp_path, format="nvfp4")
    decoded = build(kind)
    for name, layer in layers_of(model).items():
        for leaf, parameter in decoded.get_submodule(name).named_parameters():
            values = getattr(layer, leaf) * 1
            assert "bias" in leaf or 0.05 < (values - parameter).norm() / parameter.norm() < 0.12
            parameter.data = values

    report = quantize_model(plain, "nvfp4", filter=lambda name, layer: name != "lm_head")

    assert set(report.converted) == set(layers_of(model))
    assert_same_logits(model, decoded)
    assert torch.equal(logits(model), logits(plain))


def test_what_is_converted_by_default_and_by_a_filter(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path)
    assert list(layers_of(from_pretrained(tmp_path, format="mxfp4")))[-1] == EXPERTS
    model = from_pretrained(tmp_path, format="mxfp4", filter=lambda name, layer: "layers" not in name)
    assert list(layers_of(model)) == ["lm_head"]
    assert "5 of 5 linear layers, and 1 of 1 layers of experts." in str(
        quantize_model(build("qwen3_moe"), "mxfp4")
    )


@pytest.mark.parametrize(
    ("kind", "router"), [("qwen2_moe", "shared_expert_gate"), ("jetmoe", "router.layer")]
)
def test_routers_are_left_by_default(kind, router, tmp_path):
    build(kind).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, format="nvfp4")
    assert type(model.get_submodule(f"model.layers.0.mlp.{router}")) is torch.nn.Linear


@pytest.mark.parametrize("name", ["model.embed_tokens", "lm_head"])
def test_one_quantised_name_of_a_tied_weight_fills_them_all(name, tmp_path):
    reference = build("llama")
    reference.save_pretrained(tmp_path)
    parts, reference.lm_head.weight.data = modelopt(f"{name}.weight", reference.lm_head.weight.data)
    rewrite(tmp_path, without("embed_tokens")(stored(tmp_path)) | parts, MODELOPT)

    for load in (from_pretrained, lambda folder: load_checkpoint(folder, build("llama", seed=1))):
        with pytest.warns(UserWarning, match="embed_tokens.weight, which it holds decoded"):
            assert_same_logits(load(tmp_path), reference)
    with pytest.raises(cutjit.OperandError, match=r"offloads model\.embed_tokens"), pytest.warns():
        from_pretrained(tmp_path, device_map={"": "cpu", "model.embed_tokens": "disk"})


def test_tied_layers_take_a_second_checkpoint(tmp_path):
    publish(build("zamba2"), tmp_path / "first")
    reference = publish(build("zamba2", seed=1), tmp_path / "second")
    assert_same_logits(load_checkpoint(tmp_path / "second", from_pretrained(tmp_path / "first")), reference)


def test_a_plain_head_keeps_its_values_beside_a_quantised_embedding(tmp_path):
    model = build("llama", tie_word_embeddings=False)
    reference = publish(model, tmp_path, packs=lambda name, _: re.search("embed|q_proj", name))
    with pytest.warns(UserWarning, match="holds decoded"):
        assert_same_logits(from_pretrained(tmp_path, tie_word_embeddings=True), reference)


def test_a_quantised_router_is_decoded_into_a_parameter(tmp_path):
    reference = publish(build("qwen3_moe"), tmp_path, packs=lambda name, _: re.search(r"mlp\.", name))
    with pytest.warns(UserWarning, match="holds decoded"):
        model = from_pretrained(tmp_path, device_map="cpu")
    assert_same_logits(model, reference)
    name = "model.layers.0.mlp.gate.weight"
    assert torch.equal(model.get_parameter(name), model.state_dict()[name])


def test_a_head_that_was_untied_by_hand_is_not_filled_from_the_embedding(tmp_path):
    publish(model := build("llama"), tmp_path)
    model.lm_head = torch.nn.Linear(64, 128, bias=False)
    with pytest.raises(cutjit.OperandError, match="lacks lm_head"):
        load_checkpoint(tmp_path, model)


class ReversingRows(ConversionOps):
    def convert(self, tensors, target_patterns, model, full_layer_name, **others):
        ((tensor,),) = tensors.values()
        return {target_patterns[0]: tensor.flip(0).to(model.get_parameter(full_layer_name).dtype)}


def test_a_conversion_may_move_a_matrixs_rows_but_not_transpose_it(tmp_path, monkeypatch):
    def load(operation):
        converters = [WeightConverter("q_proj.weight", "q_proj.weight", [operation])]
        monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda *_: converters)
        return load_checkpoint(tmp_path, build("llama")).get_submodule(name).weight

    name, reference = "model.layers.0.self_attn.q_proj", publish(build("llama"), tmp_path)

    assert torch.equal(load(ReversingRows()) * 1, reference.get_submodule(name).weight.flip(0))
    with pytest.raises(cutjit.OperandError, match="would move its columns"):
        load(Transpose())


def test_the_base_of_a_loaded_model_saves_and_reloads(tmp_path):
    reference = publish(build("mixtral"), tmp_path)
    from_pretrained(tmp_path).model.save_pretrained(tmp_path / "base")
    base = from_pretrained(tmp_path / "base")
    torch.testing.assert_close(base(TOKENS)[0], reference.model(TOKENS)[0], rtol=1e-4, atol=1e-4)


def test_a_quantised_head_is_untied(tmp_path):
    reference = publish(
        build("llama", tie_word_embeddings=False), tmp_path, packs=lambda name, _: "head" in name
    )
    assert_same_logits(from_pretrained(tmp_path, tie_word_embeddings=True), reference)


def test_keywords_generate_and_compile(tmp_path):
    reference = publish(build("mixtral"), tmp_path)

    model = from_pretrained(tmp_path, device_map="auto", attn_implementation="eager", use_cache=False)

    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert torch.equal(
        *(each.generate(TOKENS, max_new_tokens=4, do_sample=False) for each in (model, reference))
    )
    assert torch.equal(logits(torch.compile(model, fullgraph=True, backend="eager")), logits(model))
    assert logits(from_pretrained(tmp_path, dtype=torch.bfloat16)).dtype == torch.bfloat16


def test_the_files_are_those_that_transformers_picks(tmp_path):
    reference = publish(build("llama"), tmp_path / "inner")
    save_file({"other": torch.ones(1)}, tmp_path / "inner/consolidated.safetensors")
    config = json.loads((tmp_path / "inner/config.json").read_text())
    (tmp_path / "inner/hf_quant_config.json").write_text(
        json.dumps({"quantization": config.pop("quantization_config")})
    )
    (tmp_path / "inner/config.json").write_text(json.dumps(config))
    assert_same_logits(from_pretrained(tmp_path, subfolder="inner"), reference)


def test_a_folder_may_be_named_from_home(tmp_path, monkeypatch):
    reference = publish(build("llama"), tmp_path / "model")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_same_logits(from_pretrained("~/model"), reference)


def test_a_base_model_takes_the_checkpoint_of_one_with_a_head(tmp_path):
    reference = publish(build("qwen3_moe"), tmp_path)
    with pytest.warns(UserWarning, match="no place for lm_head.weight"):
        model = from_pretrained(tmp_path, model_class=transformers.AutoModel)
    torch.testing.assert_close(model(TOKENS)[0], reference.model(TOKENS)[0], rtol=1e-4, atol=1e-4)


def test_a_second_checkpoint_is_written_in_place(tmp_path):
    publish(build("qwen3_moe"), tmp_path / "first")
    reference = publish(build("qwen3_moe", seed=1), tmp_path / "second")
    model = from_pretrained(tmp_path / "first", quantize_a=True)
    addresses = [tensor.data_ptr() for tensor in model.buffers()]

    load_checkpoint(tmp_path / "second", model)

    assert [tensor.data_ptr() for tensor in model.buffers()] == addresses
    assert torch.equal(
        model.get_submodule(EXPERTS).gate_up_proj * 1, reference.get_submodule(EXPERTS).gate_up_proj
    )
    scales = [
        each
        for name, each in stored(tmp_path / "second").items()
        if re.search(r"down_proj.input_scale", name)
    ]
    assert model.get_submodule(EXPERTS).down.input_scale == max(scales) > min(scales)


@pytest.mark.parametrize("options", [[], ["--format", "mxfp4", "--dtype", "fp16"]])
def test_prewarming_a_folder_finds_the_kernels_of_the_loaded_model(options, tmp_path, capsys):
    plain = build("qwen3_moe").bfloat16()
    plain.save_pretrained(tmp_path) if options else publish(plain, tmp_path)
    model = from_pretrained(tmp_path, **{"format": "mxfp4", "dtype": torch.float16} if options else {})
    wanted = prewarm.check(models.manifest_of(model, 4, ["H100"]), gpus=["H100"]).kernels
    with (tmp_path / "model.safetensors").open("r+b") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        size = file.seek(0, 2) - file.seek(start)
        file.write(b"\xff" * size)

    done = command(
        capsys, "prewarm", tmp_path, "--gpu", "H100", "--max-tokens", "4", "--check", "--json", *options
    )

    assert {each["key"] for each in json.loads(done[1])["kernels"]} == {each.key for each in wanted}
    assert {each.config.op for each in wanted} >= {"grouped_gemm", "route"}


def test_the_layers_need_no_transformers():
    program = """
import sys, torch
sys.modules["transformers"] = None
import cutjit
cutjit.nn.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 32)), "nvfp4")
cutjit.nn.from_pretrained("folder")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ToolchainError: Loading a model needs transformers" in done.stderr
