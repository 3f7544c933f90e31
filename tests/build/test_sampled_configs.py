"""What the rules accept can be built: a seeded sample of every family's configs, on every target.

Where there is a GPU, the kernels that suit it are also compared with float64.
"""

import itertools
import random

import pytest

import cutjit
from cutjit.codegen.config import unchecked_replace
from cutjit.codegen.family import all_families
from cutjit.codegen.legality import resolve
from cutjit.runtime import devices, selftest
from cutjit.runtime.prewarm_builds import build_all

pytestmark = pytest.mark.slow

CONFIGS_PER_FAMILY = 8
EPILOGUES = (
    "acc",
    "relu(alpha * acc + bias)",
    "gelu(acc + bias) + c",
    "silu(acc * row_scale) * col_scale + beta * c",
)
# A family may leave these to the launch unless they are given, and then offers no values to choose from.
OPTIONAL = {"raster": (None, "along_m", "along_n"), "swizzle": (None, 1, 2, 4, 8)}


def random_completion(family, config, generator):
    """Follows the rules, taking any legal value for each open field. `None` at a dead end."""
    for name, rule in family.rules.items():
        if name == "epilogue":
            config = config.replace(epilogue=generator.choice(EPILOGUES))
        elif getattr(config, name) is None:
            legal = rule(config)
            if legal and not legal.values:
                return None
            if values := legal.values if legal else OPTIONAL.get(name):
                config = unchecked_replace(config, **{name: generator.choice(values)})
    return config


def sample_of(family):
    generator, chosen = random.Random(family.name), {}
    for arch in itertools.islice(itertools.cycle(family.archs), CONFIGS_PER_FAMILY):
        starts = [start.replace(arch=arch) for start in family.samples(arch)]
        for _ in range(1000):
            config = random_completion(family, generator.choice(starts), generator)
            try:
                resolved = config and resolve(config)
            except cutjit.ConfigError:
                continue
            if resolved and resolved.family is family and resolved not in chosen:
                chosen[resolved] = cutjit.Kernel(resolved)
                break
    return list(chosen.values())


@pytest.fixture(params=all_families(), ids=lambda family: family.name)
def kernels(request):
    sample = sample_of(request.param)
    assert len(sample) == CONFIGS_PER_FAMILY
    return sample


def build(kernels):
    failures = [f"{kernel}: {each.error}" for kernel, each in build_all(kernels).items() if each.error]
    assert not failures, "\n".join(failures)


def test_each_sampled_config_builds(kernels):
    build(kernels)


def test_each_sampled_config_for_this_gpu_matches_float64(kernels):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    suited = [kernel for kernel in kernels if kernel.config.arch == devices.current_gpu().arch]
    if not suited:
        pytest.skip("the family is for another GPU")
    build(suited)
    for kernel in suited:
        selftest.check(kernel.config)
