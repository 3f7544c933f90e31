"""How commands print: reports on stdout, decorated only on a terminal; everything else on stderr."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

JsonOption = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def say(text: str) -> None:
    print(text)


def warn(text: str) -> None:
    print(text, file=sys.stderr)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints one line a row, never wrapped or cut, so that keys can be copied and lines can be filtered."""
    lines = [list(headers), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    heading, *body = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    typer.secho(heading, bold=True)
    for line in body:
        print(line)


def print_code(text: str, language: str) -> None:
    """Highlights code on a terminal, and passes it unchanged to a pipe."""
    if not sys.stdout.isatty():
        sys.stdout.write(text if text.endswith("\n") else text + "\n")
        return
    from rich.console import Console
    from rich.syntax import Syntax

    highlighted = Syntax(text, language, theme="ansi_dark").highlight(text.rstrip("\n"))
    Console().print(highlighted, soft_wrap=True, end="")
