"""FP4 weights in torch.nn models: a linear layer, a converter, and a reader of checkpoints."""

from cutjit.nn.conversion import quantize_model
from cutjit.nn.linear import Linear
from cutjit.nn.loading import load_checkpoint

__all__ = ["Linear", "load_checkpoint", "quantize_model"]
