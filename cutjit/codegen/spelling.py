"""Turns the ways in which people write a config's values into the one canonical way."""

import difflib
import itertools
import operator
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

from cutjit.codegen.formats import BLOCK_FORMATS, ELEMENT_BITS, OUT_DTYPES
from cutjit.errors import ConfigError

Reader = Callable[[str, Any], Any]
"""Takes a field's name and a value as written; returns the canonical value or raises `ConfigError`."""

_LARGEST_COUNT = 1 << 20
_WHOLE_NUMBER = re.compile(r"\+?(\d{1,20}(?:_\d{1,20}){0,6})(?:\.0+)?")
GROUPED_DIGITS = re.compile(r"\+?[1-9]\d{0,2}(?:[.,\s]\d{3}){1,6}")
"""Thousands to some, and to others a fraction or a list."""
_WITH_UNIT = re.compile(r"(\d{1,9}) ?([km])", re.IGNORECASE)


def shown(value: object) -> str:
    """A value as it appears in messages and on the command line."""
    if isinstance(value, tuple) and value and all(isinstance(part, int) for part in value):
        return "x".join(map(str, value))
    if isinstance(value, dict) or (isinstance(value, tuple) and value and isinstance(value[0], tuple)):
        return ",".join(f"{name}={each}" for name, each in dict(value).items())
    return str(value).lower() if isinstance(value, bool) else str(value)


def text_of(value: object, convert: Callable[[object], str] = str) -> str:
    """Any value as text. Python refuses to write a huge integer, or lists that nest very deeply."""
    try:
        return convert(value)
    except (ValueError, RecursionError):
        return f"<a huge {type(value).__name__}>"


def quoted(value: object) -> str:
    """A user's value, cut short enough to quote in a message."""
    text = text_of(value, repr)
    return text if len(text) <= 60 else text[:57] + "..."


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word closest to `word`, or nothing."""
    names = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:60].lower(), names, n=1)
    return f" Did you mean {names[close[0]]!r}?" if close else ""


def _squeezed(word: str) -> str:
    return re.sub(r"[\s_-]", "", word.lower()).removeprefix("torch.")


def one_of(
    names: Iterable[str], aliases: Mapping[str, str] | None = None, mistakes: Mapping[str, str] | None = None
) -> Reader:
    """A reader of names, in any letter case and with any separators. It takes torch dtypes too.

    `mistakes` maps patterns of words that only look right to the sentence that says why they are not.
    """
    canonical = tuple(names)
    table = {_squeezed(name): name for name in canonical}
    table |= {_squeezed(alias): name for alias, name in (aliases or {}).items()}

    def read(field: str, value: Any) -> str:
        written = _squeezed(text_of(value))
        if written in table:
            return table[written]
        causes = (f" {why}" for pattern, why in (mistakes or {}).items() if re.fullmatch(pattern, written))
        raise ConfigError(
            f"{field}={quoted(value)} is not one of {', '.join(canonical)}."
            + (next(causes, "") or suggestion(text_of(value), canonical))
        )

    return read


def word(field: str, value: Any) -> str:
    """Reads a name whose legal values only a kernel family knows."""
    if not isinstance(value, str) or not re.fullmatch(r"[\w-]{1,40}", value.strip()):
        raise ConfigError(f"{field}={quoted(value)} is not a name.")
    return value.strip().lower().replace("-", "_")


def whole_number(field: str, value: Any) -> int | None:
    """The whole number that a value is or spells, if any. Raises `ConfigError` if it reads in two ways."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    if not isinstance(value, str):
        try:
            return None if isinstance(value, bool) else operator.index(value)
        except TypeError:
            return None
    text = value.strip()
    if GROUPED_DIGITS.fullmatch(text):
        other = "be a decimal point" if "." in text else "divide a list"
        digits = re.sub(r"\D", "", text)
        raise ConfigError(
            f"{field}={quoted(value)} is ambiguous: its separator may mark thousands, or {other}. "
            f"Write each number in digits alone, such as {digits}."
        )
    if unit := _WITH_UNIT.fullmatch(text):
        decimal, binary = (int(unit[1]) * base ** (1 + (unit[2] in "mM")) for base in (1000, 1024))
        raise ConfigError(f"{field}={quoted(value)} is ambiguous: write {decimal} or {binary}.")
    match = _WHOLE_NUMBER.fullmatch(text)
    return int(match[1]) if match else None


def count(field: str, value: Any) -> int:
    """Reads a positive whole number."""
    number = whole_number(field, value)
    if number is None or not 1 <= number <= _LARGEST_COUNT:
        raise ConfigError(f"{field}={quoted(value)} is not a whole number from 1 to {_LARGEST_COUNT}.")
    return number


def sides(text: str) -> list[str]:
    """The parts of `128x128x256` or `(128, 128, 256)`. A comma that may mark thousands divides nothing."""
    text = text.strip().strip("()[]")
    by_crosses = re.split(r"[xX\u00d7*]", text)
    return by_crosses if len(by_crosses) > 1 else re.split(r",(?!0\d\d)", text)


def _counts(field: str, value: Any, length: int, wanted: str) -> list[int]:
    parts = sides(value) if isinstance(value, str) else value
    is_ordered = not isinstance(parts, Mapping | Set | bytes)
    try:
        numbers = (
            [whole_number(field, part) or 0 for part in itertools.islice(parts, 4)] if is_ordered else []
        )
    except TypeError:
        numbers = []
    if len(numbers) != length or not all(1 <= number <= _LARGEST_COUNT for number in numbers):
        raise ConfigError(f"{field}={quoted(value)} is not {wanted}.")
    return numbers


def extents(field: str, value: Any) -> tuple[int, int, int]:
    """Reads (M, N, K) from a sequence or from text such as `128x128x256`."""
    m, n, k = _counts(field, value, 3, "three positive whole numbers (M, N, K), such as 128x128x256")
    return m, n, k


def sides_of_result(field: str, value: Any) -> tuple[int, int]:
    """Reads (M, N), as `extents` does."""
    m, n = _counts(field, value, 2, "two positive whole numbers (M, N), such as 128x32")
    return m, n


def flags(field: str, value: Any) -> tuple[str, ...]:
    """Reads compiler flags from a sequence, or from text that is split as a shell would split it."""
    if isinstance(value, Mapping):
        raise ConfigError(f"{field}={quoted(value)} is a table, not a list of flags.")
    try:
        words = tuple(shlex.split(value) if isinstance(value, str) else value)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{field}={quoted(value)} is not a list of flags: {error}.") from None
    for flag in words:
        if not isinstance(flag, str) or not flag.strip() or not flag.isprintable():
            raise ConfigError(f"{field} holds {quoted(flag)}, but each flag must be one line of text.")
    return words


_TRUTHS = dict.fromkeys(("no", "off", "0"), "false") | dict.fromkeys(("yes", "on", "1"), "true")
_truth = one_of(("false", "true"), _TRUTHS)
_way_to_quantize = one_of(("false", "true", "fused", "separate"), _TRUTHS)


def truth(field: str, value: Any) -> bool:
    return bool(_truth(field, value) == "true")


def way_to_quantize(field: str, value: Any) -> bool | str:
    """Reads `quantize_a`: a truth value, or the name of a way."""
    name: str = _way_to_quantize(field, value)
    return name == "true" if name in ("false", "true") else name


_FP8_PREFIXES = ("", "f8", "fp8", "float8")
element_format = one_of(
    ELEMENT_BITS,
    {
        **dict.fromkeys(("fp16", "f16", "half"), "float16"),
        **dict.fromkeys(("bf16", "bfloat"), "bfloat16"),
        **dict.fromkeys(("fp32", "f32", "float"), "float32"),
        **dict.fromkeys(("fp8", "f8", "float8"), "float8_e4m3fn"),
        **{f"{prefix}e4m3{end}": "float8_e4m3fn" for prefix in _FP8_PREFIXES for end in ("", "fn")},
        **{f"{prefix}e5m2": "float8_e5m2" for prefix in _FP8_PREFIXES},
        **dict.fromkeys(("nvf4", "nvfp4_e2m1"), "nvfp4"),
        **dict.fromkeys(("mxf4", "mxfp4_e2m1"), "mxfp4"),
        **dict.fromkeys(("mxf8", "mxfp8_e4m3"), "mxfp8"),
    },
    mistakes={
        r"(fp?|float)4|(fp?4|float4)?e2m1.*": "nvfp4 and mxfp4 share it, and differ in their scales.",
        r".*fnuz": "That is AMD's encoding, whose exponent has another bias.",
        r"nf4|u?int[48]": "No format here has those values; quantise the original weights again.",
    },
)


def block_format(field: str, value: Any) -> str:
    name: str = element_format(field, value)
    if name not in BLOCK_FORMATS:
        raise ConfigError(f"{field}={name} has no scales; it must be one of {', '.join(BLOCK_FORMATS)}.")
    return name


def dtypes(field: str, value: Any) -> tuple[tuple[str, str], ...]:
    """Reads a dtype for each of some names: a mapping, its items, or text such as `h=float32,r=float16`."""
    try:
        words = re.findall(r"[^\s,=:{}\"']+", value) if isinstance(value, str) else None
        items = value if words is None else zip(words[::2], words[1::2], strict=True)
        given = {name: element_format(f"{field}[{quoted(name)}]", each) for name, each in dict(items).items()}
    except ConfigError:
        raise
    except (TypeError, ValueError):
        raise ConfigError(
            f"{field}={quoted(value)} does not give dtypes by name, as in stream=float32."
        ) from None
    for name, dtype in given.items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise ConfigError(f"{field} names {quoted(name)}, which is no operand's name.")
        if dtype not in OUT_DTYPES:
            raise ConfigError(f"{field} gives {name} {dtype}, but a matrix is {' or '.join(OUT_DTYPES)}.")
    return tuple(sorted(given.items()))


scale_layout = one_of(("row_major", "128x4", "aiter"), {"row": "row_major"})
data_layout = one_of(
    ("row_major", "column_major", "aiter", "prepared", "indexed"),
    {"row": "row_major", **dict.fromkeys(("col", "column", "col_major"), "column_major")},
)
scale_rounding = one_of(("even", "floor", "ceil"))
