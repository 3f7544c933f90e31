"""Requests an FP4 kernel, builds it, inspects it and finds it in the cache; with a GPU, also runs it."""

import collections
import re
import time

import torch

import cutjit

M, N, K = 128, 4096, 7168


def heading(text):
    print(f"\n== {text}")


def timed(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def run(kernel):
    torch.manual_seed(0)
    layouts = kernel.config.a_scale_layout, kernel.config.b_scale_layout
    a, b = (
        cutjit.quantize(torch.randn(rows, K), "nvfp4", scale_layout=layout).to("cuda")
        for rows, layout in zip((M, N), layouts, strict=True)
    )
    bias = torch.randn(N, dtype=torch.float16, device="cuda")
    result = kernel(a, b, bias=bias)
    expected = torch.relu(a.dequantize(torch.float64) @ b.dequantize(torch.float64).T + bias)
    # A last place of float16, and what fp32 sums of this length may lose.
    torch.testing.assert_close(result.double(), expected, rtol=2**-10, atol=1e-2)
    print(f"All {result.numel()} elements match float64, on {torch.cuda.get_device_name()}.")


def main():
    has_gpu = torch.cuda.is_available()

    heading(f"The kernel for relu(a @ b.T + bias) in NVFP4 at {M} x {N} x {K}")
    request = {"op": "gemm", "a": "nvfp4", "b": "nvfp4", "out_dtype": "fp16", "epilogue": "relu(acc + bias)"}
    kernel = cutjit.select(request, m=M, n=N, k=K, gpu=None if has_gpu else "H100-SXM")
    print(f"{kernel}\nkey {kernel.key}\n\n{kernel.source}", end="")

    heading("A config that cannot be built is refused before any compiler runs")
    try:
        cutjit.get_kernel(request, arch="sm_100a", tile=(128, 100, 256))
    except cutjit.ConfigError as error:
        print(error)

    heading("Build")
    seconds = timed(kernel.build)
    print(f"{'Compiled' if cutjit.stats()['compiles'] else 'Found from an earlier run'} in {seconds:.2f} s.")

    heading("Ask again")
    seconds = timed(lambda: cutjit.get_kernel(kernel.config).build())
    print(f"Found in the cache in {1000 * seconds:.1f} ms: {cutjit.stats()}")

    heading("Inspect")
    used = kernel.resources
    print(f"{used.registers} registers, {used.smem_bytes} bytes shared, {used.spill_store_bytes} spilled.")
    for instruction, count in collections.Counter(re.findall(r"\b[A-Z]+MMA[\w.]*", kernel.sass)).items():
        print(f"{count} x {instruction}")

    heading("Launch")
    if has_gpu:
        run(kernel)
    else:
        print("Skipped the launch and the check of its result: torch finds no GPU.")


if __name__ == "__main__":
    try:
        main()
    except cutjit.CutjitError as error:
        raise SystemExit(f"Error: {error}") from None
