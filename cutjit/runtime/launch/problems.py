"""Restates checked operands: as scheduling sees them, as one product, or transposed."""

from collections.abc import Sequence

from cutjit.codegen.family import Shape
from cutjit.codegen.lowering import View
from cutjit.codegen.operations import OPERATIONS
from cutjit.runtime import abi
from cutjit.runtime.launch.checks import Checked
from cutjit.runtime.launch.matrices import lone_row_stride


def transposed(checked: Checked, view: View) -> Checked:
    """D^T = B A^T, where D is one dense row or column."""
    problem, has_vectors = checked.problem, OPERATIONS[view.family_op].has_vectors

    def row_stride(name: str) -> int:
        item_bytes = checked.footprints[name].item_bytes
        return item_bytes if has_vectors else lone_row_stride(problem.m * item_bytes)

    d = problem.d._replace(row=row_stride("out"))
    layouts = {
        operand: layout._replace(row_stride=row_stride(operand.key)) if operand.is_matrix else layout
        for operand, layout in checked.layouts.items()
    }
    problem = problem._replace(m=problem.n, n=problem.m, a=problem.b, b=problem.a, d=d)
    return checked._replace(problem=problem, layouts=layouts)


def folded(checked: Checked) -> Checked | None:
    """A batch that shares B as one product, if the strides allow. A is row-major."""
    problem, m = checked.problem, checked.problem.m

    def joined(row: int, batch: int) -> int | None:
        """The distance between the rows of all batches together, if there is one."""
        return batch // m if batch == row * m or (m == 1 and batch >= row) else None

    weights = (*problem.b, *(checked.up or ()))
    if problem.batch == 1 or any(strides.batch for strides in weights) or any(problem.a.global_scale):
        return None
    layouts = {}
    for operand, (dtype, row, batch) in checked.layouts.items():
        step = joined(row, batch) if "m" in operand.axes else None if batch else row
        if step is None:
            return None
        layouts[operand] = abi.OperandLayout(dtype, step)
    data, scales, d = (joined(*strides) for strides in (problem.a.data, problem.a.scales, problem.d))
    if data is None or scales is None or d is None:
        return None
    rows, a = m * problem.batch, abi.OperandStrides(abi.Strides(data), abi.Strides(scales))
    problem = problem._replace(m=rows, batch=1, a=a, d=abi.Strides(d))
    return checked._replace(problem=problem, layouts=layouts, shape=Shape(rows, problem.n, problem.k))


def summary(groups: Sequence[Checked]) -> tuple[Shape, tuple[Shape, ...], dict[str, int]]:
    """A list's total rows and median N and K, its groups' shapes, and each tensor's least alignment."""
    shapes = [group.shape for group in groups]
    names = dict.fromkeys(name for group in groups for name in group.alignments)
    alignments = {name: min(g.alignments[name] for g in groups if name in g.alignments) for name in names}
    # The median is the size of a real group, and so a multiple of whatever it must be a multiple of.
    n, k = (sorted(extents)[len(shapes) // 2] for extents in ([s.n for s in shapes], [s.k for s in shapes]))
    shape = Shape(sum(s.m * s.batch for s in shapes), n, k, groups=sum(s.batch for s in shapes))
    return shape, tuple(dict.fromkeys(shapes)), alignments
