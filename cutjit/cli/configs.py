"""`cutjit configs`: the legal configs or, for a shape, selection's ranking and its reasons."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from cutjit.cli.cache import mebibytes
from cutjit.cli.config_options import with_config_options
from cutjit.cli.output import JsonOption, print_json, print_table, say
from cutjit.cli.shape_options import BatchOption, GroupsOption, TopKOption, read_extents
from cutjit.codegen.config import FIELDS, HOW_FIELDS, KernelConfig
from cutjit.codegen.family import LayerShape, Shape
from cutjit.codegen.gpus import Gpu
from cutjit.codegen.legality import SWEPT_FIELDS, completions
from cutjit.codegen.spelling import shown
from cutjit.errors import ConfigError
from cutjit.manifests.shapes import ShapeSet
from cutjit.runtime.builds import summary_of
from cutjit.runtime.kernel import with_arch
from cutjit.runtime.schedule import experts, selection, winners
from cutjit.runtime.schedule.options import Schedule
from cutjit.runtime.schedule.steps import Launch, Step


def _print_configs(rows: Sequence[tuple[KernelConfig, Mapping[str, object]]]) -> None:
    """A table of configs and notes on them. What all of them compute alike is said once, above it."""
    values = {name: {getattr(config, name) for config, _ in rows} for name in FIELDS}
    used = [name for name in FIELDS if values[name] != {None}]
    columns = [name for name in used if name in HOW_FIELDS or len(values[name]) > 1]
    say(" ".join(f"{name}={shown(*values[name])}" for name in used if name not in columns))

    def cell(value: object) -> str:
        return "-" if value is None else shown(value)

    print_table(
        [*columns, *rows[0][1]],
        [[*(cell(getattr(config, name)) for name in columns), *notes.values()] for config, notes in rows],
    )


def _list_legal(config: KernelConfig, sweep: str | None, as_json: bool) -> None:
    swept = re.findall(r"[^\s,]+", sweep.lower().replace("-", "_")) if sweep is not None else SWEPT_FIELDS
    legal = list(completions(with_arch(config), swept))
    if as_json:
        print_json([resolved.requested.to_dict() for resolved in legal])
    else:
        _print_configs([(resolved.requested, {"family": resolved.family.name}) for resolved in legal])


def _reasons(candidate: Schedule, chosen: Schedule, fastest_us: float) -> str:
    behind = candidate.estimate_us / fastest_us - 1
    if candidate.resolved == chosen.resolved:
        verdict = "chosen: measured by tuning" if behind else "chosen: the lowest estimate"
    else:
        verdict = f"{behind:.0%} above the lowest estimate"
    return f"{verdict}; {candidate}" if len(candidate.steps) > 1 else verdict


def _step_report(step: Step) -> dict[str, Any]:
    config = step.kernel.library.config.to_dict() if isinstance(step, Launch) else None
    return {"does": str(step), "reads": step.source, "writes": step.target, "config": config}


def _print_steps(steps: Sequence[Step]) -> None:
    runners = (
        summary_of(step.kernel.library.config) if isinstance(step, Launch) else "torch" for step in steps
    )
    rows = [
        (number + 1, step, step.target, by)
        for number, (step, by) in enumerate(zip(steps, runners, strict=True))
    ]
    print_table(("step", "does", "writes", "by"), rows)


def _show_ranking(config: KernelConfig, shape: Shape, gpu: Gpu, as_json: bool) -> None:
    chosen = selection.choose(config, shape, gpu)
    ranking = selection.rank(config, shape, gpu)
    ordered = [chosen, *(candidate for candidate in ranking if candidate.resolved != chosen.resolved)]
    fastest_us = min(candidate.estimate_us for candidate in ordered)
    rows: list[tuple[KernelConfig, dict[str, Any]]] = [
        (
            candidate.resolved.requested,
            {
                "family": candidate.resolved.family.name,
                "estimate_us": round(candidate.estimate_us, 2),
                "reason": _reasons(candidate, chosen, fastest_us),
            },
        )
        for candidate in ordered
    ]
    refused = selection.refusals(config, shape, gpu)
    decoded_bytes = chosen.resolved.decoding.size_bytes(shape) if chosen.resolved.decoding else 0
    if as_json:
        print_json(
            {
                "gpu": gpu.name,
                "decoded_bytes": decoded_bytes,
                "steps": [_step_report(step) for step in chosen.steps],
                "ranking": [{"config": each.to_dict(), **notes} for each, notes in rows],
                "refused": [{"config": each.to_dict(), "reason": why} for each, why in refused],
            }
        )
        return
    say(f"M={shape.m} N={shape.n} K={shape.k} batch={shape.batch} groups={shape.groups} on {gpu.name}")
    _print_configs(rows)
    say("\nThe steps of a call:")
    _print_steps(chosen.steps)
    if decoded_bytes:
        say(f"The decoded operands take up to {mebibytes(decoded_bytes)} during the call.")
    if refused:
        say("\nCannot compute this shape:")
        _print_configs([(each, {"reason": why}) for each, why in refused])


def _show_layer(config: KernelConfig, shape: LayerShape, gpu: Gpu, as_json: bool) -> None:
    ranking = experts.ranking(config, shape, gpu, winners.current())
    ways: list[dict[str, Any]] = [
        {"grouping": each.kernel.config.grouping, "estimate_us": round(each.estimate_us, 2)}
        for each in ranking
    ]
    if as_json:
        print_json(
            {"gpu": gpu.name, "steps": [_step_report(step) for step in ranking[0].steps], "ranking": ways}
        )
        return
    say(f"T={shape.m} I={shape.n} H={shape.k} experts={shape.groups} top_k={shape.top_k} on {gpu.name}")
    print_table(list(ways[0]), [list(way.values()) for way in ways])
    say("\nThe steps of a call:")
    _print_steps(ranking[0].steps)


@with_config_options
def configs(
    config: KernelConfig,
    shape: Annotated[
        str | None, typer.Option(metavar="MxNxK", help="Rank for this shape; MxK for gemv and quantize.")
    ] = None,
    batch: BatchOption = None,
    groups: GroupsOption = None,
    top_k: TopKOption = None,
    gpu: Annotated[str | None, typer.Option(metavar="MODEL", help="The GPU, such as H100-SXM.")] = None,
    sweep: Annotated[
        str | None, typer.Option(metavar="FIELDS", help=f"What to vary. Default: {','.join(SWEPT_FIELDS)}.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the legal configs, the default first; with --shape, rank them as a call would."""
    if shape is None:
        if (batch, groups, top_k) != (None, None, None):
            raise ConfigError("--batch, --groups and --top-k describe a shape, so they need --shape.")
        arch = selection.target_gpu(config, gpu).arch if gpu else config.arch
        _list_legal(config.replace(arch=arch), sweep, as_json)
    elif sweep is not None:
        raise ConfigError("--sweep does not go with --shape, which ranks the configs that selection weighs.")
    else:
        shapes = ShapeSet.read(config, read_extents(config.op, shape, batch, groups, top_k))
        extents = next(shapes.with_rows(shapes.m[0]))
        if isinstance(extents, LayerShape):
            _show_layer(config, extents, selection.target_gpu(config, gpu), as_json)
        else:
            _show_ranking(config, extents, selection.target_gpu(config, gpu), as_json)


def register(app: typer.Typer) -> None:
    app.command()(configs)
