"""abi.py against abi.h, by the C++ compiler's own layout of the structures."""

import ctypes
import subprocess

import pytest

from cutjit.codegen.render import TEMPLATES
from cutjit.runtime import abi

OPERAND_FIELDS = ("data", "scales", "global_scale.pointer", "global_scale.value")
EPILOGUE_FIELDS = ("pointer", "value", "dtype", "strides.row", "strides.batch")
UP_FIELDS = (
    *(f"up.operand.{field}" for field in OPERAND_FIELDS),
    *(
        f"up.strides.{part}.{step}"
        for part in ("data", "scales", "global_scale")
        for step in ("row", "batch")
    ),
)
ROUTING_FIELDS = (
    *(
        f"routing.{name}.{field}"
        for name in ("ids", "map", "a_rows")
        for field in ("pointer", "count", "bytes")
    ),
    "routing.a_height",
)


def arguments_of(operands, has_up, is_routed):
    """The C++ type, and the paths of its fields in the order in which Python packs them."""
    name = f"ArgumentsWith<{operands}>"
    name = f"WithUp<{name}>" if has_up else name
    return f"WithRouting<{name}>" if is_routed else name, [
        *(f"{side}.{field}" for side in "ab" for field in OPERAND_FIELDS),
        *("d", "offsets"),
        *(f"operands[{i}].{field}" for i in range(operands) for field in EPILOGUE_FIELDS),
        *UP_FIELDS * has_up,
        *ROUTING_FIELDS * is_routed,
    ]


def leaves(value, path=""):
    """The C++ path and the value of every number in nested named tuples."""
    if not isinstance(value, tuple):
        return [(path[1:], value)]
    return [leaf for name, part in value._asdict().items() for leaf in leaves(part, f"{path}.{name}")]


def numbered(value, numbers):
    return (
        type(value)(*(numbered(part, numbers) for part in value))
        if isinstance(value, tuple)
        else next(numbers)
    )


@pytest.mark.parametrize(
    "trailers",
    [(2, False, False), (0, True, False), (0, False, True), (3, False, True), (2, True, True)],
    ids=str,
)
def test_cpp_reads_each_field_where_python_packed_it(tmp_path, trailers):
    (cpp_type, fields), layout = arguments_of(*trailers), abi.arguments_with(*trailers)
    problem = numbered(abi.Problem(0, 0, 0), iter(range(1 << 40, 1 << 41)))
    arguments = range(1, len(fields) + 1)
    packed, blank = layout.pack(*arguments), bytes(layout.size)
    expected = [(f"problems[1].{path}", value) for path, value in leaves(problem)]
    expected += zip((f"arguments[1].{path}" for path in fields), arguments, strict=True)
    expected += [("count", 2), ("workspace", 1 << 45), ("stream", 1 << 46)]
    checks = "".join(f'if ((int64_t){path} != {value}) return "{path}";\n' for path, value in expected)
    source = f"""
        #include "common/abi.h"
        static_assert(sizeof(cutjit::Problem) == {abi.PROBLEM.size});
        static_assert(sizeof(cutjit::ArgumentsWith<0>) == {abi.ARGUMENTS.size});
        using namespace cutjit;
        static_assert(sizeof({cpp_type}) == {layout.size});
        size_t cutjit_workspace_bytes(Problem const* problems, int count) {{ return problems[count - 1].k; }}
        Error cutjit_launch(Problem const* problems, void const* given, int count,
                            void* workspace, void* stream) {{
            auto const* arguments = static_cast<{cpp_type} const*>(given);
            {checks} return nullptr;
        }}
    """
    command = [
        "g++",
        "-std=c++17",
        "-shared",
        "-fPIC",
        f"-I{TEMPLATES}",
        "-xc++",
        "-",
        "-o",
        tmp_path / "abi.so",
    ]
    subprocess.run(command, input=source, text=True, check=True)
    library = abi.bind(ctypes.CDLL(str(tmp_path / "abi.so")))

    problems = abi.Problem(0, 0, 0).pack() + problem.pack()
    assert library.workspace_bytes(problems, 2) == problem.k
    assert library.launch(problems, blank + packed, 2, 1 << 45, 1 << 46) is None
    assert library.launch(problems, packed + blank, 2, 0, 0) == b"arguments[1].a.data"
