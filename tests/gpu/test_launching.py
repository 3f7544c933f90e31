"""Launches under graphs, streams, threads and sizes that only a real GPU has."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
import torch
from reference import assert_matches, assert_product, random_operand, random_tensor

import cutjit

M, N, K = 127, 464, 2880


def operands(m=M, n=N, k=K):
    return random_operand("nvfp4", m, k), random_operand("nvfp4", n, k)


def empty(*shape):
    return torch.empty(shape, dtype=torch.float16, device="cuda")


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def test_a_graph_stays_right_after_larger_problems():
    a, b = operands()
    graph, out = captured(lambda: cutjit.gemm(a, b, out_dtype=torch.float16))
    cutjit.gemm(*operands(128, 7168, 2048), out=empty(128, 7168))
    torch.cuda.empty_cache()
    litter = [torch.full((1 << size,), 255, dtype=torch.uint8, device="cuda") for size in range(10, 26)]
    a.data.copy_(operands()[0].data)
    graph.replay()
    assert_product(out, a, b)
    assert all((each == 255).all() for each in litter)


def test_a_graph_follows_offsets_that_change():
    a, b = random_operand("nvfp4", M, K), random_operand("nvfp4", 3, N, K)
    offsets = torch.tensor([10, 20, M], dtype=torch.int32, device="cuda")
    graph, out = captured(lambda: cutjit.grouped_gemm(a, b, offsets=offsets, out_dtype=torch.float16))
    for ends in ([0, M, M], [100, 101, 120]):
        offsets.copy_(torch.tensor(ends))
        graph.replay()
        assert_matches(out[: ends[-1]], reference.grouped_gemm(a, b, offsets))


def test_a_cold_kernel_can_be_first_called_during_a_capture():
    program = f"""
import sys; sys.path[:0] = {sys.path!r}
import torch, cutjit, reference
a, b = (reference.random_operand("nvfp4", rows, {K}) for rows in ({M}, {N}))
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = cutjit.gemm(a, b, out_dtype=torch.float16)
graph.replay()
reference.assert_product(out, a, b)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_a_launch_waits_for_its_own_stream():
    (a, b), out, stream = operands(), empty(M, N), torch.cuda.Stream()
    final = a.data.clone()
    a.data.zero_()
    cutjit.gemm(a, b, out=out)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        a.data.copy_(final)
        cutjit.gemm(a, b, out=out)
    stream.synchronize()
    assert_product(out, a, b)


@pytest.mark.parametrize("has_own_streams", [False, True])
def test_threads_share_no_workspace(has_own_streams):
    problems = [(*operands(), empty(20, M, N)) for _ in range(4)]
    start = threading.Barrier(len(problems))
    torch.cuda.synchronize()

    def work(a, b, outs):
        with torch.cuda.stream(torch.cuda.Stream() if has_own_streams else None):
            start.wait()
            for out in outs:
                cutjit.gemm(a, b, out=out)

    with ThreadPoolExecutor(len(problems)) as pool:
        list(pool.map(work, *zip(*problems, strict=True)))
    torch.cuda.synchronize()
    for a, b, outs in problems:
        assert_product(outs[0], a, b)
        assert (outs == outs[0]).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_launch_goes_to_the_operands_device():
    a, b = (each.to("cuda:1") for each in operands())
    assert_product(cutjit.gemm(a, b, out_dtype=torch.float16), a, b)
    assert torch.cuda.current_device() == 0
    with pytest.raises(cutjit.OperandError, match="one GPU"):
        cutjit.gemm(a, b.to("cuda:0"))


def test_an_operand_left_on_the_cpu_is_refused():
    a, b = operands()
    with pytest.raises(cutjit.OperandError, match="b is on cpu"):
        cutjit.gemm(a, b.to("cpu"))


def test_a_kernel_for_another_target_is_refused_before_it_is_built():
    arch = "sm_90a" if torch.cuda.get_device_capability() == (10, 0) else "sm_100a"
    with pytest.raises(cutjit.LaunchError, match=f"{arch} cannot run"):
        cutjit.get_kernel(op="gemm", a="nvfp4", b="nvfp4", arch=arch)(*operands())


def test_misaligned_views():
    a, b = operands()
    data = torch.empty(b.data.numel() + 1, dtype=torch.uint8, device="cuda")[1:].view_as(b.data).copy_(b.data)
    scales = torch.cat([b.scales[:, :1], b.scales], dim=1)[:, 1:]
    for out in (empty(M * N + 1)[1:].view(M, N), empty(N, M).T):
        assert_product(cutjit.gemm(a, cutjit.BlockScaled(data, scales, "nvfp4"), out=out), a, b)


@pytest.mark.parametrize("m", [1, M])
def test_the_last_rows_of_weights_beyond_two_to_the_32_elements(m):
    n, k = (1 << 18) + N, 1 << 14
    a, last = operands(m, N, k)
    data, scales = (part.new_zeros(n, part.shape[1]) for part in (last.data, last.scales))
    data[-N:], scales[-N:] = last.data, last.scales
    out = cutjit.gemm(a, cutjit.BlockScaled(data, scales, "nvfp4"), out_dtype=torch.float16)
    assert_product(out[:, -N:], a, last)
    assert not out[:, :-N].any()


def test_the_last_rows_of_an_output_beyond_two_to_the_31_elements():
    a, b = operands((1 << 16) + M, 1 << 15, 32)
    assert_product(cutjit.gemm(a, b, out_dtype=torch.float16)[-M:], a[-M:], b)


def test_memory_is_not_allocated_in_proportion_to_the_weights():
    x, w, out = random_tensor("float16", M, 8192), random_operand("nvfp4", 8192, 8192), empty(M, 8192)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    cutjit.gemm(x, w, out=out)
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() - before < w.data.nbytes


def test_reduce_overhead_replays_with_new_inputs():
    w = random_operand("nvfp4", N, K)
    layer = torch.compile(lambda x: cutjit.gemm(x * 2, w), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = random_tensor("float16", M, K)
        assert_product(layer(x), x * 2, w)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
