"""Turns the ways in which people write a config's values into the one canonical way."""

import difflib
import operator
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cutjit.codegen.formats import ELEMENT_BITS
from cutjit.errors import ConfigError

Reader = Callable[[str, Any], Any]
"""Takes a field's name and a value as written; returns the canonical value or raises `ConfigError`."""

_LARGEST_COUNT = 1 << 20


def shown(value: object) -> str:
    """A value as it appears in messages and on the command line."""
    if isinstance(value, tuple) and value and all(isinstance(part, int) for part in value):
        return "x".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def quoted(value: object) -> str:
    """A user's value, cut short enough to quote in a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word closest to `word`, or nothing."""
    close = difflib.get_close_matches(word[:60].lower(), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _squeezed(word: str) -> str:
    return re.sub(r"[\s_-]", "", word.lower()).removeprefix("torch.")


def one_of(names: Iterable[str], aliases: Mapping[str, str] | None = None) -> Reader:
    """A reader of names, in any letter case and with any separators. It takes torch dtypes too."""
    canonical = tuple(names)
    table = {_squeezed(name): name for name in canonical}
    table |= {_squeezed(alias): name for alias, name in (aliases or {}).items()}

    def read(field: str, value: Any) -> str:
        name = table.get(_squeezed(str(value)))
        if name is None:
            raise ConfigError(
                f"{field}={quoted(value)} is not one of {', '.join(canonical)}."
                + suggestion(str(value), canonical)
            )
        return name

    return read


def word(field: str, value: Any) -> str:
    """Reads a name whose legal values only a kernel family knows."""
    if not isinstance(value, str) or not re.fullmatch(r"[\w-]{1,40}", value.strip()):
        raise ConfigError(f"{field}={quoted(value)} is not a name.")
    return value.strip().lower().replace("-", "_")


def count(field: str, value: Any) -> int:
    """Reads a positive whole number."""
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        number = 0
    if isinstance(value, bool) or not 1 <= number <= _LARGEST_COUNT:
        raise ConfigError(f"{field}={quoted(value)} is not a whole number from 1 to {_LARGEST_COUNT}.")
    return number


def extents(field: str, value: Any) -> tuple[int, int, int]:
    """Reads (M, N, K) from a sequence or from text such as `128x128x256`."""
    parts = re.split(r"[xX\u00d7,]", value.strip("()[] ")) if isinstance(value, str) else value
    try:
        m, n, k = parts
        return count(field, m), count(field, n), count(field, k)
    except (TypeError, ValueError):
        raise ConfigError(
            f"{field}={quoted(value)} is not three positive whole numbers (M, N, K), such as 128x128x256."
        ) from None


def flags(field: str, value: Any) -> tuple[str, ...]:
    """Reads compiler flags from a sequence, or from text that is split as a shell would split it."""
    try:
        words = tuple(shlex.split(value) if isinstance(value, str) else value)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{field}={quoted(value)} is not a list of flags: {error}.") from None
    for flag in words:
        if not isinstance(flag, str) or not flag.strip() or not flag.isprintable():
            raise ConfigError(f"{field} holds {quoted(flag)}, but each flag must be one line of text.")
    return words


_way_to_quantize = one_of(("false", "true", "fused", "separate"))


def way_to_quantize(field: str, value: Any) -> bool | str:
    """Reads `quantize_a`: a truth value, or the name of a way."""
    name: str = _way_to_quantize(field, value)
    return name == "true" if name in ("false", "true") else name


element_format = one_of(
    ELEMENT_BITS,
    {
        **dict.fromkeys(("fp16", "f16", "half"), "float16"),
        "bf16": "bfloat16",
        **dict.fromkeys(("fp32", "f32", "float"), "float32"),
        **dict.fromkeys(("fp8", "e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3"), "float8_e4m3fn"),
        **dict.fromkeys(("e5m2", "fp8_e5m2"), "float8_e5m2"),
    },
)
scale_layout = one_of(("row_major", "128x4", "aiter"), {"row": "row_major"})
data_layout = one_of(
    ("row_major", "column_major", "aiter", "prepared"),
    {"row": "row_major", **dict.fromkeys(("col", "column", "col_major"), "column_major")},
)
scale_rounding = one_of(("even", "floor", "ceil"))
