"""A mixture-of-experts layer with MXFP4 experts, captured once in a CUDA graph and replayed on new tokens.

Each expert's row count stays on the GPU, as `offsets`, so the graph follows the router without the host.
"""

import torch
from torch.nn import functional

import cutjit

TOKENS, HIDDEN, INNER, EXPERTS, TOP_K = 96, 512, 768, 16, 2


class MixtureOfExperts:
    def __init__(self):
        self.router = torch.randn(EXPERTS, HIDDEN, dtype=torch.bfloat16, device="cuda") / HIDDEN**0.5
        self.up = cutjit.quantize(torch.randn(EXPERTS, INNER, HIDDEN) / HIDDEN**0.5, "mxfp4").to("cuda")
        self.down = cutjit.quantize(torch.randn(EXPERTS, HIDDEN, INNER) / INNER**0.5, "mxfp4").to("cuda")

    def route(self, x):
        """Each token's experts, [tokens, TOP_K], and their shares."""
        scores, experts = functional.linear(x, self.router).float().topk(TOP_K)
        return experts, scores.softmax(dim=-1)

    def __call__(self, x):
        experts, shares = self.route(x)
        sorted_experts, order = experts.flatten().sort(stable=True)
        ends = torch.searchsorted(sorted_experts, torch.arange(EXPERTS, device=x.device), right=True).int()

        inner = cutjit.grouped_gemm(x[order // TOP_K], self.up, offsets=ends, epilogue="silu(acc)")
        rows = cutjit.grouped_gemm(
            inner, self.down, offsets=ends, epilogue="acc * row_scale", row_scale=shares.flatten()[order]
        )
        return rows[order.argsort()].view(len(x), TOP_K, HIDDEN).sum(dim=1)

    def in_plain_torch(self, x):
        """Sends every token through every expert, in fp32, and then picks."""
        experts, shares = self.route(x)
        every = functional.silu(x.float() @ self.up.dequantize().mT) @ self.down.dequantize().mT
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
        print(f"The replay matches torch, with these rows for each expert: {loads}")


if __name__ == "__main__":
    main()
