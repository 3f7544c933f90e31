"""Loads a pretrained sentence encoder with its linear layers in NVFP4, and compares it with the original.

python examples/hugging_face_model.py [MODEL]    # a name on the Hugging Face hub, or a folder
"""

import sys

import torch
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

import cutjit

SENTENCES = [
    "The kernel is compiled once and then cached.",
    "After the first build, the cache serves the kernel.",
    "A cat sleeps in the afternoon sun.",
]


@torch.inference_mode()
def embed(model, tokens):
    states = model(**tokens).last_hidden_state.float()
    return functional.normalize((states * tokens["attention_mask"][..., None]).sum(dim=1))


def main(name="sentence-transformers/all-MiniLM-L6-v2"):
    tokens = AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt").to("cuda")
    original = embed(AutoModel.from_pretrained(name).to("cuda", torch.bfloat16), tokens)

    model = cutjit.nn.from_pretrained(name, format="nvfp4", device_map="cuda", dtype=torch.bfloat16)
    cutjit.prewarm(model, max_tokens=tokens["input_ids"].numel())
    converted = embed(model, tokens)

    print("to itself in bf16  to the first sentence")
    for sentence, before, after in zip(SENTENCES, original, converted, strict=True):
        print(f"{before @ after:<17.3f}  {converted[0] @ after:<6.3f} {sentence}")
    return (original * converted).sum(dim=1)


if __name__ == "__main__":
    main(*sys.argv[1:2])
