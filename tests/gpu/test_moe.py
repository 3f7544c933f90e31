"""`cutjit.moe` against float64, by both of its ways and in every family that follows indices."""

import expert_layers
import pytest
import reference
import torch
from expert_layers import CLAMPED, check, random_layer, random_routing, with_biases
from reference import random_operand, random_tensor

import cutjit
from cutjit.codegen.family import LayerShape
from cutjit.deploy.layer_probe import LayerProbe

ON_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
HIDDEN, WIDTH = (2880, 736) if ON_GPU else (160, 96)
PREPARED = {"data_layout": "prepared", "scale_layout": "128x4"}

WAYS = {
    "ids": {"grouping": "ids", "schedule": "mma_16", "tile": (8, 32, 512)},
    "portable": {"grouping": "offsets", "schedule": "mma_32", "tile": (16, 64, 512)},
    "expander": {"schedule": "decode", "tile": (16, 128, 128), "tile_scheduler": "stream_k"},
    "prepass": {"schedule": "decode_prepass", "tile": (64, 128, 128)},
    "prepared": {"schedule": "decode", "tile": (128, 192, 128)},
    "prepared and tall": {"schedule": "decode", "tile": (256, 128, 128)},
    "prepared and gathered first": {"schedule": "decode_prepass", "tile": (128, 192, 128)},
}
BOTH_WAYS = ["ids", "portable"]


def pinned(way):
    if WAYS[way]["schedule"].startswith("decode") and ON_GPU and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    # Only the first product has rows to gather.
    return {"config": (WAYS[way], WAYS[way.removesuffix(" and gathered first")])}


def layer_of(tokens, experts=6, top_k=2, format="nvfp4", way="", **keywords):
    layouts = PREPARED if way.startswith("prepared") else {}
    return random_layer(tokens, experts, top_k, HIDDEN, WIDTH, format, **layouts | keywords)


@pytest.mark.parametrize("way", WAYS)
def test_each_way_with_and_without_biases(way):
    for tokens in (1, 37, 700 if ON_GPU else 150):
        layer = layer_of(tokens, 3, way=way)
        assert torch.equal(check(layer, **pinned(way)), cutjit.moe(**layer, **pinned(way)))
    check(with_biases(layer_of(9, way=way)), **pinned(way))


@pytest.mark.parametrize("tokens", [1, 150])
def test_a_layer_like_gpt_oss_with_no_config(tokens):
    layer = with_biases(layer_of(tokens, 8, 4, "mxfp4", gating="interleaved", **PREPARED), "float32")
    check(layer, activation=CLAMPED)


@pytest.mark.parametrize("tokens", [2, 70])
def test_a_pair_of_weights_in_float16_with_no_config(tokens):
    check(with_biases(layer_of(tokens, 9, 5, dtype="float16", gating="pair"), "float16"))


@pytest.mark.parametrize("way", BOTH_WAYS)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_hard_routings(way, dtype):
    layer = with_biases(layer_of(5, top_k=3))
    largest = torch.iinfo(dtype).max
    routings = [
        [[4, 4, 4]] * 5,
        [[0, 5, 0], [1, 1, 2], [5, 5, 5], [3, 2, 1], [0, 0, 1]],
        [[-1, 6, 2], [largest, -largest, largest // 2 + 2], [0, -7, 5], [6, 6, 6], [1, 2, 3]],
        [[-1] * 3] * 5,
    ]
    for ids in routings:
        ids = torch.tensor(ids, dtype=dtype, device=reference.DEVICE)
        weights = layer["expert_weights"].where((ids >= 0) & (ids < 6), torch.nan)
        check(layer, expert_ids=ids, expert_weights=weights, **pinned(way))


@pytest.mark.parametrize("way", BOTH_WAYS)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_expert_map_keeps_only_this_gpus_experts(way, dtype):
    layer = with_biases(layer_of(11, 3)) | random_routing(11, 12, 4)
    expert_map = torch.tensor([-1, 2, -1, 0, 3, 1, -1, -5, 2, -1], dtype=dtype, device=reference.DEVICE)
    check(layer, expert_map=expert_map, **pinned(way))


@pytest.mark.parametrize("way", [*BOTH_WAYS, "expander", "prepass", "prepared"])
def test_a_nan_stays_in_its_token(way):
    layer = layer_of(20, way=way)
    layer["x"][7, 3], layer["expert_weights"][12, 1] = torch.nan, torch.nan
    assert check(layer, **pinned(way)).isnan().any(1).nonzero().flatten().tolist() == [7, 12]


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(3, 512, 10), (410, 512, 10), (65536 if ON_GPU else 1300, 8, 8)]
)
def test_many_experts_or_many_tokens(tokens, experts, top_k):
    check(random_layer(tokens, experts, top_k, 32, 32), **pinned("portable"))


def test_no_tokens():
    result = cutjit.moe(**with_biases(layer_of(0)))
    assert result.shape == (0, HIDDEN) and result.dtype == torch.bfloat16


@pytest.mark.parametrize("way", BOTH_WAYS)
def test_operands_with_any_strides_and_routing_weights_of_any_dtype(way):
    def strided(tensor):
        return torch.stack([tensor, tensor], -1)[..., 1] if torch.is_tensor(tensor) else tensor

    layer = with_biases(layer_of(6))
    check({name: strided(value) for name, value in layer.items()}, **pinned(way))
    check(layer, x=layer["x"].T.contiguous().T, **pinned(way))
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        check(layer, expert_weights=layer["expert_weights"].to(dtype), **pinned(way))


@pytest.mark.parametrize("way", BOTH_WAYS)
def test_out_may_be_a_slice_of_another_dtype_or_the_residual_or_x(way):
    layer = with_biases(layer_of(6))
    parent = torch.zeros(6, 2 * HIDDEN + 1, dtype=torch.float32, device=reference.DEVICE)
    for out in (parent[:, 1 : HIDDEN + 1], parent[:, 1::2], layer["residual"], layer["x"]):
        assert check(layer, out=out, **pinned(way)) is out
    assert not parent[:, 0].any()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("way", ["fused", "separate"])
def test_quantised_activations(format, way):
    layer = with_biases(layer_of(3, format=format))  # As many slots as experts.
    by_expert = random_tensor("float32", 6).abs() * 0.01 + 0.01
    for scales in [(0.004, 0.02), (by_expert, by_expert * 3)] if format == "nvfp4" else [(None, None)]:
        check(layer, quantize_a=way, a_global_scale=scales, **pinned("portable"))


def test_global_scales_that_are_not_given_are_those_of_all_tokens_and_all_activations():
    layer = layer_of(9) | {"activation": "clamp(gate * up, -0.5, 0.5)", "quantize_a": True}
    layer["expert_ids"][int(layer["x"].abs().amax(1).argmax())] = -1
    scales = [largest.double() / 2688 for largest in (layer["x"].abs().max(), torch.tensor(0.5))]
    wanted = expert_layers.expected(**layer, a_global_scale=[each.item() for each in scales])
    reference.assert_matches(cutjit.moe(**layer, **pinned("portable")), wanted)


def test_dense_weights_have_their_tokens_gathered_first():
    check(with_biases(layer_of(30, format="bfloat16")))


def test_the_kernels_that_select_gives_serve_any_count_of_tokens():
    for tokens in (1, 300):
        extents = {"m": tokens, "n": WIDTH, "k": HIDDEN, "groups": 6, "top_k": 2}
        kernels = cutjit.select(op="moe", a="bfloat16", b="nvfp4", b_scale_layout="row_major", **extents)
        check(layer_of(80), config=kernels)


@pytest.mark.parametrize("way", ["portable", "expander", "prepass"])
def test_a_grouped_product_gathers_the_rows_that_a_rows_names(way):
    a, b = random_tensor("bfloat16", 5, HIDDEN), random_operand("nvfp4", 3, WIDTH, HIDDEN)
    rows, offsets = (
        torch.tensor(each, dtype=torch.int32, device=a.device) for each in ([4, 0, 0, 9, -2, 1, 3], [2, 2, 7])
    )
    result = cutjit.grouped_gemm(a, b, offsets=offsets, a_rows=rows, config=pinned(way)["config"][0])
    reference.assert_matches(result, reference.grouped_gemm(a[[4, 0, 0, 4, 0, 1, 3]], b, offsets))


def test_the_probe_passes_a_right_layer_and_fails_one_that_drops_a_slot():
    config = cutjit.KernelConfig(a="bfloat16", b="nvfp4")
    probe = LayerProbe(config, LayerShape(12, WIDTH, HIDDEN, groups=6, top_k=4), reference.DEVICE)
    ids, weights = probe.routing
    assert probe.fault(cutjit.moe(probe.x, *probe.weights, ids, weights, **pinned("portable"))) is None
    ids = ids.clone()
    ids[5, 3] = -1
    assert probe.fault(cutjit.moe(probe.x, *probe.weights, ids, weights, **pinned("portable")))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=needs_gpu)])
def test_one_compiled_program_serves_any_count_of_tokens(backend):
    torch.compiler.reset()
    weights = with_biases(layer_of(0, gating="pair"))

    def model(x, expert_ids, expert_weights):
        routing = {"expert_ids": expert_ids, "expert_weights": expert_weights}
        y = cutjit.moe(**weights | routing | {"x": x, "residual": x}, **pinned("portable"))
        return cutjit.moe(**weights | routing | {"x": y, "residual": None}, out=y, **pinned("portable"))

    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for tokens in (3, 17):
        inputs = random_tensor("bfloat16", tokens, HIDDEN), *random_routing(tokens, 6, 2).values()
        with torch.compiler.set_stance("default" if tokens == 3 else "fail_on_recompile"):
            assert torch.equal(compiled(*inputs), model(*inputs))


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 40, 3000])
def test_one_captured_graph_serves_any_routing(tokens):
    layer = layer_of(tokens, **PREPARED)
    cutjit.moe(**layer)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = cutjit.moe(**layer)
    for experts in (6, 2, 9):
        for name, tensor in random_routing(tokens, experts, 2).items():
            layer[name].copy_(tensor)
        graph.replay()
        reference.assert_matches(result, expert_layers.expected(**layer))


@needs_gpu
def test_temporary_memory_does_not_grow_with_the_experts():
    def peak_bytes(experts):
        layer = random_layer(256, experts, 2, 512, 256)
        cutjit.moe(**layer, **pinned("portable"))
        torch.cuda.reset_peak_memory_stats()
        cutjit.moe(**layer, **pinned("portable"))
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    assert peak_bytes(512) < 1.01 * peak_bytes(8)
