"""A mixture-of-experts layer with MXFP4 experts, captured once in a CUDA graph and replayed on new tokens.

The routing stays on the GPU, so the graph follows the router without the host.
"""

import torch
from torch.nn import functional

import cutjit

TOKENS, HIDDEN, INNER, EXPERTS, TOP_K = 96, 512, 768, 16, 2


def random_experts(rows, k):
    return cutjit.prepare(cutjit.quantize(torch.randn(EXPERTS, rows, k, device="cuda") / k**0.5, "mxfp4"))


class MixtureOfExperts:
    def __init__(self):
        self.router = torch.randn(EXPERTS, HIDDEN, dtype=torch.bfloat16, device="cuda") / HIDDEN**0.5
        self.gate_up, self.down = random_experts(2 * INNER, HIDDEN), random_experts(HIDDEN, INNER)

    def route(self, x):
        """Each token's experts, [tokens, TOP_K], and their shares."""
        scores, experts = functional.linear(x, self.router).float().topk(TOP_K)
        return experts, scores.softmax(dim=-1)

    def __call__(self, x):
        return cutjit.moe(x, self.gate_up, self.down, *self.route(x), activation="silu(gate) * up")

    def in_plain_torch(self, x):
        """Sends every token through every expert, in fp32, and then picks."""
        experts, shares = self.route(x)
        gate, up = (x.float() @ self.gate_up.dequantize().mT).chunk(2, dim=-1)
        every = (functional.silu(gate) * up) @ self.down.dequantize().mT
        return (every[experts, torch.arange(len(x), device=x.device)[:, None]] * shares[..., None]).sum(dim=1)


def main():
    torch.manual_seed(0)
    layer = MixtureOfExperts()
    x = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda")
    layer(x)  # Builds and loads the kernels.

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)

    for _ in range(3):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(y.float(), layer.in_plain_torch(x), rtol=2**-6, atol=2**-6)
        loads = layer.route(x)[0].flatten().bincount(minlength=EXPERTS).tolist()
        print(f"The replay matches torch, with these tokens for each expert: {loads}")


if __name__ == "__main__":
    main()
