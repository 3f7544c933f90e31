"""A config on the command line: one option for each field, under the field's name with dashes."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from cutjit.codegen.config import FIELDS, HOW_FIELDS, KernelConfig
from cutjit.codegen.formats import FORMATS

_HELP = {
    "op": "gemm, gemv, grouped_gemm, moe or quantize.",
    "a": f"A's format: {', '.join(FORMATS)}.",
    "b": "B's format.",
    "out_dtype": "float16, bfloat16, float32, float8_e4m3fn or a block-scaled format.",
    "epilogue": "A program such as 'relu(alpha * acc + bias)'.",
    "dtypes": "Of matrices that differ from the result, such as stream=float32,residual=float16.",
    "gating": "pair, halves or interleaved, for an epilogue of gate and up.",
    "quantize_a": "false, true, fused or separate.",
    "a_format": "The format that A is rounded to, such as fp8_rowwise. It implies --quantize-a.",
    "scale_rounding": "even, floor or ceil.",
    "a_scale_layout": "row_major, 128x4 or aiter.",
    "b_scale_layout": "As --a-scale-layout.",
    "out_scale_layout": "As --a-scale-layout; for a block-scaled result.",
    "a_layout": "row_major, column_major, aiter, prepared or, for A alone, indexed.",
    "b_layout": "As --a-layout.",
    "out_layout": "As --a-layout; for quantize.",
    "grouping": "offsets, list or ids.",
    "arch": "The target, such as sm_90a. Default: the current GPU's.",
    "tile": "MxNxK, such as 128x128x256.",
    "cluster": "MxNxK, such as 2x1x1.",
    "schedule": "The mainloop; `cutjit configs` lists them.",
    "tile_scheduler": "persistent or stream_k.",
    "stages": "The pipeline's depth.",
    "split_k": "How many parts K is split into.",
    "raster": "along_m or along_n.",
    "swizzle": "The width of the raster's swizzle, in tiles.",
    "epilogue_schedule": "tma or direct, or CUTLASS's name for the class.",
    "epilogue_tile": "MxN, such as 128x32: the piece of a tile that the epilogue takes at a time.",
    "swap_ab": "true or false: whether the MMA computes the transpose, so that a small M is its N.",
    "fusion": "fused, or separate: a second kernel applies the epilogue.",
    "decoding": "fused; separate: operands are first decoded to 16 bits; widened: mxfp4 weights to mxfp8.",
    "nvcc_flags": "Extra compiler flags, quoted as one argument.",
}


def _option(field: str, is_swept: bool) -> inspect.Parameter:
    text = _HELP[field] + " May be repeated, or `all`." * is_swept
    option = typer.Option("--" + field.replace("_", "-"), help=text, metavar="VALUE")
    annotation = Annotated[list[str] | None, option] if is_swept else Annotated[str | None, option]
    return inspect.Parameter(field, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _with_options(command: Callable[..., None], swept_fields: Sequence[str]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**values: Any) -> None:
        given = {field: value for field in FIELDS if (value := values.pop(field)) is not None}
        if swept_fields:
            values["swept"] = {field: each for field in swept_fields if (each := given.pop(field, None))}
        command(config=KernelConfig(**given), **values)

    own = [
        parameter
        for parameter in inspect.signature(command, eval_str=True).parameters.values()
        if parameter.name not in ("config", "swept")
    ]
    parameters = [*own, *(_option(field, field in swept_fields) for field in FIELDS)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def with_config_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's `config` parameter with the options from which it is read."""
    return _with_options(command, ())


def with_swept_options(command: Callable[..., None]) -> Callable[..., None]:
    """Likewise, but the fields that change only speed may be repeated, and their values go to `swept`."""
    return _with_options(command, HOW_FIELDS)
