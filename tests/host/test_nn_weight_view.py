"""Model code that reads a converted layer's `weight` gets what it got from the plain one."""

import copy
import operator
import pickle

import pytest
import torch
from quantize_inputs import normal
from torch.nn import functional

import cutjit
from cutjit.nn import Linear, quantize_model

X = normal(3, 64, dtype=torch.float32)


def exact(model):
    """Gives the linear layers weights that MXFP4 holds exactly."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and layer.in_features % 32 == 0:
            layer.weight.data = cutjit.quantize(layer.weight.data, "mxfp4").dequantize()
    return model.requires_grad_(False).eval()


def plain_and_converted(rows=8):
    plain = exact(torch.nn.Sequential(torch.nn.Linear(64, rows, False)))
    converted = copy.deepcopy(plain)
    quantize_model(converted, "mxfp4")
    return plain[0], converted[0]


@pytest.mark.parametrize(
    "read",
    [
        lambda w: (*w.size(), w.size(1), w.dim(), w.numel(), w.is_cuda, w.requires_grad),
        lambda w: X.double().to(w.dtype),
        lambda w: (w @ X.T, X @ w.T, X[:, :8] @ w, 2 * w - w / 4, -w),
        lambda w: (functional.linear(X, w), functional.linear(X, weight=w[2:6]), torch.cat([w, w])),
        lambda w: (w.float().unsqueeze(0), w.to(torch.float64), w.to(X), w.chunk(2), w.new_zeros(2)),
        lambda w: (abs(w), 2 / w, w < 0, w <= 0, w > X[0], w >= 0),
        lambda w: (w[:, :5], w[None], w[torch.tensor([3, 1])], w[1] * 1, X @ w.to("cpu").t()),
    ],
)
def test_reads_give_what_the_plain_weight_gave(read):
    plain, converted = plain_and_converted()
    torch.testing.assert_close(read(converted.weight), read(plain.weight), rtol=0, atol=0)


def test_the_dtype_follows_the_model_without_a_bias():
    model = torch.nn.Sequential(torch.nn.Linear(64, 8, False)).bfloat16()
    quantize_model(model, "nvfp4")
    assert model[0].weight.dtype == copy.deepcopy(model)[0].weight.dtype == torch.bfloat16
    assert model.half()[0].weight.T.dtype == model.to("meta")[0].weight.dtype == torch.float16


def test_a_decoded_weight_includes_the_input_factors():
    layer = Linear.from_weight(cutjit.quantize(normal(8, 64), "nvfp4"), pre_quant_scale=X[0])
    torch.testing.assert_close(functional.linear(X, layer.weight), layer(X))


def test_a_transposed_layers_weight_stays_transposed():
    from transformers.pytorch_utils import Conv1D

    model = torch.nn.Sequential(Conv1D(nf=64, nx=64))
    quantize_model(model, "nvfp4")
    torch.testing.assert_close(X @ model[0].weight, model(X))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.mul_(2),
        torch.nn.init.normal_,
        torch.nn.init.zeros_,
        lambda w: torch.neg(X, out=w),
        lambda w: operator.imul(w, 2),
        lambda w: operator.itruediv(w[:4], 2),
        lambda w: operator.setitem(w, 0, 0),
    ],
)
def test_a_write_is_refused_instead_of_lost(write):
    with pytest.raises(cutjit.OperandError, match="cannot write"):
        write(plain_and_converted()[1].weight)


def test_a_stored_weight_is_a_plain_block_scaled():
    plain, layer = plain_and_converted()
    for weight in (copy.deepcopy(layer.weight), pickle.loads(pickle.dumps(layer.weight))):
        assert type(weight) is cutjit.BlockScaled and torch.equal(weight.dequantize(), plain.weight)
    assert b"weight_view" not in pickle.dumps(layer)


@pytest.mark.parametrize(
    ("read", "is_one_graph"),
    [
        (lambda layer, x: layer(x.to(layer.weight.dtype).view(-1, layer.weight.size(1))), True),
        (lambda layer, x: functional.linear(x, layer.weight) + torch.matmul(layer.weight, x), True),
        (lambda layer, x: (layer.weight - x, x - layer.weight, layer.weight / x, x @ layer.weight.T), True),
        (lambda layer, x: (layer.weight @ x, x @ layer.weight, x.matmul(layer.weight)), False),
    ],
)
def test_compiled_reads_keep_the_order_of_their_operands(read, is_one_graph):
    (plain, layer), x = plain_and_converted(rows=64), normal(64, 64, dtype=torch.float32)
    compiled = torch.compile(read, fullgraph=is_one_graph, backend="eager")
    torch.testing.assert_close(compiled(layer, x), read(plain, x))


def test_mamba_multiplies_by_a_converted_weight():
    from transformers import MambaConfig, MambaForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 1, "time_step_rank": 32}
    model, tokens = exact(MambaForCausalLM(MambaConfig(**sizes))), torch.tensor([[1, 5, 9]])
    expected = model(tokens).logits

    assert "backbone.layers.0.mixer.dt_proj" in quantize_model(model, "mxfp4").converted
    torch.testing.assert_close(model(tokens).logits, expected)
