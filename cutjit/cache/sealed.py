"""JSON files that carry their format's version and their own checksum."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

FORMAT = 1


class DamagedError(Exception):
    """Stored data cannot be used. The message is a clause that says why."""


class NewerFormatError(DamagedError):
    """Stored data is in a format that only a later cutjit reads."""


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _encode(fields: Mapping[str, Any]) -> bytes:
    return json.dumps(fields, indent=1).encode() + b"\n"


def seal(fields: Mapping[str, Any]) -> bytes:
    versioned = {"format": FORMAT, **fields}
    return _encode(versioned | {"checksum": checksum(_encode(versioned))})


def unseal(data: bytes, name: str) -> dict[str, Any]:
    """The fields that were sealed. Raises `DamagedError` if any byte of the file `name` has changed."""
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise DamagedError(f"{name} is not a JSON object")
    version = fields.pop("format", None)
    if isinstance(version, int) and version > FORMAT:
        raise NewerFormatError(f"{name} has format {version}, and this cutjit reads format {FORMAT}")
    fields.pop("checksum", None)
    if seal(fields) != data:
        raise DamagedError(f"{name} does not match its checksum")
    return fields
