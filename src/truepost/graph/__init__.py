"""PyTensor graphs: lowering, partial evaluation and hashing."""

from truepost.graph.evaluation import evaluate

__all__ = ["evaluate"]
