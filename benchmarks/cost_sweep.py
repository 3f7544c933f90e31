"""Times many Hopper FP4 and fp8 configs on many shapes, as data for `benchmarks.cost_fit`.

Each line of the output is one shape, with the microseconds of each config. Every result is checked first.
With --mma-sync it times `portable` above 64 tokens and `sm80_dense` instead, which is much shorter.
"""

import argparse
import dataclasses
import itertools
import json
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cutjit
from benchmarks.suites import BLOCK8, FP4_SUITES, MX_W4A16, NVFP4, SUITES, SWIGLU, W4A16, Case
from cutjit.codegen.gpus import GPUS
from cutjit.codegen.shortlist import shortlist
from cutjit.runtime.builds import build_all
from cutjit.runtime.schedule import selection

GPU = GPUS["H100-SXM"]

# N and K of layers of Llama 2, Llama 3.2, GPT-2 and others. None is in the `layers` suite.
_LAYERS = (
    (1024, 4096),
    (3072, 768),
    (3072, 2048),
    (2048, 8192),
    (4096, 4096),
    (4096, 11008),
    (5120, 13824),
    (6912, 2560),
    (12288, 4096),
    (16384, 2048),
    (22016, 4096),
    (8192, 8192),
    (27648, 5120),
    (32000, 4096),
)
_ROWS = (4, 12, 16, 24, 32, 48, 64, 80, 128, 160, 256, 320, 512, 768, 2048, 4096)
# Narrow and shallow layers, as tensor parallelism leaves them, for a server's batches of any size.
_SPLIT_LAYERS = (
    (768, 3584),
    (1280, 6144),
    (1536, 3584),
    (2304, 6144),
    (3584, 512),
    (3584, 9472),
    (6144, 1536),
    (6144, 6144),
    (7168, 896),
    (9472, 3584),
    (18944, 3584),
)
_EXPERTS = ((8, 4096, 4096), (8, 14336, 2048), (32, 2880, 2880), (64, 1536, 2048), (2, 5120, 5120))
_ROWS_PER_EXPERT = (4, 12, 24, 48, 100, 200, 500)
# The weights' format, the experts, an expert's width and the hidden size.
_EXPERT_LAYERS = (("mxfp4", 16, 2880, 2880), ("nvfp4", 64, 768, 2048), ("nvfp4", 8, 3584, 3072))
_SLOTS_PER_EXPERT = (3, 8, 16, 32, 64, 128, 256, 800)

# A config is written as its tile's M and N, then `s` and its split_k or `k` for stream-K. A `g`
# stands for a prepass that gathers.
_DENSE = (
    "16x64 s6, 16x128 s1, 16x128 s2, 16x128 s6, 16x128 k, 32x128 s2, 32x128 s4, 32x128 s6, 32x192 k, "
    "64x64 s1, 64x64 s2, 64x128 s1, 64x128 s2, 64x128 s3, 64x128 s6, 64x128 k, 128x64 s1, 128x64 s2, "
    "128x128 s1, 128x128 s2, 128x128 s3, 128x128 s4, 128x128 k, 128x192 s1, 128x192 s2, 128x192 k, "
    "256x128 s1, 256x128 s2"
)
_GROUPED = "16x128 s1, 16x128 k, 32x192 s1, 32x192 k, 64x128 s1, 64x128 k, 128x128 s1, 128x128 k, 128x192 s1"
_ROUTED = "16x128 s1, 32x192 s1, 64x128 s1, 64x192 s1, 128x128 s1, 128x192 s1, 192x128 s1, 256x128 s1"
_GATHERED = "64x128 s1 g, 64x192 s1 g, 128x128 s1 g, 128x192 s1 g, 192x128 s1 g, 256x128 s1 g"
_MANY_ROWS = (96, 128, 256, 512, 1024, 4096)
# The shortlist's tiles for many tokens, and their neighbours.
_TALL_PORTABLE = (
    ("mma_32", "32x64x512"),
    ("mma_32", "32x128x128"),
    ("mma_32", "64x128x128"),
    ("mma_32", "64x128x256"),
    ("mma_32", "64x256x128"),
    ("mma_64", "32x256x256"),
    ("mma_16", "128x128x128"),
)
_PORTABLE_BEST = 2
_MOST_BLOCKS_OF_A_SPLIT = 3 * GPU.sm_count


def settings_of(name: str, case: Case) -> dict[str, Any]:
    """The fields that one of the names above stands for."""
    tile, split, *gathers_first = name.split()
    tile_m, tile_n = map(int, tile.split("x"))
    sharing = {"k": {"tile_scheduler": "stream_k"}, "s1": {"tile_scheduler": "persistent"}}
    schedule = "decode_prepass" if gathers_first or (tile_m >= 64 and not case.prepared) else "decode"
    return {
        "schedule": "promote" if case.a_format or case.b == "fp8_128x128" else schedule,
        "tile": (tile_m, tile_n, 128),
        **(sharing.get(split) or {"split_k": int(split[1:])}),
        **({"quantize_a": "fused"} if case.quantize_a or case.a_format else {}),
    }


def _dense_cases() -> Iterator[Case]:
    """Each kind of operands takes its own share of the shapes."""
    kinds: list[tuple[tuple[str, str, str], dict[str, Any], int]] = [
        (W4A16, {}, 3),
        (NVFP4, {}, 3),
        (W4A16, {"prepared": True}, 4),
        (MX_W4A16, {"quantize_a": True}, 5),
        (MX_W4A16, {}, 5),
        (MX_W4A16, {"a_format": "fp8_rowwise"}, 7),
        (BLOCK8, {}, 7),
    ]
    generator = random.Random(0)
    for formats, options, step in kinds:
        for (i, (n, k)), (j, m) in itertools.product(enumerate(_LAYERS), enumerate(_ROWS)):
            if (i + j) % step == 0:
                yield Case("gemm", *formats, m, n, k, **options)
        for n, k in _SPLIT_LAYERS * (2 if step < 7 else 1):
            yield Case("gemm", *formats, round(96 * 12 ** generator.random()), n, k, **options)


def _grouped_cases() -> Iterator[Case]:
    generator = random.Random(0)

    def rows_around(mean: int, groups: int) -> tuple[int, ...]:
        return tuple(round(mean * generator.uniform(0.4, 1.6)) for _ in range(groups))

    for (groups, n, k), mean in itertools.product(_EXPERTS, _ROWS_PER_EXPERT):
        yield Case("grouped_gemm", *NVFP4, rows_around(mean, groups), n, k)
    # The two products of expert layers.
    first: dict[str, Any] = {"epilogue": SWIGLU, "gating": "halves", "is_indexed": True}
    for (b, groups, width, hidden), mean in itertools.product(_EXPERT_LAYERS, _SLOTS_PER_EXPERT):
        rows = rows_around(mean, groups)
        yield Case("grouped_gemm", "bfloat16", b, "bfloat16", rows, width, hidden, prepared=True, **first)
        yield Case("grouped_gemm", "bfloat16", b, "float32", rows, hidden, width, prepared=True)
        if b == "mxfp4":
            yield Case("grouped_gemm", "bfloat16", b, "float32", rows, hidden, width, a_format="fp8_rowwise")


def _cases() -> Iterator[Case]:
    yield from _dense_cases()
    yield from _grouped_cases()
    yield from (case for suite in FP4_SUITES for case in SUITES[suite] if case.op != "gemv")


def _contenders(case: Case) -> dict[str, cutjit.Kernel]:
    """The configs that are not plainly wrong for a shape, and `portable`'s best."""
    rows, kernels = case.shape.m / case.shape.groups, {}
    if case.is_indexed:
        names = f"{_ROUTED}, {_GATHERED}"
    elif case.group_rows:
        names = _GROUPED if case.a == case.b else _ROUTED
    else:
        names = _DENSE
    for name in names.split(", "):
        settings = settings_of(name, case)
        (tile_m, tile_n, _), split_k = settings["tile"], settings.get("split_k", 1)
        blocks = math.ceil(rows / tile_m) * math.ceil(case.n / tile_n) * split_k
        suits_rows = tile_m <= max(3 * rows, 32) and (
            tile_m >= 96 or rows <= tile_m * (4 if tile_m > 32 else 2)
        )
        if suits_rows and (split_k == 1 or blocks <= _MOST_BLOCKS_OF_A_SPLIT):
            kernels[name] = cutjit.select(**case.workload() | settings, gpu=GPU)
    others = [each.kernel for each in selection.rank(case.config, case.shape, GPU)]
    others = [each for each in others if each.family.name == "portable" and len(each.builds) == 1]
    for kernel in others[:_PORTABLE_BEST] if rows <= 64 else ():
        kernels[kernel.config.to_json()] = kernel
    return kernels


def _mma_sync_cases() -> Iterator[Case]:
    """Each layer meets half of the values of M, and the kinds of operands take turns."""
    pairs = itertools.product(enumerate(_LAYERS[1:12:2]), enumerate(_MANY_ROWS))
    shapes = [(m, n, k) for (i, (n, k)), (j, m) in pairs if (i + j) % 2 == 0]
    for number, shape in enumerate(shapes):
        yield Case("gemm", *W4A16, *shape)
        yield Case("gemm", *(NVFP4, MX_W4A16)[number % 2], *shape)
    for (n, k), m in itertools.product(_LAYERS[3:12:4], (16, 64, 256, 1024, 4096)):
        yield Case("gemm", "bfloat16", "bfloat16", "bfloat16", m, n, k)


def _mma_sync_contenders(case: Case) -> dict[str, cutjit.Kernel]:
    if case.b == "bfloat16":
        family = shortlist(case.config.replace(schedule="multistage", arch=GPU.arch))
        kernels = [cutjit.Kernel(each) for each in family if case.shape.m < 1024 or each.config.split_k == 1]
    else:
        kernels = [
            cutjit.get_kernel(case.config, schedule=schedule, tile=tile, arch=GPU.arch)
            for schedule, tile in _TALL_PORTABLE
        ]
    return {kernel.config.to_json(): kernel for kernel in kernels}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cost_sweep", description=__doc__)
    parser.add_argument("output", type=Path, help="the file to write, as JSON lines")
    parser.add_argument("--mma-sync", action="store_true", help="time `portable` and `sm80_dense`")
    options = parser.parse_args()

    import torch

    from cutjit.deploy import timing
    from cutjit.deploy.probes import make_probe

    if options.mma_sync:
        contests = {case: _mma_sync_contenders(case) for case in _mma_sync_cases()}
    else:
        contests = {case: _contenders(case) for case in _cases()}
    build_all(kernel for kernels in contests.values() for kernel in kernels.values())
    with options.output.open("w") as file:
        for case, kernels in contests.items():
            probe = make_probe(case.config, case.shape, group_rows=case.group_rows, has_global_scales=False)
            for name, kernel in kernels.items():
                if fault := probe.fault_of(kernel):
                    raise SystemExit(f"{name} is wrong on {case.label}: {fault}")
            graphs = {name: timing.capture(probe.cold_calls(kernel)) for name, kernel in kernels.items()}
            times = {name: round(us, 2) for name, us in timing.median_us(graphs, rounds=3).items()}
            print(json.dumps({"case": dataclasses.asdict(case), "us": times}), file=file, flush=True)
            del graphs
            torch.cuda.empty_cache()  # Each graph has left a pool of its own behind.


if __name__ == "__main__":
    main()
