"""Kernels whose blocks wait for one another end even if few of them run at once."""

import subprocess
import sys

import pytest
import torch

import cutjit
from cutjit import cache

DENSE = {"a": "bf16", "b": "bf16", "tile": (128, 64, 64)}
FP4 = {"a": "bf16", "b": "nvfp4", "schedule": "decode"}
# A kernel that hangs takes its process with it, so it gets one of its own.
PROGRAM = """
import torch, cutjit
from torch.cuda.green_contexts import GreenContext

kernel = cutjit.get_kernel(op="gemm", **{fields})
torch.manual_seed(0)
a, b = (torch.randint(-2, 3, (rows, 4096), device="cuda").bfloat16() for rows in (640, 1280))
b[:, ::16] = 6  # In NVFP4 every block then has the scale 1, and is exact.
expected = (a.double() @ b.double().T).bfloat16()
if kernel.config.b == "nvfp4":
    b = cutjit.quantize(b, "nvfp4", global_scale=1.0)
assert torch.equal(kernel(a, b), expected)
torch.cuda.synchronize()
context = GreenContext.create(num_sms=16)
with context.Stream():
    found = kernel(a, b)
    torch.cuda.current_stream().synchronize()
assert torch.equal(found, expected)
"""


@pytest.mark.parametrize(
    "fields",
    [
        {**DENSE, "split_k": 4},
        {**DENSE, "split_k": 3, "cluster": (1, 2, 1), "raster": "along_m", "swizzle": 2},
        {**DENSE, "tile_scheduler": "stream_k"},
        {**FP4, "split_k": 4},
        {**FP4, "tile_scheduler": "stream_k"},
    ],
    ids=["dense_split", "dense_split_in_clusters", "dense_stream_k", "fp4_split", "fp4_stream_k"],
)
def test_a_split_product_ends_on_16_sms(fields):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    cache.obtain(cutjit.get_kernel(op="gemm", **fields).recipe)
    subprocess.run([sys.executable, "-c", PROGRAM.format(fields=fields)], check=True, timeout=120)
