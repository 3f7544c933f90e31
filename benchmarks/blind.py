"""Suites that are drawn by a seed from the layers of public models, and that no fit or shortlist has seen."""

import json
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.suites import LAYER_SUITES, MX_W4A16, NVFP4, SUITES, W4A16, AnyCase, Case, LayerCase

MIDDLE_ROWS = range(96, 1025)
"""Where a server's batches and prefill chunks lie. Half of each draw is here."""

_SHAPES_PER_SUITE = 24
_LAYERS_PER_SUITE = 16
_MOST_ROWS = 8192
# The check in float64 must fit in a GPU's memory, beside every contender's copies of the weights.
_MOST_ELEMENTS = 1 << 28

# The hidden size, the MLP's width, the heads of queries and of keys, and a head's size.
_MODELS = {
    "Llama-2-7B": (4096, 11008, 32, 32, 128),
    "Llama-2-13B": (5120, 13824, 40, 40, 128),
    "Llama-3.2-1B": (2048, 8192, 32, 8, 64),
    "Llama-3.2-3B": (3072, 8192, 24, 8, 128),
    "Llama-3.1-70B": (8192, 28672, 64, 8, 128),
    "Llama-3.1-405B": (16384, 53248, 128, 8, 128),
    "Qwen2.5-32B": (5120, 27648, 40, 8, 128),
    "Qwen2.5-72B": (8192, 29568, 64, 8, 128),
    "Qwen3-8B": (4096, 12288, 32, 8, 128),
    "Qwen3-14B": (5120, 17408, 40, 8, 128),
    "Gemma-2-27B": (4608, 36864, 32, 16, 128),
    "Gemma-3-12B": (3840, 15360, 16, 8, 256),
    "Gemma-3-27B": (5376, 21504, 32, 16, 128),
    "Mistral-Small-24B": (5120, 32768, 32, 8, 128),
    "Phi-4": (5120, 17920, 40, 10, 128),
    "Yi-34B": (7168, 20480, 56, 8, 128),
}
# The format, the experts, how many a token has, the hidden size and an expert's width.
_EXPERT_MODELS = {
    "gpt-oss-120b": ("mxfp4", 128, 4, 2880, 2880),
    "Mixtral-8x7B TP2": ("nvfp4", 8, 2, 4096, 7168),
    "Qwen3-235B TP2": ("nvfp4", 128, 8, 4096, 768),
    "Qwen3-Next": ("nvfp4", 512, 10, 2048, 512),
    "DeepSeek-V2-Lite": ("mxfp4", 64, 6, 2048, 1408),
    "DeepSeek-V3 TP8": ("nvfp4", 256, 8, 7168, 256),
    "Llama-4-Scout TP2": ("nvfp4", 16, 1, 5120, 4096),
    "OLMoE": ("mxfp4", 64, 8, 2048, 1024),
    "GLM-4.5-Air": ("nvfp4", 128, 8, 4096, 1408),
}


def _linear_layers() -> Iterator[tuple[tuple[int, int], str]]:
    """The N and K of one GPU's part of each, under every tensor-parallel split that divides the heads."""
    for model, (hidden, width, heads, key_heads, head) in _MODELS.items():
        for split in (each for each in (1, 2, 4, 8) if key_heads % each == 0):
            layers = {
                "qkv": ((heads + 2 * key_heads) * head // split, hidden),
                "o": (hidden, heads * head // split),
                "gate+up": (2 * width // split, hidden),
                "down": (hidden, width // split),
            }
            yield from (
                (sides, f"{model} {name}{f' TP{split}' * (split > 1)}") for name, sides in layers.items()
            )


def _seen() -> set[tuple[int, int]]:
    lines = Path(__file__).with_name("h100_timings.jsonl").read_text().splitlines()
    fitted = {(case["n"], case["k"]) for case in (json.loads(line)["case"] for line in lines)}
    return fitted | {(case.shape.n, case.shape.k) for suite in SUITES.values() for case in suite}


def _rows(draw: random.Random, low: int, high: int) -> int:
    """Evenly in the logarithm. A third are powers of two, and another third multiples of 16."""
    rows = math.exp(draw.uniform(math.log(low), math.log(high)))
    rounded = draw.choice((round(rows), 16 * round(rows / 16) or round(rows), 2 ** round(math.log2(rows))))
    return int(min(max(rounded, low), high))


def _shapes(draw: random.Random) -> list[tuple[int, int, int, str]]:
    seen = _seen()
    layers = [(*sides, note) for sides, note in dict(_linear_layers()).items() if sides not in seen]
    layers = [
        (n, k, note) for n, k, note in layers if k % 32 == 0 and n * max(k, _MOST_ROWS) <= _MOST_ELEMENTS
    ]
    middle = (MIDDLE_ROWS[0], MIDDLE_ROWS[-1])
    spans = [(1, middle[0] - 1), middle, middle, (middle[1] + 1, _MOST_ROWS)] * (_SHAPES_PER_SUITE // 4)
    return sorted(
        (_rows(draw, *span), *layer)
        for span, layer in zip(spans, draw.sample(layers, len(spans)), strict=True)
    )


def drawn(seed: int) -> dict[str, Sequence[AnyCase]]:
    draw = random.Random(seed)
    models = draw.sample([*_EXPERT_MODELS.items()] * 2, _LAYERS_PER_SUITE)
    return {
        "blind_gemm": [Case("gemm", *NVFP4, m, n, k, note=note) for m, n, k, note in _shapes(draw)],
        "blind_quant": [
            Case("gemm", *MX_W4A16, m, n, k, quantize_a=True, note=note) for m, n, k, note in _shapes(draw)
        ],
        "blind_w4a16": [
            Case("gemm", *W4A16, m, n, k, prepared=True, note=note) for m, n, k, note in _shapes(draw)
        ],
        "blind_moe": [LayerCase(note, *layer, _rows(draw, 1, _MOST_ROWS)) for note, layer in models],
        "blind_w4a8": [
            Case("gemm", *MX_W4A16, m, n, k, a_format="fp8_rowwise", note=note)
            for m, n, k, note in _shapes(draw)
        ],
    }


def all_suites(seed: int) -> dict[str, Sequence[AnyCase]]:
    """The drawn ones first."""
    return {**drawn(seed), **SUITES, **LAYER_SUITES}
