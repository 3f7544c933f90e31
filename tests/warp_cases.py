"""Kernels of the gemv and portable families, and operands in their formats and layouts."""

import reference
import torch

import cutjit

EVERY_OPERAND = "gelu(alpha * acc * row_scale + bias) * col_scale + beta * c"


def kernel_of(op, fields, **more):
    return cutjit.get_kernel(op=op, **dict(field.split("=") for field in fields.split()), **more)


def storable(config, side, rows, k):
    """The least rows and K from these up that the FP4 operand `side` can have."""
    layout = getattr(config, f"{side}_layout")
    k_multiple = {"aiter": 64, "prepared": 32}.get(layout, reference.BLOCKS[getattr(config, side)])
    return rows + -rows % (16 if layout == "aiter" else 1), k + -k % k_multiple


def layouts_of(config, side):
    return {
        "data_layout": getattr(config, f"{side}_layout"),
        "scale_layout": getattr(config, f"{side}_scale_layout"),
    }


def factors(*shape):
    return reference.random_tensor("float32", *shape).abs() + 0.5


def operand(config, side, *shape, global_scale=None):
    """Random values. Swizzled scales have NaN for padding, and only NVFP4 gets the global scale."""
    element = getattr(config, side)
    if element not in reference.BLOCKS:
        return reference.random_tensor(element, *shape)
    global_scale = global_scale if element == "nvfp4" else None
    return reference.random_operand(element, *shape, **layouts_of(config, side), global_scale=global_scale)


def every_value(config, side):
    """Each row holds all 16 codes, twice or more, under one of the scales that decode to finite values."""
    element = getattr(config, side)
    finite = [code for code in range(256) if code & 0x7F != 0x7F] if element == "nvfp4" else range(253)
    scales = torch.tensor([*finite, *finite][:256], dtype=torch.uint8, device=reference.DEVICE)
    codes = torch.arange(256, device=scales.device)[:, None] + torch.arange(64, device=scales.device) * 5
    scales = scales[:, None].repeat(1, 64 // reference.BLOCKS[element])
    return reference.encode((codes % 16).to(torch.uint8), scales, element, **layouts_of(config, side))


def identity(config, side):
    """The 64 x 64 identity."""
    element, ones = getattr(config, side), torch.eye(64, device=reference.DEVICE)
    if element not in reference.BLOCKS:
        return ones.to(getattr(torch, element))
    unit = 0x38 if element == "nvfp4" else 127
    scales = torch.full((64, 64 // reference.BLOCKS[element]), unit, dtype=torch.uint8, device=ones.device)
    return reference.encode((2 * ones).to(torch.uint8), scales, element, **layouts_of(config, side))


def inside_nan(matrix, data_offset, scale_offset):
    """A row-major matrix as a view that starts some bytes into longer rows, amid NaN scales."""

    def framed(part, offset):
        frame = part.new_full((*part.shape[:-1], part.shape[-1] + 2 * offset + 16), 0xFF)
        return frame[..., offset : offset + part.shape[-1]].copy_(part)

    data, scales = framed(matrix.data, data_offset), framed(matrix.scales, scale_offset)
    return cutjit.BlockScaled(data, scales, matrix.format, global_scale=matrix.global_scale)


def poisoned(config, *shape):
    return torch.full(shape, torch.nan, dtype=getattr(torch, config.out_dtype), device=reference.DEVICE)
