"""`load_checkpoint`: a checkpoint's weights by name, or put into a model."""

import os
import warnings
from collections.abc import Collection
from typing import TypeVar, overload

import torch

from cutjit import settings
from cutjit.errors import OperandError
from cutjit.nn import checkpoints, packed
from cutjit.nn.arranging import Arrangement
from cutjit.nn.inputs import Rounding
from cutjit.nn.matching import Match
from cutjit.nn.pretrained import conventions
from cutjit.runtime.block_scaled import BlockScaled

Model = TypeVar("Model", bound=torch.nn.Module)

_NAMES_SHOWN = 5
_CPU = torch.device("cpu")


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + more


def _misfit(match: Match, *, may_lack: bool, may_leave: bool) -> str:
    """What only one side has, if anything. Raises `OperandError` unless the load may go on without it."""
    if ignored := match.unapplied():
        raise OperandError(
            f"the model has no place for {_listed(ignored)}, and its layers would compute something else "
            "without them."
        )
    faults = [f"it lacks {_listed(match.missing)}"] if match.missing else []
    faults += [f"the model has no place for {_listed(match.unused)}"] if match.unused else []
    misfit = "; ".join(faults)
    is_forbidden = (match.missing and not may_lack) or (match.unused and not may_leave)
    if is_forbidden or (misfit and not (match.steps or match.replacements)):
        raise OperandError(f"{misfit}. Build the model that it was saved from, or load its weights by name.")
    stranded = [name for name, value in match.unused.items() if isinstance(value, BlockScaled)]
    unfilled = [name for name, ndim in match.missing.items() if ndim > 1]
    if stranded and unfilled:
        raise OperandError(
            f"the model has no place for the quantised {_listed(stranded)}, while nothing fills its "
            f"{_listed(unfilled)}. Give them the same names, or load the weights by name."
        )
    return misfit


def fit(
    checkpoint: checkpoints.Checkpoint,
    arrangement: Arrangement,
    model: torch.nn.Module,
    rounding: Rounding,
    *,
    strict: bool = True,
    is_being_built: bool = False,
) -> tuple[Match, list[checkpoints.Weights]]:
    """Raises `OperandError` if the model cannot take the checkpoint, and warns if it takes it in part.

    A model that `is_being_built` by transformers may leave tensors unused, with a warning. Also returns
    what each of the arrangement's recipes makes.
    """
    path = checkpoint.stored.path
    if others := checkpoint.description.other_schemes:
        raise OperandError(f"{others[0]}, but only NVFP4, MXFP4 and fp8 weights can be loaded into a model.")
    try:
        made = arrangement.follow_all(checkpoint.weights)
        match = Match(arrangement.placed(made), checkpoint.description, model, rounding)
        for name in conventions.may_lack(model, match.missing):
            del match.missing[name]
        for name in conventions.may_ignore(model, match.unused):
            del match.unused[name]
        misfit = _misfit(match, may_lack=not strict, may_leave=is_being_built or not strict)
    except OperandError as error:
        raise OperandError(f"{path} does not fit: {error}") from None
    if misfit:
        warnings.warn(f"{path} is loaded in part: {misfit}.", stacklevel=3)
    if match.decoded:
        warnings.warn(
            f"The model has no cutjit layer for {_listed(match.decoded)}, which it holds decoded.",
            stacklevel=3,
        )
    return match, made


@overload
def load_checkpoint(path: str | os.PathLike[str], model: None = None) -> checkpoints.Weights: ...


@overload
def load_checkpoint(
    path: str | os.PathLike[str],
    model: Model,
    *,
    strict: bool = True,
    quantize_a: bool = False,
    a_format: str | None = None,
) -> Model: ...


def load_checkpoint(
    path: str | os.PathLike[str],
    model: torch.nn.Module | None = None,
    *,
    strict: bool = True,
    quantize_a: bool = False,
    a_format: str | None = None,
) -> checkpoints.Weights | torch.nn.Module:
    """Reads ModelOpt, compressed-tensors, ComfyUI, gpt-oss or DeepSeek weights, without requantising them.

    `path` is a safetensors file, an index of shards, or their folder. With no model, the result is the
    tensors by name, on the CPU, with each quantised weight as one `BlockScaled`.

    With a model, each linear layer whose weight is quantised becomes a `cutjit.nn.Linear`, such experts
    become `cutjit.nn.Experts`, all else is written in place, and the model is returned. Tensors are renamed
    and converted as transformers would. What was on the meta device arrives on the CPU. A name that only one
    side has is an error; if `strict` is false it is a warning, unless it would leave a layer computing the
    wrong thing. On `OperandError` the model is unchanged.
    """
    rounding = Rounding.read(quantize_a, a_format)
    checkpoint = checkpoints.read(settings.read_path(path))
    if model is None:
        # The copies outlive a rewrite of the files, which are mapped.
        return {
            name: packed.copied(value, _CPU) if isinstance(value, BlockScaled) else value.clone()
            for name, value in checkpoint.weights.items()
        }
    arrangement = Arrangement(checkpoint, model)
    match, _ = fit(checkpoint, arrangement, model, rounding, strict=strict)
    for step in (*match.replacements, *match.steps):
        step()
    if match.replacements:
        conventions.keep_names_when_saved(model)
        conventions.untie(model, dict(model.named_parameters(remove_duplicate=False)))
    return model
