"""Discrete elements that share factors, against enumeration of their joint states."""

from itertools import product

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from derive.brute import assert_moments, build_nodes
from scipy import special, stats

import truepost as tp
from truepost.derive.conditionals.markov import MarkovNetwork
from truepost.numerics.variable_elimination import VariableElimination

pytestmark = pytest.mark.usefixtures("no_c_compiler")

# The transition from state 0 to state 2 is impossible.
TRANSITION = np.array([[0.7, 0.3, 0.0], [0.15, 0.6, 0.25], [0.35, 0.1, 0.55]])
INITIAL, MEANS = np.array([0.5, 0.2, 0.3]), np.array([-1.2, 0.4, 2.1])
Y = np.array([-0.9, 0.8, 2.6, 1.1, -1.7, 0.1])


def enumerate_states(*counts):
    return np.array(list(product(*map(range, counts))))


@pytest.mark.parametrize("seed", range(8))
def test_elimination_matches_enumeration_on_random_graphs(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 5, 7).tolist()
    scopes = [tuple(np.sort(rng.choice(7, rng.integers(1, 4), replace=False))) for _ in range(7)]
    tables = [rng.normal(0, 1.5, (*[counts[x] for x in scope], 2)) for scope in scopes]
    max(tables, key=np.size).reshape(-1, 2)[0] = -np.inf
    states = enumerate_states(*counts)
    log_weights = sum(
        table[*states[:, scope].T] for table, scope in zip(tables, scopes, strict=True)
    )
    probabilities = special.softmax(log_weights, axis=0)

    elimination = VariableElimination(counts, scopes)
    flat = np.vstack([table.reshape(-1, 2) for table in tables])
    log_mass = elimination.compute_log_mass(flat).sum(axis=0)
    np.testing.assert_allclose(log_mass, special.logsumexp(log_weights, axis=0))
    expected = (states.T[:, None] == np.arange(max(counts))[:, None]) @ probabilities
    np.testing.assert_allclose(elimination.compute_marginals(flat), expected, atol=1e-12)
    log_probabilities = elimination.compute_log_probability(flat[:, :1], states.T)
    np.testing.assert_allclose(np.exp(log_probabilities), probabilities[:, 0])
    # The DKW inequality bounds the false positive rate of this tolerance by 1e-6.
    draws = np.ravel_multi_index(elimination.draw_states(flat[:, :1], 20_000, rng), counts)
    frequencies = np.bincount(draws, minlength=len(states)) / len(draws)
    assert np.abs(np.cumsum(frequencies - probabilities[:, 0])).max() < 0.019
    assert not frequencies[probabilities[:, 0] == 0].any()


def declare_uniform_states(length):
    """States whose Potential cancels their uniform prior, and applies the initial distribution."""
    z = pm.DiscreteUniform("z", 0, 2, shape=length)
    pm.Potential("initial", pt.log(pt.as_tensor(INITIAL))[z[0]] + length * np.log(3))
    return z


def declare_by_potential(transition, length):
    z = declare_uniform_states(length)
    pm.Potential("chain", pt.log(transition[z[:-1], z[1:]]).sum())
    return z


def declare_by_logp(transition, length):
    z = declare_uniform_states(length)
    pm.Potential("chain", pm.logp(pm.Categorical.dist(transition[z[:-1]]), z[1:]))
    return z


def declare_by_mapped_scan(transition, length):
    z = declare_uniform_states(length)
    terms = pytensor.scan(
        lambda a, b, p: pt.log(p[a, b]), [z[:-1], z[1:]], None, [transition], return_updates=False
    )
    pm.Potential("chain", terms.sum())
    return z


def declare_by_steps(transition, length):
    states = [pm.Categorical("z0", INITIAL)]
    for index in range(1, length):
        states.append(pm.Categorical(f"z{index}", transition[states[-1]]))
    return pm.Deterministic("z", pt.stack(states))


def declare_by_custom_logp(transition, length):
    def compute_logp(z, p):
        log_p = pt.log(pt.specify_shape(p.reshape((3, 3)), (3, 3)))
        terms = pt.concatenate([pt.log(pt.as_tensor(INITIAL))[z[:1]], log_p[z[:-1], z[1:]]])
        return pt.switch((z >= 0) & (z <= 2), terms, -np.inf)

    return pm.CustomDist(
        "z", transition, logp=compute_logp, signature="(k,k)->()", shape=length, dtype="int64"
    )


def declare_by_random_scan(transition, length):
    def draw_state(previous, rng, p):
        rng, state = pm.Categorical.dist(p[previous], rng=rng).owner.outputs
        return state, rng

    def build_chain(first, p, size):
        rng = pytensor.shared(np.random.default_rng(0))
        return pytensor.scan(draw_state, None, [first, rng], [p], length - 1, return_updates=False)[
            0
        ]

    first = pm.Categorical("first", INITIAL)
    rest = pm.CustomDist("rest", first, transition, dist=build_chain)
    return pm.Deterministic("z", pt.concatenate([first[None], rest]))


def build_hmm(declare, y=Y, sigma=None):
    with pm.Model() as model:
        z = declare(pt.as_tensor(TRANSITION), len(y))
        pm.Normal(
            "y", pt.as_tensor(MEANS)[z], sigma or pm.LogNormal("sigma", -0.3, 0.4), observed=y
        )
    return model


@np.errstate(divide="ignore")
def enumerate_hmm():
    """The states, the nodes of sigma, and the log weight of each pair."""
    z, (sigma, weights) = enumerate_states(*[3] * len(Y)), build_nodes(0.03, 12, 100, log=True)
    log_prior = np.log(INITIAL[z[:, 0]] * TRANSITION[z[:, :-1], z[:, 1:]].prod(axis=1))[:, None]
    log_prior = log_prior + np.log(weights * stats.lognorm.pdf(sigma, 0.4, scale=np.exp(-0.3)))
    return z, sigma, log_prior + stats.norm.logpdf(Y, MEANS[z][:, None], sigma[:, None]).sum(axis=2)


def compute_moments(values, probabilities):
    mean = probabilities @ values
    return mean, np.sqrt(probabilities @ (values - mean) ** 2)


DECLARATIONS = [
    declare_by_potential,
    declare_by_logp,
    declare_by_mapped_scan,
    declare_by_steps,
    declare_by_custom_logp,
    declare_by_random_scan,
]


@pytest.mark.parametrize("declare", DECLARATIONS)
def test_hidden_markov_model_matches_enumeration(declare):
    posterior, (z, sigma, log_weights) = tp.exact(build_hmm(declare)), enumerate_hmm()
    assert MarkovNetwork.name in posterior.explain()
    probabilities = special.softmax(log_weights)
    assert_moments(posterior, "z", *compute_moments(z, probabilities.sum(axis=1)), 1e-4)
    assert_moments(posterior, "sigma", *compute_moments(sigma, probabilities.sum(axis=0)), 1e-4)
    assert posterior.log_evidence == pytest.approx(special.logsumexp(log_weights), abs=1e-4)


def run_forward_algorithm(y, sigma):
    """The log likelihood, and the distribution of the last state."""
    predicted, log_likelihood = INITIAL, 0.0
    for value in y:
        weights = predicted * stats.norm.pdf(value, MEANS, sigma)
        log_likelihood += np.log(weights.sum())
        predicted = (filtered := weights / weights.sum()) @ TRANSITION
    return log_likelihood, filtered


@pytest.mark.parametrize("declare", DECLARATIONS)
def test_long_chain_matches_the_forward_algorithm(declare):
    y = np.random.default_rng(1).normal(
        0.5, 1.4, 16 if declare in (declare_by_steps, declare_by_random_scan) else 100
    )
    posterior = tp.exact(build_hmm(declare, y, sigma=0.8))
    log_likelihood, filtered = run_forward_algorithm(y, 0.8)
    assert posterior.method == "closed form"
    assert posterior.log_evidence == pytest.approx(log_likelihood, abs=1e-6)
    assert posterior.mean("z")[-1] == pytest.approx(filtered @ np.arange(3))


def test_joint_draws_pass_and_draws_with_only_the_right_marginals_fail():
    model = build_hmm(declare_by_potential, np.tile(Y, 2), sigma=1.8)
    with model:
        pm.Deterministic("jumps", pt.neq(model["z"][1:], model["z"][:-1]).sum())
    posterior, rng = tp.exact(model), np.random.default_rng(1)
    z = posterior.sample(4000, seed=1)["z"]
    assert not np.any((z[:, :-1] == 0) & (z[:, 1:] == 2))
    for draws, verdict in [(z, "pass"), (rng.permuted(z, axis=0), "fail")]:
        draws = draws.reshape(4, 1000, -1)
        values = {"z": draws, "jumps": (np.diff(draws) != 0).sum(axis=2)}
        assert tp.compare(values, posterior, seed=1).verdict == verdict


def test_wrong_factor_table_fails_verification(monkeypatch):
    compute_log_tables = MarkovNetwork._compute_log_tables
    monkeypatch.setattr(
        MarkovNetwork, "_compute_log_tables", lambda *args: 1.01 * compute_log_tables(*args)
    )
    with pytest.raises(tp.NoExactPosterior, match="failed verification"):
        tp.exact(build_hmm(declare_by_potential))


def test_independent_chains_with_a_switch():
    y = np.random.default_rng(1).normal(0.6, 1.3, (3, 8))
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.4, shape=y.shape)
        pm.Potential("chain", pt.where(pt.eq(z[:, 1:], z[:, :-1]), 0.9, -0.3))
        pm.Normal("y", pt.where(z, 1.7, -0.2), 0.8, observed=y)
    states, posterior = enumerate_states(*[2] * 8), tp.exact(model)
    log_weights = stats.norm.logpdf(y[:, None], np.where(states, 1.7, -0.2), 0.8).sum(axis=2)
    log_weights += stats.bernoulli.logpmf(states, 0.4).sum(axis=1)
    log_weights += np.where(np.diff(states) == 0, 0.9, -0.3).sum(axis=1)
    np.testing.assert_allclose(posterior.mean("z"), special.softmax(log_weights, axis=1) @ states)
    assert posterior.log_evidence == pytest.approx(special.logsumexp(log_weights, axis=1).sum())
