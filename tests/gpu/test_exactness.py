"""Every element that the public operations give, with no config, against the float64 reference."""

import os
from pathlib import Path

import pytest
import reference
import torch
from reference import assert_matches, assert_product, random_operand, random_tensor

import cutjit


def nvfp4_product(a, b):
    return cutjit.gemm(a, b, out_dtype=torch.float16)


@pytest.mark.parametrize(("m", "n", "k"), [(128, 7168, 16384), (128, 4096, 7168), (128, 7168, 2048)])
def test_the_benchmark_shapes_are_exact_and_repeat_bit_for_bit(m, n, k):
    a, b = random_operand("nvfp4", m, k), random_operand("nvfp4", n, k)
    first = nvfp4_product(a, b)
    assert_product(first, a, b)
    assert all(torch.equal(nvfp4_product(a, b), first) for _ in range(10))


@pytest.mark.parametrize("m", [1, 127, 129])
@pytest.mark.parametrize(("n", "k"), [(464, 2880), (1856, 16), (2880, 2880), (3, 48)])
def test_ragged_shapes_write_their_own_elements_and_no_others(m, n, k):
    a, b = random_operand("nvfp4", m, k), random_operand("nvfp4", n, k)
    frame = torch.full((m + 2, n + 16), 7.0, dtype=torch.float16, device=reference.DEVICE)
    out = cutjit.gemm(a, b, out=frame[1:-1, 8:-8])
    assert_product(out, a, b)
    out.fill_(7.0)
    assert (frame == 7).all()


@pytest.mark.parametrize(("m", "n", "k"), [(0, 64, 64), (64, 0, 64), (127, 464, 0), (1, 464, 0)])
def test_empty_shapes(m, n, k):
    out = torch.ones(m, n, dtype=torch.float16, device=reference.DEVICE)
    cutjit.gemm(random_operand("nvfp4", m, k), random_operand("nvfp4", n, k), out=out)
    assert not out.any()


@pytest.mark.parametrize("is_weight", [False, True])
@pytest.mark.parametrize(
    ("format", "scale_codes", "one"),
    [("nvfp4", [code for code in range(256) if code & 0x7F != 0x7F], 0x38), ("mxfp4", range(253), 127)],
)
def test_every_code_under_every_finite_scale_is_decoded_exactly(format, scale_codes, one, is_weight):
    k, device = 256, reference.DEVICE
    blocks = k // reference.BLOCKS[format]
    scales = torch.tensor(scale_codes, dtype=torch.uint8, device=device)[:, None].repeat(1, blocks)
    codes = ((torch.arange(k) + torch.arange(k) // 16) % 16).to(device, torch.uint8).repeat(len(scales), 1)
    every = reference.encode(codes, scales, format)
    identity = reference.encode(
        2 * torch.eye(k, dtype=torch.uint8, device=device), scales.new_full((k, blocks), one), format
    )
    out = cutjit.gemm(*(identity, every)[:: 1 if is_weight else -1], out_dtype=torch.float32)
    assert torch.equal((out.T if is_weight else out).double(), reference.decode(every))


def test_nan_in_the_scales_padding_changes_nothing():
    plain = [random_operand("nvfp4", rows, 2896, seed=rows) for rows in (127, 464)]
    padded = [random_operand("nvfp4", rows, 2896, seed=rows, scale_layout="128x4") for rows in (127, 464)]
    assert (padded[0].scales == reference.NAN_SCALE["nvfp4"]).any()
    assert_product(nvfp4_product(*padded), *plain)


@pytest.mark.parametrize("m", [1, 127])
def test_a_sum_beyond_float16_is_scaled_before_it_is_rounded(m):
    def largest(rows, global_scale):
        codes = torch.full((rows, 2880), 7, dtype=torch.uint8, device=reference.DEVICE)
        return reference.encode(codes, codes.new_full((rows, 180), 0x7E), "nvfp4", global_scale=global_scale)

    a, b = largest(m, 1e-4), largest(464, torch.tensor(1e-3))
    out = nvfp4_product(a, b)
    assert out.isfinite().all()
    assert_product(out, a, b)


@pytest.mark.parametrize("m", [1, 127])
def test_fused_gate_and_up_weights_keep_their_own_global_scales(m):
    gate, up = (random_operand("nvfp4", 232, 2880, global_scale=factor) for factor in (0.5, 0.003))
    factors = torch.tensor([gate.global_scale, up.global_scale]).repeat_interleave(232)
    data, scales = torch.cat([gate.data, up.data]), torch.cat([gate.scales, up.scales])
    a = random_operand("nvfp4", m, 2880)
    out = nvfp4_product(a, cutjit.BlockScaled(data, scales, "nvfp4", global_scale=factors))
    assert_product(out[:, :232], a, gate)
    assert_product(out[:, 232:], a, up)


@pytest.mark.parametrize("ends", [[0, 100, 127], [100, 127, 127], [0, 0, 0], [30, 30, 90]])
def test_empty_groups_and_the_rows_past_the_last_end(ends):
    a = random_operand("nvfp4", 127, 2880)
    b = random_operand("nvfp4", 3, 464, 2880, global_scale=torch.tensor([0.5, 2.0, 0.1]))
    offsets = torch.tensor(ends, dtype=torch.int32, device=reference.DEVICE)
    out = torch.full((127, 464), 7.0, dtype=torch.float16, device=reference.DEVICE)
    cutjit.grouped_gemm(a, b, offsets=offsets, out=out)
    assert_matches(out[: ends[-1]], reference.grouped_gemm(a, b, offsets))
    assert (out[ends[-1] :] == 7).all()


@pytest.mark.parametrize("way", ["fused", "separate"])
def test_quantize_a_with_a_computed_global_scale(way):
    x, w = random_tensor("float16", 127, 2880), random_operand("nvfp4", 464, 2880)
    assert_product(cutjit.gemm(x, w, quantize_a=way), reference.quantized(x, "nvfp4"), w)


def gpt2_matrix():
    """From the folder that GPT2_FOLDER names, or else from Hugging Face."""
    safetensors = pytest.importorskip("safetensors")
    if folder := os.environ.get("GPT2_FOLDER"):
        path = Path(folder, "model.safetensors")
    else:
        try:
            path = pytest.importorskip("huggingface_hub").hf_hub_download(
                "openai-community/gpt2", "model.safetensors"
            )
        except OSError as error:
            pytest.skip(f"gpt2 cannot be downloaded, and GPT2_FOLDER is not set: {error}")
    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensor("h.0.attn.c_proj.weight").T.contiguous()


def test_a_pretrained_weight_matrix():
    weight = gpt2_matrix()
    a, b = (cutjit.quantize(x, "nvfp4").to(reference.DEVICE) for x in (weight[:127] * 3, weight))
    assert (reference.decode(b).cpu() - weight).norm() < 0.11 * weight.norm()
    assert_product(nvfp4_product(a, b), a, b)
