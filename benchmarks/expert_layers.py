"""The contenders for a whole expert layer: cutjit, Humming in each mode, and torch on decoded weights."""

import itertools
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import cutjit
from benchmarks import expert_glue as glue
from benchmarks.contender import Contender, WrongResultError
from benchmarks.peers import humming_layer
from benchmarks.suites import LayerCase
from cutjit.codegen.spelling import shown
from cutjit.deploy import timing
from cutjit.deploy.layer_probe import LayerProbe
from cutjit.deploy.probe_operands import relaid, stored_bytes

Layer = Callable[..., torch.Tensor]
"""Takes a copy of its weights' tensors, and then the ids and the routing weights."""

_LEAST_ROUTINGS = 4
# Of a token's norm, from the result with 16-bit activations.
_PEER_TOLERANCE, _EIGHT_BIT_PEER_TOLERANCE = 2.0**-5, 2.0**-3


def _contender(
    case: LayerCase,
    probe: LayerProbe,
    layer: Layer,
    weights: Sequence[torch.Tensor],
    how: str = "",
    *,
    is_peer: bool = True,
) -> Contender:
    """Each call has a routing of its own, and a copy of the weights that has left the L2 since its last."""
    read_bytes = sum(each.nbytes for each in weights) * probe.weight_bytes // stored_bytes(probe.weights)
    copies = [
        weights,
        *([each.clone() for each in weights] for _ in range(1, timing.cold_copies(read_bytes))),
    ]
    turns = copies * -(-_LEAST_ROUTINGS // len(copies))

    def check() -> float:
        result = layer(weights, *probe.routing)
        errors = probe.errors(result)
        if is_peer and not errors.max() <= (_EIGHT_BIT_PEER_TOLERANCE if case.a_format else _PEER_TOLERANCE):
            raise WrongResultError(f"a token's result is off by {errors.max():.2g} of its norm")
        if fault := not is_peer and probe.fault(result):
            raise WrongResultError(fault)
        return float(errors.mean())

    return Contender(
        [partial(layer, own, *probe.routing_number(i)) for i, own in enumerate(turns)], check, lambda: how
    )


def ours(case: LayerCase, probe: LayerProbe, config: dict[str, Any] | None = None) -> Contender:
    def layer(tensors: Sequence[torch.Tensor], ids: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        gate_up, down = (
            each.with_tensors(tensors[2 * i], tensors[2 * i + 1], 1.0) for i, each in enumerate(probe.weights)
        )
        return cutjit.moe(
            probe.x, gate_up, down, ids, factors, a_format=case.a_format, config=(config, config)
        )

    kernels: Any = cutjit.select(**case.workload() | (config or {}))
    names = ("grouping", "schedule", "tile", "tile_scheduler")
    how = "; ".join(
        " ".join(shown(v) for name in names if (v := getattr(each.config, name))) for each in kernels
    )
    return _contender(
        case,
        probe,
        layer,
        [part for each in probe.weights for part in (each.data, each.scales)],
        how,
        is_peer=False,
    )


def grouped_mm(case: LayerCase, probe: LayerProbe) -> Contender:
    def layer(weights: Sequence[torch.Tensor], ids: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        order = glue.sort(ids, case.experts)
        sums = torch._grouped_mm(glue.gather(probe.x, order.order), weights[0].mT, offs=order.starts[1:])
        return glue.combine(
            torch._grouped_mm(glue.activate(sums), weights[1].mT, offs=order.starts[1:]), factors, order.rows
        )

    decoded = [
        torch.stack([each[expert].dequantize(torch.bfloat16) for expert in range(case.experts)])
        for each in probe.weights
    ]
    return _contender(case, probe, layer, decoded)


def humming(
    case: LayerCase, probe: LayerProbe, is_indexed: bool, use_pdl: bool, n_multiple: int
) -> Contender:
    from humming.forward import humming_forward, may_process_input
    from humming.tune import get_heuristics_config

    gemm_type = "indexed" if is_indexed else "grouped_contiguous"
    layers = [
        humming_layer(relaid(each), n_multiple=n_multiple, a_format=case.a_format) for each in probe.weights
    ]
    slots = case.tokens * case.top_k
    tunings = [
        get_heuristics_config(each.humming_config, shape_m=slots, gemm_type=gemm_type) for each in layers
    ]
    tiles = [tuning["block_shape"][0] if is_indexed else 1 for tuning in tunings]

    def product(
        i: int, tensors: Sequence[torch.Tensor], order: glue.Sorted, a: torch.Tensor, scales: Any = None
    ) -> Any:
        routing: dict[str, Any] = {"expert_layout": order.starts}
        if is_indexed:
            routing = {
                "sorted_ids": order.order,
                "expert_ids": order.tile_experts,
                "num_tokens_padded": order.starts[-1],
                "top_k": slots // len(a),
            }
        return humming_forward(
            layers[i].humming_config,
            a,
            *tensors[2 * i : 2 * i + 2],
            input_scale=scales,
            weight_scale_2=getattr(layers[i], "weight_scale_2", None),
            outputs=probe.x.new_empty(slots, probe.weights[i].shape[1]),
            locks=layers[i].locks,
            compute_config=json.dumps({"gemm_type": gemm_type}),
            tuning_config=json.dumps(tunings[i] | {"use_pdl": use_pdl}),
            use_pdl=use_pdl,
            **routing,
        )

    def activated(sums: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """In eight bits, Humming's own kernel both activates and quantises."""
        if not case.a_format:
            return (glue.activate(sums),)
        swiglu = {"activation_type": "binary_split", "activation_impl": "a / (1.0f + __expf(-a)) * b"}
        codes, _, scales = may_process_input(layers[1].humming_config, sums, use_pdl=use_pdl, **swiglu)
        return codes, scales

    def layer(tensors: Sequence[torch.Tensor], ids: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        orders = {tile: glue.sort(ids, case.experts, tile) for tile in set(tiles)}
        first, second = (orders[tile] for tile in tiles)
        sums = product(0, tensors, first, probe.x if is_indexed else glue.gather(probe.x, first.order))
        return glue.combine(
            product(1, tensors, second, *activated(sums)), factors, None if is_indexed else second.rows
        )

    tensors = [part.data for each in layers for part in (each.weight, each.weight_scale)]
    return _contender(case, probe, layer, tensors, " ".join(str(each["block_shape"]) for each in tunings))


def peers_of(case: LayerCase) -> dict[str, Callable[..., Contender]]:
    """Each takes the case and its probe."""
    is_round = all(-n % 256 < 128 for n in (case.hidden, 2 * case.width))
    peers: dict[str, Callable[..., Contender]] = {"grouped_mm": grouped_mm}
    for is_indexed, use_pdl, multiple in itertools.product(
        (True, False), (False, True), (256, 128)[: 2 - is_round]
    ):
        name = f"Humming {'indexed' if is_indexed else 'sorted'}{'+PDL' * use_pdl} {multiple}"
        peers[name] = partial(humming, is_indexed=is_indexed, use_pdl=use_pdl, n_multiple=multiple)
    return peers
