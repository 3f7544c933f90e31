"""What transformers knows about its models' checkpoints. For any other model, there is nothing to know."""

import copy
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Sequence
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]
Conversion = tuple[list[str], Callable[[Sequence[torch.Tensor], bool], Tensors]]

# Older checkpoints hold these buffers, which a model computes.
_COMPUTED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


def is_pretrained(model: object) -> bool:
    """Whether it is a model of transformers 5, whose weight converters came with that release."""
    if "transformers.core_model_loading" not in sys.modules:
        return False
    return isinstance(model, sys.modules["transformers"].PreTrainedModel)


def _matching(patterns: Collection[str] | None, names: Collection[str]) -> set[str]:
    return {name for pattern in patterns or () for name in filter(re.compile(pattern).search, names)}


def may_lack(model: Any, missing: Collection[str], *, ties_later: bool) -> set[str]:
    """While `from_pretrained` loads a model its tied weights are apart, and one of them will do for all."""
    if not is_pretrained(model):
        return set()
    ties: dict[str, set[str]] = defaultdict(set)
    for target, source in model.all_tied_weights_keys.items() if ties_later else ():
        ties[source] |= {target, source}
    tied = {name for names in ties.values() if not names.issubset(missing) for name in names}
    return tied.intersection(missing) | _matching(model._keys_to_ignore_on_load_missing, missing)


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
    """Stands for the model in conversions, which ask it for the shapes of plain weights."""

    def __init__(self, places: Tensors) -> None:
        self.get_parameter = places.__getitem__


def _natural_order(name: str) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d{1,9})", name))]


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
            (sources, functools.partial(self._convert, target, converter, patterns))
            for target, (converter, sources, patterns) in groups.items()
        ]

    def _convert(
        self,
        target: str,
        converter: Any,
        patterns: list[str],
        tensors: Sequence[torch.Tensor],
        keeps_k_last: bool,
    ) -> Tensors:
        from transformers.core_model_loading import Transpose

        converter = copy.deepcopy(converter)
        if keeps_k_last:
            converter.operations = [each for each in converter.operations if not isinstance(each, Transpose)]
            if not converter.operations:
                return {target: tensors[0]}
        for pattern, tensor in zip(patterns, tensors, strict=True):
            converter.add_tensor(target, target, pattern, tensor)
        made = converter.convert(target, model=_Shapes(self._places), config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}
