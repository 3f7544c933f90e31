"""What cutjit returns has memory of its own, and a write changes exactly what it names."""

import copy
import pickle
import subprocess
import sys
import weakref

import pytest
import reference
import torch
from emulated_gpu import EmulatedGpu
from reference import assert_product, random_operand, random_tensor

import cutjit
from cutjit import OperandError
from cutjit.runtime.tensors import quantize_torch

LAYOUTS = [
    (scales, data) for scales in reference.SCALE_PADDING for data in ("row_major", "aiter", "prepared")
]


@pytest.fixture
def gpu(monkeypatch):
    return EmulatedGpu().install(monkeypatch) if reference.DEVICE == "cpu" else None


def storages(*values):
    parts = [p for v in values for p in ((v,) if torch.is_tensor(v) else (v.data, v.scales, v.global_scale))]
    return {part.untyped_storage().data_ptr() for part in parts if torch.is_tensor(part)}


@pytest.mark.parametrize("source", LAYOUTS, ids=str)
def test_other_layouts_and_slices_through_tiles_share_nothing(source):
    layouts = dict(zip(("scale_layout", "data_layout"), source, strict=True))
    w = random_operand("nvfp4", 2, 32, 64, global_scale=random_tensor("float32", 2, 32), **layouts)
    picks = {
        (): [cutjit.prepare(w), w.with_layout(), w.with_layout("128x4"), w.with_layout(None, "row_major")]
    }
    if source not in (("row_major", "row_major"), ("row_major", "prepared")):
        picks[1, 5] = [w[1, 5]]
        assert torch.equal(reference.decode(w[:, 3:9]), reference.decode(w)[:, 3:9])
        assert not storages(w[:, 3:9]) & storages(w)
    for index, results in picks.items():
        for result in results:
            assert torch.equal(reference.decode(result), reference.decode(w)[index])
            assert not storages(result) & storages(w)


@pytest.mark.parametrize("shape", [(), (1,), (8,), (8, 1)], ids=str)
def test_a_result_has_a_global_scale_of_its_own(shape):
    x, given = random_tensor("float32", 8, 32), torch.full(shape, 0.01, device=reference.DEVICE)
    w = cutjit.quantize(x, "nvfp4", global_scale=given)
    given.mul_(2)
    assert torch.equal(reference.decode(w), reference.quantized(x, "nvfp4", global_scale=0.01))


@pytest.mark.parametrize("layout", reference.SCALE_PADDING)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("is_batched", [False, True])
def test_a_write_through_a_slice_changes_its_rows_or_nothing(format, layout, is_batched):
    batch, written = (2,) * is_batched, 0
    for rows in (slice(8), slice(8, 16), slice(256, 260), slice(256, None), slice(256), slice(0, 300, 2), 3):
        scale = (
            {"global_scale": torch.full((*batch, 300), 0.02, device=reference.DEVICE)}
            if format == "nvfp4"
            else {}
        )
        w = random_operand(format, *batch, 300, 96, scale_layout=layout, **scale)
        index, expected = (*(slice(None),) * is_batched, rows), reference.decode(w)
        part, x = w[index], 5 * random_tensor("bfloat16", *expected[index].shape)
        given = {"global_scale": 0.5} if scale else {}
        try:
            cutjit.quantize(x, format, out=part, **given)
            expected[index] = reference.quantized(x, format, **given)
            written += 1
        except OperandError as error:
            assert "cuts through" in str(error)
        assert torch.equal(reference.decode(w), expected), rows
    assert written == (7 if layout == "row_major" else 4)


def test_a_slice_of_a_slice_keeps_to_its_rows():
    w = random_operand("mxfp4", 256, 64, scale_layout="128x4")
    expected, x = reference.decode(w), random_tensor("float32", 2, 64)
    cutjit.quantize(x, "mxfp4", out=w[:130][128:])
    expected[128:130] = reference.quantized(x, "mxfp4")
    assert torch.equal(reference.decode(w), expected)


def test_an_out_whose_rows_overlap_is_refused_before_its_scale_changes():
    one = random_operand("nvfp4", 1, 32, global_scale=torch.tensor(2.0))
    out = cutjit.BlockScaled(
        one.data.expand(4, -1), one.scales.expand(4, -1), "nvfp4", global_scale=one.global_scale
    )
    with pytest.raises(OperandError, match="share an address"):
        cutjit.quantize(random_tensor("float32", 4, 32), "nvfp4", global_scale=0.5, out=out)
    assert one.global_scale == 2


@pytest.mark.parametrize("form", ["gemm", "copied", "list", "quantize"])
def test_autograd_hears_of_a_write_to_what_it_saved(gpu, form):
    x, w = random_tensor("bfloat16", 4, 64), random_operand("nvfp4", 8, 64, global_scale=torch.tensor(2.0))
    saved = random_tensor("bfloat16", 8, 4).T if form == "copied" else random_tensor("bfloat16", 4, 8)
    saved = w.global_scale if form == "quantize" else saved
    loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
    if form == "quantize":
        cutjit.quantize(random_tensor("bfloat16", 8, 64), "nvfp4", out=w)
    elif form == "list":
        cutjit.grouped_gemm([x], [w], out=[saved])
    else:
        cutjit.gemm(x, w, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("change", ["strides", "rows", "global scale"])
def test_tensors_that_were_given_other_memory_are_read_as_they_now_are(gpu, change):
    x, old = random_tensor("bfloat16", 4, 64), random_operand("nvfp4", 16, 64)
    data, scales, factor = old.data, old.scales.view(torch.float8_e4m3fn), torch.ones(1, device=old.device)
    w = cutjit.BlockScaled(data, scales, "nvfp4", global_scale=factor)
    for _ in range(3):
        assert_product(cutjit.gemm(x, w), x, old)
    new = random_operand("nvfp4", 32, 64, global_scale=random_tensor("float32", 32))
    new = {"strides": new[::2], "rows": new, "global scale": new[:16]}[change]
    data.data, scales.data, factor.data = new.data, new.scales.view(scales.dtype), new.global_scale
    assert_product(cutjit.gemm(x, w), x, new)


@pytest.mark.parametrize(
    ("part", "message"), [(0, "need row_major scales"), (1, "must be torch.uint8"), (2, "has become")]
)
def test_tensors_that_no_longer_fit_are_refused(gpu, part, message):
    x, old = random_tensor("bfloat16", 4, 64), random_operand("nvfp4", 16, 64)
    given = [old.data, old.scales.view(torch.float8_e4m3fn), torch.ones((), device=old.device)]
    w = cutjit.BlockScaled(*given[:2], "nvfp4", global_scale=given[2])
    for _ in range(3):
        cutjit.gemm(x, w)
    given[part].data = given[part].half() if part else given[part][:8]
    for use in (lambda: cutjit.gemm(x, w), w.dequantize):
        with pytest.raises(OperandError, match=message):
            use()


CHANGES = {
    "resize_": lambda t: t.resize_(len(t) // 2, *t.shape[1:]),
    "set_": lambda t: t.set_(torch.cat([t, t])[::2]),
    "as_strided_": lambda t: t.as_strided_(t.shape, (0, *t.stride()[1:])),
    "unsqueeze_": lambda t: t.unsqueeze_(0),
    "transpose_": lambda t: t.unsqueeze_(0).transpose_(0, 1),
    "dtype": lambda t: setattr(t, "data", t.view(torch.int8 if t.itemsize == 1 else torch.int32)),
    "address": lambda t: setattr(t, "data", torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)),
    "sign": lambda t: setattr(t, "data", torch._neg_view(t)),
    "device": lambda t: torch.utils.swap_tensors(t, torch.empty_like(t, device="meta")),
}


def outcome(x, w):
    try:
        return cutjit.gemm(x, w).tolist()
    except OperandError as error:
        return str(error)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("part", range(3))
def test_weights_that_were_much_used_and_then_changed_act_as_unused_ones_do(gpu, part, change, mode):
    with mode():
        x, old = random_tensor("bfloat16", 4, 64), random_operand("nvfp4", 16, 64)
        given = [old.data.clone(), old.scales.clone(), torch.rand(16, device=old.device) + 1]
        used, unused = (cutjit.BlockScaled(*given[:2], "nvfp4", global_scale=given[2]) for _ in range(2))
        for _ in range(3):
            cutjit.gemm(x, used)
        CHANGES[change](given[part])
        assert outcome(x, used) == outcome(x, unused)


def test_a_new_sign_is_seen_where_the_dispatcher_ignores_signs(gpu):
    x, factor = random_tensor("bfloat16", 4, 64), torch.ones((), device=reference.DEVICE)
    w, negated = random_operand("nvfp4", 16, 64, global_scale=factor), torch._neg_view(factor)
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.Negative)):
        for _ in range(3):
            cutjit.gemm(x, w)
        w.held[2].data = negated
        assert "negated view" in outcome(x, w)


def test_weights_that_were_much_used_can_be_copied_and_keep_no_memory_that_was_replaced(gpu):
    x, w = random_tensor("bfloat16", 4, 64), random_operand("nvfp4", 16, 64)
    for _ in range(3):
        cutjit.gemm(x, w)
    for other in (copy.copy(w), copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert_product(cutjit.gemm(x, other), x, w)
    data = w.data.clone()
    w = w.with_tensors(data, w.scales, w.global_scale)
    for _ in range(3):
        cutjit.gemm(x, w)
    memory = weakref.ref(data.untyped_storage())
    data.data = data.clone()
    assert memory() is None


@pytest.mark.parametrize("strides", [(64, 1), (3, 1), (1, 1)], ids=str)
def test_a_stride_that_leads_to_no_element_changes_no_result(gpu, strides):
    w = random_operand("nvfp4", 64, 64)
    for own in (strides, (64, 1), (3, 1), (0, 1)):
        x, out = (random_tensor("bfloat16", 64).as_strided((1, 64), own) for _ in range(2))
        assert_product(cutjit.gemm(x, w, out=out), x, w)


@pytest.mark.parametrize("value", [0.0, -1.0, float("inf"), float("nan"), 1e300, 1e-60])
@pytest.mark.parametrize(
    "form",
    [
        float,
        lambda v: torch.tensor(v, dtype=torch.float64),
        lambda v: torch.tensor([1, v], dtype=torch.float64),
    ],
)
def test_a_global_scale_that_cannot_divide_is_refused(form, value):
    with pytest.raises(OperandError, match="global_scale"):
        cutjit.quantize(random_tensor("float32", 2, 32), "nvfp4", global_scale=form(value))


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
def test_a_global_scale_that_is_not_finite_is_not_wrapped(value):
    with pytest.raises(OperandError, match="finite"):
        random_operand("nvfp4", 2, 32, global_scale=torch.tensor([1, value]))


def test_a_row_of_zeros_may_have_a_global_scale_of_zero():
    x = random_tensor("float32", 2, 32) * torch.tensor([[1], [0]], device=reference.DEVICE)
    w = cutjit.quantize(x, "nvfp4", global_scale=x.abs().amax(1).cpu() / 2688)
    assert w.dequantize()[0].any() and not w.dequantize()[1].any()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("shape", [(1184,), (7, 160), (3, 5, 96), (2, 3, 672)], ids=str)
def test_a_tensor_that_is_taken_in_pieces_gets_the_same_values(monkeypatch, format, shape):
    monkeypatch.setitem(quantize_torch.PIECE_ELEMENTS, "cpu", 256)
    x = random_tensor("bfloat16", *shape, device="cpu")
    scales = [None, torch.rand(shape[:-1]) + 0.1] if format == "nvfp4" else [None]
    for scale in scales:
        w = cutjit.quantize(x, format, global_scale=scale)
        assert torch.equal(w.dequantize(torch.float64), reference.quantized(x, format, global_scale=scale))


def test_quantising_and_decoding_take_less_than_three_times_the_weight():
    program = """
import resource, torch, cutjit
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
x = torch.empty(4096, 8192, dtype=torch.bfloat16).uniform_()
cutjit.quantize(x[:1], "nvfp4").dequantize()
before = peak()
cutjit.prepare(cutjit.quantize(x, "nvfp4")).dequantize(torch.bfloat16)
assert peak() - before < 3 * x.nbytes, (peak() - before) / x.nbytes
"""
    subprocess.run([sys.executable, "-c", program], check=True)
