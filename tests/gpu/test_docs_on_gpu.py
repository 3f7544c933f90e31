import pytest
from documentation import pages_needing


@pytest.mark.parametrize("page", pages_needing("gpu"), ids=str)
def test_snippets_run(page, tmp_path):
    page.run(tmp_path)
