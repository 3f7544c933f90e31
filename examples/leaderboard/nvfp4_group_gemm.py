"""The GPU MODE leaderboard's `nvfp4_group_gemm`: c = a @ b.T for groups of different sizes, in one launch."""

import cutjit


def _matrices(data, scales_permuted):
    return cutjit.BlockScaled(data.permute(2, 0, 1), scales_permuted, "nvfp4", scale_layout="128x4")


def custom_kernel(data):
    tensors, _, scales, _ = data
    a, b, c = zip(*tensors, strict=True)
    sfa, sfb = zip(*scales, strict=True)
    outs = [each.permute(2, 0, 1) for each in c]
    cutjit.grouped_gemm(list(map(_matrices, a, sfa)), list(map(_matrices, b, sfb)), out=outs)
    return list(c)
