"""`cutjit prewarm`: build what a manifest or a model needs, or check that it is there."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cutjit import settings
from cutjit.cli.output import JsonOption, print_json, print_table, say, warn
from cutjit.errors import ConfigError

if TYPE_CHECKING:
    from cutjit.deploy.prewarm_report import PrewarmReport
    from cutjit.manifests.manifest import Manifest


def _print_report(report: PrewarmReport, as_json: bool) -> None:
    from cutjit.runtime.builds import summary_of

    if as_json:
        kernels = [kernel.to_dict() for kernel in report.kernels]
        bundle = report.bundle and str(report.bundle)
        print_json({"ok": report.ok, "bundle": bundle, "kernels": kernels, "faults": list(report.faults)})
        return
    rows = [
        (
            kernel.status.replace("_", " "),
            "-" if kernel.build_seconds is None else f"{kernel.build_seconds:.0f}",
            kernel.key,
            summary_of(kernel.config),
            kernel.needed_by,
        )
        for kernel in report.kernels
    ]
    if rows:
        print_table(("status", "seconds", "key", "kernel", "needed by"), rows)
    say(str(report))
    if report.bundle:
        say(f"Wrote the bundle {report.bundle}. Serve from it with CUTJIT_BUNDLES.")


def _source(file: Path, max_tokens: int | None, gpus: list[str], keywords: dict[str, Any]) -> Path | Manifest:
    """For a model's folder, the workloads of the model that `from_pretrained` would give."""
    folder = settings.read_path(file)
    if not (folder / "config.json").exists():
        if given := [name for name, value in (keywords | {"max_tokens": max_tokens}).items() if value]:
            raise ConfigError(
                f"--{given[0].replace('_', '-')} is for a model's folder, but there is no {file}/config.json."
            )
        return file
    if max_tokens is None:
        raise ConfigError(
            "Prewarming a model needs --max-tokens: the most tokens that one call of it will get."
        )
    from cutjit.deploy import models
    from cutjit.nn.pretrained.entry import skeleton

    return models.manifest_of(skeleton(folder, **keywords), max_tokens, gpus)


def prewarm(
    file: Annotated[
        Path, typer.Argument(help="A TOML or JSON manifest, a bundle's folder, or a model's folder.")
    ],
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a bundle; with --check, the bundle to check.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Only report what is missing, damaged or out of date.")
    ] = False,
    gpu: Annotated[
        list[str] | None, typer.Option(metavar="MODEL", help="Build for this GPU model; may be repeated.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Builds at once. Default: what cores and memory allow.")
    ] = None,
    upload: Annotated[bool, typer.Option("--upload", help="Copy the kernels to CUTJIT_REMOTE.")] = False,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Build on this Ray cluster.")] = None,
    allow_nvcc_flags: Annotated[
        bool, typer.Option("--allow-nvcc-flags", help="Trust the manifest's nvcc_flags.")
    ] = False,
    allow_source: Annotated[
        bool, typer.Option("--allow-source", help="Trust the folders of source that the manifest names.")
    ] = False,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="For a model: the most tokens that one call of it will get.")
    ] = None,
    format: Annotated[
        str | None, typer.Option(help="For a model: as from_pretrained will be given it.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="Likewise. Default: the model's own.")] = None,
    quantize_a: Annotated[bool, typer.Option("--quantize-a", help="Likewise.")] = False,
    a_format: Annotated[str | None, typer.Option(help="Likewise.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="For a model: run the Python in its folder.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Build every kernel that a manifest or a model needs. Needs no GPU."""
    from cutjit.deploy import prewarm as prewarming

    of_model = {
        "format": format,
        "dtype": dtype,
        "quantize_a": quantize_a,
        "a_format": a_format,
        "trust_remote_code": trust_remote_code,
    }
    source = _source(file, max_tokens, gpu or [], of_model)
    if check:
        if upload or jobs or ray is not None:
            raise ConfigError("--check builds nothing, so it does not go with --jobs, --upload or --ray.")
        report = prewarming.check(source, output, gpu or (), allow_nvcc_flags, allow_source)
    else:
        try:
            # Ray prints its news of lost nodes to stdout, which is the report's.
            with contextlib.redirect_stdout(sys.stderr):
                report = prewarming.carry_out(
                    source,
                    output,
                    jobs,
                    gpus=gpu or (),
                    allow_nvcc_flags=allow_nvcc_flags,
                    allow_source=allow_source,
                    load=False,
                    upload=upload,
                    ray=ray,
                )
        except KeyboardInterrupt:
            warn("Interrupted. The finished builds are kept; the same command resumes.")
            raise
    _print_report(report, as_json)
    if output and not check and not report.bundle:
        warn(f"{output} was not written, since it would lack kernels.")
    if not report.ok:
        raise typer.Exit(1)


def register(app: typer.Typer) -> None:
    app.command()(prewarm)
