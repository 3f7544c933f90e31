"""`select`: which kernel a call would use, asked with a config and extents."""

import operator
from collections.abc import Sequence
from typing import Any

from cutjit.codegen.config import as_config
from cutjit.codegen.family import LayerShape, Shape
from cutjit.codegen.gpus import Gpu
from cutjit.codegen.spelling import quoted
from cutjit.errors import ConfigError
from cutjit.manifests.shapes import summed_up
from cutjit.runtime.kernel import ConfigLike, Kernel
from cutjit.runtime.schedule import experts, winners
from cutjit.runtime.schedule.calls import Call
from cutjit.runtime.schedule.selection import schedule, target_gpu, task_of


def _extent(name: str, value: Any, least: int) -> int:
    try:
        if not isinstance(value, bool) and least <= operator.index(value) < 1 << 63:
            return operator.index(value)
    except TypeError:
        pass
    raise ConfigError(f"{name}={quoted(value)} is not a whole number of at least {least}.")


def _group_rows(m: Sequence[Any], batch: Any, groups: Any) -> list[int]:
    if not m or groups not in (None, len(m)):
        wanted = "each group" if groups is None else f"each of groups={quoted(groups)}"
        raise ConfigError(f"m has {len(m)} numbers, but needs one for {wanted}.")
    if batch != 1:
        raise ConfigError("batch does not go with each group's own M. List every batch as a group.")
    return [_extent("m", rows, 0) for rows in m]


def select(
    config: ConfigLike = None,
    /,
    *,
    m: int | Sequence[int],
    k: int,
    n: int | None = None,
    batch: int = 1,
    groups: int | None = None,
    top_k: int | None = None,
    gpu: Gpu | str | None = None,
    **fields: Any,
) -> Kernel:
    """The kernel that a call of this shape would use. Builds nothing.

    `gpu` names a model, such as "H100-SXM". Left out, it is the commonest of the config's `arch`, or else the
    current GPU. For a grouped product, `m` is a list of each group's rows, or else their sum beside `groups`.
    For `op="moe"`, `m` counts tokens, `k` is their width and `n` an expert's; the result is a `LayerKernels`.

    Raises `ConfigError` if no kernel computes the config at this shape.
    """
    request = as_config(config, **fields)
    if request.operation.is_layer:
        if batch != 1:
            raise ConfigError(
                f"batch={quoted(batch)} is refused: op={request.op} has tokens alone, which m counts."
            )
        sizes = {"n": n, "k": k, "groups": groups, "top_k": top_k}
        layer = LayerShape(
            _extent("m", m, 0), **{name: _extent(name, size, 1) for name, size in sizes.items()}
        )
        return experts.ranking(request, layer, target_gpu(request, gpu), winners.current())[0].kernel
    if top_k is not None:
        raise ConfigError(f"top_k={quoted(top_k)} is refused: only op=moe has one.")
    if not request.operation.has_n and n not in (None, 1):
        raise ConfigError(f"n={quoted(n)} is refused: op={request.op} has only m and k.")
    if groups not in (None, 1) and not request.operation.groupings:
        raise ConfigError(f"groups={quoted(groups)} is refused: only op=grouped_gemm has groups; use batch.")
    group_rows: list[int] = []
    if request.operation.groupings and isinstance(m, list | tuple):
        group_rows = _group_rows(m, batch, groups)
        m, groups = summed_up(group_rows, request.grouping)
    shape = Shape(
        _extent("m", m, 0),
        _extent("n", n, 0) if request.op and request.operation.has_n else 1,
        _extent("k", k, 0),
        _extent("batch", batch, 1),
        _extent("groups", 1 if groups is None else groups, 1),
    )
    model, is_list = target_gpu(request, gpu), request.grouping == "list"
    listed = [Shape(rows, shape.n, shape.k) for rows in dict.fromkeys(group_rows) if rows and is_list]
    return schedule(Call(task_of(request, model), shape, tuple(listed)), model, winners.current()).kernel
