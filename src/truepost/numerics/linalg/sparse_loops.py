"""The compiled loops of the sparse QR decomposition.

A pattern is in CSR form, as `starts` and sorted `columns`. Each row of R begins with its diagonal
and ends with the constant. The innermost loops run over the problems, so they vectorize.
"""

import numpy as np

from truepost.core.types import Array
from truepost.numerics.jit import compile_loop

# A running product of pivots is moved to its log before it can leave the range of a float.
MAX_PIVOT_PRODUCT = 1e100


@compile_loop
def find_pattern(
    first_term: Array, term_columns: Array, starts: Array, columns: Array, scratch: Array
) -> bool:
    """Fill in the pattern of R. Return False if `columns` is too short for it.

    Row j of R is the union of the rows of A that begin at column j, whose terms start at
    `first_term[j]`, and of its children in the elimination tree. `scratch` is (3, size + 1) of -1.
    """
    size, end = len(starts) - 2, 0
    mark, first_child, next_sibling = scratch[0], scratch[1], scratch[2]
    for j in range(size + 1):
        starts[j] = end
        if end + size + 1 > len(columns):
            return False
        columns[end], mark[j], mark[size] = j, j, j
        end += 1
        source, low, high, child = term_columns, first_term[j], first_term[j + 1], first_child[j]
        while True:
            for i in range(low, high):
                if mark[source[i]] != j:
                    mark[source[i]] = j
                    # Insertion sort, which is linear for the sorted row of a single child.
                    k = end
                    while columns[k - 1] > source[i]:
                        columns[k] = columns[k - 1]
                        k -= 1
                    columns[k] = source[i]
                    end += 1
            if child < 0:
                break
            source, low, high = columns, starts[child] + 1, starts[child + 1]
            child = next_sibling[child]
        if j < size:
            columns[end] = size
            end += 1
            parent = columns[starts[j] + 1]
            next_sibling[j], first_child[parent] = first_child[parent], j
    starts[size + 1] = end
    return True


@compile_loop
def rotate_rows(
    matrix: tuple[Array, Array, Array, Array, Array],
    pattern: tuple[Array, Array],
    values: Array,
    r_factor: Array,
    scratch: Array,
    is_filled: Array,
    max_updates: int,
) -> tuple[int, int]:
    """Rotate each row of A into `r_factor`, and count the rotations and the updated entries.

    `r_factor` (slot, n), `scratch` (size + 3, n) and `is_filled` (slot + size + 1,) start as zeros.
    The last flags the entries of R and of the current row that may be nonzero so far, so that the
    rotations skip the fill-in of later rows. The loop stops after about `max_updates`.
    """
    row_starts, first_columns, term_columns, weights, value_indices = matrix
    starts, columns = pattern
    n, width, slot_count = values.shape[1], len(starts) - 1, len(columns)
    cos, sin, rotation_count, update_count = scratch[width], scratch[width + 1], 0, 0
    for row in range(len(first_columns)):
        for term in range(row_starts[row], row_starts[row + 1]):
            k, weight, value_index = term_columns[term], weights[term], value_indices[term]
            is_filled[slot_count + k] = True
            for i in range(n):
                scratch[k, i] += weight * values[value_index, i]
        j = first_columns[row]
        while j >= 0:
            diagonal, end = starts[j], starts[j + 1]
            if not is_filled[diagonal]:
                for slot in range(diagonal, end):
                    k = columns[slot]
                    if is_filled[slot_count + k]:
                        is_filled[slot], is_filled[slot_count + k] = True, False
                        for i in range(n):
                            r_factor[slot, i] = scratch[k, i]
                            scratch[k, i] = 0.0
                break
            for i in range(n):
                upper, lower = r_factor[diagonal, i], scratch[j, i]
                length = np.sqrt(upper * upper + lower * lower)
                inverse = 1 / length
                cos[i] = 1.0 if length == 0 else upper * inverse
                sin[i] = 0.0 if length == 0 else lower * inverse
                r_factor[diagonal, i], scratch[j, i] = length, 0.0
            is_filled[slot_count + j], j = False, -1
            rotation_count += 1
            for slot in range(diagonal + 1, end):
                k = columns[slot]
                if is_filled[slot] or is_filled[slot_count + k]:
                    is_filled[slot] = is_filled[slot_count + k] = True
                    j = k if j < 0 else j
                    update_count += 1
                    for i in range(n):
                        upper, lower = r_factor[slot, i], scratch[k, i]
                        r_factor[slot, i] = cos[i] * upper + sin[i] * lower
                        scratch[k, i] = cos[i] * lower - sin[i] * upper
        if update_count > max_updates:
            break
    return rotation_count, update_count


@compile_loop
def sum_log_pivots(
    starts: Array, r_factor: Array, thresholds: Array, is_singular: Array, sums: Array
) -> None:
    """Set `is_singular`. From `sums` of (0, 1), the log determinant is `sums[0] + log(sums[1])`."""
    for j in range(len(thresholds)):
        for i in range(r_factor.shape[1]):
            pivot = abs(r_factor[starts[j], i])
            is_singular[j, i] = not pivot > thresholds[j, i]
            product = sums[1, i] * pivot
            if 1 / MAX_PIVOT_PRODUCT < product < MAX_PIVOT_PRODUCT:
                sums[1, i] = product
            else:
                sums[0, i] += np.log(product)
                sums[1, i] = 1.0


@compile_loop
def substitute_backward(
    pattern: tuple[Array, Array], r_factor: Array, constant: float, x: Array
) -> None:
    """Overwrite `x`, shaped (size, right-hand side, n), with R⁻¹ (x - constant × Q.T c)."""
    starts, columns = pattern
    size, count, n = x.shape
    for j in range(size - 1, -1, -1):
        diagonal, last = starts[j], starts[j + 1] - 1
        for slot in range(diagonal + 1, last):
            k = columns[slot]
            if n == 1:
                entry = r_factor[slot, 0]
                for m in range(count):
                    x[j, m, 0] -= entry * x[k, m, 0]
            else:
                for m in range(count):
                    for i in range(n):
                        x[j, m, i] -= r_factor[slot, i] * x[k, m, i]
        for m in range(count):
            for i in range(n):
                x[j, m, i] = (x[j, m, i] - constant * r_factor[last, i]) / r_factor[diagonal, i]


@compile_loop
def invert_on_pattern(pattern: tuple[Array, Array], r_factor: Array, covariance: Array) -> None:
    """Fill the zeros of `covariance` with the entries of (R.T R)⁻¹ on the pattern of R.

    This is the recursion of Takahashi, Fagan and Chen (1973).
    """
    starts, columns = pattern
    n = r_factor.shape[1]
    for j in range(len(starts) - 3, -1, -1):
        diagonal, last = starts[j], starts[j + 1] - 1
        for first in range(diagonal + 1, last):
            pair = starts[columns[first]]
            for i in range(n):
                covariance[first, i] += r_factor[first, i] * covariance[pair, i]
            for second in range(first + 1, last):
                while columns[pair] != columns[second]:
                    pair += 1
                for i in range(n):
                    covariance[first, i] += r_factor[second, i] * covariance[pair, i]
                for i in range(n):
                    covariance[second, i] += r_factor[first, i] * covariance[pair, i]
            for i in range(n):
                covariance[first, i] /= -r_factor[diagonal, i]
                covariance[diagonal, i] -= r_factor[first, i] * covariance[first, i]
        for i in range(n):
            pivot = r_factor[diagonal, i]
            covariance[diagonal, i] = (covariance[diagonal, i] + 1 / pivot) / pivot


@compile_loop
def factorize_cholesky(pattern: tuple[Array, Array], matrix: Array) -> None:
    """Overwrite the upper triangle `matrix` (slot, n) with R. The last slot gets the minimum."""
    starts, columns = pattern
    n = matrix.shape[1]
    for j in range(len(starts) - 2):
        diagonal, end = starts[j], starts[j + 1]
        for i in range(n):
            matrix[diagonal, i] = np.sqrt(matrix[diagonal, i])
        for slot in range(diagonal + 1, end):
            for i in range(n):
                matrix[slot, i] /= matrix[diagonal, i]
        for first in range(diagonal + 1, end):
            pair = starts[columns[first]]
            for second in range(first, end):
                while columns[pair] != columns[second]:
                    pair += 1
                target, left, right = matrix[pair], matrix[first], matrix[second]
                for i in range(n):
                    target[i] -= left[i] * right[i]
