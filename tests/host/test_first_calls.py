"""A layer's call at a new M skips the checks that an earlier M has passed, and is none the different."""

import pytest
import torch
from emulated_gpu import EmulatedGpu
from reference import assert_product, random_operand, random_tensor

import cutjit
from cutjit import OperandError
from cutjit.runtime.launch import checks, loading, plans

N, K = 32, 64
ROWS = (5, 9, 1, 2, 0, 16, 33)


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    return EmulatedGpu().install(monkeypatch)


def tensor(*shape):
    return random_tensor("bfloat16", *shape)


def weights(*batch):
    return random_operand("nvfp4", *batch, N, K, global_scale=torch.tensor(2.0))


CALLS = {
    "plain": lambda m: (tensor(m, K), weights(), {}),
    "dense": lambda m: (tensor(m, K), tensor(N, K), {"bias": tensor(N), "out_dtype": "float32"}),
    "padded": lambda m: (tensor(m, K + 3)[:, :K], weights(), {"out": tensor(m, N + 1)[:, :N]}),
    "repeated row": lambda m: (tensor(1, K).expand(m, K), weights(), {"out": tensor(m, N)}),
    "transposed a": lambda m: (tensor(K, 24 if m < 24 else m)[:, :m].T, weights(), {}),
    "transposed out": lambda m: (tensor(m, K), weights(), {"out": tensor(N, 40)[:, :m].T}),
    "batched b": lambda m: (tensor(m, K), weights(3), {}),
    "pair": lambda m: (tensor(m, K), (weights(), weights()), {"epilogue": "silu(gate) * up"}),
    "rounded": lambda m: (tensor(m, K), weights(), {"quantize_a": True, "a_global_scale": torch.ones(())}),
    "encoded": lambda m: (tensor(m, K), weights(), {"out_dtype": "nvfp4", "out_global_scale": 0.5}),
    "residual": lambda m: (tensor(m, K), weights(), {"epilogue": "acc + c", "c": tensor(m, N)}),
    "further output": lambda m: (
        tensor(m, K),
        weights(),
        {"epilogue": "out = acc; total[n] = sum(acc)", "operands": {"total": torch.empty(N)}},
    ),
}


@pytest.mark.parametrize("case", CALLS)
def test_a_later_m_is_decided_as_if_it_were_the_first(monkeypatch, gpu, case):
    decisions, calls = [], [CALLS[case](m) for m in ROWS]
    make = plans._Product.__init__
    monkeypatch.setattr(plans._Product, "__init__", lambda *args: decisions.append(args[1]) or make(*args))
    for a, b, keywords in calls:
        cutjit.gemm(a, b, **keywords)
    for a, b, keywords in calls:
        plans.forget()
        cutjit.gemm(a, b, **keywords)
    assert decisions[: len(ROWS)] == decisions[len(ROWS) :]


def test_a_layer_is_checked_once_and_scheduled_for_each_m(monkeypatch):
    seen, check, loaded, w = [], checks.check, loading.loaded, weights()
    monkeypatch.setattr(checks, "check", lambda *args: seen.append("check") or check(*args))
    monkeypatch.setattr(loading, "loaded", lambda call, gpu: seen.append(call.shape.m) or loaded(call, gpu))
    for m in (5, 9, 2):
        assert_product(cutjit.gemm(x := tensor(m, K), w), x, w)
    plans.forget()
    cutjit.gemm(tensor(7, K), w)
    assert seen == ["check", 5, 9, 2, "check", 7]


@pytest.mark.parametrize(
    "keywords",
    [
        {"out": tensor(5, N)},
        {"epilogue": "acc + c", "c": tensor(5, N)},
        {"epilogue": "acc * row_scale", "row_scale": tensor(5)},
        {"quantize_a": True, "a_global_scale": torch.ones(5)},
        {"out_dtype": "nvfp4", "out_global_scale": torch.ones(5)},
    ],
    ids=lambda keywords: [*keywords][-1],
)
def test_what_fitted_one_m_is_refused_at_another(keywords):
    w = weights()
    cutjit.gemm(tensor(5, K), w, **keywords)
    with pytest.raises(OperandError, match="has shape"):
        cutjit.gemm(tensor(6, K), w, **keywords)


def test_a_first_call_logs_a_separate_epilogue(caplog):
    with caplog.at_level("INFO", "cutjit"):
        cutjit.gemm(tensor(5, K), weights(), epilogue="relu(acc)", config={"fusion": "separate"})
    assert caplog.messages[-1].endswith("applies the epilogue to out.sums.")


def test_overlap_is_judged_by_the_new_rows():
    w, memory = random_operand("nvfp4", K, K), tensor(24, K)
    cutjit.gemm(memory[:4], w, out=memory[8:12])
    with pytest.raises(OperandError, match="out overlaps a"):
        cutjit.gemm(memory[:9], w, out=memory[8:17])
    with pytest.raises(OperandError, match="out overlaps a"):
        cutjit.gemm(memory[8:18], w, out=memory[:10])
    cutjit.gemm(tensor(4, K), w, out=memory.as_strided((4, K), (1, 8)))
    with pytest.raises(OperandError, match="share an address"):
        cutjit.gemm(tensor(9, K), w, out=memory.as_strided((9, K), (1, 8)))


def test_weights_that_have_changed_are_checked_again_at_a_new_m():
    old = weights()
    scales = old.scales.clone()
    w = old.with_tensors(old.data, scales, 1.0)
    for m in (2, 3, 4):
        cutjit.gemm(tensor(m, K), w)
    scales.resize_(N // 2, scales.shape[1])
    with pytest.raises(OperandError, match="scales"):
        cutjit.gemm(tensor(5, K), w)
