"""What `from_pretrained` refuses, and how it names the cause."""

import json

import pytest
import torch
from tiny_models import (
    MODELOPT,
    build,
    is_projection,
    logits,
    publish,
    rewrite,
    stored,
    without,
)

import cutjit
from cutjit.nn import from_pretrained, load_checkpoint

EXPERTS = "model.layers.0.mlp.experts"


def adding(name, tensor):
    return lambda tensors: tensors | {name: tensor}


def plain_expert(tensors):
    return without(r"1\.down_proj")(tensors) | {f"{EXPERTS}.1.down_proj.weight": torch.ones(64, 32)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(r"experts\.3\."), r"experts.gate_up.weight has shape \[3, 64, 64\]"),
        (
            lambda tensors: {name.replace("s.1.", "s.7."): each for name, each in tensors.items()},
            "lacks number 1",
        ),
        (without(r"experts\.2\.up_proj"), r"experts.0.gate_proj.weight and the 6 that it is joined with"),
        (without(r"experts.*down_proj"), "no quantised .*experts.down_proj"),
        (without(r"q_proj"), "lacks .*q_proj.weight"),
        (without(r"model\.norm"), "lacks model.norm.weight"),
        (plain_expert, "nvfp4 with K=32 and plain"),
        (adding("model.norm.weight", torch.ones(3)), r"norm.weight has shape \[3\]"),
        (adding(f"{EXPERTS}.1.up_proj.weight_scale_2", torch.tensor(torch.nan)), r"1.up_proj.weight .*nan"),
        (adding(f"{EXPERTS}.1.up_proj.pre_quant_scale", torch.ones(64)), "pre_quant_scale"),
        (adding(f"{EXPERTS}.1.up_proj.bias", torch.ones(32)), "bias of expert"),
        (adding(f"{EXPERTS}.1.up_proj.lora_a", torch.ones(32)), "no place for .*lora_a"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(change, message, tmp_path):
    model = build("qwen3_moe")
    publish(model, tmp_path)
    rewrite(tmp_path, change(stored(tmp_path)), MODELOPT)
    before = logits(model)

    for load in (from_pretrained, lambda folder: load_checkpoint(folder, model)):
        with pytest.raises(cutjit.OperandError, match=message):
            load(tmp_path)

    assert torch.equal(logits(model), before)


def test_broken_files_and_wrong_requests_are_refused(tmp_path):
    def assert_refused(message, **keywords):
        with pytest.raises(cutjit.CutjitError, match=message):
            from_pretrained(tmp_path, **keywords)

    assert_refused("cannot be loaded")
    publish(build("llama"), tmp_path)
    assert_refused("quantised already", format="nvfp4")
    assert_refused("needs a format", filter=is_projection)
    assert_refused("offloads model.layers.0.* to disk", device_map={"model": "disk", "lm_head": "cpu"})
    rewrite(tmp_path, stored(tmp_path), {"quant_method": "gptq"})
    assert_refused("gptq")
    (tmp_path / "model.safetensors").unlink()
    build("llama").save_pretrained(tmp_path, max_shard_size="50KB")
    assert_refused("pass a format")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-1])
    assert_refused(shard.name, format="nvfp4")
    shard.unlink()
    assert_refused(shard.name, format="nvfp4")
    (tmp_path / "model.safetensors.index.json").write_text("{")
    assert_refused("cannot be loaded", format="nvfp4")


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("config.json", lambda config: []),
        ("config.json", lambda config: config | {"hidden_size": "wide"}),
        ("config.json", lambda config: config | {"hidden_act": "unknown"}),
        ("config.json", lambda config: config | {"intermediate_size": -1}),
        ("config.json", lambda config: config | {"dtype": "unknown"}),
        ("model.safetensors.index.json", lambda index: {}),
        ("model.safetensors.index.json", lambda index: index | {"weight_map": 3}),
    ],
)
def test_json_that_transformers_stumbles_on_is_refused(file, change, tmp_path):
    build("llama").save_pretrained(tmp_path, max_shard_size="50KB")
    (tmp_path / file).write_text(json.dumps(change(json.loads((tmp_path / file).read_text()))))
    with pytest.raises(cutjit.OperandError, match="cannot be loaded"):
        from_pretrained(tmp_path, format="nvfp4")
