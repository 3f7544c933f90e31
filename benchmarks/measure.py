"""Builds, checks and times one case's contenders."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

import cutjit
from benchmarks import floor, ours, peers
from benchmarks.contender import Contender
from benchmarks.results import Lineup, Result, Run
from benchmarks.suites import AnyCase, Case, LayerCase
from cutjit.deploy import timing
from cutjit.deploy.layer_probe import LayerProbe
from cutjit.deploy.probes import Probe, make_probe
from cutjit.deploy.tuning.plan import plan
from cutjit.manifests.manifest import read_manifest
from cutjit.runtime import devices
from cutjit.runtime.builds import build_all


def machine() -> dict[str, str]:
    return {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cutjit": cutjit.__version__}


Makers = dict[str, Callable[..., Contender]]
"""Each takes a case and its probe."""


def _for_layer(case: LayerCase, lineup: Lineup) -> tuple[LayerProbe, Makers, Makers]:
    from benchmarks import expert_layers  # It needs Triton.

    own: Makers = {"cutjit": expert_layers.ours}
    for number, config in enumerate(lineup.configs, start=1):
        own[f"config {number}"] = partial(expert_layers.ours, config=config)
    return LayerProbe(case.config, case.shape), own, expert_layers.peers_of(case)


def _for_product(case: Case, lineup: Lineup) -> tuple[Probe, Makers, Makers]:
    probe = make_probe(case.config, case.shape, group_rows=case.group_rows, has_global_scales=False)
    own: Makers = {"cutjit": ours.operation}
    if case.group_rows:
        own["cutjit list"] = ours.group_list
    if case.gating or any(operand.result for operand in case.config.operands):
        own["cutjit plain"] = ours.plain
    if case.a_format:
        own["cutjit nvfp4"] = ours.nvfp4
    for number, config in enumerate(lineup.configs, start=1):
        own[f"config {number}"] = partial(ours.operation, config=config)
    if lineup.tune and case.op != "quantize":
        own["cutjit tuned"] = ours.tuned
    return probe, own, peers.peers_of(case)


def _entrants(case: AnyCase, lineup: Lineup) -> Iterator[tuple[Run, Callable[[], Contender]]]:
    probe, own, others = (
        _for_layer(case, lineup) if isinstance(case, LayerCase) else _for_product(case, lineup)
    )
    for role, makers in (("ours", own), ("peer", others), ("floor", floor.readers())):
        for name, make in makers.items():
            if not name.lower().startswith(lineup.skipped):
                yield Run(name, role), partial(make, case, probe)


def default_call(case: AnyCase) -> Contender:
    """cutjit, with no config."""
    return next(_entrants(case, Lineup()))[1]()


@contextlib.contextmanager
def _noting_failure(run: Run) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Anything at all: a peer's fault must not cost the other results.
        run.failure = f"{type(error).__name__}: {error}".strip()


def measure(case: AnyCase, lineup: Lineup) -> Result:
    """Raises only if the case as a whole fails, as when a kernel has broken the CUDA context."""
    runs, graphs = {}, {}
    for run, make in _entrants(case, lineup):
        runs[run.name] = run
        with _noting_failure(run):
            contender = make()
            run.error, run.how = contender.check(), contender.describe()
            graphs[run.name] = timing.capture(contender.calls)
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise RuntimeError(f"{run.name} broke the CUDA context: {error}") from None
    for name, time_us in timing.median_us(graphs).items():
        runs[name].time_us = time_us
    return Result(case, list(runs.values()), floor.arithmetic_us(case))


def build(cases: Sequence[AnyCase], lineup: Lineup, jobs: int) -> list[tuple[AnyCase, Run]]:
    """Makes each contender's first call, `jobs` at a time, to fill the caches. Returns the failures."""

    def call_once(run: Run, call: timing.Call) -> None:
        with _noting_failure(run):
            torch.cuda.synchronize()  # Gives a new thread its CUDA context.
            call()

    if lineup.tune:
        workloads = read_manifest([case.workload() for case in cases])
        contests = plan(workloads, devices.current_gpu())
        build_all([kernel for contest in contests for kernel in contest.builds], jobs)
    runs = []
    with ThreadPoolExecutor(jobs) as pool:
        for case in cases:
            for run, make in _entrants(case, dataclasses.replace(lineup, tune=False)):
                runs.append((case, run))
                if run.role != "floor" or case is cases[0]:
                    with _noting_failure(run):
                        pool.submit(call_once, run, make().calls[0])
    return [(case, run) for case, run in runs if run.failure]
