"""An exported function: its parameters, what its docstring says of each, and the records that check them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cutjit.codegen import shortlist
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Shape
from cutjit.codegen.formats import DATA_LAYOUTS, FORMATS, SCALE_LAYOUTS, WHOLE_ROW, has_global_scale
from cutjit.codegen.legality import Resolved
from cutjit.codegen.operands import KEYWORDS, Operand
from cutjit.codegen.operations import OPERATIONS
from cutjit.deploy.exporting.limits import Limits, limits_of
from cutjit.errors import ConfigError
from cutjit.runtime.schedule import steps
from cutjit.runtime.schedule.calls import Call, Task, layouts_of
from cutjit.runtime.schedule.sequencing import steps_for

_FLOATS = "float32, float16 or bfloat16"
_GLOBAL_SCALE = "a number, or float32 [], [{0}], [L, 1] or [L, {0}]"
_RESULTS = {"value": "It is overwritten", "sum": "It gets the sums", "amax": "It gets the largest values"}
_SMALL_LIMIT = 1 << 16
"""The docstring leaves out limits that no real call meets."""


@dataclass(frozen=True)
class Record:
    """A call of one of the classes that the file carries. A `Resolved` stands for its library."""

    kind: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Parameter:
    name: str
    meaning: str
    is_keyword: bool = False
    default: str | None = None
    items: tuple["Parameter", ...] = ()
    """Those of a dict."""


@dataclass(frozen=True)
class Function:
    summary: str
    parameters: tuple[Parameter, ...]
    notes: tuple[str, ...]
    record: Record


def _storage(name: str, config: KernelConfig, operand: str, alignment_bytes: int, **more: Any) -> Record:
    format = FORMATS[getattr(config, "out_dtype" if operand == "out" else operand)]
    layout, scale_layout = layouts_of(config, operand)
    fields = {
        "name": name,
        "dtype": format.element_dtype,
        "alignment_bytes": alignment_bytes,
        "layout": layout,
    }
    if format.block:
        tile, data_tile = SCALE_LAYOUTS[scale_layout], DATA_LAYOUTS[layout]
        fields["data_tile"] = data_tile.rows, max(data_tile.columns, format.k_multiple)
        fields |= {"elements_per_item": 8 // format.element_bits, "block": format.block}
        fields |= {"scale_dtype": format.scale_dtype, "scale_tile": (tile.rows, tile.columns)}
        fields |= {"block_rows": format.block_rows} if format.block_rows > 1 else {}
    return Record("Storage", fields | {name: value for name, value in more.items() if value})


def _shapes(forms: tuple[str, ...], last: str) -> str:
    return " or ".join(f"[{form}{', ' * bool(form)}{last}]" for form in forms)


def _parts(name: str, config: KernelConfig, operand: str, *forms: str) -> Iterator[Parameter]:
    """The data and the scales of a matrix, each of whose `forms` is the dimensions before K."""
    format = FORMATS[element := getattr(config, "out_dtype" if operand == "out" else operand)]
    layout, scale_layout = layouts_of(config, operand)
    order = "" if layout == "row_major" else f", in the {layout} layout"
    if not format.block:
        yield Parameter(name, f"{element} {_shapes(forms, 'K')}{order}")
        return
    data = _shapes(forms, "K/2" if format.element_bits == 4 else "K")
    yield Parameter(name, f"{element} elements: uint8 or {format.element_dtype} {data}{order}")
    if format.has_float_scales:
        columns = "1" if format.block == WHOLE_ROW else f"K/{format.block}"
        blocks = tuple(form and form + f"/{format.block_rows}" * (format.block_rows > 1) for form in forms)
        yield Parameter(
            f"{name}_scales", f"float32 {_shapes(blocks, columns)}{', rounded up' * (columns != '1')}"
        )
        return
    scales, tile = _shapes(forms, f"K/{format.block}"), SCALE_LAYOUTS[scale_layout]
    if scale_layout != "row_major":
        scales += (
            f", with each matrix padded with zeros to tiles of {tile.rows} by {tile.columns} and swizzled to "
            f"the {scale_layout} layout. Any contiguous shape will do"
        )
    if scale_layout == "128x4":
        scales += ", and so will the view [32, 4, row tiles, 4, column tiles, L]"
    yield Parameter(f"{name}_scales", f"uint8 or {format.scale_dtype} {scales}")


def _rules(limits: Limits, alignments: dict[str, int]) -> Iterator[str]:
    for name, (multiple, most) in limits.items():
        if multiple > 1:
            yield f"{name} is a multiple of {multiple}."
        if most < _SMALL_LIMIT:
            yield f"{name} is at most {most}."
    aligned = [f"{size} bytes in {name}" for name, size in alignments.items() if size > 1]
    yield f"Rows are dense, and start at a multiple of {', '.join(aligned)}."


def _rewriting_record(resolved: Resolved, source: str, factor: str, writes: bool = True) -> Record:
    config, needs = resolved.config, shortlist.alignment(resolved)
    fields = {
        "library": resolved.library,
        "arch": config.arch,
        "limits": limits_of(resolved),
        "source": _storage(source, config, "a", needs.a_bytes),
        "target": _storage("out", config, "out", 1, global_scale=factor),
    }
    return Record("Rewriting", fields | ({} if writes else {"writes": False}))


def _packed_results(config: KernelConfig) -> str:
    layout, scale_layout = layouts_of(config, "out")
    dtype = "float32" if FORMATS[str(config.out_dtype)].has_float_scales else "uint8"
    return f"uint8 data in the {layout} layout, {dtype} scales in the {scale_layout} layout"


def _rewriting(resolved: Resolved) -> Function:
    config, forms = resolved.config, ("", "M", "L, M")
    converts = bool(FORMATS[str(config.a)].block)
    factor = "global_scale" * (has_global_scale(config.out_dtype) and not converts)
    record = _rewriting_record(resolved, "x", factor)
    parameters = [*_parts("x", config, "a", *forms)]
    if factor:
        meaning = f"{_GLOBAL_SCALE.format('M')}. Left out, it is computed from x"
        parameters.append(Parameter(factor, meaning, True, "None"))
    rules = _rules(record.fields["limits"], {"x": shortlist.alignment(resolved).a_bytes})
    return Function(
        f"Changes the layouts of {config.a} values." if converts else f"Quantises x to {config.out_dtype}.",
        tuple(parameters),
        (
            f"Returns a tuple: {_packed_results(config)}{', and the global scale' * bool(factor)}.",
            " ".join(rules),
        ),
        record,
    )


def _quantizer(resolved: Resolved) -> Record | None:
    """What runs before the product, if its operands lie as it needs them."""
    config, record = resolved.requested, None
    placement = Call(Task(config), Shape(0, 0, 0)).placement
    factor = "a_global_scale" * has_global_scale(config.rounded_format)
    for step in steps_for(resolved, config, placement):
        if isinstance(step, steps.Quantize | steps.FindScale) and step.operand == "a":
            record = _rewriting_record(step.kernel, "a", factor, isinstance(step, steps.Quantize))
        elif not isinstance(step, steps.Multiply | steps.MaskRows | steps.OwnScale | steps.Quantize):
            raise ConfigError(f"The kernel cannot be exported: each call of it also {step}.")
    return record


def _operand(operand: Operand, config: KernelConfig, result: str) -> Parameter:
    by_offsets, extent = config.grouping == "offsets", operand.axes.upper()
    if operand.dtype:
        meaning = f"{operand.dtype} {result}" + ". It may be a result's tensor" * (not operand.result)
    elif operand.axes:
        forms = (
            ("",) if by_offsets and extent == "M" else ("L",) if by_offsets and operand.result else ("", "L")
        )
        meaning = f"{_FLOATS} {_shapes(forms, extent)}"
    else:
        meaning = f"{'a number, or ' * (not operand.result)}{_FLOATS} [] or [L]"
    return Parameter(operand.key, meaning + (f". {_RESULTS[operand.result]}" if operand.result else ""), True)


def _weights(config: KernelConfig) -> tuple[str, ...]:
    return ("gate", "up") if config.takes_up else ("b",)


def _product_parameters(config: KernelConfig) -> Iterator[Parameter]:
    by_offsets, has_n = config.grouping == "offsets", config.operation.has_n
    rows = "1" if not has_n else "N" if config.gating in (None, "pair") else "2N"
    yield from _parts("a", config, "a", *(("M",) if by_offsets else ("M", "L, M")))
    forms = (f"L, {rows}",) if by_offsets else (rows, f"L, {rows}") if has_n else ("", "L")
    for name in _weights(config):
        yield from _parts(name, config, "b", *forms)
    if by_offsets:
        yield Parameter("offsets", "int32 [L]: the cumulative row counts of the L groups", True)
    result = "[M, N]" if by_offsets else "[M, N] or [L, M, N]" if has_n else "[M] or [L, M]"
    operands = [_operand(operand, config, result) for operand in config.operands]
    yield from (each for each in operands if each.name in KEYWORDS)
    if named := tuple(each for each in operands if each.name not in KEYWORDS):
        yield Parameter("operands", "a dict of the following, by name", True, items=named)
    if has_global_scale(config.rounded_format):
        meaning = f"{_GLOBAL_SCALE.format('M')}. Left out, it is computed from a"
        yield Parameter("a_global_scale", meaning, True, "None")
    if has_global_scale(config.a):
        yield Parameter("a_global_scale", _GLOBAL_SCALE.format("M"), True, "1.0")
    for name in _weights(config) * has_global_scale(config.b):
        yield Parameter(f"{name}_global_scale", _GLOBAL_SCALE.format(rows), True, "1.0")
    if has_global_scale(config.out_dtype):
        own = f"a number, or float32 [] or [{'M' if has_n else 'L'}]"
        yield Parameter(
            "out_global_scale", _GLOBAL_SCALE.format("M") if has_n and not by_offsets else own, True
        )
    if not FORMATS[str(config.out_dtype)].block:
        meaning = f"{config.out_dtype} {result}, which is returned. Left out, it is made"
        yield Parameter("out", meaning, True, "None")


def _product_limits(resolved: Resolved) -> Limits:
    """With whole rows of aligned size, where the kernel writes past them or the caller cannot pad them."""
    limits, needs, config = limits_of(resolved), shortlist.alignment(resolved), resolved.product.requested
    if needs.writes_past_rows or resolved.finisher:
        name = config.operation.outputs_axis.upper()
        dtypes = (config.out_dtype, *(each.dtype for each in config.operands if each.result))
        counts = (needs.out_bytes * 8 // FORMATS[dtype].element_bits for dtype in dtypes if dtype)
        multiple, most = limits[name]
        limits[name] = math.lcm(multiple, *(max(count, 1) for count in counts)), most
    return limits


def _epilogue_fields(kernel: Resolved, whole: KernelConfig, is_last: bool) -> dict[str, Any]:
    """Of a kernel that writes `out`. The last applies the epilogue, and the others write sums."""
    factor = "out_global_scale" * (is_last and has_global_scale(whole.out_dtype))
    operands = [(each.key, each.axes, each.dtype, each.result) for each in whole.operands]
    return {
        "library": kernel.library,
        "arch": whole.arch,
        "out": _storage(
            "out", kernel.config, "out", shortlist.alignment(kernel).out_bytes, global_scale=factor
        ),
        "operands": operands if is_last and operands else None,
        "has_n": whole.operation.has_n,
        "by_offsets": whole.grouping == "offsets" or None,
        "gating": whole.gating,
    }


def _record(kind: str, fields: dict[str, Any]) -> Record:
    return Record(kind, {name: value for name, value in fields.items() if value is not None})


def _product_record(resolved: Resolved, limits: Limits, *weights: str) -> Record:
    view, needs, read = resolved.view, shortlist.alignment(resolved), resolved.product.requested
    fields = _epilogue_fields(resolved.product, resolved.requested, not resolved.finisher)
    fields |= {"limits": limits, "writes_sums": bool(resolved.finisher) or None}
    for field, name in zip(("a", "b", "up"), ("a", *weights), strict=False):
        side = "a" if field == "a" else "b"
        format = (side == "a" and read.rounded_format) or getattr(read, side)
        is_swizzled = layouts_of(read, side)[1] != "row_major"
        fields[field] = _storage(
            *(name, read, side, getattr(needs, f"{side}_bytes")),
            scale_alignment_bytes=needs.swizzled_scale_bytes * is_swizzled,
            global_scale=f"{name}_global_scale" * has_global_scale(format),
        )
    if view and view.is_transposed:
        fields["transposed_to"] = "vector" if OPERATIONS[view.family_op].has_vectors else "row"
    return _record("Product", fields)


def _operation_record(resolved: Resolved, limits: Limits) -> Record:
    config, fields = resolved.requested, dict[str, Any](quantizer=_quantizer(resolved))
    if finisher := resolved.finisher:
        for field, name in zip(("product", "up_product"), _weights(config), strict=False):
            fields[field] = _product_record(resolved, limits, name)
        fields["finisher"] = _record("Finishing", _epilogue_fields(finisher, config, True) | {"limits": {}})
    else:
        fields["product"] = _product_record(resolved, limits, *_weights(config))
    if encoder := resolved.encoder:
        factor = "out_global_scale" * has_global_scale(config.out_dtype)
        fields["encoder"] = _rewriting_record(encoder, "result", factor)
    return _record("Operation", fields | {"is_list": config.grouping == "list" or None})


def _summary(config: KernelConfig) -> str:
    a = f"{config.rounded_format}(a)" if config.quantize_a else "a"
    sums = {
        None: f"acc = {a} @ b{'.T' * config.operation.has_n}",
        "pair": f"gate and up are {a} @ gate.T and {a} @ up.T",
        "halves": f"gate and up are the first and last N columns of {a} @ b.T",
        "interleaved": f"gate and up are the even and odd columns of {a} @ b.T",
    }
    program = str(config.epilogue)
    is_expression = ";" not in program and not program.startswith("out = ")
    return f"{'out = ' * is_expression}{program}, where {sums[config.gating]} in float32."


def _product(resolved: Resolved) -> Function:
    config, needs, limits = resolved.requested, shortlist.alignment(resolved), _product_limits(resolved)
    alignments = {"a": shortlist.alignment(resolved.quantizer or resolved).a_bytes}
    alignments |= dict.fromkeys(_weights(config), needs.b_bytes)
    matrices = [*["out"] * (not resolved.encoder), *(each.key for each in config.operands if each.is_matrix)]
    alignments |= dict.fromkeys(matrices, shortlist.alignment(resolved.finisher or resolved).out_bytes)
    notes = []
    if config.grouping == "list":
        notes.append("Each argument is a list with an item for each group. One scalar may serve all groups.")
    if resolved.encoder:
        notes.append(f"Returns the result in {config.out_dtype}, as a tuple: {_packed_results(config)}.")
    if any(each.result for each in config.operands):
        notes.append("What is written has a part for each of the L products, and overlaps no other result.")
    notes.append(" ".join(_rules(limits, alignments)))
    parameters = tuple(_product_parameters(config))
    return Function(_summary(config), parameters, tuple(notes), _operation_record(resolved, limits))


def function_of(resolved: Resolved) -> Function:
    operation = resolved.requested.operation
    if operation.is_step:
        raise ConfigError(
            f"op={resolved.requested.op} cannot be exported alone: it is only a step of another operation. "
            "For an epilogue, export the product with fusion=separate."
        )
    if resolved.requested.is_routed:
        raise ConfigError(
            "A kernel with a_layout=indexed or grouping=ids cannot be exported. Use offsets alone."
        )
    if resolved.decoding or resolved.config.op == "decode":
        raise ConfigError(
            "A kernel that decodes first cannot be exported, nor can its decoders: an exported function "
            "reads its operands as they are. Export one with decoding=fused, or the dense product of "
            "operands that you dequantize."
        )
    return (_product if operation.multiplies else _rewriting)(resolved)
