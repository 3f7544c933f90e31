"""Inputs that reach the corners of quantisation, for the tests of the torch version and of the kernels."""

import torch

MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def normal(*shape, dtype=torch.bfloat16, seed=0):
    """Normal values whose size changes from row to row."""
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.randn(*shape[:-1], 1, generator=generator).mul(2).exp2()
    return (torch.randn(shape, generator=generator) * sizes).to(dtype)


def every_bit_pattern(dtype):
    """All 16-bit patterns, or as many of float32's: once in order, and once among unlike neighbours."""
    generator = torch.Generator().manual_seed(0)
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    bits = torch.cat([bits, bits[torch.randperm(2**16, generator=generator)]])
    if dtype == torch.float32:
        bits = bits * 2**16 + torch.randint(2**16, bits.shape, generator=generator, dtype=torch.int32)
    return bits.to(torch.int32 if dtype == torch.float32 else torch.int16).view(dtype).view(-1, 256)


def near_nvfp4_ties(rows):
    """float32 values within two units in the last place of a rounding boundary, and a global scale a row."""
    generator = torch.Generator().manual_seed(0)
    exponents = torch.randint(-135, 110, (rows, 1), generator=generator)
    global_scales = torch.ldexp(1 + torch.rand(rows, 1, generator=generator), exponents)
    codes = torch.randint(1, 127, (rows, 1), generator=generator, dtype=torch.uint8)
    divisors = codes.view(torch.float8_e4m3fn).float() * global_scales
    ties = (divisors * torch.tensor([*MIDPOINTS, 6.0] * 2)).view(torch.int32)
    nudged = (ties.unsqueeze(1) + torch.tensor([-2, -1, 0, 1, 2, 0], dtype=torch.int32)[:, None]).clamp(min=0)
    signs = torch.tensor([1.0] * 8 + [-1.0] * 8)
    return (nudged.view(torch.float32) * signs).flatten(1), global_scales[:, 0]


def near_fp8_ties(dtype, rows=1024):
    """Rows of any size, whose values lie within a last place of a boundary between e4m3 codes."""
    generator = torch.Generator().manual_seed(0)
    exponents = torch.randint(-145, 117, (rows, 1), generator=generator)
    scales = (1 + torch.rand(rows, 1, generator=generator)).double() * 2.0 ** exponents.double()
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
    ties = (torch.cat([(codes[1:] + codes[:-1]) / 2, codes[-1:], codes[:1]]) * scales).float()
    nudges = torch.randint(-1, 2, ties.shape, generator=generator, dtype=torch.int32)
    signs = torch.randint(2, ties.shape, generator=generator) * 2 - 1
    return ((ties.view(torch.int32) + nudges).clamp(min=0).view(torch.float32) * signs).to(dtype)
