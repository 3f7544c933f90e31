"""The docs' snippets run, and their names and links exist."""

import ast
import re

import pytest
from documentation import PAGES, pages_needing

import cutjit


@pytest.mark.parametrize("page", pages_needing("host"), ids=str)
def test_snippets_run(page, tmp_path):
    page.run(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_even_snippets_that_cannot_run_here_are_python_and_use_public_names(page):
    for block in page.blocks:
        for node in ast.walk(ast.parse(block.text)) if block.language == "python" else ():
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "cutjit":
                assert node.attr in (*cutjit.__all__, "__version__"), f"line {block.first_line + node.lineno}"


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.path.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not (page.path.parent / target).exists()] == []
