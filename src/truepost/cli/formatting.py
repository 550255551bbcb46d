"""The commands' results as text and as JSON records."""

import inspect
import math
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from truepost.core.text import LINE_WIDTH, align_columns, wrap_paragraphs
from truepost.textbook import Textbook

if TYPE_CHECKING:
    from truepost.calibration.report import Calibration
    from truepost.distributions.posterior import Posterior
    from truepost.verdict import Report

_QUANTILES = {"lower_95": 0.025, "median": 0.5, "upper_95": 0.975}
_MAX_ROWS = 50
# Values are printed to about a ten-thousandth of an sd, and the 95% interval spans about 4 sds.
_SCALE_PER_WIDTH = 1 / 400
_UNKNOWN = "unknown"


def create_model_record(model: Textbook) -> dict[str, Any]:
    return {
        "model": model.name,
        "summary": (inspect.getdoc(model) or "").partition("\n")[0],
        "data": model.layout,
        "hyperparameters": model.hyperparameters,
    }


def format_model(model: Textbook, verbose: bool) -> str:
    """One entry of `truepost list`."""
    lines = [f"{inspect.getdoc(model)}\n" if verbose else create_model_record(model)["summary"]]
    for key, text in {"data": model.layout, "--set": _format_pairs(model.hyperparameters)}.items():
        entry = f"{key:7}{text or 'none'}"
        lines.append(textwrap.fill(entry, LINE_WIDTH, subsequent_indent=" " * 7))
    return f"{model.name}\n{textwrap.indent('\n'.join(lines), '    ')}\n"


def format_report(report: Report | Calibration) -> str:
    """The report, with the settings that reproduce it. A calibration prints its seed itself."""
    seed = f"Seed {report.seed}." * (report.seed is not None and report.kind == "comparison")
    settings = wrap_paragraphs([_format_hyperparameters(report.hyperparameters), seed])
    return f"{report}\n{settings}".rstrip()


def format_verdict_row(report: Report | Calibration) -> list[str]:
    row = [report.model, report.verdict, report.method or "none", f"{len(report.quantities):,}"]
    for select, column, spec in ((max, "r_hat", ".3f"), (min, "ess_bulk", ",.0f")):
        values = [getattr(quantity, column, math.nan) for quantity in report.quantities]
        finite = list(filter(math.isfinite, values))
        row.append(format(select(finite), spec) if finite else "-")
    return row


def format_verdict_table(rows: Sequence[Sequence[str]]) -> str:
    header = ["model", "verdict", "method", "quantities", "largest R-hat", "smallest ESS"]
    counts = Counter(row[1] for row in rows)
    totals = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    padded = [[*row, *[""] * (len(header) - len(row))] for row in [header, *rows]]
    return f"{align_columns(padded, range(3))}\n\n{len(rows)} models: {totals}."


def create_posterior_record(posterior: Posterior) -> dict[str, Any]:
    """The JSON record of `truepost exact`. A moment that could not be computed is "unknown"."""
    quantities = []
    for name, marginal in posterior.marginals.items():
        columns = {f"exact_{moment}": marginal.get_moment(moment) for moment in ("mean", "sd")}
        for key, probability in _QUANTILES.items():
            quantile = posterior.quantile(name, probability)
            columns[key] = np.ma.array(np.broadcast_to(quantile, marginal.shape))
        # `tolist` converts a masked value to None.
        lists = [column.astype(float).ravel().tolist() for column in columns.values()]
        element_names = posterior.labels.format_element_names(name, marginal.shape)
        for element, *row in zip(element_names, *lists, strict=True):
            values = [_UNKNOWN if value is None else value for value in row]
            quantities.append({"name": element, **dict(zip(columns, values, strict=True))})
    return {
        "method": posterior.method,
        "error": posterior.error,
        "log_evidence": posterior.log_evidence,
        "log_evidence_error": posterior.log_evidence_error,
        "explanation": posterior.explain().splitlines(),
        "quantities": quantities,
    }


def format_posterior(record: dict[str, Any]) -> str:
    """The text output of `truepost exact`."""
    from truepost.distributions.posterior import format_log_evidence
    from truepost.verdict.messages import format_number

    if record["method"] is None:
        return wrap_paragraphs([f"{record['model']}: no exact posterior. {record['reason']}"])
    rows = [["", "mean", "sd", "2.5%", "median", "97.5%"]]
    for quantity in record["quantities"][:_MAX_ROWS]:
        name, *values = quantity.values()
        scale = (quantity["upper_95"] - quantity["lower_95"]) * _SCALE_PER_WIDTH
        rows.append([name, *(x if x == _UNKNOWN else format_number(x, scale) for x in values)])
    total, log_evidence = len(record["quantities"]), record["log_evidence"]
    details = [
        f"These are the first {_MAX_ROWS} of {total:,}; --json has all." * (total > _MAX_ROWS),
        *record["explanation"],
        format_log_evidence(log_evidence, record["log_evidence_error"], record["method"]),
        *record.get("notes", ()),
        _format_hyperparameters(record.get("hyperparameters", {})),
    ]
    label = "estimated" if record["method"] == "importance sampling" else "true"
    title = wrap_paragraphs([f"{record['model']}: the {label} posterior"])
    return "\n\n".join([title, align_columns(rows, [0]), wrap_paragraphs(details)])


def _format_hyperparameters(hyperparameters: Mapping[str, Any]) -> str:
    return f"Hyperparameters: {_format_pairs(hyperparameters)}" if hyperparameters else ""


def _format_pairs(hyperparameters: Mapping[str, Any]) -> str:
    """Hyperparameters in the syntax of `--set`."""
    return "  ".join(f"{name}={_format_value(value)}" for name, value in hyperparameters.items())


def _format_value(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_format_value, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
