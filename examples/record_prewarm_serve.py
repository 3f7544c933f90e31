"""From a trial run to a service that never compiles, in three steps that would run on three machines.

1. Run the service once with CUTJIT_RECORD, on a GPU, to learn what it calls.
2. Prewarm that manifest into a bundle. This needs nvcc and no GPU.
3. Serve from the bundle, with an empty cache and compiling turned off.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path


def serve():
    import torch

    import cutjit

    weight = cutjit.quantize(torch.randn(2816, 1024), "nvfp4").to("cuda")
    for tokens in (1, 64):
        cutjit.gemm(torch.randn(tokens, 1024, dtype=torch.bfloat16, device="cuda"), weight)
    torch.cuda.synchronize()
    print(f"Served with {cutjit.stats()['compiles']} compiles.")


def step(title, *arguments, **environment):
    print(f"\n== {title}", flush=True)
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    subprocess.run([sys.executable, *arguments], env=variables, check=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        manifest, bundle, empty = (Path(folder, name) for name in ("service.toml", "bundle", "empty-cache"))
        step("Record", __file__, "serve", CUTJIT_RECORD=manifest)
        print(manifest.read_text())
        step("Prewarm", "-m", "cutjit", "prewarm", manifest, "--output", bundle, CUDA_VISIBLE_DEVICES="")
        step("Serve", __file__, "serve", CUTJIT_BUNDLES=bundle, CUTJIT_NO_COMPILE=1, CUTJIT_CACHE_DIR=empty)


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve()
    else:
        main()
