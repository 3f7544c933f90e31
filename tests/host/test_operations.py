"""The public operations on an emulated GPU: what reaches the C interface describes the user's operands."""

import itertools
import logging

import pytest
import reference
import torch
from emulated_gpu import EmulatedGpu
from reference import assert_matches, assert_product, random_operand, random_tensor

import cutjit
from cutjit.runtime.launch import plans
from cutjit.runtime.ops import operators  # noqa: F401 (the import registers the operators)

GPUS = {
    "H100": ("NVIDIA H100 80GB HBM3", 90, 132),
    "B200": ("NVIDIA B200", 100, 148),
    "A100": ("NVIDIA A100-SXM4-80GB", 80, 108),
}
EVERY_OPERAND = "alpha * acc * row_scale / col_scale + beta * c + bias"


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    return EmulatedGpu().install(monkeypatch)


@pytest.fixture(params=GPUS)
def any_gpu(gpu, request):
    gpu.become(*GPUS[request.param])
    return gpu


def epilogue_operands(m, n, batch=(), dtype=torch.bfloat16):
    return {
        "alpha": random_tensor("float32", *batch),
        "beta": 0.75,
        "bias": random_tensor(dtype, *batch, n),
        "c": random_tensor(dtype, *batch, m, n),
        "col_scale": random_tensor("float32", *batch, n).abs() + 1,
        "row_scale": random_tensor("float32", *batch, m),
    }


def shifted(tensor, elements=1):
    """The same values at an address that is only as aligned as an element."""
    return tensor.new_empty(tensor.numel() + elements)[elements:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("a_format", ["nvfp4", "bfloat16"])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 40, 64), (40, 1, 64), (1, 1, 16), (5, 33, 48), (130, 136, 160)]
)
@pytest.mark.parametrize("batch", [(), (1,), (3,)])
def test_gemm_with_every_operand(any_gpu, a_format, m, n, k, batch):
    a = random_operand(a_format, *batch, m, k)
    b = random_operand("nvfp4", *batch, n, k, global_scale=random_tensor("float32", *batch, n))
    named = epilogue_operands(m, n, batch)
    assert_product(cutjit.gemm(a, b, epilogue=EVERY_OPERAND, **named), a, b, EVERY_OPERAND, **named)


@pytest.mark.parametrize("scale_layout", ["row_major", "128x4", "aiter"])
@pytest.mark.parametrize("data_layout", ["row_major", "aiter", "prepared"])
@pytest.mark.parametrize("m", [1, 144])
def test_any_layout_of_either_operand_is_taken(any_gpu, scale_layout, data_layout, m):
    layouts = {"scale_layout": scale_layout, "data_layout": data_layout}
    a = random_operand("mxfp4", 2, m, 192, **(layouts if m > 1 else {"scale_layout": scale_layout}))
    b = random_operand("mxfp4", 2, 48, 192, **layouts)
    assert_product(cutjit.gemm(a, b), a, b)


@pytest.mark.parametrize("layouts", list(itertools.product(["row_major", "column_major"], repeat=2)))
@pytest.mark.parametrize("format", ["float16", "float8_e4m3fn"])
@pytest.mark.parametrize(("m", "n", "k"), [(32, 48, 64), (7, 9, 11), (1, 5, 3)])
def test_dense_operands_in_either_order_and_any_size(layouts, format, m, n, k):
    a = random_operand(format, m, k, data_layout=layouts[0])
    b = random_operand(format, n, k, data_layout=layouts[1])
    assert_product(cutjit.gemm(a, b), a, b)


@pytest.mark.parametrize(("m", "n", "schedule"), [(1, 24, "m1_"), (24, 1, "n1_")])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_gemm_of_one_row_or_column_runs_on_the_gemv_family(gpu, m, n, schedule, batch):
    a = random_operand("nvfp4", *batch, m, 64, global_scale=0.5, scale_layout="128x4")
    b = random_operand("nvfp4", *batch, n, 64, global_scale=torch.tensor(3.0))
    named, epilogue = epilogue_operands(m, n, batch), EVERY_OPERAND
    if n == 1:
        epilogue = epilogue.removesuffix(" + bias")
        del named["bias"]
    out = cutjit.gemm(a, b, epilogue=epilogue, config={"schedule": schedule}, **named)
    assert_product(out, a, b, epilogue, **named)
    assert gpu.launches[-1][0].op == "gemv"


@pytest.mark.parametrize("formats", [("nvfp4", "nvfp4"), ("mxfp4", "bfloat16"), ("bfloat16", "bfloat16")])
@pytest.mark.parametrize(
    ("batch", "vector"), [((), ()), ((), (1,)), ((3,), (3,)), ((3,), (3, 1)), ((3,), ())]
)
def test_gemv_with_every_operand(formats, batch, vector):
    a, b = random_operand(formats[0], *batch, 21, 96), random_operand(formats[1], *vector, 96)
    named = epilogue_operands(21, 1, batch)
    named |= {"bias": random_tensor("bfloat16", *batch, 21), "c": named["c"][..., 0]}
    out = cutjit.gemv(a, b, epilogue=EVERY_OPERAND, **named)
    assert out.shape == (*batch, 21)
    assert_matches(out, reference.gemv(a, b, EVERY_OPERAND, **named))


@pytest.mark.parametrize("scale_layout", ["row_major", "128x4", "aiter"])
@pytest.mark.parametrize("config", [None, {"b_scale_layout": "128x4"}])
def test_gemv_takes_vectors_that_were_quantised_as_one_matrix(scale_layout, config):
    a = random_operand("nvfp4", 40, 5, 64)
    b = random_operand("nvfp4", 40, 64, scale_layout=scale_layout, global_scale=random_tensor("float32", 40))
    assert_matches(cutjit.gemv(a, b, config=config), reference.gemv(a, b))


@pytest.mark.parametrize("m", [1, 6])
def test_a_batch_that_shares_b_is_one_product(gpu, m):
    a, b = random_operand("bfloat16", 4, m, 64), random_operand("mxfp4", 32, 64)
    named = epilogue_operands(m, 32, (4,)) | {"alpha": 2.0}
    named |= {name: named[name][0] for name in ("bias", "col_scale")}
    assert_product(cutjit.gemm(a, b, epilogue=EVERY_OPERAND, **named), a, b, EVERY_OPERAND, **named)
    assert [(problem.m, problem.batch) for problem in gpu.launches[-1][1]] == [(4 * m, 1)]


@pytest.mark.parametrize("name", ["a", "alpha", "bias", "c", "col_scale", "row_scale"])
@pytest.mark.parametrize("m", [1, 6])
def test_a_batch_stays_one_if_an_operand_does_not_line_up(name, m):
    a, b = random_operand("bfloat16", 4, m + (name == "a"), 64)[:, :m], random_operand("mxfp4", 32, 64)
    shared, own = epilogue_operands(m, 32), epilogue_operands(m, 32, (4,))
    named = shared | {"c": own["c"], "row_scale": own["row_scale"]}
    if name != "a":
        named[name] = shared[name] if name in ("c", "row_scale") else own[name]
    assert_product(cutjit.gemm(a, b, epilogue=EVERY_OPERAND, **named), a, b, EVERY_OPERAND, **named)


@pytest.mark.parametrize("b_format", ["nvfp4", "bfloat16"])
def test_aligned_strides_cost_no_copy(gpu, b_format):
    a = random_operand("bfloat16", 2, 20, 128)[:, 4:12, 32:96]
    b = random_operand(b_format, 2, 48, 64)[:, ::2]
    buffer = torch.zeros(2, 10, 64, dtype=torch.bfloat16)
    out = buffer[:, 1:9, 8:32]
    assert cutjit.gemm(a, b, out=out) is out
    assert_product(out, a, b)
    [(_, [problem])] = gpu.launches
    assert (problem.a.data, problem.d) == ((256, 5120), (128, 1280))
    assert not out.zero_().any() and not buffer.any()


@pytest.mark.parametrize("b_format", ["nvfp4", "bfloat16"])
@pytest.mark.parametrize("name", ["a", "out", "bias", "c", "col_scale", "row_scale"])
@pytest.mark.parametrize("fault", ["shifted", "strided", "expanded"])
def test_misaligned_and_strided_views_are_handled(b_format, name, fault):
    b = random_operand(b_format, 24, 64)
    values = epilogue_operands(16, 24) | {"a": random_tensor("bfloat16", 16, 64)}
    values["out"] = torch.empty(16, 24, dtype=torch.bfloat16)
    cutjit.gemm(b=b, epilogue=EVERY_OPERAND, **values)
    if fault == "shifted":
        values[name] = shifted(values[name])
    elif fault == "strided" or name == "out":
        values[name] = values[name].repeat_interleave(2, -1)[..., ::2]
    else:
        values[name] = values[name][:1].expand(values[name].shape)
    out = cutjit.gemm(b=b, epilogue=EVERY_OPERAND, **values)
    assert out is values.pop("out")
    assert_product(out, values.pop("a"), b, EVERY_OPERAND, **values)


@pytest.mark.parametrize("part", ["data", "scales"])
def test_misaligned_block_scaled_operands_are_handled_and_logged(any_gpu, part, caplog):
    a, b = (random_operand("nvfp4", rows, 96, scale_layout="128x4") for rows in (200, 24))
    parts = {"data": b.data, "scales": b.scales}
    b = cutjit.BlockScaled(**parts | {part: shifted(parts[part])}, format="nvfp4", scale_layout="128x4")
    with caplog.at_level(logging.INFO, "cutjit"):
        assert_product(cutjit.gemm(a, b), a, b)
    assert "copies b" in caplog.text


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 32), (8, 0, 32), (8, 8, 0), (0, 0, 0)])
@pytest.mark.parametrize("format", ["mxfp4", "bfloat16"])
def test_empty_shapes(gpu, format, m, n, k):
    a, b, bias = random_operand(format, m, k), random_operand(format, n, k), random_tensor("bfloat16", n)
    assert torch.equal(cutjit.gemm(a, b, bias=bias), bias.expand(m, n))
    assert len(gpu.launches) == (m * n > 0)


@pytest.mark.parametrize("way", [True, "fused", "separate"])
@pytest.mark.parametrize(
    ("format", "settings"),
    [
        ("mxfp4", {}),
        ("mxfp4", {"scale_rounding": "ceil"}),
        ("nvfp4", {}),
        ("nvfp4", {"global_scale": 0.01}),
        ("nvfp4", {"global_scale": torch.linspace(0.001, 0.01, 9)}),
    ],
)
def test_quantize_a_gives_the_same_values_either_way(any_gpu, way, format, settings):
    x, w = random_tensor("float16", 9, 96), random_operand(format, 24, 96)
    config = {"scale_rounding": settings.get("scale_rounding")}
    out = cutjit.gemm(x, w, quantize_a=way, a_global_scale=settings.get("global_scale"), config=config)
    assert out.dtype == torch.float16
    assert_product(out, reference.quantized(x, format, **settings), w)
    if way is not True:
        assert any_gpu.launches[-1][0].a == ("float16" if way == "fused" else format)


@pytest.mark.parametrize("a_format", ["nvfp4", "bfloat16"])
@pytest.mark.parametrize("n", [24, 21])
def test_grouping_by_offsets(any_gpu, a_format, n):
    a, ends = random_operand(a_format, 30, 64), torch.tensor([0, 7, 7, 25, 25], dtype=torch.int32)
    b = random_operand("nvfp4", 5, n, 64, global_scale=random_tensor("float32", 5))
    named = epilogue_operands(30, n, (5,))
    named |= {name: named[name][0] for name in ("c", "row_scale")}
    out = shifted(torch.full((30, n), 7.0, dtype=torch.bfloat16))
    cutjit.grouped_gemm(a, b, offsets=ends, out=out, epilogue=EVERY_OPERAND, **named)
    assert_matches(out[:25], reference.grouped_gemm(a, b, ends, EVERY_OPERAND, **named))
    assert (out[25:] == 7).all()


@pytest.mark.parametrize("way", ["fused", "separate"])
@pytest.mark.parametrize("is_per_group", [False, True])
def test_quantize_a_by_offsets_ignores_the_rows_past_the_last_end(way, is_per_group):
    x, w = random_tensor("bfloat16", 12, 64), random_operand("nvfp4", 3, 16, 64)
    x[9:], ends = 1e6, torch.tensor([4, 4, 9], dtype=torch.int32)
    by_group = torch.tensor([0.002, 1.0, 0.005]) if is_per_group else None
    out = cutjit.grouped_gemm(x, w, offsets=ends, quantize_a=way, a_global_scale=by_group)
    by_row = by_group.repeat_interleave(torch.tensor([4, 0, 5])) if is_per_group else None
    assert_matches(
        out[:9], reference.grouped_gemm(reference.quantized(x[:9], "nvfp4", global_scale=by_row), w, ends)
    )


@pytest.mark.parametrize("is_misaligned", [False, True])
def test_grouping_by_list(any_gpu, is_misaligned):
    sizes = [((), 5, 24, 64), ((), 0, 8, 32), ((2,), 130, 16, 96), ((), 3, 8, 0)]
    a = [random_operand("nvfp4", *batch, m, k) for batch, m, _, k in sizes]
    b = [random_operand("nvfp4", *batch, n, k, global_scale=0.5) for batch, _, n, k in sizes]
    biases = [random_tensor("float16", n) for _, _, n, _ in sizes]
    outs = [torch.empty(*batch, m, n, dtype=torch.float16) for batch, m, n, _ in sizes]
    outs[2] = outs[2].mT.contiguous().mT if is_misaligned else outs[2]
    results = cutjit.grouped_gemm(a, b, out=outs, bias=biases, alpha=2, epilogue="alpha * acc + bias")
    assert len(any_gpu.launches) == 1
    for result, out, *product, bias in zip(results, outs, a, b, biases, strict=True):
        assert result is out
        assert_product(out, *product, "2 * acc + bias", bias=bias)


def test_an_empty_list_or_one_of_empty_groups_launches_nothing(gpu):
    assert cutjit.grouped_gemm([], []) == []
    [out] = cutjit.grouped_gemm([random_operand("nvfp4", 0, 32)], [random_operand("nvfp4", 8, 32)])
    assert out.shape == (0, 8) and not gpu.launches


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("quantize_a", [False, "separate"])
def test_select_names_the_kernel_that_a_call_uses(gpu, m, quantize_a):
    x, w = random_tensor("bfloat16", m, 256), random_operand("nvfp4", 512, 256)
    out = cutjit.gemm(x, w, quantize_a=quantize_a)
    kernel = cutjit.select(
        op="gemm", a="bf16", b="nvfp4", quantize_a=quantize_a, m=m, n=512, k=256, gpu="H100"
    )
    assert gpu.launches[-1][0] == kernel.builds[0].config
    for again in (kernel(x, w), cutjit.gemm(x, w, config=kernel.config)):
        assert torch.equal(again, out)
    assert len({config for config, _ in gpu.launches}) == 1


def test_a_kernel_converts_layouts_that_are_not_its_own(gpu):
    kernel = cutjit.get_kernel(op="gemm", a="nvfp4", b="nvfp4", b_scale_layout="128x4", arch="sm_90a")
    a, b = random_operand("nvfp4", 8, 64, scale_layout="aiter"), random_operand("nvfp4", 8, 64)
    assert_product(kernel(a, b), a, b)
    assert gpu.launches[-1][0] == kernel.config


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (1, 9, 5), (9, 1, 5), (9, 5, 1), (9, 5, 0)])
def test_a_column_major_kernel_takes_matrices_whose_order_cannot_be_told(m, n, k):
    layouts = {"a_layout": "column_major", "b_layout": "column_major"}
    a, b = random_tensor("float16", m, k), random_tensor("float16", 2, n, k)
    assert_product(cutjit.get_kernel(op="gemm", a="fp16", b="fp16", **layouts)(a, b), a, b)
    for vectors in (a[0], a[:1], a[:1].repeat(2, 1)):
        assert_matches(cutjit.gemv(b, vectors, config=layouts), reference.gemv(b, vectors))


def test_a_warm_call_reads_new_addresses_and_numbers_and_selects_nothing(monkeypatch):
    def call(alpha):
        a, b = random_operand("nvfp4", 8, 64, global_scale=alpha + 1), random_operand("nvfp4", 16, 64)
        assert_product(
            cutjit.gemm(a, b, epilogue="alpha * acc", alpha=alpha), a, b, "alpha * acc", alpha=alpha
        )

    call(2.0)
    monkeypatch.setattr(plans, "_described", None)
    call(-3.0)


def test_a_program_exported_with_version_1_of_the_operators_runs():
    x, w = (
        random_tensor("float16", 4, 64),
        random_operand("nvfp4", 8, 64, scale_layout="128x4", global_scale=3.0),
    )
    arguments = [x, w.data, w.scales], [3.0, 0.5], "a=tensor b=nvfp4,row_major,128x4,number alpha=number"
    request = "[1, 'gemm', 'torch.float32', 'alpha * acc', None, {'arch': 'sm_90a'}]"
    [out] = torch.ops.cutjit.gemm(*arguments, request)
    assert out.dtype == torch.float32
    assert_product(out, x, w, "acc / 2")
    with pytest.raises(cutjit.ConfigError, match="version 3"):
        torch.ops.cutjit.gemm(*arguments, request.replace("1", "3", 1))


def test_the_number_of_plans_is_bounded(monkeypatch):
    monkeypatch.setattr(plans, "MOST_PLANS", 4)
    b = random_operand("nvfp4", 8, 32)
    for m in range(2, 12):
        cutjit.gemm(random_tensor("bfloat16", m, 32), b)
    assert len(plans._plans) == 4


def test_a_workspace_is_freed_after_its_launch_even_if_that_fails(gpu):
    a = random_operand("nvfp4", 8, 32)
    gpu.workspace_bytes = 1024
    cutjit.gemm(a, a)
    gpu.error = b"too many resources requested for launch"
    with pytest.raises(cutjit.LaunchError, match="too many resources"):
        cutjit.gemm(a, a)
    assert len(gpu.launches) == 2 and not gpu.workspaces


@pytest.mark.parametrize("capability", [103, 120])
def test_a_kernel_for_another_target_is_refused_by_name(gpu, capability):
    gpu.become("Some GPU", capability, 148)
    a = random_operand("nvfp4", 128, 256, scale_layout="128x4")
    with pytest.raises(cutjit.LaunchError, match=f"sm_100a cannot run on .*sm_{capability}"):
        cutjit.get_kernel(op="gemm", a="nvfp4", b="nvfp4", arch="sm_100a")(a, a)
    assert not gpu.launches


def test_a_forward_pass_works_and_a_backward_pass_is_refused():
    x, w = random_tensor("bfloat16", 4, 32).requires_grad_(), random_operand("mxfp4", 8, 32)
    for out in (cutjit.gemm(x, w), cutjit.grouped_gemm([x], [w])[0]):
        assert_product(out, x, w)
        with pytest.raises(cutjit.OperandError, match="gradient"):
            out.relu_().sum().backward()
    with pytest.raises(cutjit.OperandError, match="no_grad"):
        cutjit.gemm(x, w, out=torch.empty(4, 8, dtype=torch.bfloat16))
    with torch.no_grad():
        assert not cutjit.gemm(x, w).requires_grad


@pytest.mark.parametrize("way", [True, "fused", "separate"])
def test_a_transposed_a_is_copied_before_it_is_quantised(any_gpu, way):
    x, w = random_tensor("bfloat16", 64, 40).T, random_operand("mxfp4", 16, 64)
    assert torch.equal(cutjit.gemm(x, w, quantize_a=way), cutjit.gemm(x.contiguous(), w, quantize_a=way))


def test_a_config_cannot_fix_a_layout_that_the_quantiser_does_not_read():
    x, w = random_tensor("bfloat16", 64, 40).T, random_operand("mxfp4", 16, 64)
    with pytest.raises(cutjit.ConfigError, match="a_layout=column_major"):
        cutjit.gemm(x, w, quantize_a="separate", config={"a_layout": "column_major"})


def test_a_vector_of_one_row_gains_no_batch_by_being_converted():
    a, b = random_operand("nvfp4", 5, 64), random_operand("nvfp4", 1, 64)
    out = cutjit.gemv(a, b, config={"b_scale_layout": "128x4"})
    assert out.shape == (5,)
    assert_matches(out, reference.gemv(a, b))
