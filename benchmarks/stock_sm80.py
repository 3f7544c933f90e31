"""Times the `sm80_dense` family beside CUTLASS's own kernel for sm_80, and torch, at 4096^3 in bfloat16.

Both are built for this GPU with the same tiles and stages, checked against float64, and timed in turns.
"""

import argparse
import functools
from pathlib import Path

import cutjit
from cutjit.codegen.family import Shape
from cutjit.runtime.builds import build_all

SHAPE = Shape(4096, 4096, 4096)

# Tiles and stages for which CUTLASS's profiler has kernels with warps of 64 x 64.
_SETTINGS = (((128, 256, 64), 3), ((128, 128, 64), 3), ((128, 256, 32), 3), ((128, 128, 32), 5))
_STOCK = Path(__file__).with_suffix(".cu")


def contenders(arch: str | None = None) -> dict[tuple[str, str], cutjit.Kernel]:
    """By whose they are, and by their settings."""
    product = cutjit.KernelConfig(op="gemm", a="bfloat16", b="bfloat16", schedule="multistage", arch=arch)
    kernels = {}
    for (m, n, k), stages in _SETTINGS:
        try:
            ours = cutjit.get_kernel(product, tile=(m, n, k), stages=stages)
        except cutjit.ConfigError:
            continue  # This GPU has too little shared memory.
        constants = f"constexpr int kTileM = {m}, kTileN = {n}, kTileK = {k}, kStages = {stages};\n"
        name = f"{m}x{n}x{k}, {stages} stages"
        kernels["sm80_dense", name] = ours
        kernels["CUTLASS", name] = ours.with_source(constants + _STOCK.read_text())
    return kernels


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.stock_sm80", description=__doc__).parse_args()

    import torch

    from cutjit.deploy import timing
    from cutjit.deploy.probes import make_probe

    kernels = contenders()
    build_all(kernels.values())
    probe = make_probe(next(iter(kernels.values())).config, SHAPE)
    for name, kernel in kernels.items():
        if fault := probe.fault_of(kernel):
            raise SystemExit(f"{' '.join(name)} is wrong: {fault}")
    graphs = {name: timing.capture([probe.call(kernel)]) for name, kernel in kernels.items()}
    a, b = probe.operands
    graphs["torch", ""] = timing.capture([functools.partial(torch.mm, a, b.T, out=probe.out)])
    times = timing.median_us(graphs)
    print(torch.cuda.get_device_name())
    for (owner, settings), time_us in times.items():
        print(f"{owner:<11}{settings:<22}{time_us:8.1f} us")
    ours, stock = (
        min(us for (of, _), us in times.items() if of == owner) for owner in ("sm80_dense", "CUTLASS")
    )
    print(f"The fastest of sm80_dense takes {ours / stock:.3f} of the time of the fastest of CUTLASS.")


if __name__ == "__main__":
    main()
