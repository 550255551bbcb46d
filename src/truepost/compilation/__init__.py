"""A model's log density as machine code, cached in memory and on disk."""

from truepost.compilation.compiler import GraphCompiler
from truepost.compilation.function import CompiledFunction
from truepost.compilation.log_density import LogDensity

__all__ = ["CompiledFunction", "GraphCompiler", "LogDensity"]
