"""A seeded sample of the configs that a family accepts, spread over its targets."""

import itertools
import random

import cutjit
from cutjit.codegen.config import unchecked_replace
from cutjit.codegen.legality import resolve

CONFIGS_PER_FAMILY = 8
EPILOGUES = (
    "acc",
    "relu(alpha * acc + bias)",
    "gelu(acc + bias) + c",
    "silu(acc * row_scale) * col_scale + beta * c",
)


def random_completion(family, config, generator):
    """Follows the rules, taking any legal value for each open field. `None` at a dead end."""
    for name, rule in family.rules.items():
        if name == "epilogue":
            text = generator.choice(EPILOGUES)
            config = config.replace(
                epilogue=text.replace("acc", "silu(gate) * up") if config.gating else text
            )
        elif getattr(config, name) is None:
            legal = rule(config)
            if legal:
                if not (values := [*legal.values, *[None] * legal.stays_open]):
                    return None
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
