"""`cat`, `stack` and slices of K change no value, in any layout."""

import itertools

import pytest
import torch
from reference import decode, random_operand

import cutjit

LAYOUTS = [
    {"scale_layout": scales, "data_layout": data}
    for scales, data in itertools.product(["row_major", "128x4", "aiter"], ["row_major", "aiter", "prepared"])
]


def nvfp4(*shape, **keywords):
    return random_operand("nvfp4", *shape, device="cpu", **keywords)


def layouts_of(w):
    return {"scale_layout": w.scale_layout, "data_layout": w.data_layout}


@pytest.mark.parametrize("layouts", LAYOUTS)
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_cat_keeps_values_and_layouts(layouts, dim):
    factors = [0.5] * 3 if dim == -1 else [0.1, torch.tensor(3.0), torch.tensor([[0.7], [0.2]])]
    shapes = {0: [(1, 48, 64), (3, 48, 64)], 1: [(2, 144, 64), (2, 16, 64)], -1: [(2, 48, 192), (2, 48, 64)]}
    parts = [
        nvfp4(*shape, global_scale=factor, **layouts)
        for shape, factor in zip([*shapes[dim], (2, 48, 64)], factors, strict=True)
    ]

    joined = cutjit.cat(parts, dim=dim)

    assert layouts_of(joined) == layouts
    assert torch.equal(decode(joined), torch.cat([decode(part) for part in parts], dim))


@pytest.mark.parametrize("layouts", LAYOUTS)
@pytest.mark.parametrize("dim", [0, 1])
def test_stack_keeps_each_global_scale(layouts, dim):
    parts = [nvfp4(48, 64, global_scale=each, **layouts) for each in (0.3, torch.linspace(1, 2, 48))]

    assert torch.equal(decode(cutjit.stack(parts, dim)), torch.stack([decode(part) for part in parts], dim))


def test_as_many_matrices_as_rows_keep_their_own_global_scales():
    parts = [nvfp4(2, 32, global_scale=each) for each in (0.3, 5.0)]
    stacked = cutjit.stack(iter(parts))

    assert stacked.global_scale.shape == (2, 1)
    assert torch.equal(decode(stacked), torch.stack([decode(part) for part in parts]))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_vectors_join(format):
    parts = [random_operand(format, 64, device="cpu", scale_layout="128x4") for _ in range(3)]
    values = [decode(part) for part in parts]

    assert torch.equal(decode(cutjit.stack(parts)), torch.stack(values))
    assert torch.equal(decode(cutjit.cat(parts)), torch.cat(values))
    assert torch.equal(decode(parts[0][32:]), values[0][32:])


def test_mixed_layouts_take_the_first_that_fits():
    first, odd = (
        nvfp4(16, 64, data_layout="aiter", scale_layout="aiter"),
        nvfp4(5, 64, data_layout="prepared"),
    )

    for parts, data_layout in [([first, odd], "row_major"), ([odd, first], "prepared")]:
        joined = cutjit.cat(parts)
        assert layouts_of(joined) == {"scale_layout": parts[0].scale_layout, "data_layout": data_layout}
        assert torch.equal(decode(joined), torch.cat([decode(part) for part in parts]))


def test_equal_global_scales_stay_one_and_nothing_is_shared():
    parts = [nvfp4(4, 32, global_scale=torch.tensor(0.25)) for _ in range(2)]
    expected, joined, lone = decode(parts[0]), cutjit.cat(parts), cutjit.cat(parts[:1])
    for tensor in parts[0].held:
        tensor.zero_()

    assert joined.global_scale.ndim == 0
    assert torch.equal(decode(joined[:4]), expected) and torch.equal(decode(lone), expected)


@pytest.mark.parametrize("layouts", LAYOUTS)
def test_slices_of_k(layouts):
    w = nvfp4(2, 48, 256, global_scale=torch.rand(2, 48), **layouts)
    values = decode(w)

    for k in (slice(64, 192), slice(16, 48), slice(-32, None), slice(None), slice(64, 64)):
        for index in ((..., k), (1, slice(16, 32), k), (0, 5, k)):
            assert torch.equal(decode(w[index]), values[index])
    shards = [w[..., :128], w[..., 128:]]
    assert layouts_of(shards[1]) == layouts
    assert torch.equal(decode(cutjit.cat(shards, -1)), values)


def test_a_write_to_a_slice_of_k_changes_nothing_else():
    w = cutjit.quantize(torch.randn(4, 64), "nvfp4")
    before, x = decode(w), torch.randn(4, 32)
    with pytest.raises(cutjit.OperandError, match="also serves other"):
        cutjit.quantize(x, "nvfp4", out=w[:, 32:])
    with pytest.raises(cutjit.OperandError, match="a copy"):
        cutjit.quantize(x, "nvfp4", out=w.with_layout("128x4")[:, 32:], global_scale=w.global_scale)

    cutjit.quantize(x, "nvfp4", out=w[:, 32:], global_scale=w.global_scale)

    written = decode(cutjit.quantize(x, "nvfp4", global_scale=w.global_scale))
    assert torch.equal(decode(w), torch.cat([before[:, :32], written], 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cutjit.cat([]), "at least one"),
        (lambda: cutjit.cat(nvfp4(4, 32)), "takes a list"),
        (lambda: cutjit.cat([nvfp4(4, 32), torch.ones(4, 32)]), "Part 1 is a Tensor"),
        (lambda: cutjit.cat([nvfp4(4, 32), random_operand("mxfp4", 4, 32)]), "format=mxfp4"),
        (lambda: cutjit.cat([nvfp4(4, 32), nvfp4(4, 32).to("meta")]), "one device"),
        (lambda: cutjit.cat([nvfp4(4, 32), nvfp4(4, 64)]), "differ only in dimension 0"),
        (lambda: cutjit.cat([nvfp4(4, 32)], 2), "from -2 to 1"),
        (lambda: cutjit.cat([nvfp4(4, 32), nvfp4(4, 32, global_scale=3.0)], 1), "same global scale"),
        (lambda: cutjit.stack([nvfp4(4, 32), nvfp4(5, 32)]), "must be equal"),
        (lambda: cutjit.stack([nvfp4(4, 32)], -1), "after K"),
        (lambda: cutjit.stack([nvfp4(2, 4, 32)]), "at most 3"),
        (lambda: nvfp4(4, 64)[:, 8:32], "multiples of 16"),
    ],
)
def test_what_cannot_be_joined_or_cut_is_refused(call, message):
    with pytest.raises(cutjit.OperandError, match=message):
        call()
