"""Small transformers models with random weights, and their checkpoints as quantisers write them."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

import cutjit

TOKENS = torch.arange(3, 99, 4).view(2, 12)

_SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "pad_token_id": 0,
}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_NARROW = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_DEEPSEEK = dict(
    n_routed_experts=4, n_group=1, topk_group=1, first_k_dense_replace=0, q_lora_rank=32, **_NARROW
)
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_FIELDS = {
    "llama": {"tie_word_embeddings": True},
    "hrm_text": {},
    "mamba": {"time_step_rank": 32, "rescale_prenorm_residual": True},
    "zamba2": {
        "layers_block_type": ["hybrid"] * 2,
        "num_hidden_layers": 2,
        "adapter_rank": 32,
        "chunk_size": 16,
    },
    "jetmoe": _EXPERTS,
    "qwen2_moe": dict(num_experts=4, shared_expert_intermediate_size=32, **_NARROW),
    "mixtral": _EXPERTS,
    "gpt_oss": _EXPERTS,
    "granitemoe": _EXPERTS,
    "llama4_text": dict(intermediate_size_mlp=64, **_EXPERTS),
    "qwen3_moe": dict(num_experts=4, **_NARROW),
    "deepseek_v3": dict(
        kv_lora_rank=32, qk_rope_head_dim=16, qk_nope_head_dim=16, v_head_dim=16, **_DEEPSEEK
    ),
    "deepseek_v4": dict(
        o_lora_rank=32, o_groups=2, index_head_dim=32, index_n_heads=2, head_dim=32, **_DEEPSEEK
    ),
    "nemotron_h": dict(layers_block_type=["moe"], moe_shared_expert_intermediate_size=32, **_DEEPSEEK),
}


def config_of(kind, **fields):
    if kind == "gemma3":
        vision = _VISION | {"image_size": 16, "patch_size": 4}
        return transformers.Gemma3Config(text_config=_SIZES, vision_config=vision, mm_tokens_per_image=4)
    return transformers.AutoConfig.for_model(kind, **_SIZES | _FIELDS[kind] | fields)


@torch.no_grad()
def build(kind, seed=0, **fields):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config_of(kind, **fields), dtype=torch.float32)
    for parameter in model.parameters():
        noise = torch.randn_like(parameter) / 8
        parameter.copy_(noise if parameter.ndim > 1 else parameter + noise)
    return model.eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device), use_cache=False).logits


def assert_same_logits(model, reference):
    torch.testing.assert_close(logits(model), logits(reference), rtol=1e-4, atol=1e-4)


def modelopt(name, weight):
    w = cutjit.quantize(weight, "nvfp4")
    parts = {"": w.data, "_scale": w.scales.view(torch.float8_e4m3fn), "_scale_2": w.global_scale}
    tensors = {name + suffix: part for suffix, part in parts.items()}
    return tensors | {name.removesuffix("weight") + "input_scale": weight.abs().max() / 100}, w.dequantize()


MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def is_projection(name, tensor):
    return (
        tensor.ndim == 2
        and name.endswith(".weight")
        and len(tensor) >= 32
        and not re.search("embed|head", name)
    )


def rewrite(folder, tensors, quantization=None):
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


def stored(folder):
    return {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}


def publish(model, folder, pack=modelopt, quantization=MODELOPT, packs=is_projection):
    """Saves a model under its published names, with `pack`'s tensors for its weights.

    Returns the model that transformers loads from the same file with those weights decoded.
    """
    model.save_pretrained(folder)
    packed, decoded = {}, {}
    for name, tensor in stored(folder).items():
        parts, decoded[name] = pack(name, tensor) if packs(name, tensor) else ({name: tensor}, tensor)
        packed |= parts
    reference = type(model).from_pretrained(rewrite(folder, decoded), disable_mmap=True)
    rewrite(folder, packed, quantization)
    return reference


def layers_of(model, kind=cutjit.nn.Linear | cutjit.nn.Experts):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kind)}


def without(pattern):
    return lambda tensors: {name: each for name, each in tensors.items() if not re.search(pattern, name)}
