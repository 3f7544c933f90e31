"""Binds a product's kernel to checked operands, so that a call has only their addresses left to pack."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cutjit.codegen.legality import Resolved
from cutjit.codegen.operands import INDICES, UP
from cutjit.runtime import abi
from cutjit.runtime.launch import problems
from cutjit.runtime.launch.checks import Checked
from cutjit.runtime.launch.launcher import Launcher
from cutjit.runtime.launch.signatures import Arguments

_FIELDS = abi.Arguments._fields
_MIRRORED = {"a": "b", "b": "a"}
_TRANSPOSED_ORDER = [_FIELDS.index(_MIRRORED.get(name[0], name[0]) + name[1:]) for name in _FIELDS]


class Packer(NamedTuple):
    """Turns what `signatures.read` gives for one problem into the kernel's `ArgumentsWith`."""

    layouts: list[int]
    """They follow the arguments, and so are picked by negative places."""
    pick: Callable[[Arguments], tuple[Any, ...]]
    pack: Callable[..., bytes]

    def __call__(self, arguments: Arguments) -> bytes:
        layouts, pick, pack = self
        return pack(*pick(arguments + layouts))


_PLAIN = Packer([], operator.itemgetter(*range(len(_FIELDS))), abi.ARGUMENTS.pack)


def _packer(checked: Checked, slots: Mapping[str, int], is_transposed: bool) -> Packer:
    if not (checked.layouts or checked.up or checked.indices or is_transposed):
        return _PLAIN
    layouts = [field for layout in (*checked.layouts.values(), *(checked.up or ())) for field in layout]
    if checked.indices:
        layouts += [field for name in INDICES for field in checked.indices.get(name, (0, 0))]
        layouts += [checked.a_height]
    order = list(_TRANSPOSED_ORDER if is_transposed else range(len(_FIELDS)))
    layout_places = iter(range(-len(layouts), 0))
    for operand, layout in checked.layouts.items():
        order += [slots[operand.key], slots[operand.key] + 1, *itertools.islice(layout_places, len(layout))]
    if checked.up:
        order += [*range(slots[UP], slots[UP] + 4), *itertools.islice(layout_places, 6)]
    if checked.indices:
        for name in INDICES:
            count, item_bytes = next(layout_places), next(layout_places)
            # The pointer to an array that is not given is its count: zero.
            order += [slots.get(name, count), count, item_bytes]
        order += layout_places
    packed = abi.arguments_with(len(checked.layouts), checked.up is not None, bool(checked.indices))
    return Packer(layouts, operator.itemgetter(*order), packed.pack)


def bind(
    kernel: Resolved, groups: Sequence[Checked], slots: Sequence[Mapping[str, int]]
) -> tuple[Launcher, list[Packer]]:
    """The launcher of all groups together, and the packer of each."""
    view = kernel.view if kernel.view and kernel.view.is_transposed else None
    if view:
        groups = [problems.transposed(group, view) for group in groups]
    launcher = Launcher(kernel, groups[0].device.index, [group.problem for group in groups])
    return launcher, [_packer(group, own, view is not None) for group, own in zip(groups, slots, strict=True)]
