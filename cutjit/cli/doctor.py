"""`cutjit doctor`: what is in order on this machine, what is not, and the remedy."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from cutjit import cache, settings
from cutjit.cache import remote
from cutjit.cache.build import miss
from cutjit.cache.storage import store
from cutjit.cache.tools import cutlass, toolchain
from cutjit.cli.cache import mebibytes
from cutjit.cli.output import JsonOption, counted, print_json, print_table, warn
from cutjit.codegen.gpus import ARCHS
from cutjit.errors import ConfigError, CutjitError, ToolchainError

Status = Literal["ok", "note", "fault"]
Finding = tuple[Status, str]

_REPORT = Path("cutjit-selftest.md")


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str


def _nvcc() -> Finding:
    toolkit = toolchain.find_toolkit()
    found = f"{toolkit.version}, {toolkit.nvcc}, with headers in {toolkit.include}"
    too_new = [arch for arch in ARCHS if toolkit.release < toolchain.FIRST_NVCC.get(arch, ())]
    if too_new:
        return "note", f"{found}. It is too old for {', '.join(too_new)}. {toolchain.GET_NVCC}."
    return "ok", found


def _host_compiler() -> Finding:
    path, version = toolchain.find_host_compiler()
    return "ok", f"{version}, {path}"


def _tool(find: Callable[[], Finding]) -> Finding:
    """A machine that is not meant to compile needs no tools."""
    try:
        return find()
    except ToolchainError as error:
        if not settings.no_compile():
            raise
        return "note", f"not needed, as CUTJIT_NO_COMPILE is set: {error}"


def _gpu() -> Finding:
    from cutjit.runtime import devices

    try:
        gpu = devices.current_gpu()
    except ImportError as error:
        return "fault", f"torch does not import ({error}). Reinstall it."
    except ConfigError:
        return "note", "torch finds none. Kernels can be built and inspected here, with --arch, but not run."
    return "ok", f"{gpu.name}, {gpu.arch}, {gpu.sm_count} SMs"


def _cache() -> Finding:
    settings.check()
    local = store.local()
    local.check_trust()
    entries = local.entries()
    size, limit = sum(entry.size_bytes for entry in entries), settings.cache_limit_bytes()
    found = f"{local.root}, {counted(len(entries), 'kernel')}, {mebibytes(size)} of {mebibytes(limit)}"
    nearest = next(path for path in (local.entries_dir, *local.entries_dir.parents) if os.path.lexists(path))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return "ok", found
    return "note", f"{found}. It is read-only, so new builds will not be kept: set CUTJIT_CACHE_DIR."


def _bundle(path: Path) -> Finding:
    from cutjit.runtime import devices

    bundle = cache.Bundle.open(path)
    if faults := bundle.faults():
        return (
            "fault",
            f"{path}: {faults[0]} ({counted(len(faults), 'fault')} in all). Copy or prewarm it again.",
        )
    entries = bundle.entries()
    # Whether a library loads depends on what built it, so one of each kind tells for all.
    kinds = {dataclasses.replace(entry.built, compile_seconds=0): entry for entry in entries}
    for entry in kinds.values():
        bundle.check_trust(entry)
        cache.load(entry)
    archs = sorted({entry.arch for entry in entries})
    found = f"{path}, {counted(len(entries), 'kernel')} for {', '.join(archs) or 'no target'}"
    with contextlib.suppress(ImportError, ConfigError):
        if (gpu := devices.current_gpu()).arch not in archs:
            return "note", f"{found}. None is for this {gpu.name}, which needs {gpu.arch}."
    return "ok", found


def _remote() -> Finding:
    url = remote.check_remote()
    if remote.has_entries():
        return "ok", url
    return "note", f"{url} holds no kernels. Check its name, or fill it with `cutjit prewarm --upload`."


def _check(name: str, examine: Callable[[], Finding]) -> Check:
    try:
        return Check(name, *examine())
    except (CutjitError, OSError) as error:
        return Check(name, "fault", str(error))


def _checks() -> Iterator[Check]:
    tools: dict[str, Callable[[], Finding]] = {
        "nvcc": _nvcc,
        "host compiler": _host_compiler,
        "ninja": lambda: ("ok", str(toolchain.find_ninja())),
        "torch": lambda: ("ok", toolchain.find_torch()),
    }
    for name, find in tools.items():
        yield _check(name, functools.partial(_tool, find))
    yield _check(
        "CUTLASS", lambda: ("ok", f"{cutlass.version()}, {cutlass.root()}, digest {cutlass.digest()[:12]}")
    )
    yield _check("jobs", lambda: ("ok", f"{cache.job_limit()} at once, by cores and memory"))
    yield _check("GPU", _gpu)
    yield _check("cache", _cache)
    for path in settings.bundles():
        yield _check("bundle", functools.partial(_bundle, path))
    if settings.remote():
        yield _check("remote", _remote)


def _selftest(checks: list[Check], report: Path) -> Iterator[Check]:
    if next(check.status for check in checks if check.name == "GPU") != "ok":
        yield Check("selftest", "fault", "It needs a GPU. Run it where `nvidia-smi` shows one.")
        return
    from cutjit.deploy import cells, selftest

    warn("Building and running the self-test's kernels. With an empty cache, that takes minutes.")
    verdicts = selftest.check_families()
    for verdict in verdicts:
        name, config = f"selftest {verdict.family}", miss.describe(verdict.config.to_dict())
        if verdict.failure:
            yield Check(name, "fault", f"failed: {config}: {verdict.failure}")
        else:
            yield Check(name, "ok", f"passed: {config}")
    measured = list(cells.check_cells())
    for cell in measured:
        if cell.failure:
            yield Check("selftest product", "fault", f"failed: {cell.name}, by {cell.route}: {cell.failure}")
        else:
            times = f"{cell.time_us:.1f} us, against {cell.torch_us:.1f} for torch in 16 bits"
            yield Check("selftest product", "ok", f"passed: {cell.name}, by {cell.route}: {times}")
    nvcc = _check("nvcc", lambda: ("ok", toolchain.find_toolkit().version))
    text = selftest.report(verdicts, measured, nvcc.detail if nvcc.status == "ok" else "none")
    try:
        report.write_text(text, encoding="utf-8")
        yield Check("selftest report", "ok", f"{report}, which can be attached to an issue")
    except OSError as error:
        yield Check("selftest report", "note", f"not written: {error}. Name another file with --report.")


def doctor(
    selftest: Annotated[
        bool,
        typer.Option(
            "--selftest", help="Also check every family and pair of formats on this GPU, and time them."
        ),
    ] = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"Where the self-test reports. Default: {_REPORT}.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check the toolchain, the headers, the GPU and the cache. Exits with 1 if there is a fault."""
    if report and not selftest:
        raise ConfigError("--report names the self-test's file, so it needs --selftest.")
    checks = list(_checks())
    if selftest:
        checks += list(_selftest(checks, report or _REPORT))
    is_sound = all(check.status != "fault" for check in checks)
    if as_json:
        print_json({"ok": is_sound, "checks": [dataclasses.asdict(check) for check in checks]})
    else:
        print_table(("check", "status", "detail"), map(dataclasses.astuple, checks))
    if not is_sound:
        raise typer.Exit(1)


def register(app: typer.Typer) -> None:
    app.command()(doctor)
