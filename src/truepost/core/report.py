"""The base class of Report, Calibration and Scorecard, and their rendering as text and HTML."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from html import escape
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from truepost.core.findings import Finding
from truepost.core.serialization import convert_to_json
from truepost.core.text import align_columns, wrap_paragraphs

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

type Verdict = Literal["pass", "fail", "inconclusive"]

VERDICT_COLORS = {"pass": "#0072b2", "fail": "#c24a00", "inconclusive": "#6b6b6b"}
# The table fits on one screen.
_MAX_PRINTED_ROWS = 20


class Summary(NamedTuple):
    """What a report displays, in any output format.

    Attributes:
        rows: The cells under `header`. The first is a name and the last a status.
        total_rows: The number of rows before truncation.
        details: Paragraphs on the run and the method.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    total_rows: int
    details: Sequence[str]
    findings: Sequence[Finding] = ()

    @property
    def truncation_note(self) -> str:
        note = f"These are the worst {len(self.rows)} of {self.total_rows:,} quantities"
        return f"{note}; report.table has all." if len(self.rows) < self.total_rows else ""


class BaseReport(ABC):
    """A verdict, its reason and a table.

    `plot` and `save` import from higher layers, when they are called.
    """

    # Selects the figures and the archive's schema.
    kind: ClassVar[str]
    # The attributes that `to_dict` exports beside `verdict`, `reason` and `notes`.
    _json_attributes: ClassVar[tuple[str, ...]]

    verdict: Verdict
    reason: str
    notes: tuple[str, ...]

    @property
    @abstractmethod
    def table(self) -> DataFrame:
        """The statistics behind the verdict."""

    @abstractmethod
    def summarize(self, max_rows: int) -> Summary:
        """The content to display, with the worst `max_rows` rows of the table."""

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON: a number that is not finite becomes None."""
        names = ("verdict", "reason", *self._json_attributes, "notes")
        return convert_to_json({name: getattr(self, name) for name in names}, _encode_record)

    def plot(self, kind: str = "overview") -> Figure:
        """A matplotlib Figure: the overview, or one of `plots.figures(report)` by name."""
        from truepost.plots import create_figure

        return create_figure(self, kind)

    def save(self, folder: str | PathLike[str]) -> Path:
        """Write an HTML report, figures and an archive for `load`. Return the HTML file's path."""
        from truepost.reporting.save import save_report

        return save_report(self, Path(folder))

    def __repr__(self) -> str:
        summary = self.summarize(_MAX_PRINTED_ROWS)
        title = f"{summary.title}: " if summary.title else ""
        text_columns = (0, len(summary.header) - 1)
        blocks = [
            wrap_paragraphs([f"{title}{self.verdict.upper()}. {self.reason}"]),
            wrap_paragraphs(f"{f.severity.upper()}: {f.message}" for f in summary.findings),
            align_columns([summary.header, *summary.rows], text_columns) if summary.rows else "",
            wrap_paragraphs([summary.truncation_note, *summary.details, *self.notes]),
        ]
        return "\n\n".join(filter(None, blocks))

    def _repr_html_(self) -> str:
        summary = self.summarize(_MAX_PRINTED_ROWS)
        color = VERDICT_COLORS[self.verdict]
        badge = f"background:{color};color:white;padding:2px 8px;border-radius:4px"
        findings = "".join(
            f"<p><b>{escape(finding.severity.upper())}:</b> {escape(finding.message)}</p>"
            for finding in summary.findings
        )
        head = _format_html_row("th", summary.header)
        body = "".join(_format_html_row("td", cells) for cells in summary.rows)
        table = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>" if body else ""
        footer = filter(None, [summary.truncation_note, *summary.details, *self.notes])
        # The classes prevent MathJax from parsing a pair of $ in a name as a formula.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f'<p><b style="{badge}">{self.verdict.upper()}</b> <b>{escape(summary.title)}</b> '
            f"{escape(self.reason)}</p>{findings}{table}"
            f"<p><small>{'<br>'.join(map(escape, footer))}</small></p></div>"
        )


def create_table(record_type: Any, records: Sequence[Any]) -> DataFrame:
    """One row for each instance of the dataclass `record_type`, indexed by its first field."""
    from pandas import DataFrame

    columns = [field.name for field in fields(record_type)]
    return DataFrame(map(vars, records), columns=columns).set_index(columns[0])


def _encode_record(value: Any) -> Any:
    if isinstance(value, BaseReport):
        return value.to_dict()
    return convert_to_json(vars(value)) if is_dataclass(value) else None


def _format_html_row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
