"""Reads safetensors checkpoints: their `files`, what their `descriptions` say, and the tools' `dialects`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cutjit.nn.checkpoints import descriptions, dialects, files
from cutjit.nn.checkpoints.dialects import Weights

__all__ = ["Checkpoint", "Weights", "read"]


@dataclass(frozen=True)
class Checkpoint:
    weights: Weights
    """The tensors by name, each quantised weight as one `BlockScaled`. They may be views of mapped files."""
    description: descriptions.Description
    stored: files.Stored
    parts: dict[str, list[str]]
    """The stored names of each quantised weight's tensors."""

    def stored_names(self, names: Iterable[str]) -> list[str]:
        return [part for name in names for part in self.parts.get(name, [name])]

    def reread(self, names: Iterable[str]) -> Weights:
        """The values of these weights, and of the scales of their inputs."""
        return dialects.gather(files.reread(self.stored, self.stored_names(names)), self.description)[0]


def read(path: Path, listed: Sequence[Path] = (), *, hollow: bool = False) -> Checkpoint:
    """Raises `OperandError`, naming the file, the field or the weight that cannot be read rightly.

    A `hollow` checkpoint's weights are on the meta device: only the headers are read and checked.
    """
    stored = files.read(path, listed)
    description = descriptions.read(stored)
    stored = files.hollow(stored) if hollow else stored
    weights, parts = dialects.gather(stored, description)
    return Checkpoint(weights, description, stored, parts)
