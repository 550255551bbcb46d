"""A report in one zip file, with no pickle: `report.json`, its arrays as .npy, and `fit.png`.

In the JSON, a value that JSON lacks is an object with the keys "@type" and "value".
"""

import io
import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import date, datetime
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import numpy as np

from truepost.calibration.report import Calibration
from truepost.core.report import BaseReport
from truepost.core.serialization import convert_to_json
from truepost.errors import InputError
from truepost.files import limits
from truepost.reporting.schema import FORMAT, SCHEMAS_BY_KIND
from truepost.verdict.report import Report

ARCHIVE_FILE, HTML_FILE = "report.zip", "report.html"
_JSON_MEMBER, _FIT_MEMBER = "report.json", "fit.png"
_PARSERS: dict[str, Callable[[str], Any]] = {
    "float": float,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
}


def write_archive(
    path: Path, report: BaseReport, fit_png: bytes | None, versions: Mapping[str, str]
) -> None:
    """`fit_png` is the image of `report.fit`, which cannot be plotted without the model's code."""
    record = SCHEMAS_BY_KIND[report.kind].dump(report)
    document = {"format": FORMAT, "kind": report.kind, "versions": versions, "report": record}
    with ZipFile(path, "w") as archive:
        document = convert_to_json(document, partial(_encode_value, archive))
        archive.writestr(_JSON_MEMBER, json.dumps(document, indent=1), ZIP_DEFLATED)
        if fit_png:
            archive.writestr(_FIT_MEMBER, fit_png)


def load(path: str | PathLike[str]) -> Report | Calibration:
    """Read a saved report from its directory, archive or HTML file. Loading executes no code."""
    path = Path(path)
    if path.is_dir():
        path = path / ARCHIVE_FILE
    elif path.name == HTML_FILE:
        path = path.with_name(ARCHIVE_FILE)
    try:
        with ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            limits.require_within(size, limits.MAX_REPORT_BYTES, "bytes unzipped", path)
            document = json.loads(archive.read(_JSON_MEMBER))
            if document["format"] not in range(1, FORMAT + 1):
                raise InputError(
                    f"{path} has format {document['format']}, and this version reads formats 1 to "
                    f"{FORMAT}. Upgrade truepost."
                )
            schema = SCHEMAS_BY_KIND[document["kind"]]
            report = schema.load(_decode_value(archive, document["report"]))
            if _FIT_MEMBER in archive.namelist():
                return replace(report, fit=partial(_show_image, archive.read(_FIT_MEMBER)))
            return report
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is corrupt, or is not a saved report: {error}") from error


def _show_image(png: bytes, figure: Any, draws: Any) -> None:
    from PIL import Image

    image = Image.open(io.BytesIO(png), formats=["PNG"])
    figure.set_layout_engine("none")
    figure.set_size_inches(np.divide(image.size, image.info["dpi"]))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(image)
    axes.set_axis_off()


def _encode_value(archive: ZipFile, value: Any) -> dict[str, str] | None:
    """Tag a non-finite number, a date, or an array, which becomes a member of `archive`."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        name = f"arrays/{len(archive.filelist)}.npy"
        with archive.open(name, "w", force_zip64=True) as member:
            np.save(member, value, allow_pickle=False)
        return {"@type": "array", "value": name}
    if isinstance(value, date):
        tag = "datetime" if isinstance(value, datetime) else "date"
        return {"@type": tag, "value": value.isoformat()}
    return {"@type": "float", "value": str(value)} if isinstance(value, float) else None


def _decode_value(archive: ZipFile, value: Any) -> Any:
    if isinstance(value, list):
        return tuple(_decode_value(archive, item) for item in value)
    if not isinstance(value, dict):
        return value
    if not isinstance(tag := value.get("@type"), str):
        return {key: _decode_value(archive, item) for key, item in value.items()}
    if tag != "array":
        return _PARSERS[tag](value["value"])
    with archive.open(value["value"]) as member:
        return np.lib.format.read_array(member, allow_pickle=False)
