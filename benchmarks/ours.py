"""cutjit's contenders. Each is one public call, with all that it launches."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import cutjit
from benchmarks.contender import Contender, WrongResultError, relative_error
from benchmarks.suites import Case
from cutjit.codegen.config import HOW_FIELDS
from cutjit.codegen.spelling import shown
from cutjit.deploy.probes import Probe, ProductProbe, make_probe, relaid


def _checked(probe: Probe, function: Callable[..., object], workload: dict[str, Any]) -> Contender:
    def check() -> float:
        if fault := probe.fault_of(function):
            raise WrongResultError(fault)
        return relative_error(probe, probe.out) if isinstance(probe, ProductProbe) else 0.0

    def describe() -> str:
        config = cutjit.select(**workload).config
        values = {name: getattr(config, name) for name in ("quantize_a", *HOW_FIELDS)}
        return " ".join(f"{name}={shown(value)}" for name, value in values.items() if value)

    return Contender(probe.cold_calls(function), check, describe)


def operation(case: Case, probe: Probe, config: dict[str, Any] | None = None) -> Contender:
    """The operation of the case's name. Without `config`, selection decides."""
    if case.op == "quantize":
        function = partial(cutjit.quantize, format=case.out_dtype, scale_layout=case.scale_layout)
    else:
        options = {
            "epilogue": case.epilogue,
            "gating": case.gating,
            "quantize_a": case.quantize_a,
            "a_format": case.a_format,
            "config": config,
        }
        function = partial(getattr(cutjit, case.op), **{name: v for name, v in options.items() if v})
    return _checked(probe, function, case.workload() | (config or {}))


def plain(case: Case, probe: ProductProbe) -> Contender:
    """The same product with no epilogue: of width 2N if it is gated."""
    bare = dataclasses.replace(case, n=case.weight_rows, epilogue=None, gating=None)
    return operation(bare, make_probe(bare.config, bare.shape, has_global_scales=False))


def nvfp4(case: Case, probe: ProductProbe) -> Contender:
    """The same product with NVFP4 weights."""
    twin = dataclasses.replace(case, b="nvfp4")
    return operation(twin, make_probe(twin.config, twin.shape, has_global_scales=False))


def tuned(case: Case, probe: Probe) -> Contender:
    """The operation with the config that tuning finds. The winner is not kept."""
    (tuning,) = cutjit.tune(case.workload(), keep=False)
    if tuning.best is None:
        raise WrongResultError(f"every candidate failed, the first thus: {tuning.trials[0].failure}")
    return operation(case, probe, tuning.best.config.to_dict())


def group_list(case: Case, probe: Probe) -> Contender:
    """`grouped_gemm` on lists, where `operation` gives it offsets."""
    assert isinstance(case.m, tuple)
    spans = [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(case.m, initial=0))]
    a_list = [relaid(relaid(probe.operands[0])[rows], scale_layout=case.scale_layout) for rows in spans]

    def function(a: Any, b: Any, out: Any, offsets: Any) -> None:
        cutjit.grouped_gemm(a_list, [b[i] for i in range(len(spans))], out=[out[rows] for rows in spans])

    return _checked(probe, function, case.workload() | {"grouping": "list"})
