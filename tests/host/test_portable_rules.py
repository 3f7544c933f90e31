"""What the gemv and portable families accept, refuse and choose."""

import itertools
import json
import re
import statistics
from pathlib import Path

import pytest

import cutjit
from benchmarks import suites
from cutjit.codegen.gpus import ARCHS, GPUS
from cutjit.runtime.schedule import selection

W4A16 = {"op": "gemm", "a": "bfloat16", "b": "nvfp4"}
FORMATS = [(fp4, other) for fp4 in ("nvfp4", "mxfp4") for other in (fp4, "float16", "bfloat16")]


@pytest.mark.parametrize("arch", ARCHS)
def test_every_fp4_product_has_a_path(arch):
    for fp4, other in FORMATS:
        assert cutjit.get_kernel(op="gemv", a=fp4, b=other, arch=arch).resolved.family.name == "gemv"
        for op, quantize_a in itertools.product(("gemm", "grouped_gemm"), {False, other != fp4 and "fused"}):
            kernel = cutjit.get_kernel(
                op=op, a=other, b=fp4, quantize_a=quantize_a, arch=arch, schedule="mma_32"
            )
            assert kernel.resolved.family.name == "portable"


@pytest.mark.parametrize(("arch", "sm_smem_kib", "sm_threads"), [("sm_89", 100, 1536), ("sm_90a", 228, 2048)])
def test_every_legal_block_fits_an_sm(arch, sm_smem_kib, sm_threads):
    """By CUDA's limits, and the constants of the source. nvcc holds `kSmemBytes` to the size of the types."""
    for schedule in ("mma_16", "mma_32", "mma_64"):
        for config in cutjit.configs(op="gemm", a="float16", b="mxfp4", arch=arch, schedule=schedule):
            source = cutjit.get_kernel(config).source
            k = {name: int(value) for name, value in re.findall(r"\bk(\w+) = (\d+)", source)}
            threads = 32 * (k["TileN"] // k["WarpRows"]) * (k["TileK"] // 128)
            token_bytes, sum_bytes = 2 * 2 * k["TileM"] * k["TileK"], 4 * k["TileM"] * k["TileN"]
            assert max(token_bytes, sum_bytes) <= k["SmemBytes"], config
            assert 0 < k["BlocksPerSm"] * (k["SmemBytes"] + 1024) <= sm_smem_kib * 1024, config
            assert threads <= 1024 and threads % k["TileN"] == 0, config
            assert k["BlocksPerSm"] * threads <= sm_threads, config


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({**W4A16, "schedule": "mma_32", "split_k": 2}, "split_k=2 is refused.*sm_80 lacks"),
        ({**W4A16, "schedule": "mma_32", "tile": "16x64x64"}, "tile=16x64x64 is refused.*16x64x128"),
        ({**W4A16, "schedule": "mma_32", "stages": 3}, "stages=3 is refused"),
        ({"op": "gemv", "a": "nvfp4", "b": "float16", "schedule": "gemv_dp4a"}, "needs an FP4 vector"),
        (
            {"op": "gemv", "a": "nvfp4", "b": "nvfp4", "schedule": "gemv_dp4a", "a_layout": "prepared"},
            "prepared",
        ),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(cutjit.ConfigError, match=message):
        cutjit.get_kernel(**fields, arch="sm_80")


def test_prepared_data_makes_gemv_default_to_the_tensor_cores():
    kernel = cutjit.get_kernel(op="gemv", a="nvfp4", b="nvfp4", a_layout="prepared", arch="sm_80")
    assert kernel.config.schedule == "gemv_mma"


@pytest.mark.parametrize("gpu", ["A100", "L4", "B200", "RTX-5090"])
def test_the_chosen_tile_grows_with_m(gpu):
    chosen = [cutjit.select(**W4A16, m=m, n=8192, k=8192, gpu=gpu).config for m in (8, 4096)]
    assert chosen[0].tile[0] <= 16 and chosen[1].tile[0] >= 64


def test_with_many_tokens_the_timed_tile_that_ranks_first_is_close_to_an_h100s_best():
    slowdowns = []
    lines = Path(suites.__file__).with_name("h100_mma_sync.jsonl").read_text().splitlines()
    for line in map(json.loads, lines):
        if (case := suites.Case(**line["case"])).b != "bfloat16":
            times_us = {tuple(json.loads(config)["tile"]): us for config, us in line["us"].items()}
            config = case.config.replace(schedule="mma_32", split_k=1)
            tiles = [each.kernel.config.tile for each in selection.rank(config, case.shape, GPUS["H100-SXM"])]
            slowdowns.append(next(filter(None, map(times_us.get, tiles))) / min(times_us.values()))
    assert len(slowdowns) >= 36 and max(slowdowns) < 1.1 and statistics.geometric_mean(slowdowns) < 1.015


@pytest.mark.parametrize("gpu", GPUS)
def test_a_gemv_step_is_never_much_longer_than_k(gpu):
    for k in (512, 2048, 16384):
        config = cutjit.select(op="gemv", a="nvfp4", b="nvfp4", m=16384, k=k, gpu=gpu).config
        assert config.schedule == "gemv_dp4a" and config.tile[2] <= k
