"""The distribution of a finite discrete array given the continuous variables, as PyTensor graphs.

A state is the index of a value, from 0. Each class factorizes the joint distribution into one
conditional for each element, so that a uniform number for each element gives an exact draw.
"""

from abc import ABC, abstractmethod

import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable


class Conditional(ABC):
    """Built from a table of unnormalized log probabilities.

    Attributes:
        log_mass: The log of the sum over all states, as terms that add up.
    """

    log_mass: Variable

    @abstractmethod
    def compute_log_probabilities(self, states: Variable) -> Variable:
        """Shaped (element, state): each element's, given those of `states` drawn before it."""

    @abstractmethod
    def draw_states(self, uniforms: Variable) -> Variable:
        """The states (element,) at which the conditional CDFs reach `uniforms` (element,)."""


class Independent(Conditional):
    """`table` is shaped (element, state)."""

    def __init__(self, table: Variable) -> None:
        self.log_mass = pt.logsumexp(table, axis=-1)
        self._log_probabilities = table - self.log_mass[:, None]

    def compute_log_probabilities(self, states: Variable) -> Variable:
        return self._log_probabilities

    def draw_states(self, uniforms: Variable) -> Variable:
        return _invert_cdf(self._log_probabilities, uniforms)


class Joint(Conditional):
    """`table` has one axis for each element."""

    def __init__(self, table: Variable) -> None:
        self._marginals = [table]
        while self._marginals[0].ndim > 1:
            self._marginals.insert(0, pt.logsumexp(self._marginals[0], axis=-1))
        self.log_mass = pt.logsumexp(self._marginals[0])

    def compute_log_probabilities(self, states: Variable) -> Variable:
        rows = [x[*(states[j] for j in range(i))] for i, x in enumerate(self._marginals)]
        return _normalize_table(pt.stack(rows))

    def draw_states(self, uniforms: Variable) -> Variable:
        states: list[Variable] = []
        for i, marginal in enumerate(self._marginals):
            states.append(_invert_cdf(_normalize_table(marginal[*states]), uniforms[i]))
        return pt.stack(states)


class MarkovChain(Conditional):
    """Forward filtering and backward sampling (Chib 1996).

    `transitions` is shaped (element - 1, state, next state), and includes the terms of one element.
    """

    def __init__(self, transitions: Variable) -> None:
        start = pt.zeros_like(transitions[0, 0])
        filtered = pytensor.scan(
            lambda step, previous: pt.logsumexp(previous[:, None] + step, axis=0),
            sequences=[transitions],
            outputs_info=[start],
            return_updates=False,
        )
        filtered = pt.concatenate([start[None], filtered])
        self.log_mass = pt.logsumexp(filtered[-1])
        self._last = filtered[-1] - self.log_mass
        # Shaped (element - 1, next state, state).
        self._backward = _normalize_table(filtered[:-1, None, :] + transitions.transpose(0, 2, 1))

    def compute_log_probabilities(self, states: Variable) -> Variable:
        rows = self._backward[pt.arange(states.shape[0] - 1), states[1:]]
        return pt.concatenate([rows, self._last[None]])

    def draw_states(self, uniforms: Variable) -> Variable:
        last = _invert_cdf(self._last, uniforms[-1])
        earlier = pytensor.scan(
            lambda choices, following: choices[following],
            sequences=[_invert_cdf(self._backward, uniforms[:-1, None])[::-1]],
            outputs_info=[last],
            return_updates=False,
        )
        return pt.concatenate([earlier[::-1], last[None]])


def _normalize_table(table: Variable) -> Variable:
    return table - pt.logsumexp(table, axis=-1, keepdims=True)


def _invert_cdf(log_probabilities: Variable, uniforms: Variable) -> Variable:
    """The first state along the last axis whose CDF is at least `uniforms`."""
    cdf = pt.exp(log_probabilities).cumsum(axis=-1)
    return (cdf < uniforms[..., None] * cdf[..., -1:]).sum(axis=-1).astype("int64")
