"""The files of a saved report."""

import io
import platform
from functools import partial
from importlib.metadata import version
from pathlib import Path

from truepost import __version__
from truepost.core.report import BaseReport
from truepost.files.atomic import Writer, require_writable, write_files
from truepost.files.netcdf import write_netcdf
from truepost.reporting.archive import ARCHIVE_FILE, HTML_FILE, write_archive
from truepost.reporting.html import CAPTIONS, render_html
from truepost.reporting.schema import SCHEMAS_BY_KIND
from truepost.verdict.report import Report

_DRAWS_FILE = "draws.nc"
_LIBRARIES = ("pymc", "pytensor", "nutpie", "arviz", "numpy", "scipy")
_DPI = 120


def save_report(report: BaseReport, directory: Path) -> Path:
    """Write the HTML report, figures, draws and archive, and return the HTML file's path.

    They replace a report that was saved there before, but no other file.
    """
    images = _render_figures(report)
    versions = {"truepost": __version__, "python": platform.python_version()}
    versions |= {library: version(library) for library in _LIBRARIES}
    contents = {f"{kind}.png": png for kind, png in images.items()}
    contents[HTML_FILE] = render_html(report, images, versions).encode(errors="replace")
    writers: dict[str, Writer] = {
        name: partial(Path.write_bytes, data=content) for name, content in contents.items()
    }
    if report.kind in SCHEMAS_BY_KIND:
        fit_png = images.get("fit")
        writers[ARCHIVE_FILE] = lambda path: write_archive(path, report, fit_png, versions)
    if isinstance(report, Report):
        writers[_DRAWS_FILE] = partial(write_netcdf, chains=report.chains)
    write_files(directory, writers)
    return directory / HTML_FILE


def validate_output_directory(directory: Path) -> None:
    """Raise InputError, before a long run, if its report could not be saved in `directory`."""
    images = [f"{kind}.png" for kind in CAPTIONS]
    require_writable(directory, [HTML_FILE, _DRAWS_FILE, ARCHIVE_FILE, *images])


def _render_figures(report: BaseReport) -> dict[str, bytes]:
    from truepost.plots import figures

    images = {}
    for kind, figure in figures(report).items():
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=_DPI)
        images[kind] = buffer.getvalue()
    return images
