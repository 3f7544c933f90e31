"""A shape on the command line: `--shape`, `--batch`, `--groups` and `--top-k`."""

from typing import Annotated, Any

import typer

from cutjit.codegen.operations import operation_of
from cutjit.codegen.spelling import quoted, sides, whole_number
from cutjit.errors import ConfigError

BatchOption = Annotated[int | None, typer.Option(help="The shape's batch.")]
GroupsOption = Annotated[int | None, typer.Option(help="The shape's groups; M is then their total.")]
TopKOption = Annotated[int | None, typer.Option(help="For moe, the experts of each token; M counts tokens.")]


def read_extents(
    op: str | None, text: str, batch: int | None, groups: int | None, top_k: int | None
) -> dict[str, Any]:
    """As a workload has them. `80+176x4096x7168` gives each group's own M."""
    parts = sides(text)
    if op is None:
        raise ConfigError("The config needs op.")
    names = ("m", "n", "k") if operation_of(op).has_n or len(parts) == 3 else ("m", "k")
    has_group_rows = operation_of(op).groupings and not operation_of(op).is_layer
    terms = parts[0].strip().removeprefix("+").split("+") if has_group_rows else parts[:1]
    rows, others = ([whole_number("--shape", part) for part in each] for each in (terms, parts[1:]))
    if len(parts) != len(names) or None in (*rows, *others):
        raise ConfigError(f"--shape {quoted(text)} is not {'x'.join(names).upper().replace('X', 'x')}.")
    if len(rows) > 1 and groups not in (None, len(rows)):
        raise ConfigError(f"--groups is {groups}, but --shape has {len(rows)} groups. Leave it out.")
    extents = dict(zip(names, (rows if len(rows) > 1 else rows[0], *others), strict=True))
    counts = {"batch": batch, "groups": None if len(rows) > 1 else groups, "top_k": top_k}
    return extents | {name: count for name, count in counts.items() if count is not None}
