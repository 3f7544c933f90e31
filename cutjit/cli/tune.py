"""`cutjit tune`: check and time kernels on this GPU, for a manifest or a shape, and keep the winners."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from cutjit.cli import tuning_report
from cutjit.cli.config_options import with_swept_options
from cutjit.cli.output import JsonOption, print_json, say
from cutjit.cli.shape_options import BatchOption, GroupsOption, TopKOption, read_extents
from cutjit.codegen.config import HOW_FIELDS, KernelConfig
from cutjit.deploy.tuning.candidates import combinations, read_candidates
from cutjit.errors import ConfigError
from cutjit.manifests.manifest import Manifest, read_document, read_manifest
from cutjit.runtime.kernel import Kernel


def _workloads(
    config: KernelConfig,
    edited: Sequence[Kernel],
    shapes: Sequence[str],
    *counts: int | None,
) -> Manifest:
    if edited:
        # A folder says what it computes, and in which layouts.
        what = edited[0].config.replace(**dict.fromkeys((*HOW_FIELDS, "nvcc_flags")))
        config = what.replace(**config.to_dict())
    entries = [config.to_dict() | read_extents(config.op, shape, *counts) for shape in shapes]
    return read_document({"workload": entries}, "The options", allow_nvcc_flags=True)


def _candidates(
    count: int | None, edited: Sequence[Kernel], swept: Mapping[str, list[str]], config: KernelConfig
) -> int | list[Any] | None:
    if not (edited or swept):
        return count
    if count:
        raise ConfigError(
            f"--candidates leaves the choice to the cost model, and --{next(iter(swept), 'source')} names "
            "the candidates. Give only one.".replace("_", "-")
        )
    # With the operation and the formats, CUTLASS's class names can be read and checked.
    known = {name: getattr(config, name) for name in ("op", "b", "arch")}
    configs = [known | each for each in combinations(swept)] if swept else []
    read_candidates(configs)  # Refuses a misspelt value before torch is imported.
    return [*configs, *edited]


@with_swept_options
def tune(
    config: KernelConfig,
    swept: dict[str, list[str]],
    file: Annotated[Path | None, typer.Argument(help="A manifest with [[workload]] entries.")] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="MxNxK", help="In place of a manifest; MxK for gemv. May be repeated."),
    ] = None,
    batch: BatchOption = None,
    groups: GroupsOption = None,
    top_k: TopKOption = None,
    source: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FOLDER", help="An edited kernel to try, from `inspect --output`. May be repeated."
        ),
    ] = None,
    candidates: Annotated[
        int | None, typer.Option(min=1, help="How many of the cost model's favourites to try for each shape.")
    ] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="How many to build at once.")] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="When a candidate counts as hung. Default: 30.")
    ] = None,
    keep: Annotated[bool, typer.Option(help="Whether later calls use the winners.")] = True,
    allow_nvcc_flags: Annotated[
        bool, typer.Option("--allow-nvcc-flags", help="Trust the manifest's nvcc_flags.")
    ] = False,
    allow_source: Annotated[
        bool, typer.Option("--allow-source", help="Accept a manifest that names folders of source.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check and time kernels on this GPU, for a manifest or a shape, and keep the winners."""
    if file and (shape or config.to_dict() or (batch, groups, top_k) != (None, None, None)):
        raise ConfigError("A manifest says what to compute. Give either it, or --op, --shape and the like.")
    if not (file or shape):
        raise ConfigError("Name a manifest, or give --shape with --op, --a and --b.")
    edited = [Kernel.from_folder(folder) for folder in source or ()]
    if file:
        manifest = read_manifest(file, allow_nvcc_flags=allow_nvcc_flags, allow_source=allow_source)
    else:
        manifest = _workloads(config, edited, shape or (), batch, groups, top_k)
    wanted = _candidates(candidates, edited, swept, config)

    from cutjit.deploy.tuning import tuner
    from cutjit.runtime import devices
    from cutjit.runtime.schedule import winners

    timeout_s = tuner.DEFAULT_TIMEOUT_S if timeout is None else timeout
    results = tuner.tune(manifest, wanted, jobs=jobs, keep=keep, timeout_s=timeout_s)
    tuning_report.warn_of_failures(results)
    if as_json:
        print_json([tuning_report.as_json(result) for result in results])
    else:
        if shape or swept or edited:
            for result in results:
                tuning_report.print_trials(result)
        tuning_report.print_summary(results)
        if keep and any(result.winner for result in results):
            say(f"The winners are in {winners.path_of(devices.current_gpu())}.")
    if any(trial.status not in ("ok", "refused") for result in results for trial in result.trials):
        raise typer.Exit(1)


def register(app: typer.Typer) -> None:
    app.command()(tune)
