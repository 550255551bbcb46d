"""The notebooks execute without errors, and their committed outputs render without a kernel."""

import re
from contextlib import suppress
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellTimeoutError

import truepost as tp

NOTEBOOK_DIRECTORY = Path(__file__).resolve().parents[1] / "notebooks"
NOTEBOOKS = sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb"))
for_each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

# A widget catches its callback's exceptions, so each callback is called directly.
MOVE_SLIDERS = """
from inspect import isfunction

functions = filter(isfunction, list(globals().values()))
for callback in {function for function in functions if hasattr(function, "widget")}:
    for slider in callback.widget.kwargs_widgets:
        for limit in (slider.min, slider.max):
            callback(**callback.widget.kwargs | {slider.description: limit})
    print("moved")
"""


def read_notebook(path):
    return nbformat.read(path, as_version=4)


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def get_source(notebook):
    return "\n".join(cell.source for cell in get_code_cells(notebook))


def count_figures(notebook):
    """Return the number of images in the output of each code cell."""
    return [
        sum("image/png" in output.get("data", {}) for output in cell.outputs)
        for cell in get_code_cells(notebook)
    ]


def get_error_outputs(notebook):
    """Return the exceptions and stderr outputs of cells and widgets, except progress bars."""
    outputs = [output for cell in get_code_cells(notebook) for output in cell.outputs]
    for widgets in notebook.metadata.get("widgets", {}).values():
        for widget in widgets["state"].values():
            outputs += widget["state"].get("outputs", [])
    return [
        output
        for output in outputs
        if output["output_type"] == "error" or output.get("name") == "stderr"
        if not output.get("text", "").startswith("\r")
    ]


@pytest.fixture
def execute_notebook(monkeypatch):
    # The agg backend displays no figures. Without MPLBACKEND, the kernel uses the inline backend.
    monkeypatch.delenv("MPLBACKEND", raising=False)

    def execute(notebook):
        # After a cell with a widget, nbclient sometimes waits for a kernel whose threads are all
        # idle. A cell that really does not end times out on the second attempt too.
        with suppress(CellTimeoutError):
            return NotebookClient(notebook, timeout=45).execute(cwd=NOTEBOOK_DIRECTORY)
        return NotebookClient(notebook, timeout=300).execute(cwd=NOTEBOOK_DIRECTORY)

    return execute


@for_each_notebook
def test_notebook_executes_without_errors_and_reproduces_figure_counts(path, execute_notebook):
    notebook = read_notebook(path)
    committed_figure_counts = count_figures(notebook)
    widget_count = len(re.findall(r"\binteract\(", get_source(notebook)))
    notebook.cells.append(nbformat.v4.new_code_cell(MOVE_SLIDERS))
    execute_notebook(notebook)

    assert not get_error_outputs(notebook)
    assert count_figures(notebook)[:-1] == committed_figure_counts
    printed = "".join(output.get("text", "") for output in notebook.cells[-1].outputs)
    assert printed.count("moved") == widget_count


def test_error_outputs_include_warnings_and_widget_exceptions(execute_notebook):
    cells = [
        "import warnings; warnings.warn('careful')",
        "from ipywidgets import interact; interact(lambda x=0: 1 / x, x=(0, 3))",
    ]
    notebook = execute_notebook(
        nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
    )
    error_text = str(get_error_outputs(notebook))
    assert "careful" in error_text and "ZeroDivisionError" in error_text


@for_each_notebook
def test_committed_notebook_has_static_outputs(path):
    notebook, text = read_notebook(path), path.read_text(encoding="utf-8")
    nbformat.validate(notebook)
    cells = get_code_cells(notebook)

    assert re.match(r"# .*\?\n", notebook.cells[0].source)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert sum(count_figures(notebook)) >= 4
    assert not get_error_outputs(notebook)
    assert path.stat().st_size < 300_000
    assert "vnd.jupyter.widget" not in text
    assert not any("execution" in cell.metadata for cell in cells)
    assert not re.search(r"site-packages|ipykernel_\d", text)


@for_each_notebook
def test_notebook_uses_only_public_names(path):
    text = get_source(read_notebook(path))
    assert not re.search(r"from truepost|import truepost\.|\._[a-z]", text)
    assert set(re.findall(r"\btp\.(\w+)", text)) <= set(tp.__all__)


def test_notebooks_cover_every_textbook_model():
    text = "\n".join(get_source(read_notebook(path)) for path in NOTEBOOKS)
    used_models = {
        getattr(tp.models, name).name for name in re.findall(r"tp\.models\.(\w+)\(", text)
    }
    assert used_models == set(tp.models.NAMES)


def test_notebook_links_follow_course_order():
    def find_notebook_links(text):
        return re.findall(r"\]\((\S+\.ipynb)\)", text)

    names = [path.name for path in NOTEBOOKS]
    assert (
        find_notebook_links((NOTEBOOK_DIRECTORY / "README.md").read_text(encoding="utf-8")) == names
    )
    assert [
        link
        for path in NOTEBOOKS
        for link in find_notebook_links(read_notebook(path).cells[-1].source)
    ] == names[1:]
