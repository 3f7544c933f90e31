"""Runs the Python snippets of a page, in order, as one program in an empty folder.

The line above a fence may be `<!-- not run: why -->`, or `<!-- file: NAME -->` to save the block as a file.
A block of shell commands is run in its turn if that line is `<!-- run -->`.
"""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]

_BLOCK = re.compile(r"(?:^<!-- ([^\n]*) -->\n+)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_BUILDS = re.compile(r"\.(build|load|prewarm)\(|\.(ptx|sass|resources)\b")


@dataclass(frozen=True)
class Block:
    note: str
    language: str
    text: str
    first_line: int

    @property
    def is_run(self):
        is_snippet = self.language == "python" and not self.note.startswith(("not run", "file"))
        return is_snippet or self.note == "run"

    @property
    def python(self):
        script = f'cutjit() {{ {shlex.quote(sys.executable)} -m cutjit "$@"; }}\n{self.text}'
        run = f"import subprocess; subprocess.run(['sh', '-ec', {script!r}], check=True)\n"
        return self.text if self.language == "python" else run


@dataclass(frozen=True)
class Page:
    path: Path

    def __str__(self):
        return str(self.path.relative_to(ROOT))

    @property
    def blocks(self):
        text = self.path.read_text(encoding="utf-8")
        return [Block(m[1] or "", m[2], m[3], text.count("\n", 0, m.start(3))) for m in _BLOCK.finditer(text)]

    @property
    def program(self):
        """The snippets that run, each on the lines that it has in the page."""
        program = ""
        for block in self.blocks:
            if block.is_run:
                program += "\n" * (block.first_line - program.count("\n")) + block.python
        return program

    @property
    def need(self):
        """The name of the tests' folder whose machines can run the page; None if there is nothing to run."""
        program = self.program
        return (
            "gpu"
            if "cuda" in program
            else "build"
            if _BUILDS.search(program)
            else "host"
            if program
            else None
        )

    def save_files(self, folder):
        for block in self.blocks:
            if block.note.startswith("file:"):
                path = folder / block.note.removeprefix("file:").strip()
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(block.text)

    def run(self, folder):
        self.save_files(folder)
        script = folder / f"{self.path.stem}_md.py"
        script.write_text(self.program)
        search_path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
        commands = os.pathsep.join((sysconfig.get_path("scripts"), *os.get_exec_path()))
        environment = os.environ | {"PYTHONPATH": search_path, "PATH": commands}
        done = subprocess.run(
            [sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{self}:\n{done.stderr}"


PAGES = [Page(path) for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")))]


def pages_needing(need):
    return [page for page in PAGES if page.need == need]
