"""The Python blocks of each page run in order, as one script."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}


@pytest.mark.parametrize("name", [name for name, blocks in SCRIPTS.items() if blocks])
def test_a_page_runs(name, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(SCRIPTS[name]), name, "exec"), {"__name__": "page"})
    assert capsys.readouterr().out


def test_the_reference_is_that_of_the_docstrings():
    namespace = runpy.run_path(str(ROOT / "docs" / "reference.py"))
    assert namespace["PAGE"].read_text() == namespace["build_page"](), "Run `make docs`."
