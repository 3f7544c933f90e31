"""A decode step of gpt-oss-20b's and Qwen3-30B-A3B's layers under CUDA graphs: FP4 weights against bfloat16.

The layers are transformers' own and whole, with random weights, quantised as those models are published.
The bfloat16 ones hold the same values, and are timed with each of transformers' experts that a graph
can capture.
"""

import argparse
import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

import cutjit.nn
from cutjit.cli.output import print_table
from cutjit.deploy import timing

_IMPLEMENTATIONS = ("grouped_mm", "batched_mm")
# Of the median token, since in bfloat16 a near tie may send any one token to another expert.
_MOST_RELATIVE_DISTANCE = 0.05
_CHECKED_TOKENS = 16


class Published(NamedTuple):
    format: str
    filter: Callable[[str, torch.nn.Module], bool]
    fields: dict[str, int]


MODELS = {
    "gpt_oss": Published(
        "mxfp4",
        lambda name, layer: name.endswith("experts"),
        {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 32, "num_experts_per_tok": 4}
        | {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64},
    ),
    "qwen3_moe": Published(
        "nvfp4",
        lambda name, layer: name != "lm_head",
        {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
        | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
    ),
}


def plain_model(kind: str, layers: int, device: str) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=layers, vocab_size=1024, **MODELS[kind].fields
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@torch.no_grad()
def take_decoded_weights(plain: Any, packed: Any) -> None:
    for name, parameter in plain.named_parameters():
        layer, _, leaf = name.rpartition(".")
        if isinstance(weight := getattr(packed.get_submodule(layer), leaf), cutjit.BlockScaled):
            values = weight.dequantize(parameter.dtype)
            parameter.copy_(
                values.mT if getattr(plain.get_submodule(layer), "is_transposed", False) else values
            )


def expert_bytes(model: Any) -> int:
    tensors = (*model.named_parameters(), *model.named_buffers())
    return sum(tensor.nbytes for name, tensor in tensors if ".experts." in name)


class _Cache:
    """One layer's keys and values, whose last place each new token takes, so that a graph can be replayed."""

    def __init__(self, config: Any, x: torch.Tensor, context: int) -> None:
        shape = len(x), config.num_key_value_heads, context, config.head_dim
        self.keys, self.values = (x.new_empty(shape).normal_() for _ in range(2))

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *others: Any, **more: Any
    ) -> tuple[torch.Tensor, ...]:
        self.keys[:, :, -1:], self.values[:, :, -1:] = keys, values
        return self.keys, self.values


def _stepper(plain: Any, batch: int, context: int) -> Callable[[Any], torch.Tensor]:
    x = torch.randn(batch, 1, plain.config.hidden_size, dtype=torch.bfloat16, device=plain.device)
    caches = [_Cache(plain.config, x, context) for _ in plain.model.layers]
    rotation = plain.model.rotary_emb(x, torch.full((batch, 1), context - 1, device=x.device))
    # transformers is renaming this keyword, and a layer ignores one that it does not know.
    (keyword,) = {"cache", "past_key_values"} & set(
        inspect.signature(plain.model.layers[0].forward).parameters
    )

    def step(model: Any) -> torch.Tensor:
        hidden = x
        for layer, cache in zip(model.model.layers, caches, strict=True):
            hidden = layer(hidden, attention_mask=None, position_embeddings=rotation, **{keyword: cache})
        return hidden

    return step


def _distance(plain: Any, packed: Any, context: int) -> float:
    step = _stepper(plain, _CHECKED_TOKENS, context)
    expected, found = step(plain).float(), step(packed).float()
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def _times_us(plain: Any, packed: Any, batch: int, context: int) -> dict[str, float]:
    step = _stepper(plain, batch, context)
    graphs = {"cutjit": timing.capture([functools.partial(step, packed)])}
    for implementation in _IMPLEMENTATIONS:
        plain.set_experts_implementation(implementation)
        graphs[implementation] = timing.capture([functools.partial(step, plain)])
    return timing.median_us(graphs)


def _rows(kind: str, arguments: argparse.Namespace) -> list[list[str]]:
    plain = plain_model(kind, arguments.layers, "cuda")
    packed = copy.deepcopy(plain)
    cutjit.nn.quantize_model(packed, MODELS[kind].format, filter=MODELS[kind].filter)
    cutjit.prewarm(packed, max_tokens=max(*arguments.batch, _CHECKED_TOKENS))
    take_decoded_weights(plain, packed)
    if not (distance := _distance(plain, packed, arguments.context)) <= _MOST_RELATIVE_DISTANCE:
        sys.exit(f"The two results of {kind} are {distance:.3f} apart, so neither was timed.")
    if not arguments.eager:
        for layer in (*plain.model.layers, *packed.model.layers):
            layer.compile(fullgraph=True, dynamic=False)
    rows = []
    for batch in arguments.batch:
        times = _times_us(plain, packed, batch, arguments.context)
        speedup = min(times[name] for name in _IMPLEMENTATIONS) / times["cutjit"]
        ratios = speedup, expert_bytes(packed) / expert_bytes(plain), distance
        rows.append([kind, str(batch), *(f"{value:.4g}" for value in (*times.values(), *ratios))])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.expert_models", description=__doc__)
    parser.add_argument("--model", choices=MODELS, nargs="+", default=list(MODELS), help="default: both")
    parser.add_argument("--layers", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16], help="default: %(default)s")
    parser.add_argument("--context", type=int, default=128, help="tokens in the cache; default: %(default)s")
    parser.add_argument("--eager", action="store_true", help="do not fuse the glue with torch.compile")
    arguments = parser.parse_args()
    if min(arguments.layers, arguments.context, *arguments.batch) < 1:
        parser.error("layers, batch and context must be positive")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and torch finds none.")

    torch.set_grad_enabled(False)
    variants = len(arguments.model) * (1 + len(_IMPLEMENTATIONS)) * len(arguments.batch)
    torch._dynamo.config.recompile_limit = variants * arguments.layers
    rows = [row for kind in arguments.model for row in _rows(kind, arguments)]
    mode = "eager" if arguments.eager else "compiled"
    gpu = torch.cuda.get_device_name()
    print(f"{gpu}: {arguments.layers} {mode} layers, {arguments.context} tokens of context")
    times = [f"{name}_us" for name in ("cutjit", *_IMPLEMENTATIONS)]
    print_table(["model", "batch", *times, "speedup", "experts' memory", "distance"], rows)


if __name__ == "__main__":
    main()
