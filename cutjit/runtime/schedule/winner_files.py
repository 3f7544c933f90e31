"""The winners file as people edit it. Each winner is read on its own, so that a bad one costs no other."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cutjit.codegen.config import HOW_FIELDS, KernelConfig, as_config, with_a_format
from cutjit.codegen.epilogue import configs
from cutjit.codegen.family import Shape
from cutjit.codegen.spelling import quoted, suggestion
from cutjit.errors import ConfigError

VERSION = 1
MAX_BYTES = 16 << 20
ANY_M = range(1 << 63)

_MOST_BROKEN_LINES = 100
_LAYER_EXTENTS = ("n", "k", "batch", "groups")
_KEYS = ("request", "m", *_LAYER_EXTENTS, "settings", "time_us", "note", "comment")
# A call leaves these open unless it asks for something special, which a winner must then name too.
_NAMED_OR_OPEN = ("quantize_a", "a_format", "gating", "nvcc_flags", *HOW_FIELDS)

_LIST_START = re.compile(r'"winners"\s*:\s*\[', re.IGNORECASE)
_GAP = re.compile(r"[\s,]*")
_NEXT_WINNER_OR_END = re.compile(r"\n[ \t]*\{|\]\s*\}\s*\Z|\Z")
_ROWS = re.compile(r"([0-9]{0,18})\s*(?:\.\.=?|-|\u2013)\s*([0-9]{0,18})")


@dataclass(frozen=True)
class Rule:
    """Settings, and the calls that they are for."""

    request: KernelConfig
    rows: range
    layer: tuple[tuple[str, frozenset[int]], ...]
    """The values of each extent that is named, other than M."""
    settings: KernelConfig

    def serves(self, request: KernelConfig, shape: Shape) -> bool:
        """Whether it is for such calls, at some M."""
        return all(getattr(shape, name) in values for name, values in self.layer) and all(
            (getattr(request, name) or None) == (value or None)
            for name, value in vars(self.request).items()
            if value is not None or name in _NAMED_OR_OPEN
        )

    def overrides(self, earlier: Rule) -> bool:
        covers_rows = self.rows.start <= earlier.rows.start and earlier.rows.stop <= self.rows.stop
        return covers_rows and (self.request, self.layer) == (earlier.request, earlier.layer)


@dataclass(frozen=True, eq=False)
class Line:
    """A winner as it was written. It has a rule, or else a fault."""

    text: str
    place: str
    rule: Rule | None = None
    fault: str | None = None


def settings_of(config: KernelConfig, request: KernelConfig) -> KernelConfig:
    """The fields of `config` that decide only how fast `request` is served."""
    way = config.quantize_a if request.quantize_a and isinstance(config.quantize_a, str) else None
    return KernelConfig(quantize_a=way, **{name: getattr(config, name) for name in HOW_FIELDS})


def _table(name: str, value: Any) -> dict[str, Any]:
    """An object under its keys' canonical names. A null is a key left out."""
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} is an object in braces, not {quoted(value)}.")
    table = {re.sub(r"[ -]", "_", key.strip().lower()): item for key, item in value.items()}
    if len(table) < len(value):
        raise ConfigError(f"{name} gives a key in two spellings; keep one.")
    return {key: item for key, item in table.items() if item is not None}


def _whole(name: str, value: Any) -> int:
    digits = str(value).strip().removesuffix(".0")
    if not re.fullmatch(r"[0-9]{1,18}", digits):
        raise ConfigError(f"{name}={quoted(value)} is not a whole number.")
    return int(digits)


def _rows(value: Any) -> range:
    if isinstance(value, str) and (match := _ROWS.fullmatch(value.strip())) and value.strip()[0] != "-":
        value = [end or None for end in match.groups()]
    ends = value if isinstance(value, list) else [value]
    if len(ends) not in (1, 2):
        raise ConfigError(f'm={quoted(value)} is not a number, [first, last] or a range such as "1..4096".')
    first = ANY_M[0] if ends[0] is None else _whole("m", ends[0])
    last = ANY_M[-1] if ends[-1] is None else _whole("m", ends[-1])
    if first > last:
        raise ConfigError(f"m runs backwards; write [{last}, {first}].")
    return range(first, last + 1)


def _values(name: str, value: Any) -> frozenset[int]:
    items = value if isinstance(value, list) and value else [value]
    return frozenset(_whole(name, item) for item in items)


def read_rule(written: Any) -> Rule:
    """Raises `ConfigError`."""
    fields = _table("A winner", written)
    if unknown := [key for key in fields if key not in _KEYS]:
        remedy = suggestion(unknown[0], _KEYS) or f" It takes {', '.join(_KEYS)}."
        raise ConfigError(f"A winner has no {quoted(unknown[0])}.{remedy}")
    if "settings" not in fields:
        raise ConfigError('A winner needs settings, such as {"tile": [128, 128, 256]}.')
    request = with_a_format(as_config(_table("request", fields.get("request", {}))))
    if request.operation.is_layer:
        raise ConfigError(
            f"op={request.op} has a winner for each of its products, which are op=grouped_gemm."
        )
    if configs.is_encoded(request):  # It quantises the very result that a float32 call gives.
        request = configs.without_encoder(request)[0]
    given = _table("settings", fields["settings"])
    # What one of CUTLASS's class names stands for depends on the request.
    read = request.replace(**dict.fromkeys(HOW_FIELDS) | given)
    tuned = as_config(given).replace(schedule=read.schedule)
    if settings_of(tuned, request) != tuned:
        raise ConfigError(f"settings may hold only {', '.join(HOW_FIELDS)} and the way of quantize_a.")
    layer = tuple((name, _values(name, fields[name])) for name in _LAYER_EXTENTS if name in fields)
    return Rule(request, _rows(fields.get("m")), layer, tuned)


def _line(text: str, place: str, written: Any) -> Line:
    try:
        return Line(text, place, read_rule(written))
    except ConfigError as error:
        return Line(text, place, fault=str(error))


def _lines(text: str, start: int, place: object) -> tuple[list[Line], int]:
    """The winners of the list that opens at `start`, and where it closes. Commas between them are free."""
    lines: list[Line] = []
    decoder, end, counted, number, broken = json.JSONDecoder(), start, 0, 1, 0
    while (start := _end_of(_GAP, text, end)) < len(text) and text[start] != "]":
        number, counted = number + text.count("\n", counted, start), start
        where = f"{place}, line {number}"
        try:
            written, end = decoder.raw_decode(text, start)
        except ValueError as error:
            if (broken := broken + 1) > _MOST_BROKEN_LINES:
                raise ValueError(f"over {_MOST_BROKEN_LINES} of its lines are not JSON") from None
            end = next(_NEXT_WINNER_OR_END.finditer(text, start + 1)).start()
            lines.append(Line(text[start:end].rstrip().rstrip(","), where, fault=f"It is not JSON: {error}."))
        else:
            lines.append(_line(text[start:end], where, written))
    return lines, start


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    return next(pattern.finditer(text, start)).end()


def parse(data: bytes, place: object) -> list[Line]:
    """The winners in a file's contents, usable or not. Raises `ConfigError` if it is no winners file."""
    try:
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
        text = data.decode(json.detect_encoding(data), errors="replace")
        if not text.strip():
            return []
        if not (opening := _LIST_START.search(text)):
            raise ValueError('it has no list of "winners"')
        lines, end = _lines(text, opening.end(), place)
        # The list's own line ends stay, so that a fault after it is reported at its line.
        blank = "\n" * text.count("\n", opening.end(), end)
        frame = _table("The file", json.loads(text[: opening.end()] + blank + (text[end:] or "]}")))
        if (version := frame.get("version", VERSION)) not in (VERSION, str(VERSION)):
            raise ValueError(f"its version is {quoted(version)}, and this cutjit reads {VERSION}")
    except (ValueError, RecursionError) as error:
        reason = str(error).rstrip(".")
        raise ConfigError(f"{place} is not a usable tuning file: {reason}. Mend or remove it.") from None
    return lines


def file_of(winners: Iterable[str]) -> bytes:
    """The contents of a file with these winners' texts."""
    lines = ",\n".join(f"  {text}" for text in winners)
    return f'{{"version": {VERSION}, "winners": [\n{lines}\n]}}\n'.encode()
