import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

import truepost as tp

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [name for name in PAGES if PYTHON_BLOCK.search(PAGES[name].read_text())]
)
def test_page_code_blocks_execute(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Dataclasses look up their module in sys.modules.
    monkeypatch.setitem(sys.modules, "page", module := ModuleType("page"))
    for block in PYTHON_BLOCK.findall(PAGES[page].read_text()):
        exec(compile(block, page, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[page].read_text())
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def test_api_page_lists_every_top_level_name():
    text = PAGES["api.md"].read_text()
    assert [name for name in tp.__all__ if f"`tp.{name}" not in text] == []
