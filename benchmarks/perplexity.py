"""A language model's perplexity with its own weights, and with each way of rounding them and its activations.

The text is cut into windows that the model reads apart. On the CPU all sums are in float32.
"""

import argparse
import platform
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import cutjit
from cutjit.cli.output import print_table

_ROUNDINGS: dict[str, dict[str, Any]] = {
    "16-bit": {},
    "fp8_rowwise": {"a_format": "fp8_rowwise"},
    "as the weights": {"quantize_a": True},
}


@torch.inference_mode()
def _perplexity(model: Any, windows: torch.Tensor) -> str:
    losses = [model(window, labels=window).loss for window in windows.to(model.device).unsqueeze(1)]
    return f"{torch.stack(losses).mean().exp():.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s"
    )
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="default: the language reference in Python's pydoc"
    )
    parser.add_argument(
        "--windows", type=int, default=8, help="spread evenly over the text; default: %(default)s"
    )
    parser.add_argument("--length", type=int, default=512, help="tokens in a window; default: %(default)s")
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "mxfp4"], help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.windows < 1 or arguments.length < 2:
        parser.error("there must be a window, of at least two tokens")

    text = arguments.text.read_text(encoding="utf-8") if arguments.text else "\n".join(topics.values())
    tokens = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    )
    if (stride := len(tokens) // arguments.windows) < arguments.length:
        parser.error(f"the text has only {len(tokens)} tokens")
    windows = tokens.unfold(0, arguments.length, stride)[: arguments.windows]
    has_gpu = torch.cuda.is_available()
    place: dict[str, Any] = (
        {"device_map": "cuda", "dtype": torch.bfloat16} if has_gpu else {"dtype": torch.float32}
    )

    plain = _perplexity(transformers.AutoModelForCausalLM.from_pretrained(arguments.model, **place), windows)
    rows = [["as published", plain, "", ""]]
    for format in arguments.formats:
        models = (
            cutjit.nn.from_pretrained(arguments.model, format=format, **rounding, **place)
            for rounding in _ROUNDINGS.values()
        )
        rows.append([format, *(_perplexity(model, windows) for model in models)])
    machine = torch.cuda.get_device_name() if has_gpu else "the CPU"
    source = arguments.text or f"Python {platform.python_version()}'s pydoc"
    print(f"{arguments.model} on {machine}, {windows.numel()} tokens of {source}")
    print_table(["weights", *(f"A {name}" for name in _ROUNDINGS)], rows)


if __name__ == "__main__":
    main()
