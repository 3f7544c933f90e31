"""What a Hopper fp8 kernel costs. It has `hopper_fp4`'s model, with its own K tile and constants."""

from __future__ import annotations

import math

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.costs import overlapped
from cutjit.codegen.families.hopper_fp4 import cost, plan
from cutjit.codegen.families.hopper_fp8.plan import Plan, mma_widths

# What a lane issues for a K tile; counted in the SASS.
_WEIGHT_INSTRUCTIONS = {"mxfp4": 95, "nvfp4": 105}
_FP8_WEIGHT_INSTRUCTIONS = 12
_LOOP_INSTRUCTIONS = 40
_PART_INSTRUCTIONS = 12
_LOADER_INSTRUCTIONS = 40
# From a part's last wgmma to its sums. A guess.
_LATENCY_CYCLES = 60

# Fitted as `hopper_fp4`'s are. This model has no use for the constants that are left out.
COSTS = cost.Costs(
    issue_cycles=1.68,
    issue_share_of_mma=0.326,
    alone_cycles=1.76,
    mma_slowdown=1.65,
    power_slowdown=0.853,
    power_cycles_per_kb=19.9,
    shared_stage_discount=0.753,
    memory_efficiency=0.88,
    group_slowdown=0.93,
    start_us=2.3,
    group_us=2.43,
    prepass_us=1.42,
    prepass_us_per_mb=0.406,
    next_wave_us=2.04,
    write_us_per_kb=0.0159,
    float32_us_per_kb=0.0288,
    reduce_us_per_kb=0.0441,
    handover_us=1.12,
    handover_us_per_kb=0.0205,
    helper_us_per_kb=0.00952,
    stream_k_slowdown=1.07,
    stream_k_slowdown_per_mb=0.00525,
)


class Model(cost.Model):
    token_bytes = 1

    @staticmethod
    def planned(config: KernelConfig) -> tuple[plan.Plan, list[int]]:
        return Plan.of(config), mma_widths(config)

    def k_tile_cycles(self, plan: plan.Plan, width: float, blocks_on_sm: int) -> float:
        config, costs, consumers = self.config, self.costs, plan.consumer_warpgroups
        has_one_scale = config.b == "fp8_128x128" and config.gating not in ("pair", "halves")
        by_tokens = (config.rounded_format or config.a) != "fp8_rowwise"
        promoting = width / 2 * (1 + by_tokens * (0.625 if has_one_scale else 1.125))
        weights = _WEIGHT_INSTRUCTIONS.get(str(config.b), _FP8_WEIGHT_INSTRUCTIONS)
        parts = math.ceil(width / (96 if consumers == 3 else 128))
        consumer = weights + promoting + parts * _PART_INSTRUCTIONS + _LOOP_INSTRUCTIONS
        mma = width * plan.tile_n / 32
        issued = (consumers * consumer + _LOADER_INSTRUCTIONS) * costs.issue_cycles
        return overlapped(
            blocks_on_sm * mma * costs.mma_slowdown,
            blocks_on_sm * (issued + mma * costs.issue_share_of_mma),
            consumer * costs.alone_cycles + mma / consumers + parts * _LATENCY_CYCLES,
            sharpness=cost.SHARPNESS,
        )
