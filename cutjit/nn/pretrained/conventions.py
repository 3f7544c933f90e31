"""What transformers knows about its models' checkpoints. For any other model, there is nothing to know."""

import copy
import functools
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Sequence
from typing import Any

import torch

from cutjit.errors import OperandError

Tensors = dict[str, torch.Tensor]
Conversion = tuple[list[str], Callable[[Sequence[torch.Tensor], bool], Tensors]]

# Older checkpoints hold these buffers, which a model computes.
_COMPUTED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")
# Where a model remembers the ties that were undone, for its next checkpoint.
_UNTIED = "_untied_by_cutjit"


def is_pretrained(model: object) -> bool:
    """Whether it is a model of transformers 5, whose weight converters came with that release."""
    if "transformers.core_model_loading" not in sys.modules:
        return False
    return isinstance(model, sys.modules["transformers"].PreTrainedModel)


def _matching(patterns: Collection[str] | None, names: Collection[str]) -> set[str]:
    return {name for pattern in patterns or () for name in filter(re.compile(pattern).search, names)}


def ties(model: Any) -> list[list[str]]:
    """The names of each tied weight, its source first. A checkpoint needs only one of them."""
    targets = defaultdict(list)
    for target, source in (getattr(model, "all_tied_weights_keys", {}) | getattr(model, _UNTIED, {})).items():
        targets[source].append(target)
    return [[source, *others] for source, others in targets.items()]


def untie(model: Any, plain: Collection[str]) -> None:
    """Leaves tied only what is among these tensors, also when someone calls `tie_weights` again."""
    tied = getattr(model, "all_tied_weights_keys", {})
    kept = {target: source for target, source in tied.items() if target in plain and source in plain}
    if kept == tied:
        return
    setattr(
        model, _UNTIED, getattr(model, _UNTIED, {}) | {name: tied[name] for name in tied if name not in kept}
    )
    for name, each in model.named_modules():
        if is_pretrained(each):
            prefix = name and f"{name}."
            each._tied_weights_keys = {
                target.removeprefix(prefix): source.removeprefix(prefix)
                for target, source in kept.items()
                if target.startswith(prefix) and source.startswith(prefix)
            }
            each.all_tied_weights_keys = dict(each._tied_weights_keys)


def may_lack(model: Any, missing: Collection[str]) -> set[str]:
    return _matching(model._keys_to_ignore_on_load_missing, missing) if is_pretrained(model) else set()


def may_ignore(model: Any, unused: Collection[str]) -> set[str]:
    if not is_pretrained(model):
        return set()
    return _matching([*(model._keys_to_ignore_on_load_unexpected or ()), *_COMPUTED], unused)


def keep_names_when_saved(model: torch.nn.Module) -> None:
    """`save_pretrained` would undo the conversions of loading, and so tear weights from their scales."""
    for each in filter(is_pretrained, model.modules()):
        from cutjit.nn.pretrained import quantizer

        if not hasattr(each, "hf_quantizer"):
            quantizer.attach(each)


class _Shapes:
    """Stands for the model in conversions, which ask it for the shapes and dtypes of plain weights."""

    def __init__(self, places: Tensors, dtype: torch.dtype | None) -> None:
        self._places, self._dtype = places, dtype

    def get_parameter(self, name: str) -> torch.Tensor:
        return torch.empty_like(self._places[name], dtype=self._dtype, device="meta")


def _natural_order(name: str) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d{1,9})", name))]


def _check_none_is_skipped(sources: list[str], patterns: list[str]) -> None:
    """Converters stack what they are given, whatever its numbers are."""
    for pattern in dict.fromkeys(patterns):
        names = [_natural_order(name) for name, its in zip(sources, patterns, strict=True) if its == pattern]
        for numbers in zip(*(name[1::2] for name in names), strict=False):
            for before, after in itertools.pairwise(map(int, numbers)):
                if after > before + 1:
                    raise OperandError(f"the checkpoint lacks number {before + 1} of {pattern}.")


class Renamer:
    """Applies a model's key renamings and weight converters to a checkpoint, as `from_pretrained` would."""

    def __init__(self, model: Any, places: Tensors, key_mapping: object, *, is_off: bool) -> None:
        self._model, self._places = model, places
        self._prefix = f"{model.base_model_prefix}." if is_pretrained(model) else ""
        transforms = []
        if is_pretrained(model) and not is_off:
            from transformers.conversion_mapping import get_model_conversion_mapping

            transforms = get_model_conversion_mapping(model, key_mapping)
        self._converters = [each for each in transforms if hasattr(each, "operations")]
        self._renamings = [each for each in transforms if not hasattr(each, "operations")]

    def among(self, name: str, known: Container[str]) -> str | None:
        """The name as it is known: a base model's checkpoint fits one with a head, and the reverse."""
        spellings = (name, name.removeprefix(self._prefix), self._prefix + name)
        return next((each for each in spellings if each in known), None)

    def sort(self, names: list[str]) -> tuple[dict[str, str], list[Conversion]]:
        """The new name of each tensor that is at most renamed, and the conversions that take the others."""
        plain: dict[str, str] = {}
        groups: dict[str, tuple[Any, list[str], list[str]]] = {}
        for source in sorted(names, key=_natural_order):
            name = source
            for renaming in self._renamings:
                name, _ = renaming.rename_source_key(name)
            for converter in self._converters:
                target, pattern = converter.rename_source_key(name)
                if pattern is not None and (target := self.among(target, self._places)):
                    _, sources, patterns = groups.setdefault(target, (converter, [], []))
                    sources.append(source)
                    patterns.append(pattern)
                    break
            else:
                plain[source] = self.among(name, self._places) or self.among(source, self._places) or name
        return plain, [
            (sources, functools.partial(self._convert, target, converter, sources, patterns))
            for target, (converter, sources, patterns) in groups.items()
        ]

    def _convert(
        self,
        target: str,
        converter: Any,
        sources: list[str],
        patterns: list[str],
        tensors: Sequence[torch.Tensor],
        keeps_k_last: bool,
    ) -> Tensors:
        from transformers.core_model_loading import Transpose

        _check_none_is_skipped(sources, patterns)
        converter = copy.deepcopy(converter)
        # Quantisers pack a stack of experts along K, wherever that is. A matrix is packed along its rows.
        if keeps_k_last and self._places[target].ndim == 3:
            converter.operations = [each for each in converter.operations if not isinstance(each, Transpose)]
            if not converter.operations:
                return {target: tensors[0]}
        for pattern, tensor in zip(patterns, tensors, strict=True):
            converter.add_tensor(target, target, pattern, tensor)
        # The numbers that stand for quantised rows must not be cast to the model's dtype.
        model = _Shapes(self._places, tensors[0].dtype if keeps_k_last else None)
        made = converter.convert(target, model=model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}
