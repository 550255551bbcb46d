"""Native functions that call a compiled graph through its address, and so serve every model.

A graph is a C function `(inputs, outputs, argument_table)`, which returns 1 if it filled `outputs`.
"""

import hashlib
import threading
from functools import cache

from truepost.compilation import cache as disk_cache
from truepost.compilation.codegen.jit import LoadedObject, compile_object, describe_code_generator
from truepost.compilation.codegen.llvm_writer import FunctionWriter
from truepost.compilation.codegen.memory import ELEMENT_BYTES

type Declarations = dict[str, None]

_NAN = "0x7FF8000000000000"
_lock = threading.Lock()


def get_callback_address(name: str) -> int:
    """The address of `map_rows`, `evaluate_diagonal`, `evaluate_dense` or `copy_position`."""
    # A second copy would be discarded, and its code with it, while a thread still calls it.
    with _lock:
        return _load_callbacks().get_address(name)


@cache
def _load_callbacks() -> LoadedObject:
    key = hashlib.sha256(f"callbacks{describe_code_generator()}".encode()).hexdigest()
    if (code := disk_cache.read_entry(key)) is None:
        declarations: Declarations = {}
        functions = [_write_map_rows(declarations), _write_copy_position(declarations)]
        functions += [_write_preconditioned(declarations, is_dense) for is_dense in (False, True)]
        code = compile_object("\n".join([*declarations, *functions]), vectorize=True)
        disk_cache.write_entry(key, code)
    return LoadedObject(code)


def _write_map_rows(declarations: Declarations) -> str:
    """Fill `out` (count, out_size) from `rows` (count, size). A failed row is NaN."""
    parameters = "ptr %graph, ptr %table, i64 %count, ptr %rows, i64 %size, ptr %out, i64 %out_size"
    writer = FunctionWriter("map_rows", parameters, declarations)
    with writer.loop("%count") as row:
        inputs = writer.offset_pointer("%rows", writer.compute(f"mul i64 {row}, %size"))
        outputs = writer.offset_pointer("%out", writer.compute(f"mul i64 {row}, %out_size"))
        succeeded = _call_graph(writer, "%graph", inputs, outputs, "%table")
        with writer.unless(succeeded), writer.loop("%out_size") as i:
            writer.store("double", _NAN, outputs, i)
    return writer.finish("true")


def _write_preconditioned(declarations: Declarations, is_dense: bool) -> str:
    """nutpie's log density of z, where x = center + basis @ z. It returns 1 for a divergence.

    `context` holds the addresses of the compiled log density, its argument table, `center` and
    `basis`. The basis is a row-major matrix if `is_dense`, and otherwise its diagonal.
    """
    parameters = "i64 %size, ptr noalias %z, ptr noalias %gradient, ptr %value, ptr %context"
    name = "evaluate_dense" if is_dense else "evaluate_diagonal"
    writer = FunctionWriter(name, parameters, declarations)
    compute, load, store = writer.compute, writer.load, writer.store
    graph, table, center, basis = (load("ptr", "%context", index) for index in range(4))

    def add_product(pointer: str, first: str, second: str) -> None:
        product = compute(f"fmul contract double {first}, {second}")
        total = compute(f"fadd contract reassoc double {load('double', pointer)}, {product}")
        store("double", total, pointer)

    def get_row(i: str) -> str:
        return writer.offset_pointer(basis, compute(f"mul i64 {i}, %size"))

    # It holds x, the log density, and its gradient in x.
    element_count = compute(f"add i64 {compute('mul i64 %size, 2')}, 1")
    x = writer.call("malloc", "ptr", ("i64", compute(f"mul i64 {element_count}, {ELEMENT_BYTES}")))
    results = writer.offset_pointer(x, "%size")
    with writer.loop("%size") as i:
        offset = writer.allocate_local("double", "0.0")
        if is_dense:
            row = get_row(i)
            with writer.loop("%size") as j:
                add_product(offset, load("double", row, j), load("double", "%z", j))
        else:
            add_product(offset, load("double", basis, i), load("double", "%z", i))
        position = compute(f"fadd double {load('double', center, i)}, {load('double', offset)}")
        store("double", position, x, i)
        store("double", "0.0", "%gradient", i)
    with writer.unless(_call_graph(writer, graph, x, results, table)):
        store("double", _NAN, results)
    store("double", load("double", results), "%value")
    # The sum of the log density and its gradient is finite only if all of them are.
    checksum = writer.allocate_local("double", load("double", results))
    with writer.loop("%size") as i:
        derivative = load("double", writer.offset_pointer(results, 1), i)
        add_product(checksum, derivative, "1.0")
        if is_dense:
            row = get_row(i)
            with writer.loop("%size") as j:
                add_product(
                    writer.offset_pointer("%gradient", j), load("double", row, j), derivative
                )
        else:
            add_product(writer.offset_pointer("%gradient", i), load("double", basis, i), derivative)
    writer.call("free", "void", ("ptr", x))
    total = load("double", checksum)
    return writer.finish(
        compute(f"fcmp une double {compute(f'fsub double {total}, {total}')}, 0.0")
    )


def _write_copy_position(declarations: Declarations) -> str:
    """nutpie's expansion function, which stores each draw of z unchanged."""
    parameters = "i64 %size, i64 %out_size, ptr %z, ptr %out, ptr %context"
    writer = FunctionWriter("copy_position", parameters, declarations)
    with writer.loop("%size") as i:
        writer.store("double", writer.load("double", "%z", i), "%out", i)
    return writer.finish("false")


def _call_graph(writer: FunctionWriter, graph: str, inputs: str, outputs: str, table: str) -> str:
    """Whether the call succeeded."""
    status = writer.compute(f"call i64 {graph}(ptr {inputs}, ptr {outputs}, ptr {table})")
    return writer.compute(f"icmp ne i64 {status}, 0")
