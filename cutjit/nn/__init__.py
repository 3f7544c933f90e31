"""Quantised weights in torch.nn models: layers, a converter, and readers of checkpoints."""

from cutjit.nn.conversion import quantize_model
from cutjit.nn.experts import Experts
from cutjit.nn.linear import Linear
from cutjit.nn.loading import load_checkpoint
from cutjit.nn.pretrained.entry import from_pretrained

__all__ = ["Experts", "Linear", "from_pretrained", "load_checkpoint", "quantize_model"]
