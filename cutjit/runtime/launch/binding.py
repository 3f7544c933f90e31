"""Binds a product's kernel to checked operands, so that a call has only their addresses left to pack."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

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


class Packer:
    """Turns what `signatures.read` gives for one problem into the kernel's `ArgumentsWith`."""

    def __init__(self, checked: Checked, slots: Mapping[str, int], is_transposed: bool) -> None:
        self.layouts = [
            field for layout in (*checked.layouts.values(), *(checked.up or ())) for field in layout
        ]
        """They follow the arguments, and so are picked by negative places."""
        if checked.indices:
            self.layouts += [field for name in INDICES for field in checked.indices.get(name, (0, 0))]
            self.layouts += [checked.a_height]
        order = list(_TRANSPOSED_ORDER if is_transposed else range(len(_FIELDS)))
        layout_places = iter(range(-len(self.layouts), 0))
        for operand, layout in checked.layouts.items():
            order += [slots[operand.key], slots[operand.key] + 1, *(next(layout_places) for _ in layout)]
        if checked.up:
            order += [*range(slots[UP], slots[UP] + 4), *(next(layout_places) for _ in range(6))]
        if checked.indices:
            for name in INDICES:
                count, item_bytes = next(layout_places), next(layout_places)
                # The pointer to an array that is not given is its count: zero.
                order += [slots.get(name, count), count, item_bytes]
            order += layout_places
        self.pick = operator.itemgetter(*order)
        self.pack = abi.arguments_with(
            len(checked.layouts), checked.up is not None, bool(checked.indices)
        ).pack

    def __call__(self, arguments: Arguments) -> bytes:
        return self.pack(*self.pick(arguments + self.layouts))


def bind(
    kernel: Resolved, groups: Sequence[Checked], slots: Sequence[Mapping[str, int]]
) -> tuple[Launcher, list[Packer]]:
    """The launcher of all groups together, and the packer of each."""
    view = kernel.view if kernel.view and kernel.view.is_transposed else None
    if view:
        groups = [problems.transposed(group, view) for group in groups]
    launcher = Launcher(kernel, groups[0].device.index, [group.problem for group in groups])
    return launcher, [Packer(group, own, view is not None) for group, own in zip(groups, slots, strict=True)]
