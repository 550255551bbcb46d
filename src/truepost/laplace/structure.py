"""Terms of a log density whose modes can be too narrow or too many for a local search to find."""

from collections.abc import Mapping, Sequence

from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import MixtureRV
from pytensor.graph.basic import Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors, toposort

from truepost.graph.capabilities import get_base_name
from truepost.graph.model_graph import ModelGraph, is_custom

# A pattern is a sequence of sets of op names. An expression matches it if some path from a free
# variable passes through an op of each set, in order.
type Pattern = Sequence[set[str]]

PERIODIC_PATTERN: Pattern = [{"Sin", "Cos", "Tan", "Mod"}]
# The logarithm of a sum of densities, each of which has a parameter check or a square.
MIXTURE_PATTERN: Pattern = [
    {"Check", "Sqr", "Pow"},
    {"Exp"},
    {"Add", "ReduceAdd"},
    {"Log", "Log1p"},
]


def find_multimodal_term(model_graph: ModelGraph) -> str | None:
    """A description of the first term that is a mixture, or is periodic in a free variable."""
    model = model_graph.model
    inputs = {x: 0 for rv in model_graph.free for x in (rv, model_graph.values[rv])}
    for owner, term in model_graph.terms.items():
        if _count_matches([term], inputs, PERIODIC_PATTERN) == len(PERIODIC_PATTERN):
            return f"the density of {owner.name} is periodic in a free variable"
        if owner in model.potentials or is_custom(owner):
            is_mixture = _count_matches([term], inputs, MIXTURE_PATTERN) == len(MIXTURE_PATTERN)
        else:
            others = set(model.basic_RVs) - {owner}
            is_mixture = any(_is_mixture(x) for x in ancestors([owner], others) if x not in others)
        if is_mixture:
            return f"the density of {owner.name} is a mixture"
    return None


def _is_mixture(variable: Variable) -> bool:
    """Whether `variable` is a mixture, other than one distribution with an inflated value."""
    if variable.owner is None or not isinstance(variable.owner.op, MixtureRV):
        return False
    _rng, _weights, *components = variable.owner.inputs
    return len(components) != 2 or not any(isinstance(x.owner.op, DiracDeltaRV) for x in components)


def _count_matches(
    outputs: Sequence[Variable], inputs: Mapping[Variable, int], pattern: Pattern
) -> int:
    """The length of the longest prefix of `pattern` on a path from `inputs` to `outputs`.

    Args:
        inputs: For each, the length of the prefix that it already matches.
    """
    counts = dict(inputs)
    for node in toposort(outputs, blockers=inputs):
        if (count := max((counts[x] for x in node.inputs if x in counts), default=None)) is None:
            continue
        if isinstance(node.op, HasInnerGraph):
            inner_inputs = dict.fromkeys(node.op.inner_inputs, count)
            count = max(count, _count_matches(node.op.inner_outputs, inner_inputs, pattern))
        elif count < len(pattern) and get_base_name(node) in pattern[count]:
            count += 1
        counts |= dict.fromkeys(node.outputs, count)
    return max((counts.get(x, 0) for x in outputs), default=0)
