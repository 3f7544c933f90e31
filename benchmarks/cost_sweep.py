"""Times many Hopper FP4 configs on many shapes, as data for `benchmarks.cost_fit`.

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
from benchmarks.suites import FP4_SUITES, MX_W4A16, NVFP4, SUITES, W4A16, Case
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
_EXPERTS = ((8, 4096, 4096), (8, 14336, 2048), (32, 2880, 2880), (64, 1536, 2048), (2, 5120, 5120))
_ROWS_PER_EXPERT = (4, 12, 24, 48, 100, 200, 500)

# A config is written as its tile's M and N, then `s` and its split_k or `k` for stream-K, then its stages.
_NARROW = (
    "16x64 s2 6, 16x64 s4 4, 16x64 s6 4, 16x64 k 6, 16x128 s1 4, 16x128 s2 5, 16x128 s3 5, 16x128 s4 5, "
    "16x128 s6 5, 16x128 k 4, 32x64 s2 6, 32x128 s1 5, 32x128 s2 5, 32x128 s3 5, 32x128 s4 5, 32x128 s6 5, "
    "32x128 k 5, 32x192 k 5"
)
_WIDE = (
    "64x64 s1 6, 64x64 s2 6, 64x128 s1 5, 64x128 s2 5, 64x128 s3 5, 64x128 s4 5, 64x128 s6 5, 64x128 k 5, "
    "128x64 s1 5, 128x64 s2 5, 128x128 s1 5, 128x128 s2 4, 128x128 s3 4, 128x128 s4 4, 128x128 k 5, "
    "96x128 s2 5, 96x192 s2 4, 128x192 s1 4, 128x192 s2 4, 128x192 k 4, 256x128 s1 3, 256x128 s2 3"
)
_GROUPED = (
    "16x128 s1 4, 16x128 k 4, 32x128 s1 5, 32x128 k 5, 32x192 s1 5, 64x128 s1 5, 64x128 k 5, 64x192 s1 5, "
    "96x256 s1 4, 128x128 s1 5, 128x128 k 5, 128x192 s1 4, 128x256 s1 4, 128x256 k 4"
)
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
_OTHER_FAMILIES_BEST = 3
_MOST_BLOCKS_OF_A_SPLIT = 3 * GPU.sm_count


def settings_of(name: str, case: Case) -> dict[str, Any]:
    """The fields that one of the names above stands for."""
    tile, split, stages = name.split()
    tile_m, tile_n = map(int, tile.split("x"))
    sharing = {"k": {"tile_scheduler": "stream_k"}, "s1": {"tile_scheduler": "persistent"}}
    return {
        "schedule": "decode_prepass" if tile_m >= 64 and not case.prepared else "decode",
        "tile": (tile_m, tile_n, 128),
        "stages": int(stages),
        **(sharing.get(split) or {"split_k": int(split[1:])}),
        **({"quantize_a": "fused"} if case.quantize_a else {}),
    }


def _cases() -> Iterator[Case]:
    """Each kind of operands takes its own share of the shapes."""
    kinds: list[tuple[tuple[str, str, str], dict[str, Any], int]] = [
        (W4A16, {}, 2),
        (NVFP4, {}, 3),
        (W4A16, {"prepared": True}, 4),
        (MX_W4A16, {"quantize_a": True}, 5),
        (MX_W4A16, {}, 5),
    ]
    for formats, options, step in kinds:
        for (i, (n, k)), (j, m) in itertools.product(enumerate(_LAYERS), enumerate(_ROWS)):
            if (i + j) % step == 0:
                yield Case("gemm", *formats, m, n, k, **options)
    generator = random.Random(0)
    for (groups, n, k), mean in itertools.product(_EXPERTS, _ROWS_PER_EXPERT):
        rows = tuple(round(mean * generator.uniform(0.4, 1.6)) for _ in range(groups))
        yield Case("grouped_gemm", *NVFP4, rows, n, k)
    yield from (case for suite in FP4_SUITES for case in SUITES[suite] if case.op != "gemv")


def _contenders(case: Case) -> dict[str, cutjit.Kernel]:
    """The configs that are not plainly wrong for a shape, and the best few of the other families."""
    rows, kernels = case.shape.m / case.shape.groups, {}
    for name in (_GROUPED if case.group_rows else f"{_NARROW}, {_WIDE}").split(", "):
        settings = settings_of(name, case)
        (tile_m, tile_n, _), split_k = settings["tile"], settings.get("split_k", 1)
        blocks = math.ceil(rows / tile_m) * math.ceil(case.n / tile_n) * split_k
        suits_rows = tile_m <= max(3 * rows, 32) and (
            tile_m >= 96 or rows <= tile_m * (4 if tile_m > 32 else 2)
        )
        if suits_rows and (split_k == 1 or blocks <= _MOST_BLOCKS_OF_A_SPLIT):
            kernels[name] = cutjit.select(**case.workload() | settings, gpu=GPU)
    others = [each.kernel for each in selection.rank(case.config, case.shape, GPU)]
    others = [each for each in others if each.family.name != "hopper_fp4" and len(each.builds) == 1]
    for kernel in others[:_OTHER_FAMILIES_BEST] if rows <= 64 else ():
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
