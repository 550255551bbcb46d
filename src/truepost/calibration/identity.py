"""The digests by which a checkpoint recognizes its run in another process."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from pytensor.graph.traversal import toposort

from truepost.calibration.experiments import TextbookExperiment, find_custom_op_types
from truepost.calibration.ranking import summarize_data
from truepost.calibration.results import SimulationResult
from truepost.calibration.simulation import Job
from truepost.graph.hashing import GraphHasher, hash_object
from truepost.graph.lowering import lower_graph
from truepost.graph.partial_evaluation import GraphTemplate

# Enough data sets to reveal a change in the prior of discrete data, at a negligible cost.
_MAX_REPLAYED_SIMULATIONS = 200
# Each refit costs a full simulation, and the first already differs under another density.
_MAX_REFITTED_SIMULATIONS = 10
# Allows for rounding differences between processors.
_REPLAY_TOLERANCE = 1e-9


def identify_run(job: Job) -> dict[str, Any]:
    """The header fields that identify a run. The simulation count and alpha are free to change."""
    return {
        "model": _hash_model(job, GraphHasher),
        "sampler": hash_object(job.sampler),
        "simulator": hash_object(job.simulator),
        "set of quantities": hash_object(job.quantities),
        "choice of options": hash_object(job.options),
        "seed": job.seed,
    }


def matches_format_1_model(
    job: Job, digest: str | None, results: Iterable[SimulationResult]
) -> bool:
    """Whether `job` has the model of a format 1 checkpoint with this `digest` and `results`.

    The digest also covers PyMC's graph and truepost's textbook models, so an upgrade may change
    it. The saved results are then reproduced instead. Their data identify the model only if its
    density follows from its generator, which a user's simulator or CustomDist does not guarantee.
    """
    if _hash_model(job, _Format1Hasher) == digest:
        return True
    model, is_textbook = job.problem.pymc_model, isinstance(job.experiment, TextbookExperiment)
    has_data = bool(model.observed_RVs or model.potentials)
    if is_textbook and job.simulator:
        is_reproduced, count = _has_same_fit, _MAX_REFITTED_SIMULATIONS
    elif is_textbook or (has_data and not job.simulator and not find_custom_op_types(model)):
        is_reproduced, count = _has_same_data, _MAX_REPLAYED_SIMULATIONS
    else:
        return False
    replayed = list(islice((result for result in results if not result.error), count))
    return bool(replayed) and all(is_reproduced(job, result) for result in replayed)


class _Format1Hasher(GraphHasher):
    """Identifies an op by its `__props__` alone, and treats every function as opaque."""

    serialize_op = GraphHasher.serialize_props
    serialize_definition = GraphHasher.register_opaque


def _hash_model(job: Job, hasher_type: type[GraphHasher]) -> str:
    model, fields = job.problem.pymc_model, job.problem.report_fields
    graph = GraphTemplate(*lower_graph(model.value_vars, [model.logp()]), hasher_type).bind({})
    structure: Any = graph.digest
    if graph.opaque_objects and hasher_type is _Format1Hasher:
        structure = [type(node.op).__name__ for node in toposort(graph.outputs)]
    density = [list(model.named_vars), structure, list(graph.data.values()), graph.opaque_objects]
    # One data set reveals a change to a `random` function, which the log density does not contain.
    data_set = None
    with suppress(ValueError, ArithmeticError):
        data_set = job.experiment.simulate(np.random.default_rng(0))
    textbook = [fields["model"], fields["hyperparameters"]] if "hyperparameters" in fields else None
    return hash_object([density, data_set, textbook])


def _has_same_data(job: Job, saved: SimulationResult) -> bool:
    _, data = job.experiment.simulate(job.spawn_generators(saved.index)[0])
    return _is_close(summarize_data(job.experiment.extract_arrays(data)), saved.data_summaries)


def _has_same_fit(job: Job, saved: SimulationResult) -> bool:
    result = job.run_simulation(saved.index)
    if result.ranks.keys() != saved.ranks.keys() or not _is_close(result.ess, saved.ess):
        return False
    return all(np.array_equal(ranks, saved.ranks[name]) for name, ranks in result.ranks.items())


def _is_close(actual: Any, saved: Any) -> bool:
    return np.allclose(actual, saved, rtol=_REPLAY_TOLERANCE, atol=0)
