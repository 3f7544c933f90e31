"""A run is recorded, prewarmed where no GPU can be seen, and repeated from the bundle alone."""

import os
import subprocess
import sys

RUN = """
import torch, cutjit
torch.manual_seed(0)
weights = cutjit.quantize(torch.randn(256, 512, device="cuda", dtype=torch.bfloat16), "nvfp4")
for m in (1, 16):
    x = torch.randn(m, 512, device="cuda", dtype=torch.bfloat16)
    print(cutjit.gemm(x, weights).double().abs().sum().item())
"""


def test_a_recorded_run_needs_no_compiler_afterwards(tmp_path):
    def python(*arguments, **variables):
        return subprocess.check_output([sys.executable, *arguments], env=os.environ | variables, text=True)

    manifest, bundle = str(tmp_path / "run.toml"), str(tmp_path / "bundle")
    recorded = python("-c", RUN, CUTJIT_RECORD=manifest)
    python("-m", "cutjit", "prewarm", manifest, "--output", bundle, CUDA_VISIBLE_DEVICES="")
    alone = {"CUTJIT_CACHE_DIR": str(tmp_path / "empty"), "CUDA_HOME": str(tmp_path / "no toolkit")}
    assert python("-c", RUN, CUTJIT_BUNDLES=bundle, CUTJIT_NO_COMPILE="1", **alone) == recorded
