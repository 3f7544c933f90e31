"""The GPU MODE leaderboard's `nvfp4_gemm`: c = a @ b.T for each of L matrices, which come batch last."""

import cutjit


def custom_kernel(data):
    a, b, _, _, sfa_permuted, sfb_permuted, c = data
    cutjit.gemm(
        cutjit.BlockScaled(a.permute(2, 0, 1), sfa_permuted, "nvfp4", scale_layout="128x4"),
        cutjit.BlockScaled(b.permute(2, 0, 1), sfb_permuted, "nvfp4", scale_layout="128x4"),
        out=c.permute(2, 0, 1),
    )
    return c
