"""The host time of warm calls and of first ones, beside torch's: python -m benchmarks.host_time

The problems are small and the bursts short, so that the GPU keeps up and the clock sees only the host.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import cutjit

M, N, K = 16, 256, 256
LAYER = 4096
BURST = 100
ROUNDS = 60

Call = Callable[[], object]


def _calls(dense: bool, schedule: str | None) -> dict[str, Call]:
    x, weight = (torch.randn(rows, K, dtype=torch.bfloat16, device="cuda") for rows in (M, N))
    transposed, out, bias = weight.t(), x.new_empty(M, N), x.new_zeros(N)
    a, w = (cutjit.quantize(each.cpu(), "nvfp4").to("cuda") for each in (x, weight))
    pairs = {"bf16 x nvfp4": (x, w), "nvfp4 x nvfp4": (a, w)} | (
        {"bf16 x bf16": (x, weight)} if dense else {}
    )

    def both(
        name: str, a: torch.Tensor | cutjit.BlockScaled, b: torch.Tensor | cutjit.BlockScaled
    ) -> dict[str, Call]:
        a_format, b_format = name.split(" x ")
        config = cutjit.KernelConfig(schedule=schedule) if schedule and b_format == "nvfp4" else None
        kernel = cutjit.select(config, op="gemm", a=a_format, b=b_format, m=M, n=N, k=K)
        return {
            f"{name}: kernel(a, b, out=out)": lambda: kernel(a, b, out=out),
            f"{name}: gemm(a, b, out=out)": lambda: cutjit.gemm(a, b, out=out, config=config),
        }

    calls: dict[str, Call] = {"torch.mm(a, b, out=out)": lambda: torch.mm(x, transposed, out=out)}
    for name, pair in pairs.items():
        calls |= both(name, *pair)
    return calls | {
        "torch.nn.functional.linear(a, b, bias)": lambda: torch.nn.functional.linear(x, weight, bias),
        "bf16 x nvfp4: gemm(a, b, bias=bias)": lambda: cutjit.gemm(x, w, bias=bias),
    }


def _burst_us(call: Call, count: int = BURST) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count * 1e6


def measure(calls: dict[str, Call]) -> dict[str, float]:
    """The median time of each call. The calls take turns, after a round that builds and warms them."""
    rounds = [{name: _burst_us(call) for name, call in calls.items()} for _ in range(ROUNDS + 1)]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in calls}


def first_calls() -> dict[str, float]:
    """The median time of a layer's first call at each of many M, and of selection for a new N and K."""
    x, weight = (torch.randn(rows, LAYER, dtype=torch.bfloat16, device="cuda") for rows in (1024, LAYER))
    w = cutjit.prepare(cutjit.quantize(weight, "nvfp4"))
    layer = {"op": "gemm", "a": "bfloat16", "b": "nvfp4", "b_layout": "prepared", "b_scale_layout": "128x4"}
    workload = layer | {"m": range(1, len(x) + 1), "n": LAYER, "k": LAYER}
    cutjit.prewarm({"workload": [workload]}, load=True)
    rows = random.Random(0).sample(range(1, len(x) + 1), ROUNDS * 4)

    def medians(calls: dict[str, Callable[[torch.Tensor], object]]) -> dict[str, float]:
        rounds = [{name: _burst_us(partial(call, x[:m]), 1) for name, call in calls.items()} for m in rows]
        return {name: statistics.median(times[name] for times in rounds) for name in calls}

    first = medians(
        {
            "torch, first call at an M": lambda a: torch.nn.functional.linear(a, weight),
            "cutjit, first call at an M": lambda a: cutjit.gemm(a, w),
        }
    )
    return first | medians(
        {
            "cutjit, select for a new N and K": lambda a: cutjit.select(
                layer, m=8, n=len(a) * 16, k=len(a) * 64
            )
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_time", description=__doc__)
    parser.add_argument(
        "--dense", action="store_true", help="also time bf16 x bf16, which takes a minute to build"
    )
    parser.add_argument(
        "--schedule", help="fix this schedule, and so the family, for the FP4 calls with out="
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a GPU.\n")
    times = measure(_calls(options.dense, options.schedule)) | first_calls()
    if options.json:
        print(json.dumps({"gpu": torch.cuda.get_device_name(), "host_us": times}, indent=2))
        return
    baseline = next(iter(times.values()))
    for name, time_us in times.items():
        print(f"{name:42} {time_us:6.2f} us  {time_us / baseline:5.2f} x torch.mm")


if __name__ == "__main__":
    main()
