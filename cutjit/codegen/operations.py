"""The operations: one record for each, which says how it differs from a plain matrix product."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Operation:
    takes: str = "a [M, K] or [L, M, K], and b [N, K] or [L, N, K]"
    """The operands' shapes, for messages."""
    multiplies: bool = True
    """Whether there is a B."""
    has_epilogue: bool = True
    """If not, A is written in another format or layout."""
    has_n: bool = True
    """If not, N is 1, and a product's B and its result are vectors."""
    groupings: tuple[str, ...] = ()
    """The ways in which a call may give several problems, the default first."""
    is_layer: bool = False
    """Whether it is made of other operations, so that no one kernel computes it."""
    is_step: bool = False
    """Whether its kernels run only among the steps of another's call."""

    @property
    def has_vectors(self) -> bool:
        return self.multiplies and not self.has_n

    @property
    def weights(self) -> str:
        """The operand that a served model streams from memory."""
        return "b" if self.has_n else "a"

    @property
    def outputs_axis(self) -> str:
        """The axis of the result that runs along the weights' rows, and so along a bias."""
        return "n" if self.has_n else "m"


OPERATIONS = {
    "gemm": Operation(),
    "gemv": Operation("a [M, K] or [L, M, K], and b [K] or [L, K]", has_n=False),
    "grouped_gemm": Operation(groupings=("offsets", "list")),
    "quantize": Operation(
        "x [K], [rows, K] or [L, rows, K]", multiplies=False, has_epilogue=False, has_n=False
    ),
    "moe": Operation(
        "x [T, H], gate_up [E, 2I, H] and down [E, H, I]", groupings=("offsets",), is_layer=True
    ),
    "epilogue": Operation("the float32 sums of a product", multiplies=False, is_step=True),
    "route": Operation("an expert layer's routing", multiplies=False, has_epilogue=False, is_step=True),
    "decode": Operation(
        "a product's operand", multiplies=False, has_epilogue=False, has_n=False, is_step=True
    ),
}


def operation_of(op: str | None) -> Operation:
    """One that has yet to be named is taken for a plain product."""
    return OPERATIONS[op or "gemm"]
