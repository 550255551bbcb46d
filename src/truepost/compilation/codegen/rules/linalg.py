"""Matrix products, and the LAPACK routines that PyTensor calls. A failed one gives NaN."""

import operator
from collections.abc import Sequence
from math import nan
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot

from truepost.compilation.codegen.expressions import apply, select
from truepost.compilation.codegen.program import Argument, Program
from truepost.compilation.codegen.translation import Translator, register_rule
from truepost.compilation.codegen.views import UnsupportedGraphError, View, create_literal

_COLUMN_MAJOR, _ROW_MAJOR = (1, 0), (0, 1)
# BLAS blocks its loops, which pays from this many multiplications on if no matrix is narrow.
_MIN_BLAS_PRODUCTS, _MIN_BLAS_LENGTH = 1000, 8


@register_rule(Dot)
def translate_dot(translator: Translator, node: Apply) -> list[View]:
    (a, b), program = translator.get_views(node.inputs), translator.program
    (row_count, inner_count), column_count = a.shape, b.shape[1]
    lengths = sorted([row_count, inner_count, column_count])
    is_blocked = lengths[0] >= _MIN_BLAS_LENGTH or 1 in (row_count, column_count)
    is_large = lengths[1] >= _MIN_BLAS_LENGTH and a.size * column_count >= _MIN_BLAS_PRODUCTS
    if not (is_blocked and is_large and inner_count == b.shape[0]):
        return [multiply_matrices(program, a, b)]
    if row_count == 1:
        return [_multiply_by_vector(program, b.permute([1, 0]), a.permute([1])).permute([None, 0])]
    if column_count == 1:
        return [_multiply_by_vector(program, a, b.permute([0])).permute([0, None])]
    result = program.allocate((row_count, column_count), [a, b], _COLUMN_MAJOR)
    (a, a_flag), (b, b_flag) = (_prepare_blas_matrix(program, x) for x in (a, b))
    sizes = [row_count, column_count, inner_count]
    operands: list[Argument] = [1.0, a, a.shape[0], b, b.shape[0], 0.0, result, row_count]
    program.call("dgemm", [a_flag, b_flag, *sizes, *operands], result)
    return [result]


def multiply_matrices(program: Program, a: View, b: View) -> View:
    """`a @ b` as a loop, for shapes (..., m, k) and (..., k, n)."""
    if a.shape[-1] != b.shape[-2]:
        raise UnsupportedGraphError(f"Shapes {a.shape} and {b.shape} cannot be multiplied.")
    *batch, row, column = range(len(a.shape))
    operands = [a.permute([*batch, row, column, None]), b.permute([*batch, None, row, column])]
    return program.reduce("fadd", [column], operands, operator.mul)


@register_rule(Cholesky)
def translate_cholesky(translator: Translator, node: Apply) -> list[View]:
    (a,), program = translator.get_views(node.inputs), translator.program
    size, factor = _get_matrix_size(a), _copy_for_lapack(program, a, [a])
    arguments = [_name_triangle(node), size, factor, size]
    info = _call_lapack(program, "dpotrf", arguments, factor)
    row, column = (create_literal(np.arange(size)).permute(x) for x in ([0, None], [None, 0]))
    is_stored = operator.ge if node.op.lower else operator.le
    result = program.assign(
        program.allocate(a.shape, [a], _COLUMN_MAJOR).permute([1, 0]),
        lambda x, i, j, info: select(apply("has_bits", info), nan, select(is_stored(i, j), x, 0)),
        [factor.permute([1, 0]), column, row, info],
    )
    return [result.permute([1, 0])]


@register_rule(SolveTriangular, CholeskySolve, Solve, MatrixInverse)
def translate_solve(translator: Translator, node: Apply) -> list[View]:
    op, program = node.op, translator.program
    a, *right_sides = translator.get_views(node.inputs)
    size = _get_matrix_size(a)
    b = right_sides[0] if right_sides else create_literal(np.eye(size))
    if b.shape[0] != size:
        raise UnsupportedGraphError(f"Shapes {a.shape} and {b.shape} do not form a linear system.")
    x = _copy_for_lapack(program, b.permute([0, 1 if len(b.shape) == 2 else None]), [a, b])
    sizes, structure = [size, x.shape[1]], getattr(op, "assume_a", "gen")
    if isinstance(op, SolveTriangular):
        matrix, transpose = _prepare_blas_matrix(program, a)
        triangle = "L" if op.lower == (transpose == "N") else "U"
        flags = [triangle, transpose, "U" if op.unit_diagonal else "N"]
        info = _call_lapack(program, "dtrtrs", [*flags, *sizes, matrix, size, x, size], x)
    elif isinstance(op, CholeskySolve) or structure == "pos":
        name = "dpotrs" if isinstance(op, CholeskySolve) else "dposv"
        matrix = _copy_for_lapack(program, a, [a, b])
        arguments = [_name_triangle(node), *sizes, matrix, size, x, size]
        info = _call_lapack(program, name, arguments, x, matrix)
    elif structure == "gen":
        matrix, pivots = _copy_for_lapack(program, a, [a, b]), program.allocate((size,), [a, b])
        arguments = [*sizes, matrix, size, pivots, x, size]
        info = _call_lapack(program, "dgesv", arguments, x, matrix, pivots)
    else:
        raise UnsupportedGraphError(f"{op} has no rule.")
    result = program.map(lambda x, info: select(apply("has_bits", info), nan, x), x, info)
    return [result.permute(range(len(b.shape)))]


def _multiply_by_vector(program: Program, a: View, x: View) -> View:
    result = program.copy(program.allocate(a.shape[:1], [a, x]), View(0.0))
    if not x.has_layout([0]):
        x = program.copy(program.allocate(x.shape, [x]), x)
    a, transpose = _prepare_blas_matrix(program, a)
    program.call("dgemv", [transpose, *a.shape, 1.0, a, a.shape[0], x, 1, 1.0, result, 1], result)
    return result


def _prepare_blas_matrix(program: Program, a: View) -> tuple[View, str]:
    """A column-major matrix, and the flag that says whether `a` is its transpose."""
    if a.has_layout(_ROW_MAJOR):
        return a.permute([1, 0]), "T"
    return a if a.has_layout(_COLUMN_MAJOR) else _copy_for_lapack(program, a, [a]), "N"


def _copy_for_lapack(program: Program, a: View, sources: list[View]) -> View:
    result = program.allocate(a.shape, sources, _COLUMN_MAJOR)
    # Transposed, so that the loop over a square matrix stores contiguously.
    program.copy(result.permute([1, 0]), a.permute([1, 0]))
    return result


def _call_lapack(program: Program, name: str, arguments: Sequence[Any], *outputs: View) -> View:
    """Return `info`, an integer whose bits are all 0 after a success."""
    info = program.copy(program.allocate((), outputs), View(0.0))
    program.call(name, [*arguments, info], *outputs, info)
    return info


def _get_matrix_size(a: View) -> int:
    if a.shape[0] != a.shape[1] or not a.size:
        raise UnsupportedGraphError(f"A matrix of shape {a.shape} is empty or not square.")
    return a.shape[0]


def _name_triangle(node: Apply) -> str:
    return "L" if node.op.lower else "U"
