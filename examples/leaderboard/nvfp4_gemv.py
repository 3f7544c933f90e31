"""The GPU MODE leaderboard's `nvfp4_gemv`: c = a @ v for each of L matrices, where v is row 0 of b."""

import cutjit


def custom_kernel(data):
    a, b, sfa, sfb, _, _, c = data
    cutjit.gemv(
        cutjit.BlockScaled(a.permute(2, 0, 1), sfa.permute(2, 0, 1), "nvfp4"),
        cutjit.BlockScaled(b[0].T, sfb[0].T, "nvfp4"),
        out=c[:, 0].T,
    )
    return c
