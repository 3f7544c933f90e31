import ast
import inspect
import subprocess
import sys
from pathlib import Path

import exported_files
import leaderboard_cases
import pytest
import reference
import torch
from emulated_gpu import EmulatedGpu
from exported_files import arguments, plain
from programs import Case
from reference import assert_matches, assert_product, random_operand, random_tensor

import cutjit
from cutjit import ConfigError
from cutjit.codegen import shortlist
from cutjit.codegen.family import Shape, all_families
from cutjit.codegen.operands import KEYWORDS
from cutjit.deploy.exporting import writing
from cutjit.deploy.exporting.limits import limits_of

M, N, K = 48, 64, 256
EVERYTHING = "alpha * acc * row_scale * col_scale + beta * c + bias"


def kernel(op="gemm", a="bfloat16", b="nvfp4", arch="sm_90a", **fields):
    return cutjit.get_kernel(op=op, a=a, b=b, arch=arch, **fields)


@pytest.fixture
def load(monkeypatch, tmp_path):
    gpu = EmulatedGpu().install(monkeypatch)

    def load(kernels):
        return exported_files.emulated(kernels, monkeypatch, tmp_path / "submission.py")

    load.gpu = gpu
    return load


def operand(config, name, *shape):
    format, layout = getattr(config, name), getattr(config, f"{name}_layout") or "row_major"
    if format not in reference.BLOCKS | reference.FP8_BLOCKS:
        tensor = random_tensor(format, *shape)
        return tensor.mT.contiguous().mT if layout == "column_major" else tensor
    scale_layout = getattr(config, f"{name}_scale_layout")
    factor = {"global_scale": 0.75 if name == "a" else torch.tensor(1.5)} if format == "nvfp4" else {}
    return random_operand(format, *shape, data_layout=layout, scale_layout=scale_layout, **factor)


def problem(config, batch):
    """A call of the exported function, and the float64 result."""
    schedule, has_n = config.schedule or "", config.op != "gemv"
    m, n = 1 if schedule.startswith("m1_") else M, 1 if schedule.startswith("n1_") or not has_n else N
    n = 128 if config.b == "fp8_128x128" else n  # A whole block, as sm_120a needs.
    offsets = torch.tensor([16, 16, M], dtype=torch.int32) if config.grouping == "offsets" else None
    groups, batch = (batch, batch) if offsets is None else ((3,), ())
    a, b = operand(config, "a", *batch, m, K), operand(config, "b", *groups, n, K)
    shapes = {"": groups, "m": (*batch, m), "n": (*groups, n), "mn": (*batch, m, n)[: None if has_n else -1]}
    named = {
        each.name: random_tensor(each.dtype or "float16", *shapes[each.axes]) for each in config.operands
    }
    named |= {"beta": 0.25} if "beta" in named else {}
    given = plain("a", a) | plain("b", b) | named
    if config.quantize_a:
        a = reference.quantized(a, config.rounded_format, scale_rounding=config.scale_rounding)
    b = reference.as_multiplied(b, config.rounded_format or config.a)
    if offsets is not None:
        return given | {"offsets": offsets}, reference.grouped_gemm(a, b, offsets, config.epilogue, **named)
    return given, (reference.gemm if has_n else reference.gemv)(a, b, config.epilogue, **named)


def program(config, batch):
    """Like `problem`, for an epilogue with gating or operands of its own."""
    ends = [16, 16, M] if config.grouping == "offsets" else None
    groups, batch = ((3,), ()) if ends else (batch, batch)
    n = 128 if config.b == "fp8_128x128" else N
    rows = {None: (n,) * (config.op != "gemv"), "pair": (n,)}.get(config.gating, (2 * n,))
    a, b = operand(config, "a", *batch, M, K), operand(config, "b", *groups, *rows, K)
    b = (b, operand(config, "b", *groups, *rows, K)) if config.takes_up else b
    read = reference.quantized(a, config.b, scale_rounding=config.scale_rounding) if config.quantize_a else a
    case = Case(config.epilogue, read, b, op=config.op, gating=config.gating, ends=ends)
    for each in (each for each in config.operands if each.dtype):
        case.operands[each.name] = case.operands[each.name].to(getattr(torch, each.dtype))
        case.before[each.name] = case.operands[each.name].clone()
    case.a = a
    return case


def as_one_group(given):
    return {name: as_one_group(value) if name == "operands" else [value] for name, value in given.items()}


PRODUCTS = [
    *(
        cutjit.get_kernel(sample)
        for family in all_families()
        for sample in family.samples(family.archs[-1])
        if sample.operation.multiplies and not sample.is_routed and family.name != "decode"
    ),
    kernel(epilogue=EVERYTHING, out_dtype="float32"),
    kernel(schedule="m1_gemv_mma", epilogue=EVERYTHING),
    kernel(a="nvfp4", b="float16", schedule="n1_gemv_mma", epilogue="acc * row_scale + c"),
    kernel("gemv", "nvfp4", "nvfp4", "sm_100a", epilogue=EVERYTHING),
    kernel("gemv", "nvfp4", "nvfp4", "sm_100a", schedule="gemm_1sm", epilogue=EVERYTHING),
    kernel(quantize_a="fused"),
    kernel(b="mxfp4", quantize_a="separate", arch="sm_100a"),
    kernel("grouped_gemm", quantize_a="fused", epilogue=EVERYTHING),
    kernel("grouped_gemm", quantize_a="separate", grouping="list", epilogue=EVERYTHING),
]


@pytest.mark.parametrize("product", PRODUCTS, ids=lambda each: f"{each.family.name}-{each.config.op}")
def test_a_product_matches_float64(load, product):
    run, config = load(product).run, product.config
    for batch in ((), (2,)):
        if config.gating or any(each.name not in KEYWORDS for each in config.operands):
            given = arguments(case := program(config, batch))
            case.check(run(**as_one_group(given))[0] if config.grouping == "list" else run(**given))
            continue
        given, expected = problem(config, batch)
        assert given.keys() <= set(inspect.signature(run).parameters)
        assert all(f"{name}: " in run.__doc__ for name in inspect.signature(run).parameters)
        if config.grouping == "list":
            results = run(**{name: [value] * 2 for name, value in given.items()})
        else:
            results = [first := run(**given), run(**given, out=torch.empty_like(first))]
        assert len(results) == 2
        for result in results:
            assert_matches(result, expected)


def test_strides_and_broadcasts_are_followed(load):
    run = load(kernel(epilogue="acc + c + bias")).run
    x, bias = (
        random_tensor("bfloat16", M, 2, 2 * K)[..., K:].transpose(0, 1),
        random_tensor("float32", N, 2)[:, 1],
    )
    w = random_operand("nvfp4", N, K, global_scale=random_tensor("float32", N))
    out = random_tensor("bfloat16", 2, M, 2 * N)[..., :N]
    c = out.clone()
    assert run(x, **plain("b", w), bias=bias, c=out, out=out) is out
    assert_product(out, x, w, "acc + c + bias", c=c, bias=bias)


def test_a_gemv_takes_a_vector_for_each_matrix(load):
    a, b = random_operand("nvfp4", 3, M, K), random_operand("nvfp4", 3, K)
    result = load(kernel("gemv", "nvfp4")).run(**plain("a", a), **plain("b", b))
    assert_matches(result, reference.gemv(a, b))


def test_an_empty_result_launches_nothing(load):
    result = load(kernel()).run(random_tensor("bfloat16", 0, K), **plain("b", random_operand("nvfp4", N, K)))
    assert result.shape == (0, N) and not load.gpu.launches


@pytest.mark.parametrize("shape", [(K,), (M, K), (2, M, K)])
def test_quantising_and_converting_give_the_references_values(load, shape):
    layouts = {"a_scale_layout": "row_major", "out_layout": "prepared", "out_scale_layout": "128x4"}
    file = load(
        {
            "quantize": kernel("quantize", b=None, out_dtype="nvfp4"),
            "to_mx": kernel("quantize", b=None, out_dtype="mxfp4", out_scale_layout="aiter"),
            "prepare": kernel("quantize", "nvfp4", None, **layouts),
        }
    )
    x = random_tensor("bfloat16", *shape)
    for given in (None, 0.5):
        data, scales, factor = file.quantize(x, global_scale=given)
        prepared = cutjit.BlockScaled(
            *file.prepare(data, scales),
            "nvfp4",
            data_layout="prepared",
            scale_layout="128x4",
            global_scale=factor,
        )
        assert torch.equal(
            reference.decode(prepared), reference.decode(reference.quantized(x, "nvfp4", global_scale=given))
        )
    rounded = cutjit.BlockScaled(*file.to_mx(x), "mxfp4", scale_layout="aiter")
    assert torch.equal(reference.decode(rounded), reference.decode(reference.quantized(x, "mxfp4")))
    with pytest.raises(ValueError, match="must be positive"):
        file.quantize(x, global_scale=0.0)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("a", lambda a: a.half(), "a has dtype torch.float16, but must be bfloat16"),
        ("a", lambda a: a[:, :128], "do not go together"),
        ("a", lambda a: a.mT.contiguous().mT, "rows must be dense"),
        ("a", lambda a: a.new_zeros(M * K + 1)[1:].view(M, K), "multiple of 16 bytes"),
        ("a", lambda a: a.tolist(), "a must be a tensor, not list"),
        ("b_scales", lambda scales: scales[:64], "must hold \\[128, 16\\] scales"),
        ("b_scales", lambda scales: scales.T, "must be contiguous"),
        ("b_global_scale", lambda factor: factor.half(), "must be float32"),
        ("bias", lambda bias: bias[1:], "bias has shape \\[63\\], but these operands need \\[64\\]"),
        ("out", lambda out: out[:1].expand(M, N), "dense and not overlap"),
        ("out", lambda out: out.to("meta"), "out is on meta"),
    ],
)
def test_a_tensor_that_the_kernel_would_misread_is_refused(load, name, spoil, message):
    product = kernel(epilogue="acc + bias", b_scale_layout="128x4")
    run, given = load(product).run, problem(product.config, ())[0]
    given["out"] = run(**given)
    with pytest.raises((TypeError, ValueError), match=message):
        run(**given | {name: spoil(given[name])})
    assert len(load.gpu.launches) == 1


def test_overlap_is_refused_on_a_warm_call_too(load):
    run, w = load(kernel()).run, plain("b", random_operand("nvfp4", K, K))
    x = random_tensor("bfloat16", M, K)
    run(x, **w, out=torch.empty_like(x))
    with pytest.raises(ValueError, match="out and a span the same memory"):
        run(x, **w, out=x)


@pytest.mark.parametrize("product", PRODUCTS[::3], ids=lambda each: each.family.name)
def test_the_limits_refuse_what_the_family_refuses(product):
    limits, last = limits_of(product.resolved), "groups" if product.config.grouping == "offsets" else "batch"
    for m in (1, 24, 1 << 22, 1 << 31):
        for n in (1, 12, 64) if product.config.op != "gemv" else (1,):
            for k, count in ((48, 1), (96, 70000), (8192, 2), (1 << 31, 1)):
                extents = {"M": m, "N": n, "K": k, "L": count, "M*K": m * k, "N*K": n * k}
                fits = all(
                    extents[name] % step == 0 and extents[name] <= most
                    for name, (step, most) in limits.items()
                )
                assert fits == (shortlist.refusal(product.resolved, Shape(m, n, k, **{last: count})) is None)


def test_each_kernel_keeps_its_own_text_whatever_it_holds(load):
    first, header = kernel(), "hopper_fp4/mainloop.cuh"
    odd = first.with_source(first.source + "// ''' \\ \"\"\" {{ µ }} \f \\", {header: "// '''\n"})
    file = load({"first": first, "odd": odd, "again": first})
    assert [each.source for each in file._LIBRARIES] == [first.source, odd.source]


def test_the_file_needs_no_cutjit_and_names_no_folder(tmp_path):
    program = (
        "import sys, cutjit\n"
        "cutjit.export(cutjit.get_kernel(op='gemm', a='nvfp4', b='nvfp4', arch='sm_100a'), 'submission.py')\n"
        "assert 'torch' not in sys.modules"
    )
    root = Path(cutjit.__file__).parents[1]
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env={"PYTHONPATH": str(root)}, check=True)
    text = (tmp_path / "submission.py").read_text()
    imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)]
    packages = {(getattr(node, "module", None) or node.names[0].name).partition(".")[0] for node in imports}
    assert packages - sys.stdlib_module_names == {"torch"}
    assert not any(folder in text for folder in (str(root), str(tmp_path), sys.prefix, "/usr/"))


def test_exporting_again_keeps_what_was_added_and_spares_other_files(tmp_path):
    path, own = tmp_path / "submission.py", "\n\ndef custom_kernel(data):\n    return run(*data)\n"
    path.write_text(cutjit.export(kernel(), path).read_text() + own, newline="\r\n")
    assert cutjit.export(kernel(b="mxfp4"), path).read_text() == writing.python_text(kernel(b="mxfp4")) + own
    path.write_text(own)
    with pytest.raises(ConfigError, match="not a file that export wrote"):
        cutjit.export(kernel(), path)
    assert path.read_text() == own


@pytest.mark.parametrize("name", ["class", "my kernel", "torch", "len", "Product", "_HEADERS", 1])
def test_a_name_that_would_break_the_file_is_refused(name, tmp_path):
    with pytest.raises(ConfigError, match="cannot name a function"):
        cutjit.export({name: kernel()}, tmp_path / "submission.py")


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("name", leaderboard_cases.CASES)
def test_a_submission_takes_the_leaderboards_data(load, name, arch, tmp_path):
    leaderboard_cases.SUBMISSIONS["main"](arch, tmp_path)
    (tmp_path / f"{name}.py").rename(tmp_path / "submission.py")
    file = load(cutjit.get_kernel(leaderboard_cases.SUBMISSIONS["PROBLEMS"][name][0], arch=arch))
    data, check = leaderboard_cases.CASES[name]()
    check(file.custom_kernel(data))
