"""A report as one self-contained HTML page."""

from base64 import b64encode
from collections.abc import Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined

from truepost.calibration.report import Calibration
from truepost.core.report import VERDICT_COLORS, BaseReport
from truepost.distributions.posterior import format_log_evidence
from truepost.verdict.report import Report

# Keep the page printable.
_MAX_ROWS, _MAX_MESSAGES = 500, 10
CAPTIONS = {
    "cause": "The cause that a finding names: the draws, with the reference, if any.",
    "fit": "The data, with the fitted model.",
    "density": "A histogram of each quantity's draws, with the reference density, if any.",
    "ecdf": "The empirical CDF minus the expected CDF. A correct curve stays within the band.",
    "pairs": "Pairs of quantities, which show their dependence.",
    "trace": "The trace of each chain. Chains that mix overlap, and have uniform ranks.",
    "energy": "Energy transitions much narrower than the marginal energy indicate slow mixing.",
    "coverage": "The empirical coverage of the posterior intervals, minus their nominal coverage.",
    "ess": "The smallest bulk ESS on each model.",
}
_SBC_DESCRIPTION = (
    "Simulation-based calibration needs no reference. Each simulation draws parameters and data "
    "from the model, fits those data, and ranks the true values among the draws. If the fits "
    "follow the true posterior, the ranks are uniform."
)


def render_html(
    report: BaseReport, images: Mapping[str, bytes], versions: Mapping[str, str]
) -> str:
    """`images` holds the PNG of each figure, by kind."""
    messages, method = [], [_SBC_DESCRIPTION] if isinstance(report, Calibration) else []
    if isinstance(report, Report):
        worst = report.select_worst(_MAX_MESSAGES)
        candidates = dict.fromkeys(quantity.finding for quantity in worst)
        messages = [message for message in candidates if message not in report.reason]
        if reference := report.reference:
            method = reference.explain().splitlines()
            if reference.log_evidence is not None:
                method.append(
                    format_log_evidence(
                        reference.log_evidence, reference.log_evidence_error, reference.method
                    )
                )
    environment = Environment(
        loader=PackageLoader("truepost.reporting", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        report=report,
        summary=report.summarize(_MAX_ROWS),
        color=VERDICT_COLORS[report.verdict],
        notes=[*messages, *report.notes],
        figures=[(CAPTIONS[kind], b64encode(png).decode()) for kind, png in images.items()],
        method=method,
        versions=versions,
    )
