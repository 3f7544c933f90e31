"""A gated feed-forward block, down(silu(gate(x)) * up(x)) + x, in three launches and no elementwise pass.

The gating is the epilogue of the gate's product, and the residual sum is that of the last.
"""

import torch
from torch.nn import functional

import cutjit

TOKENS, HIDDEN, INNER = 64, 1024, 2816


def feed_forward(x, gate, up, down):
    inner = cutjit.gemm(x, up)
    cutjit.gemm(x, gate, epilogue="silu(acc) * c", c=inner, out=inner)
    return cutjit.gemm(inner, down, epilogue="acc + c", c=x)


def main():
    torch.manual_seed(0)
    shapes = ((INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER))
    weights = [cutjit.quantize(torch.randn(n, k) / k**0.5, "nvfp4").to("cuda") for n, k in shapes]
    x = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda")

    result = feed_forward(x, *weights)

    gate, up, down = (weight.dequantize() for weight in weights)
    expected = (functional.silu(x.float() @ gate.T) * (x.float() @ up.T)) @ down.T + x
    torch.testing.assert_close(result.float(), expected, rtol=2**-7, atol=2**-6)
    print(f"The fused block matches torch; the largest difference is {(result - expected).abs().max():.4f}.")


if __name__ == "__main__":
    main()
