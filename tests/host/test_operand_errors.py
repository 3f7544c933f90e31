"""A call that cannot be made says why, and launches nothing."""

import pytest
import torch
from emulated_gpu import EmulatedGpu
from reference import assert_product, random_operand, random_tensor

import cutjit
from cutjit import ConfigError, OperandError
from cutjit.runtime.launch.checks import device_of
from cutjit.runtime.launch.overlap import Footprint, check_pair

E4M3 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    return EmulatedGpu().install(monkeypatch)


def half(*shape):
    return random_tensor("bfloat16", *shape, device="cpu")


def fp4(*shape, format="nvfp4"):
    return random_operand(format, *shape, device="cpu")


def ends(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


GEMM_FAULTS = [
    ({"a": [[1.0]]}, OperandError, "a must be a tensor or a BlockScaled, not 'list'"),
    ({"a": "x"}, OperandError, "a must be a tensor or a BlockScaled, not 'str'"),
    ({"b": None}, OperandError, "b must be a tensor or a BlockScaled"),
    ({"a": half(4, 64).to_sparse()}, OperandError, "not a plain strided tensor"),
    ({"a": torch._neg_view(half(4, 64))}, OperandError, "a is a negated view"),
    ({"a": half(4, 64).double()}, OperandError, "dtype torch.float64"),
    ({"a": half(4, 64).float()}, OperandError, "No kernel computes .* a=float32"),
    ({"a": fp4(4, 64, format="mxfp4")}, OperandError, "a=mxfp4, b=nvfp4"),
    ({"b": fp4(8, 128).data}, OperandError, "goes in a cutjit.BlockScaled"),
    ({"a": half(64)}, OperandError, r"takes a \[M, K\]"),
    ({"a": half(1, 2, 4, 64)}, OperandError, "Reshape it"),
    ({"a": half(4, 32)}, OperandError, "the same K"),
    ({"a": half(2, 4, 64), "b": fp4(3, 8, 64)}, OperandError, "batch size 2 and b has 3"),
    ({"out": half(8, 4)}, OperandError, r"out has shape \[8, 4\], but these operands need \[4, 8\]"),
    ({"out": half(4, 8).int()}, OperandError, "out has dtype torch.int32"),
    ({"out": half(4, 8), "out_dtype": torch.float16}, OperandError, "must be torch.float16"),
    ({"out": half(1, 8).expand(4, 8)}, OperandError, "share an address"),
    ({"out": fp4(4, 32)}, OperandError, r"but the result is nvfp4 of shape \[4, 8\]"),
    ({"bias": half(4)}, OperandError, r"bias has shape \[4\]"),
    ({"bias": half(8).double()}, OperandError, "bias.*torch.float64"),
    ({"bias": 1.0}, OperandError, "bias must be a tensor"),
    ({"biass": half(8)}, OperandError, "Did you mean 'bias'"),
    ({"tile": (64, 64, 128)}, OperandError, "config in config="),
    ({"d": half(4, 8)}, OperandError, "not an operand"),
    ({"alpha": 2.0}, OperandError, "does not read it"),
    ({"bias": half(8), "epilogue": "relu(acc)"}, OperandError, "does not read it"),
    ({"epilogue": "alpha * acc"}, OperandError, "Pass alpha="),
    ({"epilogue": "alpha * acc", "alpha": "2"}, OperandError, "or a number"),
    ({"epilogue": "alpha * acc", "alpha": True}, OperandError, "or a number"),
    ({"epilogue": "alpha * acc", "alpha": 1j}, OperandError, "or a number"),
    ({"epilogue": "alpha * acc", "alpha": 1e39}, OperandError, "beyond float32"),
    ({"epilogue": "alpha * acc", "alpha": 10**400}, OperandError, "beyond float32"),
    ({"epilogue": "alpha * acc", "alpha": torch.ones(2)}, OperandError, "alpha has shape"),
    ({"epilogue": "acc * row_scale", "row_scale": half(4).int()}, OperandError, "torch.int32"),
    ({"offsets": ends(4)}, OperandError, "no other operation"),
    ({"a_global_scale": 1.0}, OperandError, "is for quantize_a"),
    ({"quantize_a": "fused", "a_global_scale": 0.0}, OperandError, "positive"),
    ({"quantize_a": "separate", "a_global_scale": -1.0}, OperandError, "positive"),
    ({"quantize_a": True, "a_global_scale": torch.ones(3)}, OperandError, "does not fit rows"),
    ({"quantize_a": True, "a": fp4(4, 64)}, OperandError, "quantises a plain A"),
    ({"config": {"a": "float16"}}, OperandError, "config has a=float16"),
    ({"epilogue": "system(acc)"}, ConfigError, "system"),
    ({"epilogue": ["acc"]}, ConfigError, "not text"),
    ({"out_dtype": "e5m2"}, ConfigError, "out_dtype=float8_e5m2 is refused"),
    ({"config": "fast"}, ConfigError, "KernelConfig or a dict"),
    ({"config": {"op": "gemv"}}, ConfigError, "op=gemm, but its config has op=gemv"),
    ({"config": {"out_dtype": "fp16"}, "out_dtype": "bf16"}, ConfigError, "Give only one"),
    ({"config": {"tile": (3, 5, 7)}}, ConfigError, "tile=3x5x7 is refused"),
    ({"config": {"tile": (3, 5, 7)}, "a": half(0, 64)}, ConfigError, "tile=3x5x7 is refused"),
    ({"config": {"a_scale_layout": "aiter"}}, ConfigError, "a_scale_layout"),
    ({"config": {"schedule": "m1_"}}, OperandError, "M=4, but schedule=m1_.* needs 1"),
]


@pytest.mark.parametrize(
    ("changes", "error", "message"), GEMM_FAULTS, ids=[fault[2] for fault in GEMM_FAULTS]
)
def test_gemm_refuses(gpu, changes, error, message):
    good = {"a": half(4, 64), "b": fp4(8, 64)}
    cutjit.gemm(**good)
    for _ in range(2):
        with pytest.raises(error, match=message):
            cutjit.gemm(**good | changes)
    assert len(gpu.launches) == 1


@pytest.mark.parametrize(
    ("a", "b", "named", "message"),
    [
        (half(4, 64), fp4(2, 8, 64), {}, "either lists, or two tensors with offsets"),
        (half(4, 64), fp4(8, 64), {"offsets": ends(4)}, r"b \[G, N, K\]"),
        (half(4, 64), fp4(2, 8, 64), {"offsets": ends(4)}, r"offsets has shape \[1\]"),
        (half(4, 64), fp4(2, 8, 64), {"offsets": ends(2, 4, dtype=torch.int64)}, "must be torch.int32"),
        (half(4, 64), fp4(2, 8, 64), {"offsets": [2, 4]}, "offsets must be a tensor"),
        ([half(4, 64)] * 2, [fp4(8, 64)], {}, "b must be too, but it is a list of 1"),
        ([half(4, 64)] * 2, [fp4(8, 64)] * 2, {"bias": half(8)}, "bias must be too"),
        ([half(4, 64)] * 2, [fp4(8, 64)] * 2, {"bias": [half(8), None]}, r"bias\[1\] is None"),
        ([half(4, 64), half(4, 32)], [fp4(8, 64)] * 2, {}, "Group 1: .* same K"),
        ([half(4, 64)] * 2, [fp4(8, 64), fp4(8, 64, format="mxfp4")], {}, "Group 1 has b=mxfp4"),
        ([half(4, 64)] * 2, [fp4(8, 64)] * 2, {"out": [half(4, 8)] * 2}, r"out\[.\] overlaps out\[.\]"),
    ],
)
def test_grouped_gemm_refuses(gpu, a, b, named, message):
    with pytest.raises(OperandError, match=message):
        cutjit.grouped_gemm(a, b, **named)
    assert not gpu.launches


def test_a_negated_global_scale_is_refused_after_a_plain_one(gpu):
    a, b, scale = half(4, 64), fp4(8, 64), torch.tensor(2.0)
    cutjit.gemm(a, cutjit.BlockScaled(b.data, b.scales, "nvfp4", global_scale=scale))
    same_value_and_address = torch._neg_view(scale.neg_())
    with pytest.raises(OperandError, match="negated view"):
        cutjit.gemm(a, cutjit.BlockScaled(b.data, b.scales, "nvfp4", global_scale=same_value_and_address))
    assert len(gpu.launches) == 1


def test_a_kernel_refuses_operands_that_are_not_its_own(gpu):
    gpu.become("NVIDIA B200", 100, 148)
    kernel = cutjit.get_kernel(op="gemm", a="nvfp4", b="nvfp4", out_dtype="float16", schedule="1sm")
    for a, b, named, message in [
        (half(4, 64), fp4(8, 64), {}, "config has a=nvfp4"),
        (fp4(4, 64), fp4(8, 64), {"out": half(4, 8)}, "must be torch.float16"),
        (fp4(4, 64), fp4(8, 64), {"bias": half(8).half()}, "does not read it"),
        (fp4(4, 48), fp4(8, 48), {}, "K=48 .* multiple of 32"),
    ]:
        with pytest.raises(OperandError, match=message):
            kernel(a, b, **named)
    assert not gpu.launches


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tensors_must_be_on_a_gpu(device):
    with pytest.raises(OperandError, match=f"a is on {device}"):
        device_of({"a": torch.empty(1, device=device)})


def test_overlap_is_checked_at_every_call_and_not_only_the_first(gpu):
    memory, b = half(4096), fp4(64, 64)
    a = memory[:256].view(4, 64)
    cutjit.gemm(a, b, out=memory[256:512].view(4, 64))
    for start in (0, 192):
        with pytest.raises(OperandError, match="out overlaps a"):
            cutjit.gemm(a, b, out=memory[start : start + 256].view(4, 64))
    with pytest.raises(OperandError, match="out overlaps b"):
        cutjit.gemm(a, b, out=b.data.view(torch.bfloat16).view(-1, 64)[-4:])
    with pytest.raises(OperandError, match="out overlaps c"):
        cutjit.gemm(a, b, out=memory[256:512].view(4, 64), c=memory[320:576].view(4, 64), epilogue="acc + c")
    with pytest.raises(OperandError, match=r"out\[0\] overlaps a\[1\]"):
        cutjit.grouped_gemm([half(4, 64), a], [b, b], out=[a, half(4, 64)])
    assert len(gpu.launches) == 1


def test_column_slices_of_one_buffer_do_not_overlap_and_c_may_be_out():
    buffer, b = half(4, 192), fp4(64, 64)
    a, left, right = buffer.split(64, dim=1)
    before = left.clone()
    assert_product(cutjit.gemm(a, b, out=left, c=left, epilogue="acc + c"), a, b, "acc + c", c=before)
    for out in cutjit.grouped_gemm([a, a], [b, b], out=[left, right]):
        assert_product(out, a, b)


def test_no_pair_of_views_that_share_an_element_is_let_through():
    generator, cells, accepted = torch.Generator().manual_seed(0), torch.arange(400, dtype=torch.int16), 0
    for _ in range(2000):
        draws = torch.randint(1, 1000, (2, 5), generator=generator).tolist()
        out, a = (
            cells.as_strided(
                (1 + d[0] % 2, 1 + d[1] % 4, 1 + d[2] % 5), (48, (8, 12, 16)[d[3] % 3], 1), d[4] % 30
            )
            for d in draws
        )
        try:
            check_pair((out.data_ptr(), Footprint.of("out", out)), (a.data_ptr(), Footprint.of("a", a)))
        except OperandError:
            continue
        accepted += 1
        assert not torch.isin(out.contiguous(), a.contiguous()).any()
    assert accepted > 100


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mat2": half(8, 64).to(E4M3)}, "pass their transpose"),
        ({"out_dtype": None}, "does not write torch.float8_e4m3fn"),
        ({"scale_result": torch.ones(())}, "scale_result is for fp8 outputs"),
        ({"input": half(4, 64)}, "does not take torch.bfloat16"),
        ({"scale_a": 1.0}, "scale_a must be a tensor"),
        ({"scale_a": torch.ones(4, 1)}, "per tensor .* or per row"),
        ({"scale_a": torch.ones(4, 2), "scale_b": torch.ones(2, 8)}, "1x128"),
    ],
)
def test_scaled_mm_refuses_by_name(changes, message):
    good = {"input": half(4, 64).to(E4M3), "mat2": half(8, 64).to(E4M3).t(), "out_dtype": torch.bfloat16}
    with pytest.raises(OperandError, match=message):
        cutjit.scaled_mm(**good | dict.fromkeys(("scale_a", "scale_b"), torch.ones(())) | changes)


@pytest.mark.parametrize(
    ("operation", "a", "b", "keywords", "message"),
    [
        (cutjit.gemm, half(4, 64).double(), fp4(8, 64), {}, r"dtype torch\.float64"),
        (cutjit.gemm, half(64), fp4(8, 64), {}, r"gemm takes a \[M, K\]"),
        (cutjit.gemm, half(4, 64), fp4(64), {}, r"gemm takes a \[M, K\]"),
        (cutjit.gemv, fp4(64), half(64), {}, r"gemv takes a \[M, K\]"),
        (cutjit.grouped_gemm, half(4, 64), fp4(64), {"offsets": ends(4)}, r"b \[G, N, K\]"),
    ],
)
def test_a_compiled_call_names_a_fault_too(operation, a, b, keywords, message):
    compiled = torch.compile(lambda: operation(a, b, **keywords), fullgraph=True, backend="eager")
    with pytest.raises(OperandError, match=message):
        compiled()
