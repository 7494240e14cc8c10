"""The examples in docstrings, the README and the manual run."""

import doctest
import re

import pytest
import torch

import torch_softmax_ext as ext
from tests.support import ROOT

PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]
    if PYTHON_BLOCK.search(page.read_text())
]


@pytest.mark.parametrize("name", [name for name in ext.__all__ if callable(getattr(ext, name))])
def test_every_public_name_has_a_docstring_example_that_runs(name):
    finder = doctest.DocTestFinder(recurse=False)
    (example,) = finder.find(getattr(ext, name), name, extraglobs={"torch": torch})
    results = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example)
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": page.stem}
    for block in PYTHON_BLOCK.finditer(text):
        blank_lines = "\n" * text.count(
            "\n", 0, block.start(1)
        )  # a traceback shows the page's line
        exec(compile(blank_lines + block[1], page, "exec"), namespace)


def test_links_between_pages_lead_to_files():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
        for target in re.findall(r"\]\((?!\w+:)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
