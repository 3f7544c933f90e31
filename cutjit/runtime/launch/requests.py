"""Joins what a call says and what its operands are into one task."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch

from cutjit.codegen.config import KernelConfig, as_config, unchecked_replace
from cutjit.codegen.epilogue import configs
from cutjit.codegen.family import float_outputs
from cutjit.codegen.formats import BLOCK_FORMATS, OUT_DTYPES, has_global_scale
from cutjit.codegen.legality import Resolved, resolve, routes
from cutjit.codegen.operands import INDICES, KEYWORDS, UP
from cutjit.codegen.shortlist import LAYOUT_FIELDS, shortlist
from cutjit.codegen.spelling import quoted, shown, suggestion
from cutjit.errors import ConfigError, OperandError
from cutjit.runtime.kernel import Kernel
from cutjit.runtime.launch.checks import Values
from cutjit.runtime.launch.matrices import DTYPE_NAMES, Matrix
from cutjit.runtime.schedule.calls import Task, described

_KEYWORDS = (*KEYWORDS, "a_global_scale", "out_global_scale", "offsets", *INDICES)
_RESULT_FIELDS = ("gating", "out_scale_layout", "scale_rounding")


class Request(NamedTuple):
    """The keywords of a public operation, as the user wrote them."""

    op: str
    out_dtype: Any
    epilogue: Any
    quantize_a: Any
    config: Any
    gating: Any = None
    out_scale_layout: Any = None
    scale_rounding: Any = None
    a_format: Any = None

    @property
    def pinned(self) -> Kernel | None:
        return self.config if isinstance(self.config, Kernel) else None


def config_key(config: Any) -> Hashable:
    """Stands for a call's `config` among the plans, and is cheap to make and to hash."""
    if type(config) is KernelConfig:
        return config
    if config is None or isinstance(config, Kernel):
        return config and config.config_json
    return repr(config) if type(config) is dict else as_config(config)


def requested_config(request: Request) -> KernelConfig:
    """The keywords and `config=` as one partial config. Raises `ConfigError` where they disagree."""
    is_plain = all(
        each is None or type(each) in (str, bool, torch.dtype, KernelConfig, Kernel) for each in request
    )
    return (_remembered if is_plain else _joined)(request)


def _joined(request: Request) -> KernelConfig:
    config = request.pinned.config if request.pinned else as_config(request.config)
    keywords = KernelConfig(
        **{
            name: v
            for name, v in zip(Request._fields, request, strict=True)
            if v is not None and name != "config"
        }
    )
    given = keywords.to_dict()
    if keywords.a_format and not keywords.quantize_a:
        given.pop("quantize_a", None)  # The format implies it.
    read = config.rounded_format or config.a
    if request.pinned and given.pop("a_format", read) != read:
        raise ConfigError(f"The call has a_format={keywords.a_format}, but its kernel multiplies {read}.")
    for name, value in given.items():
        fixed = getattr(config, name)
        if fixed is None or (name == "quantize_a" and fixed is True and value):
            config = unchecked_replace(config, **{name: value})
        elif fixed != value and not (name == "quantize_a" and value is True and fixed):
            raise ConfigError(
                f"The call has {name}={shown(value)}, but its config has {name}={shown(fixed)}. "
                "Give only one."
            )
    if request.pinned:
        for name in (
            name for name in _RESULT_FIELDS if getattr(config, name) != getattr(request.pinned.config, name)
        ):
            raise ConfigError(f"The call has {name}={getattr(config, name)}, but its kernel has none.")
    return config


_remembered = functools.lru_cache(maxsize=1024)(_joined)


def check_names(config: KernelConfig, values: Values, is_list: bool) -> None:
    for name in (name for name in values.keys() - {"a", "b", "out", *_KEYWORDS} if not name.endswith("]")):
        remedy = suggestion(name, _KEYWORDS) or (
            " Your epilogue's own go in operands={...}, and fields of a config in config={...}."
        )
        raise OperandError(f"{quoted(name)} is not an operand.{remedy}")
    ways = is_list + ("offsets" in values) + ("expert_ids" in values)
    if ways != bool(config.operation.groupings) or ("a_rows" in values and "offsets" not in values):
        raise OperandError(
            f"{config.op} does not take these operands: grouped_gemm takes either lists, or two tensors with "
            "offsets= or expert_ids=, and no other operation takes any of them."
        )


def _check_epilogue_operands(config: KernelConfig, given: frozenset[str]) -> None:
    for operand in (operand for operand in config.operands if operand.key not in given):
        place = f"{operand.name}=" if operand.name in KEYWORDS else f"operands={{{operand.name!r}: ...}}"
        raise OperandError(
            f"The epilogue {config.epilogue!r} {'writes' if operand.result else 'reads'} {operand.name}, but "
            f"the call gives none. Pass {place}."
        )
    used = {operand.key for operand in config.operands}
    for name in sorted(
        given - {"a", "b", UP, "out", "offsets", "a_global_scale", "out_global_scale", *INDICES, *used}
    ):
        raise OperandError(
            f"The call gives {name}, but the epilogue {config.epilogue!r} does not read it. "
            "Use it in epilogue=, or leave it out."
        )


def _check_gating(config: KernelConfig, given: frozenset[str]) -> None:
    if UP in given and not config.takes_up:
        cause = f"gating={config.gating}" if config.gating else f"the epilogue {config.epilogue!r}"
        raise OperandError(f"b is a pair, which is for an epilogue of gate and up, not for {cause}.")
    if UP not in given and config.takes_up:
        raise OperandError(
            f"The epilogue {config.epilogue!r} is gated, so b must be a pair, (gate, up). For one matrix "
            "that holds both, name gating='halves' or gating='interleaved'."
        )


def _check_global_scales(config: KernelConfig, given: frozenset[str]) -> None:
    if "a_global_scale" in given and not has_global_scale(config.rounded_format):
        raise OperandError(
            "a_global_scale is for quantize_a to nvfp4. A BlockScaled carries its own global_scale."
        )
    if ("out_global_scale" in given) != has_global_scale(config.out_dtype):
        raise OperandError(
            f"out_dtype={config.out_dtype} has no global scale; leave out_global_scale out."
            if "out_global_scale" in given
            else f"out_dtype={config.out_dtype} needs out_global_scale: its largest magnitude over 2688."
        )


def _out_dtype(config: KernelConfig, of_out: torch.dtype | None) -> str:
    legal = float_outputs(config)
    if config.out_dtype is None and of_out:
        if DTYPE_NAMES.get(of_out) not in legal.values:
            raise OperandError(f"out has dtype {of_out}, but must be {' or '.join(legal.values)}.")
        return DTYPE_NAMES[of_out]
    if config.out_dtype in BLOCK_FORMATS and of_out:
        raise OperandError(f"out is a tensor, but out_dtype={config.out_dtype} is written to a BlockScaled.")
    if config.out_dtype not in (None, *legal.values, *BLOCK_FORMATS):
        raise ConfigError(f"out_dtype={config.out_dtype} is refused: {legal.rule}.")
    return config.out_dtype or str(legal.values[0])


def _with_dtypes(config: KernelConfig, dtypes: Mapping[str, torch.dtype]) -> KernelConfig:
    """Each matrix has its tensor's dtype, unless the config names one."""
    found = {each.name: DTYPE_NAMES.get(dtypes.get(each.key)) for each in config.operands if each.is_matrix}
    given = {name: dtype for name, dtype in found.items() if dtype in OUT_DTYPES} | dict(config.dtypes or ())
    return unchecked_replace(config, dtypes=tuple(given.items()))


def stored_config(
    config: KernelConfig, values: Values, a: Matrix, b: Matrix, is_pinned: bool
) -> KernelConfig:
    """`config` with the operands' formats and layouts. Raises `OperandError` if they do not suit it."""
    storage = tuple([(matrix.format, matrix.layout, matrix.scale_layout) for matrix in (a, b)])
    dtypes = tuple([(name, each.dtype) for name, each in values.items() if isinstance(each, torch.Tensor)])
    return _stored_config(config, frozenset(values), storage, dtypes, is_pinned)


@functools.lru_cache(maxsize=1024)
def _stored_config(
    config: KernelConfig,
    given: frozenset[str],
    storage: tuple[tuple[Any, ...], ...],
    dtypes: tuple[tuple[str, torch.dtype], ...],
    is_pinned: bool,
) -> KernelConfig:
    (a, a_layout, a_scale_layout), (b, b_layout, b_scale_layout) = storage
    grouping = "offsets" if "offsets" in given else "list" if config.operation.groupings else None
    facts = {"a": a, "b": b, "grouping": "ids" if "expert_ids" in given else grouping}
    if config.a_layout == "indexed" and "a_rows" not in given:
        raise OperandError("The config has a_layout=indexed, but the call gives no a_rows.")
    for name, fact in facts.items():
        if getattr(config, name) not in (None, fact):
            raise OperandError(
                f"The config has {name}={getattr(config, name)}, but the call has {name}={fact}."
            )
    config = unchecked_replace(
        config,
        **facts,
        a_layout=a_layout,
        b_layout=b_layout,
        # That of an A which is yet to be quantised is the kernel's own affair.
        a_scale_layout=a_scale_layout or config.a_scale_layout,
        b_scale_layout=b_scale_layout or config.b_scale_layout,
        epilogue=config.epilogue or ("acc + bias" if "bias" in given else "acc"),
    )
    _check_epilogue_operands(config, given)
    config = unchecked_replace(config, out_dtype=_out_dtype(config, dict(dtypes).get("out")))
    config = configs.checked(config if is_pinned else _with_dtypes(config, dict(dtypes)))
    _check_gating(config, given)
    _check_global_scales(config, given)
    return config


@functools.lru_cache(maxsize=1024)
def task_of(config: KernelConfig, stored: KernelConfig, arch: str, pinned: Resolved | None) -> Task:
    """The layouts of `stored` are the operands'; those of the caller's `config` are demands on the kernel."""
    stored = unchecked_replace(stored, arch=arch)
    if pinned:
        return Task(described(stored), (pinned,))
    try:
        names = ("op", "a", "b", "arch", "quantize_a", "a_format")
        routes(KernelConfig(**{name: getattr(stored, name) for name in names}))
    except ConfigError as error:
        raise OperandError(str(error)) from None
    stored = described(stored)
    fixed = {name: getattr(config, name) for name in LAYOUT_FIELDS if getattr(config, name)}
    wanted = unchecked_replace(stored, **fixed)
    kernels = shortlist(wanted)  # Refuses a bad config even if the call turns out to be empty.
    if not fixed:
        return Task(stored)
    allowed = [
        resolved
        for resolved in kernels
        if all((getattr(resolved.requested, name) or "row_major") == layout for name, layout in fixed.items())
    ]
    return Task(stored, tuple(allowed) or (resolve(wanted),))
