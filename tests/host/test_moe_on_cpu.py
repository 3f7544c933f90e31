"""`cutjit.moe` on the CPU: the GPU tests' layers, and the checks that calls on every device go through."""

import pytest
import reference
import torch
from expert_layers import with_biases
from gpu.test_moe import (  # noqa: F401
    HIDDEN,
    WIDTH,
    layer_of,
    test_a_layer_like_gpt_oss_with_no_config,
    test_a_pair_of_weights_in_float16_with_no_config,
    test_an_expert_map_keeps_only_this_gpus_experts,
    test_dense_weights_have_their_tokens_gathered_first,
    test_global_scales_that_are_not_given_are_those_of_all_tokens_and_all_activations,
    test_hard_routings,
    test_no_tokens,
    test_out_may_be_a_slice_of_another_dtype_or_the_residual_or_x,
    test_quantised_activations,
)

import cutjit
from cutjit import ConfigError, OperandError


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch):
    monkeypatch.setattr(reference, "DEVICE", "cpu")


@pytest.mark.parametrize(
    ("name", "spoilt"),
    [
        ("x", lambda x: x[None]),
        ("x", lambda x: x.long()),
        ("x", lambda x: x.tolist()),
        ("gate_up", lambda w: w[0]),
        ("gate_up", lambda w: w[:, :-1]),
        ("gate_up", lambda w: (w, w, w)),
        ("gate_up", lambda w: (w, w[:, :WIDTH])),
        ("gate_up", lambda w: None),
        ("down", lambda w: w[:5]),
        ("down", lambda w: w[:, :16]),
        ("down", lambda w: w.data),
        ("expert_ids", lambda ids: ids.float()),
        ("expert_ids", lambda ids: ids.flatten()),
        ("expert_ids", lambda ids: ids[1:]),
        ("expert_ids", lambda ids: ids.to("meta")),
        ("expert_weights", lambda w: w[:, :1]),
        ("expert_weights", lambda w: w.int()),
        ("gate_up_bias", lambda bias: bias[:, :WIDTH]),
        ("down_bias", lambda bias: bias[0]),
        ("down_bias", lambda bias: bias.double()),
        ("residual", lambda residual: residual[:1]),
        ("expert_map", lambda _: [0, 1]),
        ("expert_map", lambda _: torch.zeros(0, dtype=torch.int32)),
        ("out", lambda _: torch.zeros(4, WIDTH)),
        ("out", lambda _: torch.zeros(HIDDEN).expand(4, HIDDEN)),
        ("a_global_scale", lambda _: 1.0),
        ("a_global_scale", lambda _: (1.0, 1.0)),
        ("config", lambda _: {"tile": "16x128x128"}),
    ],
)
def test_a_wrong_argument_is_named(name, spoilt):
    layer = with_biases(layer_of(4))
    with pytest.raises(OperandError, match=rf"^{name}\b"):
        cutjit.moe(**layer | {name: spoilt(layer.get(name))})


@pytest.mark.parametrize("activation", ["acc", "gate * bias", "gate * s[n]", "swish(gate)", ["silu"]])
def test_an_activation_is_a_function_of_gate_and_up(activation):
    with pytest.raises(ConfigError):
        cutjit.moe(**layer_of(4), activation=activation)


def test_out_that_overlaps_an_operand_in_part_is_refused_before_it_changes():
    layer, parent = layer_of(4), torch.ones(5, HIDDEN)
    with pytest.raises(OperandError, match="out overlaps residual"):
        cutjit.moe(**layer, residual=parent[1:], out=parent[:4])
    assert (parent == 1).all()


def test_a_gradient_is_refused_when_it_is_asked_for():
    layer = layer_of(4)
    layer["expert_weights"].requires_grad_()
    result = cutjit.moe(**layer)
    with pytest.raises(OperandError, match="gradient"):
        result.sum().backward()
    with pytest.raises(OperandError, match="gradient"):
        cutjit.moe(**layer, out=torch.empty(4, HIDDEN))
