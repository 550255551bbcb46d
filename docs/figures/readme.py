"""Draw the README's figure: python docs/figures/readme.py"""

import textwrap
from pathlib import Path

import numpy as np
from scipy import special, stats

import truepost as tp
from truepost.plots.data import select_variables
from truepost.plots.marginals import draw_densities, draw_ecdfs
from truepost.plots.mixing import draw_traces
from truepost.plots.style import ALERT_COLOR, StyledFigure, add_legend, apply_style

# Four successes and one failure, under a Beta(2, 2) prior.
POSTERIOR = stats.beta(6, 3)


def sample_without_jacobian(rng, chain_count=4, draws=1000, thin=3):
    """Random-walk Metropolis on the log odds, omitting the Jacobian. Returns (chain, draw)."""
    log_odds, samples = rng.normal(size=chain_count), []
    for _ in range(thin * 2 * draws):
        proposal = log_odds + 2 * rng.normal(size=chain_count)
        proposal_log_density, current_log_density = POSTERIOR.logpdf(
            special.expit([proposal, log_odds])
        )
        log_odds = np.where(
            rng.exponential(size=chain_count) > current_log_density - proposal_log_density,
            proposal,
            log_odds,
        )
        samples.append(special.expit(log_odds))
    return np.transpose(samples[thin * draws :: thin])


draws = sample_without_jacobian(np.random.default_rng(1))
report = tp.compare({"theta": draws}, {"theta": POSTERIOR})
theta = select_variables(report, 1)
with apply_style():
    figure = StyledFigure(9.6, 3.3)
    trace_axes, density_axes, ecdf_axes = figure.subplots(1, 3)
    draw_traces([trace_axes], theta, None)
    draw_densities([density_axes], theta)
    draw_ecdfs([ecdf_axes], theta, report.alpha)
    quantity = report.quantities[0]
    trace_axes.set_title(f"R-hat {quantity.r_hat:.3f}, ESS {quantity.ess_bulk:,.0f}: no warning")
    density_axes.set_title("But the sampler omits a Jacobian")
    ecdf_axes.set_title("The CDF error is significant")
    figure.suptitle(
        textwrap.fill(f"{report.verdict.upper()}. {report.reason}", 85), color=ALERT_COLOR
    )
    add_legend(figure)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=130)
