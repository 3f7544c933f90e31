"""The GPU MODE leaderboard's `mxfp4_mm`: bf16 A, quantised on the way, times MXFP4 B in aiter's layouts."""

import cutjit


def custom_kernel(data):
    a, _, _, b_shuffle, b_scale_sh = data
    b = cutjit.BlockScaled(b_shuffle, b_scale_sh, "mxfp4", data_layout="aiter", scale_layout="aiter")
    return cutjit.gemm(a, b, quantize_a=True)
