"""What holds for every kernel family. A new family is tested here by being in `codegen/families`."""

import os
import re
from pathlib import Path

import pytest
from emulated_gpu import EmulatedGpu

import cutjit
from cutjit.codegen import shortlist
from cutjit.codegen.family import Shape, all_families
from cutjit.codegen.gpus import ARCHS, usual_gpus
from cutjit.codegen.legality import resolve
from cutjit.codegen.render import render
from cutjit.deploy.probes import make_probe
from cutjit.deploy.selftest import awkward_shape, part_built_by, samples_of
from cutjit.runtime import devices

SNAPSHOTS = Path(__file__).parents[1] / "snapshots"
LONGEST_SOURCE_LINES = 100

each_target = pytest.mark.parametrize(
    ("family", "arch"),
    [pytest.param(f, arch, id=f"{f.name}-{arch}") for f in all_families() for arch in f.archs],
)


@each_target
def test_samples_resolve_and_round_trip(family, arch):
    samples = list(samples_of(family, arch))
    assert samples and arch in ARCHS
    for resolved in samples:
        config = resolved.requested
        assert cutjit.KernelConfig.from_json(config.to_json()) == config
        assert resolve(config) == resolved, "a complete config must name one kernel of one family"


@each_target
def test_each_sample_renders_a_short_source_of_its_own(family, arch):
    samples = {part_built_by(family, each) for each in samples_of(family, arch)}
    rendered = [render(resolved) for resolved in samples]
    assert len({each.text for each in rendered}) == len(samples), "a field is ignored"
    for each in rendered:
        assert len(each.text.splitlines()) <= LONGEST_SOURCE_LINES
        assert "common/abi.h" in each.headers
        assert not any("#include <torch" in text for text in (each.text, *each.headers.values()))


@each_target
def test_the_self_test_has_a_shape_for_each_sample(family, arch):
    for resolved in samples_of(family, arch):
        assert shortlist.refusal(resolved, awkward_shape(resolved)) is None, resolved.requested


@each_target
def test_no_model_beats_the_memory_or_ignores_the_size(family, arch):
    gpu, side = usual_gpus(arch)[0], 16384
    for config in (part_built_by(family, each).config for each in samples_of(family, arch)):
        is_wide = config.op in ("gemm", "grouped_gemm")
        shapes = [Shape(16, rows, side) if is_wide else Shape(rows, 1, side) for rows in (side, 4 * side)]
        if config.operation.is_step and config.operation.has_n:
            shapes = [Shape(rows, side, 16) for rows in (side, 4 * side)]
        small_us, large_us = map(family.estimator(config, gpu), shapes)
        # Every element has four bits or more. Converting only the scales reads one byte for each block.
        element_bytes = 1 / 32 if config.op == "quantize" else 1 / 2
        floor_us = side * side * element_bytes / (gpu.memory_gb_per_s * 1e3)
        assert floor_us < small_us < 1000 * floor_us and 1.5 < large_us / small_us < 5, config


@each_target
def test_each_samples_source_says_what_its_config_does(family, arch):
    for resolved in samples_of(family, arch):
        config, source = resolved.config, render(resolved).text
        heading = source.splitlines()[0]
        assert all(word in heading for word in (config.a, config.b or "", config.out_dtype, arch)), heading
        if shape := re.search(r"TileShape = Shape<Int<(\d+)>, Int<(\d+)>, Int<(\d+)>>", source):
            m, n, k = map(int, shape.groups())  # Of the result, which has a column for two gated rows.
            assert (m, n * (2 if config.gating else 1), k) == config.tile
        elif config.tile:
            stated = {"MNK".index(axis): int(n) for axis, n in re.findall(r"kTile([MNK]) = (\d+)", source)}
            assert len(stated) >= 2 and all(config.tile[axis] == n for axis, n in stated.items())


@pytest.mark.parametrize("family", all_families(), ids=lambda family: family.name)
def test_the_self_test_passes_a_right_kernel_for_each_sample_and_fails_an_idle_one(family, monkeypatch):
    EmulatedGpu().install(monkeypatch)
    monkeypatch.setattr(devices, "check_runs_on", lambda arch, index: None)
    for resolved in samples_of(family, family.archs[0]):
        if resolved.requested.operation.is_step:
            continue
        shape = Shape(
            16,
            128 if resolved.config.b == "fp8_128x128" else 16,
            128,
            groups=2 if resolved.config.grouping else 1,
        )
        probe = make_probe(resolved.requested, shape, device="cpu")
        assert probe.fault_of(lambda *operands, **keywords: None), resolved.requested
        if resolved.config.operation.multiplies:  # A kernel that quantises takes no CPU tensor.
            assert probe.fault_of(cutjit.Kernel(resolved)) is None, resolved.requested


@pytest.mark.parametrize("family", all_families(), ids=lambda family: family.name)
def test_the_first_samples_source_is_as_recorded(family):
    source, snapshot = (
        render(part_built_by(family, next(samples_of(family, family.archs[0])))).text,
        SNAPSHOTS / f"{family.name}.cu",
    )
    if os.environ.get("REFRESH_SNAPSHOTS"):
        snapshot.write_text(source)
    assert source == snapshot.read_text(), "if the change is meant, run `make snapshots` and review the diff"


@pytest.mark.parametrize("sweep", [None, 5, "colour", ["tile", "op"]])
def test_only_the_fields_of_how_to_compute_can_be_swept(sweep):
    with pytest.raises(cutjit.ConfigError, match="cannot be swept; choose among schedule"):
        cutjit.configs(op="gemm", a="nvfp4", b="nvfp4", arch="sm_90a", sweep=sweep)
