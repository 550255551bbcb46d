"""Plot each textbook model's example with its fit, for docs/models.md.

python docs/figures/draw_models.py [NAME ...]
"""

import io
import sys
from pathlib import Path

from PIL import Image

import truepost as tp
from truepost.plots.style import StyledFigure, apply_style

for name in sys.argv[1:] or tp.models.NAMES:
    model, buffer = tp.models.named(name)(), io.BytesIO()
    with apply_style():
        sheet = StyledFigure(6, 3.2)
        model.plot_fit(sheet, None, tp.exact(model).sample(1000, seed=0))
        sheet.savefig(buffer, format="png", dpi=90)
    # A palette makes the file a third of the size.
    image = Image.open(buffer).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
    image.save(Path(__file__).with_name(f"{name}.png"), optimize=True)
