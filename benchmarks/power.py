"""The false positive rates of `compare` and `check`, and their power against a bias.

python benchmarks/power.py STUDY [--runs N] [--seed-offset N]

The thresholds were chosen on the seeds at offset 0, so evaluate at another offset.
"""

import argparse
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import signal, stats

import truepost as tp
from truepost.analytic import Empirical

NORMAL = stats.norm()
CORRELATED = stats.multivariate_normal(cov=[[1, 0.5], [0.5, 1]])
TWO_MODES = stats.Mixture([stats.Normal(mu=0), stats.Normal(mu=20)], weights=[0.7, 0.3])
TRUNCATION_POINT = NORMAL.ppf(0.97)


def simulate_ar1(rng, rho=0.4, chains=4, draws=1000, shape=()):
    innovations = rng.standard_normal((chains, draws, *shape))
    innovations[:, 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], innovations, axis=1)


def create_transformed_sampler(distribution, max_probability=1.0, **options):
    """Autoregressive chains transformed to a distribution, truncated at `max_probability`."""
    return lambda rng: distribution.ppf(max_probability * NORMAL.cdf(simulate_ar1(rng, **options)))


def simulate_lazy_chains(rng, distribution, move):
    """Chains that draw afresh with probability `move`, and otherwise stay."""
    latest = np.maximum.accumulate(np.arange(1000) * (rng.random((4, 1000)) < move), axis=1)
    return np.take_along_axis(distribution.rvs(size=(4, 1000), random_state=rng), latest, axis=1)


def simulate_drift(rng, fraction, rho):
    """Independent noise, with a fraction of its variance in a slow drift."""
    return np.sqrt(1 - fraction) * simulate_ar1(rng, 0) + np.sqrt(fraction) * simulate_ar1(rng, rho)


class Metropolis:
    """Chains started from their target, and simulated for many runs at once."""

    def __init__(self, target, log_weight, propose):
        self.target, self.log_weight, self.propose, self.ready = target, log_weight, propose, []

    def __call__(self, rng):
        if not self.ready:
            states = [self.target.rvs(size=(250, 4), random_state=rng)]
            for _ in range(999):
                new = self.propose(states[-1], rng.standard_normal((250, 4)))
                gain = self.log_weight(new) - self.log_weight(states[-1])
                states.append(np.where(rng.exponential(size=(250, 4)) > -gain, new, states[-1]))
            self.ready = list(np.stack(states, axis=-1))
        return self.ready.pop()


def simulate_with_nan(rng):
    draws = simulate_ar1(rng)
    draws[0, rng.integers(1000)] = np.nan
    return draws


def list_synthetic_cases():
    """Cases as (chains from a generator, the references to test them by, a run's cost)."""
    poisson, rare = stats.poisson(2.5), stats.bernoulli(0.02)
    yield (
        simulate_ar1,
        {
            "correct": NORMAL,
            "mean off by 0.15 sd": stats.norm(0.15),
            "sd 10% too small": stats.norm(0, 1 / 0.9),
            "sd 10% too large": stats.norm(0, 1 / 1.1),
            "a mode missed": TWO_MODES,
        },
        1,
    )
    yield create_transformed_sampler(NORMAL, 0.97), {"3% tail never entered": NORMAL}, 1
    pair = stats.multivariate_normal([0, 0])
    yield (
        partial(simulate_ar1, shape=(2,)),
        {"correct, a pair": pair, "correlation lost": CORRELATED},
        2,
    )
    yield partial(simulate_ar1, draws=10_000), {"sd 5% too small, long": stats.norm(0, 1 / 0.95)}, 5
    yield partial(simulate_ar1, rho=0.9), {"correct, slow (0.9)": NORMAL}, 1
    yield partial(simulate_ar1, rho=-0.7), {"correct, antithetic (-0.7)": NORMAL}, 1
    yield (
        partial(simulate_lazy_chains, distribution=poisson, move=0.6),
        {"correct, Poisson": poisson},
        1,
    )
    yield (
        partial(simulate_lazy_chains, distribution=rare, move=0.03),
        {"correct, a slow rare event": rare},
        1,
    )
    yield partial(simulate_ar1, rho=0.9, chains=1), {"correct, one slow chain": NORMAL}, 1
    yield partial(simulate_ar1, draws=100), {"too short (100 draws)": NORMAL}, 1
    yield partial(simulate_ar1, rho=0.99), {"unmixed (0.99)": NORMAL}, 1
    yield simulate_with_nan, {"a NaN draw": NORMAL}, 10


def list_correct_cases():
    """Correct, well-mixed chains on many shapes of posterior, which should pass."""
    for name, distribution in {
        "skewed (gamma, shape 0.5)": stats.gamma(0.5, scale=3),
        "heavy-tailed (Cauchy)": stats.cauchy(2, 3),
        "discrete (Bernoulli, 0.1)": stats.bernoulli(0.1),
    }.items():
        yield create_transformed_sampler(distribution), {name: distribution}, 2
    for name, distribution in {"normal": NORMAL, "log-normal": stats.lognorm(1.5)}.items():
        case = f"{name}, against a fresh sample of 2,000"
        yield (
            create_transformed_sampler(distribution),
            {case: partial(sample_reference, distribution)},
            2,
        )
    wide = partial(simulate_ar1, shape=(50,))
    yield wide, {"50 quantities": stats.multivariate_normal([0] * 50)}, 5
    sampled = partial(sample_reference, NORMAL, count=5000, shape=(50,))
    yield wide, {"50 quantities, against a fresh sample of 5,000": sampled}, 10
    yield partial(simulate_ar1, shape=(1000,)), {"1,000 quantities": NORMAL}, 20


def sample_reference(distribution, rng, count=2000, shape=()):
    marginal = Empirical(distribution.rvs(size=(count, *shape), random_state=rng))
    return tp.Posterior({"x": marginal}, None, "importance sampling", joint=[])


def list_hard_cases():
    """Correct chains whose slowest moves can hide from a run of this length."""
    cauchy = stats.cauchy()
    walk = Metropolis(cauchy, lambda x: -np.log1p(x**2), lambda x, step: x + 4 * step)
    narrow = Metropolis(NORMAL, lambda x: x**2 * (1 / 0.7**2 - 1) / 2, lambda x, step: 0.7 * step)
    yield walk, {"random walk on a Cauchy": cauchy}, 1
    yield narrow, {"independent proposals, 30% too narrow": NORMAL}, 1
    yield (
        partial(simulate_drift, fraction=0.1, rho=0.995),
        {"10% of the variance drifts (0.995)": NORMAL},
        1,
    )
    yield (
        partial(simulate_drift, fraction=0.02, rho=0.99),
        {"2% of the variance drifts (0.99)": NORMAL},
        1,
    )


def declare_mild_funnel():
    import pymc as pm

    scale = pm.LogNormal("scale", 0, 0.6)
    pm.Normal("wide", 0, scale, shape=10)
    pm.Deterministic("x", pm.math.log(scale) / 0.6)


def list_nuts_cases():
    """Real chains. For a bias of mean or sd, one run is tested against shifted references."""
    import pymc as pm

    from truepost.sampling import Sampler

    def compile_sampler(declare, **options):
        with pm.Model() as model:
            declare()
        sampler = Sampler(model)
        return lambda rng: sampler.run(seed=rng, cores=1, **options).values["x"]

    def declare_two_modes():
        pm.NormalMixture("x", [0.7, 0.3], [0, 20], [1, 1], initval=0)

    def declare_floor():
        pm.Deterministic("x", pm.math.floor(pm.Exponential("wait", 0.5)))

    normal = partial(pm.Normal, "x")
    _, shifted, _ = next(list_synthetic_cases())
    del shifted["a mode missed"]
    yield compile_sampler(normal), shifted, 0.5
    yield (
        compile_sampler(partial(pm.TruncatedNormal, "x", upper=TRUNCATION_POINT)),
        {"3% tail never entered": NORMAL},
        2,
    )
    yield compile_sampler(declare_two_modes), {"a mode missed": TWO_MODES}, 5
    yield compile_sampler(partial(normal, shape=2)), {"correlation lost": CORRELATED}, 5
    yield (
        compile_sampler(partial(normal, sigma=0.95), draws=10_000),
        {"sd 5% too small, long": NORMAL},
        10,
    )
    yield compile_sampler(partial(pm.Beta, "x", 3, 2)), {"correct, beta": stats.beta(3, 2)}, 2
    yield (
        compile_sampler(declare_floor),
        {"correct, discrete": stats.geom(1 - np.exp(-0.5), loc=-1)},
        2,
    )
    yield (
        compile_sampler(partial(pm.StudentT, "x", nu=3)),
        {"correct, Student t (3)": stats.t(3)},
        2,
    )
    wide = stats.multivariate_normal([0] * 50)
    yield compile_sampler(partial(normal, shape=50)), {"correct, 50 wide and antithetic": wide}, 10
    yield compile_sampler(partial(normal, shape=1000)), {"correct, 1,000 wide": NORMAL}, 50
    yield compile_sampler(normal, draws=100), {"too short (100 draws)": NORMAL}, 5


def measure_rates(cases, runs, seed_offset):
    print("| Case | Runs | Pass | Inconclusive | Fail | Fail at alpha 1e-4 |\n" + "|---" * 6 + "|")
    for seed, (simulate, references, cost) in enumerate(cases, seed_offset):
        rng, count = np.random.default_rng(seed), max(1, int(runs / cost))
        counters = {case: Counter() for case in references}
        for _ in range(count):
            draws = {"x": simulate(rng)}
            for case, distribution in references.items():
                reference = (
                    distribution(rng) if isinstance(distribution, partial) else {"x": distribution}
                )
                report = tp.compare(draws, reference)
                counters[case].update([report.verdict, *["strict"] * (report.p_value < 1e-4)])
        for case, counter in counters.items():
            kinds = ("pass", "inconclusive", "fail", "strict")
            fractions = " | ".join(f"{counter[kind] / count:.1%}" for kind in kinds)
            print(f"| {case} | {count:,} | {fractions} |", flush=True)


def measure_funnels(runs, seed_offset):
    """The whole of `check` on centered models, and the mass that its passes left unvisited."""
    import pymc as pm

    from truepost.sampling import Sampler

    def declare_schools():
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=8)
        sds, effects = [15, 10, 16, 11, 9, 11, 10, 18], [28, 8, -3, 7, -1, 1, 18, 12]
        pm.Normal("y", theta, sds, observed=effects)

    def declare_funnel():
        pm.Normal("x", 0, pm.math.exp(pm.Normal("v", 0, 3) / 2))

    def declare_bounded_funnel():
        declare_funnel()
        pm.Potential("bound", pm.math.switch(pm.Normal("w") > -1, 0, -np.inf))

    def run_compiled(compiled, model, seed, draws):
        """What `check` runs by default, without setting the sampler up for each seed."""
        return compiled.run(seed=seed, draws=draws, tune=400 if draws == 1000 else 1000)

    cases = {
        "centered eight schools": (declare_schools, "tau", None),
        "a funnel in two variables": (declare_funnel, "v", {"v": stats.norm(0, 3)}),
        "the same, with a hard boundary": (declare_bounded_funnel, "v", {"v": stats.norm(0, 3)}),
        "a mild funnel": (declare_mild_funnel, "x", {"x": NORMAL}),
    }
    print("| Model | Runs | Pass | Inconclusive | Fail | Largest unvisited mass in a pass |")
    print("|---" * 6 + "|")
    for case, (declare, name, reference) in cases.items():
        with pm.Model() as model:
            declare()
        if reference is None:
            posterior = tp.exact(model)
            reference = replace(posterior, marginals={name: posterior.marginal(name)}, joint=[])
        sampler, counter, unvisited = partial(run_compiled, Sampler(model)), Counter(), []
        count = runs // 4 if declare is declare_mild_funnel else runs
        for seed in range(seed_offset, seed_offset + count):
            report = tp.check(model, reference=reference, sampler=sampler, seed=seed)
            counter[report.verdict] += 1
            if report.verdict == "pass":
                draws = report.chains.values[name]
                unvisited.append(1 - np.ptp(report.reference.cdf(name, [draws.min(), draws.max()])))
        counts = f"{counter['pass']} | {counter['inconclusive']} | {counter['fail']}"
        max_unvisited = f"{max(unvisited):.1%}" if unvisited else ""
        print(f"| {case} | {count:,} | {counts} | {max_unvisited} |", flush=True)


def measure_neck(runs, seed_offset):
    """Whether a mild funnel fails because of the test, or because NUTS is biased on it."""
    import pymc as pm

    from truepost.sampling import Sampler

    with pm.Model() as model:
        declare_mild_funnel()
    sampler = Sampler(model)
    print("| target_accept | Runs | Pass | Inconclusive | Fail | Draws in the lowest 1% |")
    print("|---" * 6 + "|")
    for target_accept, count in ((0.8, runs), (0.97, runs // 2)):
        counter, fractions = Counter(), []
        for seed in range(seed_offset, seed_offset + count):
            draws = sampler.run(seed=seed, target_accept=target_accept).values["x"]
            counter[tp.compare({"x": draws}, {"x": NORMAL}).verdict] += 1
            fractions.append(np.mean(draws < NORMAL.ppf(0.01)))
        counts = f"{counter['pass']} | {counter['inconclusive']} | {counter['fail']}"
        fraction = f"{np.mean(fractions):.2%} ± {stats.sem(fractions):.2%}"
        print(f"| {target_accept} | {count:,} | {counts} | {fraction} |", flush=True)


def measure_check(runs, seed_offset):
    """The whole of `check` on correct draws, with its confirmation."""
    import pymc as pm

    def create_sampler(simulate):
        return lambda model, seed, draws: {"x": simulate(np.random.default_rng(seed), draws)}

    def drift(rng, draws):
        slow, quick = (simulate_ar1(rng, rho, draws=draws) for rho in (0.99, 0))
        return np.sqrt(0.02) * slow + np.sqrt(0.98) * quick

    with pm.Model() as model:
        pm.Normal("x")
    samplers = {
        "NUTS": (None, runs // 10),
        "autocorrelation 0.4": (create_sampler(lambda rng, n: simulate_ar1(rng, draws=n)), runs),
        "2% of the variance drifts (0.99)": (create_sampler(drift), runs // 2),
    }
    print("| Sampler | Runs | Run again | Inconclusive | Fail |\n" + "|---" * 5 + "|")
    for case, (sampler, count) in samplers.items():
        counter = Counter()
        for seed in range(seed_offset, seed_offset + count):
            report = tp.check(model, reference={"x": NORMAL}, sampler=sampler, seed=seed, cores=1)
            counter.update([report.verdict, report.chains.values["x"].shape[1] > 1000])
        counts = f"{counter[True]} | {counter['inconclusive']} | {counter['fail']}"
        print(f"| {case} | {count:,} | {counts} |", flush=True)


if __name__ == "__main__":
    studies = {
        "synthetic": list_synthetic_cases,
        "correct": list_correct_cases,
        "hard": list_hard_cases,
        "nuts": list_nuts_cases,
    }
    procedures = {"funnels": measure_funnels, "neck": measure_neck, "check": measure_check}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=[*studies, *procedures])
    parser.add_argument("--runs", type=int, default=1000, help="expensive cases take fewer")
    parser.add_argument("--seed-offset", type=int, default=10_000, help="the first seed")
    arguments = parser.parse_args()
    if arguments.study in studies:
        measure_rates(studies[arguments.study](), arguments.runs, arguments.seed_offset)
    else:
        procedures[arguments.study](arguments.runs, arguments.seed_offset)
