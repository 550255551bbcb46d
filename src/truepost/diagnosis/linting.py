"""Run the lint rules on a model."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pymc as pm
import pytensor

from truepost.core.findings import Finding
from truepost.diagnosis.factors import FactorGraph, skip_unsupported
from truepost.diagnosis.rules import RULES


@contextmanager
def interpret_graphs() -> Iterator[None]:
    """A context in which evaluating a `Point` neither compiles nor warns."""
    # Without a C compiler, Blockwise ops evaluate their core op in Python.
    with (
        pytensor.config.change_flags(cxx=""),
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
    ):
        yield


def lint(model: pm.Model) -> list[Finding]:
    """Return the defects that the graph and data of `model` show, errors first.

    Nothing is sampled or compiled. A rule reports nothing on a graph that it cannot analyse.
    """
    findings: list[Finding] = []
    with interpret_graphs():
        graph = FactorGraph(model)
        for rule in RULES:
            with skip_unsupported():
                findings.extend(rule(graph))
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.severity != "error")
