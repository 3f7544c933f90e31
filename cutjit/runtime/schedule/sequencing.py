"""Works out the steps by which a given kernel computes a call."""

from __future__ import annotations

from typing import Any

from cutjit.codegen import shortlist
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.decoding import Decoding
from cutjit.codegen.family import Alignment
from cutjit.codegen.formats import BLOCK_FORMATS, ELEMENT_BITS, FORMATS, has_global_scale
from cutjit.codegen.legality import Resolved, resolve
from cutjit.codegen.operands import INDICES, UP, key_of
from cutjit.runtime.schedule.calls import AMPLE_ALIGNMENT_BYTES, Placement, layouts_of
from cutjit.runtime.schedule.steps import (
    Combine,
    Convert,
    Copy,
    CopyBack,
    CopyPart,
    Decode,
    FindScale,
    Finish,
    Gather,
    MaskRows,
    Multiply,
    OwnScale,
    Quantize,
    Sort,
    SplitVectors,
    SpreadScale,
    Step,
    side_of,
)

_SCALE_TILE_COLUMNS = 4


class _Steps:
    def __init__(self, resolved: Resolved, stored: KernelConfig, placement: Placement) -> None:
        self.steps: list[Step] = []
        self._resolved, self._stored, self._placement = resolved, stored, placement
        self._needs = shortlist.alignment(resolved)
        self._alignments = dict(placement.alignments)
        self._replaced: dict[str, str] = {}
        self._factors: dict[str, dict[str, str]] = {}

    def _held(self, name: str) -> str:
        return self._replaced.get(name, name)

    def _replace(self, name: str, suffix: str, kind: type[Step], *fields: Any) -> None:
        self.steps.append(kind(self._held(name), f"{name}.{suffix}", *fields))
        self._replaced[name] = self.steps[-1].target

    def _is_short(self, name: str, needed_bytes: int = 1) -> bool:
        return self._alignments.get(name, AMPLE_ALIGNMENT_BYTES) < needed_bytes

    def _plain(self, name: str, needed_bytes: int) -> None:
        layout = layouts_of(self._resolved.requested, side_of(name))[0]
        stored = layouts_of(self._stored, side_of(name))[0]
        if (layout != stored and stored != "indexed") or self._is_short(name, needed_bytes):
            self._replace(name, "copy", Copy, layout)

    def _gather(self) -> None:
        if self._stored.a_layout == "indexed" and self._resolved.requested.a_layout != "indexed":
            self._replace("a", "gathered", Gather)

    def _block_scaled(self, name: str, needed_bytes: int) -> None:
        format, needs = getattr(self._stored, side_of(name)), self._needs
        source, target = (
            layouts_of(each, side_of(name)) for each in (self._stored, self._resolved.requested)
        )
        if self._is_short(f"{name}_global_scale"):
            self._replace(name, "global_scale", CopyPart, "global_scale")
        if name == "b" and self._placement.has_tiled_vectors:
            return self._replace(name, "split", SplitVectors, target)
        if self._is_short(name, needed_bytes if source[0] == target[0] else AMPLE_ALIGNMENT_BYTES):
            self._replace(name, "data", CopyPart, "data")
        has_padding = self._placement.k_multiple < FORMATS[format].block * _SCALE_TILE_COLUMNS
        if source != target:
            self._replace(name, "converted", Convert, converter(format, source, target, self._stored.arch))
        elif source[1] != "row_major" and (
            self._is_short(f"{name}_scales", needs.swizzled_scale_bytes)
            or (needs.needs_zero_scale_padding and has_padding)
        ):
            self._replace(name, "scales", CopyPart, "scales")
        return None

    def _quantize_a(self) -> None:
        stored, quantizer, given = self._stored, self._resolved.quantizer, self._placement.a_global_scale
        # The scale of an indexed A is that of all its rows, wherever they go.
        by_offsets, scale = stored.grouping == "offsets" and not stored.is_routed, "a_global_scale"
        if (
            has_global_scale(stored.rounded_format)
            and not given
            and (stored.grouping == "offsets" or not quantizer)
        ):
            if by_offsets:
                self.steps.append(MaskRows(self._held("a"), "a.grouped"))
            finder = KernelConfig(op="quantize", a=stored.a, out_dtype=stored.b, out_scale_layout="row_major")
            kernel = quantizer or resolve(finder.replace(arch=stored.arch))
            self._replaced[scale] = f"{scale}.found"
            self.steps.append(
                FindScale("a.grouped" if by_offsets else self._held("a"), self._held(scale), kernel)
            )
        self._gather()
        if not quantizer:
            if self._is_short(scale):
                self._replace(scale, "copy", Copy)
            return
        if given == "by_group":
            self._replace(scale, "by_row", SpreadScale)
        held = self._replaced.pop(scale, scale if given else None)
        self._replace("a", "quantized", Quantize, quantizer, held)
        if self._placement.k_multiple * ELEMENT_BITS[str(stored.rounded_format)] // 8 < self._needs.a_bytes:
            self._replace("a", "data", CopyPart, "data")

    def _decode(self, decoding: Decoding) -> None:
        gating, operands = self._resolved.config.gating, dict(decoding.factors)
        owners = {"a": ("a",), "b": ("gate", "up") if gating else ("acc",), UP: ("acc",)}
        if gating == "pair":
            owners |= {"b": ("gate",), UP: ("up",)}
        offsets = self._held("offsets") if self._stored.grouping == "offsets" else None
        for name in ("a", "b", UP)[: 2 + self._stored.takes_up]:
            if decoder := self._resolved.decoders.get(side_of(name)):
                own = {
                    key_of(operands[each]): f"{name}.{operands[each]}"
                    for each in owners[name]
                    if each in operands
                }
                self._factors[name] = own
                self._replace(
                    name, "decoded", Decode, decoder, (*own.values(),), gating == "interleaved", offsets
                )

    def _multiply(self, target: str, weights: str = "b") -> None:
        """`weights` take the place of `b`."""
        read = ("a", weights, *[UP] * self._resolved.config.takes_up)
        factors = {key: held for name in read for key, held in self._factors.get(name, {}).items()}
        replaced = self._replaced | factors | ({"b": self._held(UP)} if weights == UP else {})
        self.steps.append(Multiply(self._held("a"), target, self._resolved.product, replaced))

    def _results(self, needs: Alignment) -> None:
        stored = self._stored
        row_bytes = self._placement.out_row_multiple * ELEMENT_BITS[str(stored.out_dtype)] // 8
        if self._resolved.encoder:
            self._replaced["out"] = "out.float32"
        elif self._is_short("out", needs.out_bytes) or (
            needs.writes_past_rows and row_bytes < needs.out_bytes
        ):
            self._replace("out", "copy", Copy)
        for operand in stored.operands:
            if operand.is_matrix and self._is_short(operand.key, needs.out_bytes):
                self._replace(operand.key, "copy", Copy)

    def _unfused(self, finisher: Resolved) -> None:
        self._multiply("out.sums")
        up = {"b": "out.up"} if self._stored.takes_up else {}
        if up:
            self._multiply(up["b"], UP)
        self._results(shortlist.alignment(finisher))
        replaced = {name: held for name, held in self._replaced.items() if name != "b"}
        self.steps.append(Finish("out.sums", self._held("out"), finisher, replaced | up))

    def _deliver(self) -> None:
        encoder, scale = self._resolved.encoder, None
        for name in (
            each.key for each in self._stored.operands if each.result and each.key in self._replaced
        ):
            self.steps.append(CopyBack(self._held(name), name))
        if encoder:
            if has_global_scale(encoder.config.out_dtype):
                self.steps.append(OwnScale("out_global_scale", scale := "out_global_scale.own"))
            self.steps.append(Quantize(self._held("out"), "out", encoder, scale))
        elif "out" in self._replaced:
            self.steps.append(CopyBack(self._held("out"), "out"))

    def product(self) -> None:
        resolved, needs = self._resolved, self._needs
        a_bytes = shortlist.alignment(resolved.quantizer).a_bytes if resolved.quantizer else needs.a_bytes
        for name in filter(self._is_short, ("offsets", *INDICES)):
            self._replace(name, "copy", Copy)
        for name in ("a", "b", UP)[: 2 + self._stored.takes_up]:
            is_block_scaled = getattr(self._stored, side_of(name)) in BLOCK_FORMATS
            needed_bytes = a_bytes if name == "a" else needs.b_bytes
            (self._block_scaled if is_block_scaled else self._plain)(name, needed_bytes)
        if self._stored.quantize_a:
            self._quantize_a()
        else:
            self._gather()
        if resolved.decoding:
            self._decode(resolved.decoding)
        if resolved.finisher:
            self._unfused(resolved.finisher)
        else:
            self._results(needs)
            self._multiply(self._held("out"))
        self._deliver()

    def rewriting(self) -> None:
        """Of A in another format or other layouts."""
        resolved, needed_bytes = self._resolved, self._needs.a_bytes
        if self._stored.a not in BLOCK_FORMATS:
            self._plain("a", needed_bytes)
            given = "a_global_scale" if self._placement.a_global_scale else None
            self.steps.append(Quantize(self._held("a"), "out", resolved, given))
            return
        if resolved.config.a_layout != resolved.config.out_layout and self._is_short("a", needed_bytes):
            self._replace("a", "data", CopyPart, "data")
        self.steps.append(Convert(self._held("a"), "out", resolved))


def converter(format: str, source: tuple[str, str], target: tuple[str, str], arch: str | None) -> Resolved:
    """The kernel that takes values from one data layout and scale layout to another."""
    names = ("a_layout", "a_scale_layout", "out_layout", "out_scale_layout")
    layouts = dict(zip(names, (*source, *target), strict=True))
    return resolve(KernelConfig(op="quantize", a=format, out_dtype=format, arch=arch, **layouts))


def routing_steps(router: Resolved) -> tuple[Sort, Combine]:
    return Sort("expert_ids", "offsets", router), Combine("results", "out", router)


def steps_for(resolved: Resolved, stored: KernelConfig, placement: Placement) -> tuple[Step, ...]:
    """How a kernel computes operands with the formats and layouts of `stored`."""
    if stored.operation.has_epilogue and not stored.operation.multiplies:
        return (Finish("a", "out", resolved, {}),)
    if stored.op == "decode":
        return (Decode("a", "out", resolved),)
    if stored.op == "route":
        return routing_steps(resolved)
    steps = _Steps(resolved, stored, placement)
    (steps.product if stored.operation.multiplies else steps.rewriting)()
    return tuple(steps.steps)
