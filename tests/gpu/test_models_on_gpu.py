"""Whole transformers models on a GPU, against the same models with their weights decoded."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from tiny_models import build, layers_of, publish

import cutjit
from benchmarks.expert_models import MODELS, expert_bytes, plain_model, take_decoded_weights
from cutjit.nn import from_pretrained

TOKENS = torch.randint(128, (4, 24), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def distance(model, reference, tokens):
    """Of the median token's logits: in 16 bits, a near tie may send any one token to another expert."""
    found, expected = (
        each(tokens.to(each.device), use_cache=False).logits.float().cpu() for each in (model, reference)
    )
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


def assert_as_close_as_bfloat16(model, reference):
    reference = reference.float()
    noisy = copy.deepcopy(reference).bfloat16()
    # All the tokens at once, and then so few that they are not sorted by expert.
    for tokens in (TOKENS, TOKENS[:, :2]):
        assert distance(model, reference, tokens) <= 2 * distance(noisy, reference, tokens)


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_of_real_width_matches_its_decoded_weights_in_a_third_of_the_memory(kind, tmp_path):
    plain = plain_model(kind, 2, "cuda")
    plain.save_pretrained(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()

    model = from_pretrained(
        tmp_path, format=MODELS[kind].format, filter=MODELS[kind].filter, device_map="cuda"
    )

    assert torch.cuda.max_memory_allocated() - before < expert_bytes(plain)
    assert expert_bytes(model) <= 0.3 * expert_bytes(plain)
    cutjit.prewarm(model, max_tokens=TOKENS.numel())
    take_decoded_weights(plain.float(), model)
    assert_as_close_as_bfloat16(model, plain)


@pytest.mark.parametrize("kind", ["mixtral", "llama4_text", "nemotron_h"])
def test_a_published_model_runs_in_bfloat16_and_saves_what_it_loaded(kind, tmp_path):
    plain = build(kind)
    reference = publish(plain, tmp_path)
    model = from_pretrained(tmp_path, device_map="cuda")
    assert_as_close_as_bfloat16(model, reference.cuda())

    model.save_pretrained(tmp_path / "saved")

    saved, first = (
        from_pretrained(folder, dtype=torch.bfloat16) for folder in (tmp_path / "saved", tmp_path)
    )
    assert layers_of(saved).keys() == layers_of(model).keys()
    for found, expected in zip(saved.state_dict().values(), first.state_dict().values(), strict=True):
        assert torch.equal(found.float(), expected.float())


@pytest.mark.parametrize(
    "keywords",
    [{"format": "fp8_128x128", "quantize_a": True}, {"format": "nvfp4", "a_format": "fp8_rowwise"}],
)
def test_a_model_on_fp8_tensor_cores_matches_the_same_rounding_on_the_cpu(keywords, tmp_path):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    build("qwen3_moe", hidden_size=256, moe_intermediate_size=128, head_dim=32).save_pretrained(tmp_path)
    rounded = from_pretrained(tmp_path, **keywords)
    unrounded = from_pretrained(tmp_path, format=keywords["format"])

    model = from_pretrained(tmp_path, device_map="cuda", dtype=torch.float16, **keywords)

    assert distance(model, rounded, TOKENS) < distance(unrounded, rounded, TOKENS)


def test_generating_under_cuda_graphs_gives_the_tokens_of_eager_mode(tmp_path):
    publish(build("qwen3_moe"), tmp_path)
    model, prompt = from_pretrained(tmp_path, device_map="cuda", dtype=torch.float16), TOKENS[:1].cuda()
    eager = model.generate(prompt, max_new_tokens=6, do_sample=False)
    assert torch.equal(
        model.generate(prompt, max_new_tokens=6, do_sample=False, cache_implementation="static"), eager
    )


def test_a_bundle_for_a_folder_serves_it_with_no_compiler(tmp_path):
    build("gpt_oss").bfloat16().save_pretrained(tmp_path / "model")
    options = ["--format", "mxfp4", "--max-tokens", "96", "--gpu", torch.cuda.get_device_name()]
    command = [sys.executable, "-m", "cutjit", "prewarm", tmp_path / "model", "--output", tmp_path / "bundle"]
    subprocess.run([*command, *options], check=True)
    program = f"""
import cutjit, torch
model = cutjit.nn.from_pretrained({str(tmp_path / "model")!r}, format="mxfp4", device_map="cuda")
for tokens in (1, 5, 70, 96):
    assert model(torch.randint(128, (1, tokens), device="cuda")).logits.isfinite().all()
"""
    settings = {
        "CUTJIT_BUNDLES": tmp_path / "bundle",
        "CUTJIT_CACHE_DIR": tmp_path / "empty",
        "CUTJIT_NO_COMPILE": "1",
    }
    subprocess.run([sys.executable, "-c", program], env=os.environ | settings, check=True)
