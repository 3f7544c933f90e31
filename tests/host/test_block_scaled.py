"""What `BlockScaled` accepts, and what its views and copies mean."""

import copy
import dataclasses
import itertools
import math
import pickle

import pytest
import torch
from quantize_inputs import normal

import cutjit
from cutjit import BlockScaled

LAYOUTS = list(itertools.product(["row_major", "128x4", "aiter"], ["row_major", "aiter", "prepared"]))


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


def test_every_code_decodes_exactly_under_every_scale():
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    values = torch.tensor(magnitudes + [-value for value in magnitudes], dtype=torch.float64)
    data = torch.arange(0x10, 0x100, 0x22, dtype=torch.uint8)
    scales = torch.arange(256, dtype=torch.uint8)[:, None]
    e4m3 = [(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)] + [math.nan]
    e8m0 = [2.0 ** (code - 127) for code in range(255)] + [math.nan]

    for w, expected in [
        (BlockScaled(data.repeat(256, 1), scales, "nvfp4", global_scale=3), [3 * s for s in e4m3 * 2]),
        (BlockScaled(data.repeat(256, 2), scales, "mxfp4"), e8m0),
    ]:
        products = torch.tensor(expected, dtype=torch.float64)[:, None] * values
        torch.testing.assert_close(
            w.dequantize(torch.float64)[:, :16], products, rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_layouts_lose_nothing(format):
    w = original = cutjit.quantize(normal(2, 48, 192), format)
    for layouts in [*LAYOUTS, LAYOUTS[0]]:
        w = w.with_layout(*layouts)
        assert (w.scale_layout, w.data_layout) == layouts
        assert torch.equal(w.dequantize(), original.dequantize())
    assert torch.equal(w.data, original.data) and torch.equal(w.scales, original.scales)


@pytest.mark.parametrize(
    ("format", "k", "data_layout"),
    [("nvfp4", 64, "prepared"), ("nvfp4", 48, "row_major"), ("mxfp8", 64, "row_major")],
)
def test_prepare_shuffles_what_it_can_and_only_once(format, k, data_layout):
    prepared = cutjit.prepare(cutjit.quantize(normal(5, k), format))

    assert (prepared.scale_layout, prepared.data_layout) == ("128x4", data_layout)
    assert torch.equal(cutjit.prepare(prepared).data, prepared.data)


@pytest.mark.parametrize(
    "reshape",
    [
        torch.flatten,
        lambda scales: scales.flatten(1),
        lambda scales: scales.view(-1, 8),
        lambda scales: scales.view(3, 2, 2, 32, 4, 4).permute(3, 4, 1, 5, 2, 0),
    ],
)
def test_swizzled_scales_come_in_any_of_their_shapes_without_a_copy(reshape):
    w = cutjit.quantize(normal(3, 130, 96), "nvfp4", scale_layout="128x4", global_scale=1.0)
    data, scales = w.data.view(torch.float4_e2m1fn_x2), reshape(w.scales.view(torch.float8_e4m3fn))

    found = BlockScaled(data, scales, "NVFP4", scale_layout="128X4")

    assert found.scales.data_ptr() == w.scales.data_ptr()
    assert torch.equal(found.dequantize(), w.dequantize())


def test_scale_padding_never_reaches_the_values():
    w = cutjit.quantize(normal(5, 96), "mxfp4", scale_layout="aiter")
    dirty = BlockScaled(w.data, w.scales.masked_fill(w.scales == 0, 0xFF), "mxfp4", scale_layout="aiter")

    assert torch.equal(dirty.dequantize(), w.dequantize())


@pytest.mark.parametrize("layouts", LAYOUTS)
def test_indexing_picks_what_it_would_of_the_values(layouts):
    factors = torch.linspace(0.01, 1, 2 * 400).view(2, 400)
    w = cutjit.quantize(normal(2, 400, 64), "nvfp4", global_scale=factors).with_layout(*layouts)
    values, rows = w.dequantize(), slice(None)
    for index in [1, -1, slice(1, None), (0, 7), (rows, 0), (1, slice(256, 400)), (rows, slice(0, 5))]:
        assert torch.equal(w[index].dequantize(), values[index])
    for index in [3, slice(128, 272), slice(5, 90, 3), slice(256, 256)]:
        assert torch.equal(w[0][index].dequantize(), values[0][index])
    assert w[1].data.data_ptr() == w.data[1].data_ptr()
    assert w[0][256:].scales.data_ptr() == w.scales[0, 256:].data_ptr()
    assert len(list(w)) == len(w) == 2


def test_it_is_immutable_and_survives_copies():
    w = cutjit.prepare(cutjit.quantize(normal(4, 64), "nvfp4"))
    with pytest.raises(dataclasses.FrozenInstanceError):
        w.format = "mxfp4"
    for other in (copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert torch.equal(other.dequantize(), w.dequantize())
    assert w.to("meta").global_scale.is_meta and w.to("cpu") is w


@pytest.mark.parametrize(
    ("data", "scales", "keywords", "message"),
    [
        (zeros(4, 16).float(), zeros(4, 2), {}, "data must be torch.uint8 or torch.float4"),
        (zeros(4, 16), zeros(4, 2).view(torch.float8_e8m0fnu), {}, "scales must be torch.uint8 or"),
        (zeros(4, 16), None, {}, "scales must be a tensor"),
        (zeros(4, 12), zeros(4, 2), {}, "K=24, but nvfp4 needs a multiple of 16"),
        (zeros(4, 16), zeros(128, 4), {}, r"need row_major scales of shape \[4, 2\]"),
        (zeros(4, 16), zeros(4, 2), {"scale_layout": "128x4"}, "need 512 scales"),
        (zeros(4, 16), zeros(4, 128).T, {"scale_layout": "128x4"}, "must be contiguous"),
        (zeros(16, 4).T, zeros(4, 2), {}, "stride 4 along K"),
        (zeros(4, 16), zeros(4, 2).to("meta"), {}, "move one of them"),
        (zeros(4, 32), zeros(4, 4), {"data_layout": "aiter"}, "row count to be a multiple of 16"),
        (zeros(4, 16), zeros(4, 2), {"data_layout": "column_major"}, "must be contiguous"),
        (zeros(4, 4, 16), zeros(4, 4, 2), {"global_scale": torch.ones(4)}, "per group or one per row"),
        (zeros(4, 16), zeros(4, 2), {"global_scale": "1"}, "neither a tensor nor"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(data, scales, keywords, message):
    with pytest.raises(cutjit.OperandError, match=message):
        BlockScaled(data, scales, "nvfp4", **keywords)


@pytest.mark.parametrize("index", [(0, 1), [0, 1], None, (0, 0, 0), (..., ...), (0, slice(0, 64, 2))])
def test_single_elements_and_fancy_indices_are_refused(index):
    with pytest.raises(cutjit.OperandError):
        cutjit.quantize(normal(4, 64), "nvfp4")[index]
