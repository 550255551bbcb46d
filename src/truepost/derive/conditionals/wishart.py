"""A Wishart matrix that is the precision of multivariate normals, and perhaps of their mean."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy import special, stats

from truepost.core.types import Array
from truepost.derive.conditionals.base import LeafValues, VariableConditional
from truepost.distributions.base import Marginal, Standard
from truepost.distributions.wishart import InverseWishart, Wishart
from truepost.errors import ImproperPosterior, NoExactPosterior
from truepost.graph.model_graph import ModelGraph, ParameterizedGraph

# A tail probe scales each axis by at most exp(3), which keeps the matrix well conditioned.
MAX_LOG_SCALE = 3


@dataclass(frozen=True)
class Relation:
    """M = factor × W^power, or its Cholesky factor, which may be inverted or transposed."""

    factor: float = 1.0
    power: int = 1
    kind: Literal["matrix", "cholesky"] = "matrix"
    inverted: bool = False
    transposed: bool = False

    def invert(self) -> Relation:
        if self.kind == "cholesky":
            return replace(self, inverted=not self.inverted)
        return Relation(1 / self.factor, -self.power)

    def multiply(self, c: float) -> Relation:
        return replace(
            self,
            factor=self.factor
            * (c if self.kind == "matrix" else c ** (-2 if self.inverted else 2)),
        )


class NormalWishart(VariableConditional):
    """Each child adds its residuals' outer products to the inverse of the scale matrix."""

    def __init__(
        self, parameterized: ParameterizedGraph, rv: Variable, children: list[Variable]
    ) -> None:
        self.parameterized, self.graph, self.rv = parameterized, parameterized.graph, rv
        self.leaf, self.size = parameterized.latents[rv].leaf, parameterized.latents[rv].shape[0]
        # Lets the algebra prove that a diagonal element is a valid scale for an unobserved child.
        parameterized.latents[rv].low = np.where(np.eye(self.size), 0.0, -np.inf)
        self.children = children
        self.variables, self.replaces = [rv], [rv, *parameterized.model_graph.get_children(rv)]
        self.mean_leaf: Variable | None = None

    @classmethod
    def find_candidates(
        cls, model_graph: ModelGraph, excluded: Collection[Variable], is_greedy: bool
    ) -> list[Variable]:
        wisharts = (rv for rv in model_graph.free if type(rv.owner.op).__name__ == "WishartRV")
        return [
            rv
            for rv in wisharts
            if rv not in excluded and rv.ndim == 2 and model_graph.has_full_support(rv)
        ]

    @classmethod
    def build(
        cls, parameterized: ParameterizedGraph, rv: Variable, drawn_later: Collection[Variable]
    ) -> Self | None:
        children = [x for x in parameterized.model_graph.get_children(rv) if x not in drawn_later]
        conditional = cls(parameterized, rv, children)
        return conditional if conditional._try_conjugate_update() else None

    def _try_conjugate_update(self) -> bool:
        """Compute the posterior parameters, or return False if a child is not conjugate."""
        graph, (df, factor) = self.graph, self.parameterized.get_parameters(self.rv)
        if graph.leaves[df] or any(
            type(x.owner.op).__name__ != "MvNormalRV" for x in self.children
        ):
            return False
        normals = []
        for child in self.children:
            mean, covariance = self.parameterized.get_parameters(child)
            mean, relation = self._strip_broadcasting(mean), self._find_relation(covariance)
            if (
                not relation
                or (relation.kind, relation.power) != ("matrix", -1)
                or self.leaf in graph.leaves[mean]
            ):
                return False
            normals.append((graph.add_expression(child), mean, 1 / relation.factor))
        self._update_parameters(
            float(graph.base_values[df]), factor, list(self._eliminate_mean(normals))
        )
        names = " and ".join(x.name for x in self.variables)
        self.explanation = f"{names}: {'Wishart' if self.mean_leaf is None else 'normal-Wishart'}."
        return True

    def _find_relation(self, variable: Variable) -> Relation | None:
        """How `variable` is computed from the Wishart matrix W, if it is a `Relation`."""
        if variable is self.leaf:
            return Relation()
        graph, step = self.graph, self.graph.steps.get(variable)
        if (
            step is None
            or graph.base_values[variable].size != self.size**2
            or graph.leaves[variable] != {self.leaf}
        ):
            return None
        varying = [x for x in step.inputs if graph.leaves[x]]
        constants = [graph.base_values[x] for x in step.inputs if not graph.leaves[x]]
        inner, op = self._find_relation(varying[0]), getattr(step.node.op, "core_op", step.node.op)
        if inner is None:
            return None
        flipped = (
            replace(inner, transposed=not inner.transposed) if inner.kind == "cholesky" else inner
        )
        match step.name, len(varying):
            case "DimShuffle", 1:
                kept = [axis for axis in op.shuffle if axis >= varying[0].ndim - 2]
                return inner if kept == sorted(kept) else flipped
            case "MatrixInverse", 1:
                return inner.invert()
            case "Solve", 1 if (
                varying[0] is step.inputs[0]
                and np.array_equal(constants[0], np.eye(self.size))
                and (op.assume_a == "gen" or inner.kind == "matrix")
            ):
                return inner.invert()
            case "Cholesky", 1 if inner.kind == "matrix":
                return replace(inner, kind="cholesky", transposed=not op.lower)
            case "Mul" | "TrueDiv", 1 if all(c.size == 1 and c.item() > 0 for c in constants):
                c = float(np.prod([c.item() for c in constants]))
                if step.name == "Mul" or varying[0] is step.inputs[0]:
                    return inner.multiply(c if step.name == "Mul" else 1 / c)
            case "Dot", 2 if inner.kind == "cholesky" and inner.inverted == inner.transposed:
                product = Relation(inner.factor, inner.power)
                if self._find_relation(varying[1]) == flipped:
                    return product.invert() if inner.inverted else product
        return None

    def _strip_broadcasting(self, mean: Variable) -> Variable:
        """The mean without the broadcasting that makes it depend on the covariance."""
        while inputs := self.graph.match_inputs(mean, "Second", "DimShuffle"):
            step = self.graph.steps[mean]
            if (
                step.name == "DimShuffle"
                and self.graph.base_values[mean].shape[mean.ndim - inputs[0].ndim :]
                != self.graph.base_values[inputs[0]].shape
            ):
                break
            mean = inputs[-1]
        return mean

    def _eliminate_mean(self, normals: list) -> Iterator[tuple[Variable, Variable, float]]:
        """Integrate out a latent mean that all children share, by substituting its mode."""
        graph, model_graph = self.graph, self.parameterized.model_graph
        for rv, latent in self.parameterized.latents.items():
            leaf = latent.leaf
            others = [(b if a is leaf else a, w) for a, b, w in normals if leaf in (a, b)]
            is_conjugate_mean = rv in self.children or type(rv.owner.op).__name__ == "FlatRV"
            if (
                is_conjugate_mean
                and model_graph.has_full_support(rv)
                and latent.shape == (self.size,)
                and set(model_graph.get_children(rv)) <= set(self.children)
                and len(others) == len(normals) > 0
                and not any(graph.leaves[x] for x, _ in others)
            ):
                values = [graph.base_values[x] + np.zeros(self.size) for x, _ in others]
                rows = [
                    (x.reshape(-1, self.size), w) for x, (_, w) in zip(values, others, strict=True)
                ]
                self.count = sum(w * len(x) for x, w in rows)
                self.location = sum(w * x.sum(axis=0) for x, w in rows) / self.count
                self.mean_leaf, self.variables = leaf, [self.rv, rv]
                self.replaces = [*self.replaces, rv]
                mode = graph.add_expression(pt.as_tensor(self.location))
                return iter([(x, mode, w) for x, w in others])
        return iter(normals)

    def _update_parameters(self, df: float, factor: Variable, normals: list) -> None:
        graph, d = self.graph, self.size
        prior = graph.apply_function(lambda x: pt.linalg.inv(x @ x.T), factor)
        self.scatter, self.df, constant = prior, df, 0.0
        for value, mean, weight in normals:
            residual = graph.apply_function(lambda a, b: (a - b).reshape((-1, d)), value, mean)
            self.scatter = graph.apply_function(
                lambda s, r, w=weight: s + w * (r.T @ r), self.scatter, residual
            )
            self.df += len(graph.base_values[residual])
            constant += len(graph.base_values[residual]) * d / 2 * np.log(weight / np.pi)
        if self.mean_leaf is not None:
            self.df -= 1
            constant -= d / 2 * np.log(self.count / np.pi)
        if df <= d - 1:
            raise NoExactPosterior(f"nu of {self.rv.name} must exceed {d - 1}, got {df:g}.")
        if self.df <= d - 1:
            raise ImproperPosterior(f"{self.rv.name} has too few degrees of freedom to be proper.")
        constant += special.multigammaln(self.df / 2, d) - special.multigammaln(df / 2, d)

        def build_log_mass(before: Variable, after: Variable) -> Variable:
            half_log_dets = [
                pt.log(pt.diagonal(pt.linalg.cholesky(x))).sum() for x in (before, after)
            ]
            return constant + df * half_log_dets[0] - self.df * half_log_dets[1]

        self.terms = [graph.apply_function(build_log_mass, prior, self.scatter)]
        self.unit_wishart = Wishart(self.df, np.eye(d))

    def _compute_whitening(self, values: LeafValues) -> Array:
        """L, where L.T @ W @ L has the identity for its scale."""
        scatter = self.graph.build_function([self.scatter], values)(values)[0]
        return np.linalg.cholesky(
            np.where(np.isfinite(scatter).all((1, 2), keepdims=True), scatter, np.eye(self.size))
        )

    def draw(
        self, values: LeafValues, n: int, rng: np.random.Generator, tail_inflation: float
    ) -> LeafValues:
        inverse = np.linalg.inv(self._compute_whitening(values))
        log_scales = min(MAX_LOG_SCALE, (tail_inflation - 1) / np.sqrt(self.df)) * rng.uniform(
            -1, 1, (n, self.size, 1)
        )
        factor = np.exp(log_scales) * inverse
        matrices = factor.mT @ self.unit_wishart.draw(n, rng) @ factor
        if self.mean_leaf is None:
            return {self.leaf: matrices}
        noise = tail_inflation * rng.standard_normal((n, self.size, 1))
        offsets = np.linalg.solve(np.linalg.cholesky(self.count * matrices).mT, noise)[..., 0]
        return {self.leaf: matrices, self.mean_leaf: self.location + offsets}

    def compute_log_density(self, values: LeafValues) -> Array:
        factor, matrices = self._compute_whitening(values), values[self.leaf]
        jacobian = (self.size + 1) * np.linalg.slogdet(factor)[1]
        value = self.unit_wishart.log_joint_density(factor.mT @ matrices @ factor) + jacobian
        if self.mean_leaf is not None:
            residual = values[self.mean_leaf] - self.location
            value += np.linalg.slogdet(self.count * matrices / (2 * np.pi))[1] / 2
            value -= self.count * np.einsum("ni,nij,nj->n", residual, matrices, residual) / 2
        return value

    def find_marginal(self, variable: Variable) -> Marginal | None:
        if self.graph.leaves[self.scatter]:
            return None
        scatter = self.graph.base_values[self.scatter]
        scatter = (scatter + scatter.T) / 2
        if variable is self.mean_leaf:
            df = self.df - self.size + 1
            return Standard(
                stats.t, df, self.location, np.sqrt(np.diag(scatter) / (self.count * df))
            )
        relation = self._find_relation(variable)
        if (
            relation is None
            or relation.kind != "matrix"
            or self.graph.base_values[variable].ndim != 2
        ):
            return None
        if relation.power == -1:
            return InverseWishart(self.df, relation.factor * scatter)
        scale = np.linalg.inv(scatter)
        return Wishart(self.df, relation.factor * (scale + scale.T) / 2)
