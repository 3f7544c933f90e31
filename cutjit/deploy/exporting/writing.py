"""Writes the exported file. Needs no torch, no compiler and no GPU."""

import ast
import builtins
import keyword
import os
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cutjit import settings
from cutjit.cache.build import miss
from cutjit.cache.storage import files
from cutjit.cache.tools import flags
from cutjit.codegen.legality import Resolved
from cutjit.codegen.render import render_text
from cutjit.codegen.spelling import quoted
from cutjit.deploy.exporting.functions import Function, Record, function_of
from cutjit.errors import ConfigError
from cutjit.runtime import abi
from cutjit.runtime.kernel import Kernel, LayerKernels

END = "# Exporting again rewrites all that is above this line, and keeps all that is below it."

_CARRIED = (
    Path(abi.__file__),
    *(Path(__file__).with_name(f"{name}.py") for name in ("building", "checking", "calling", "products")),
)
_LINE_LENGTH = 110


def _carried_code() -> tuple[str, str]:
    """The imports of the modules that the file carries, other than of each other, and the rest of them."""
    modules: set[str] = set()
    names: dict[str, set[str]] = {}
    bodies = []
    for path in _CARRIED:
        text = path.read_text(encoding="utf-8")
        imports = [node for node in ast.parse(text).body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in imports:
            into = names.setdefault(str(node.module), set()) if isinstance(node, ast.ImportFrom) else modules
            into.update(map(ast.unparse, node.names))
        bodies.append("\n".join(text.split("\n")[imports[-1].end_lineno :]).strip())
    lines = [f"import {module}" for module in sorted(modules)]
    lines += [
        f"from {m} import {', '.join(sorted(names[m]))}" for m in sorted(names) if not m.startswith("cutjit")
    ]
    return "\n".join(lines), re.sub(r"  # type: ignore\[.*\]", "", "\n\n\n".join(bodies))


def _literal(text: str) -> str:
    """Text as it reads, wherever Python can hold it so."""
    is_plain = all(line.expandtabs().isprintable() for line in text.split("\n"))
    return f"r'''{text}'''" if is_plain and "'''" not in text and text.endswith("\n") else repr(text)


class _Libraries:
    """Numbers the libraries as records name them, and keeps one copy of each header."""

    def __init__(self) -> None:
        self.kernels: list[Kernel] = []
        self._headers: dict[tuple[str, str], str] = {}

    def expression(self, value: Any, indent: str = "    ") -> str:
        if isinstance(value, Resolved):
            if Kernel(value) not in self.kernels:
                self.kernels.append(Kernel(value))
            return f"_LIBRARIES[{self.kernels.index(Kernel(value))}]"
        if not isinstance(value, Record):
            return repr(value)
        inner = f"{indent}    "
        lines = (f"{inner}{name}={self.expression(each, inner)},\n" for name, each in value.fields.items())
        return f"{value.kind}(\n{''.join(lines)}{indent})"

    def _label(self, path: str, text: str) -> str:
        """A header's path, and a number if another kernel has another header there."""
        versions = sum(path == other for other, _ in self._headers)
        return self._headers.setdefault((path, text), f"{path} ({versions + 1})" if versions else path)

    def context(self) -> dict[str, Any]:
        libraries = [
            {
                "title": textwrap.fill(miss.describe(kernel.config.to_dict()), _LINE_LENGTH - 6),
                "source": _literal(kernel.source),
                "headers": {path: self._label(path, text) for path, text in kernel.headers.items()},
                "nvcc_flags": flags.nvcc_flags(kernel.recipe),
            }
            for kernel in self.kernels
        ]
        headers = {label: _literal(text) for (_, text), label in self._headers.items()}
        return {"libraries": libraries, "headers": headers, "link_flags": list(flags.LINK_FLAGS)}


def _docstring(function: Function) -> str:
    def fill(text: str, hanging: str = "") -> str:
        return textwrap.fill(text, _LINE_LENGTH - 7, subsequent_indent=hanging)

    described = (part for each in function.parameters for part in (each, *each.items))
    parameters = "\n".join(fill(f"{each.name}: {each.meaning}.", "    ") for each in described)
    return "\n\n".join((fill(function.summary), parameters, *map(fill, function.notes)))


def _signature(function: Function) -> Iterator[str]:
    yield from (each.name for each in function.parameters if not each.is_keyword)
    if keywords := [each for each in function.parameters if each.is_keyword]:
        yield "*"
        yield from (f"{each.name}={each.default}" if each.default else each.name for each in keywords)


def _is_name(name: Any) -> bool:
    is_word = isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) is not None
    return is_word and not keyword.iskeyword(name)


def _global_names(code: str) -> set[str]:
    return {*compile(code, "", "exec").co_names, *vars(builtins)}


def _named(kernels: Any, taken: set[str]) -> Mapping[str, Kernel]:
    named = kernels if isinstance(kernels, Mapping) and kernels else {"run": kernels}
    for name, kernel in named.items():
        if not isinstance(kernel, Kernel):
            raise ConfigError(
                f"export takes a Kernel, or a dict of them by name, not {quoted(kernel)}. "
                "cutjit.get_kernel and cutjit.select give one."
            )
        if isinstance(kernel, LayerKernels):
            raise ConfigError(f"{name} is a whole expert layer, but only a single operation can be exported.")
        if not _is_name(name) or name in taken:
            fault = "the file needs that name itself" if name in taken else "it is not a plain identifier"
            raise ConfigError(f"{quoted(name)} cannot name a function: {fault}. Choose another.")
    return named


def python_text(kernels: Kernel | Mapping[str, Kernel]) -> str:
    """The file that `export` writes."""
    imports, code = _carried_code()
    libraries, functions = _Libraries(), []
    for name, kernel in _named(kernels, _global_names(f"{imports}\n{code}")).items():
        function = function_of(kernel.resolved)
        functions.append(
            {
                "name": name,
                "signature": ", ".join(_signature(function)),
                "docstring": _docstring(function),
                "parameters": [each.name for each in function.parameters],
                "record": libraries.expression(function.record),
            }
        )
    context = {"imports": imports, "code": code, "functions": functions, "end": END, **libraries.context()}
    return render_text("export.py.j2", context)


def _own_part(path: Path) -> bytes:
    """What a person added to an earlier export."""
    if path.exists() and not path.is_file():
        raise ConfigError(f"{path} is not a file. Name one, such as submission.py.")
    old = path.read_bytes() if path.exists() else b""
    _, end, own = old.replace(b"\r\n", b"\n").partition(f"\n{END}\n".encode())
    if old.strip() and not end and not old.rstrip().endswith(END.encode()):
        raise ConfigError(f"{path} exists, and is not a file that export wrote. Remove it, or name another.")
    return own


def export(kernels: Kernel | Mapping[str, Kernel], path: str | os.PathLike[str]) -> Path:
    """Writes one Python file that builds with `load_inline`, and needs torch and CUTLASS but not cutjit.

    It offers `run` for one kernel, or a function for each name. They take plain tensors, which their
    docstrings describe. Code that was added to the end of an earlier export at `path` is kept.

    Raises `ConfigError` for a name that cannot be a function's, and rather than replace any other file.
    """
    target = settings.read_path(path).resolve()
    files.replace_file(target, python_text(kernels).encode() + _own_part(target))
    return target
