"""Execute notebooks in place, and keep only the outputs that render without a kernel.

Usage: python notebooks/refresh.py [NOTEBOOK ...]
"""

import base64
import io
import sys
from pathlib import Path

import nbformat
import numpy as np
from nbclient import NotebookClient
from PIL import Image
from scipy.spatial import KDTree

NOTEBOOK_DIRECTORY = Path(__file__).parent
WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


def quantize_png(png: str) -> str:
    """Reduce a base64 PNG to its 256 most frequent colors, and about a third of its size."""
    image = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    pixels = np.asarray(image).reshape(-1, 3)
    colors, color_indices, counts = np.unique(
        pixels, axis=0, return_inverse=True, return_counts=True
    )
    # Pillow's own quantizers tint the grays and the white.
    palette = colors[np.argsort(counts)[-256:]]
    nearest = KDTree(palette).query(colors)[1].astype(np.uint8)
    image = Image.frombytes("P", image.size, nearest[color_indices].tobytes())
    image.putpalette(palette.tobytes())
    buffer = io.BytesIO()
    image.save(buffer, "png", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def is_progress_bar(output: dict) -> bool:
    return WIDGET_MIME_TYPE in output.get("data", {}) or output.get("text", "").startswith("\r")


def refresh_notebook(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, record_timing=False).execute(cwd=NOTEBOOK_DIRECTORY)
    notebook.metadata.pop("widgets", None)
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [out for out in cell.outputs if not is_progress_bar(out)]
            for output in cell.outputs:
                if "image/png" in output.get("data", {}):
                    output.data["image/png"] = quantize_png(output.data["image/png"])
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb"))):
        refresh_notebook(path)
        print(f"{path.name}: {path.stat().st_size / 1000:.0f} kB")
