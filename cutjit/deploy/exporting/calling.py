"""What an exported function calls. Operands are checked once for each signature. It is copied too."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from cutjit.deploy.exporting.building import Library
from cutjit.deploy.exporting.checking import _A, _B, _D, Storage, _Checker, _Hazard
from cutjit.runtime.abi import ARGUMENTS, OperandStrides, Problem

_Values = dict[str, Any]
_MOST_PLANS = 1024
_AMPLE_ALIGNMENT_BYTES = 16


def _signature(value: Any) -> object:
    if not isinstance(value, torch.Tensor):
        return type(value)
    low_bits = value.data_ptr() % _AMPLE_ALIGNMENT_BYTES
    return value.shape, value.stride(), value.dtype, value.get_device(), value.is_neg(), low_bits


class _Packer:
    """What the calls with one signature share for one problem. It holds none of their tensors."""

    def __init__(
        self,
        checker: _Checker,
        problem: Problem,
        is_empty: bool,
        pack: Callable[..., bytes] = ARGUMENTS.pack,
        hazards: Sequence[_Hazard] = (),
    ) -> None:
        self.problem, self.is_empty, self.device, self._hazards = problem, is_empty, checker.device, hazards
        self._fields, self._addresses, self._numbers = checker.fields, checker.addresses, checker.numbers
        self._made, self._others, self._pack = checker.made, checker.others, pack
        self.written_spans: dict[str, int] = {}
        """In bytes, of what it writes, if that is more than `out`."""

    def __call__(self, values: _Values) -> bytes:
        """Adds to `values` the results that it lacks."""
        make: Callable[..., torch.Tensor] = torch.ones if self.is_empty else torch.empty
        for name, (shape, dtype) in self._made.items():
            values[name] = make(shape, dtype=dtype, device=self.device)
        fields, addresses = self._fields.copy(), {}
        for field, name in self._addresses:
            fields[field] = addresses[name] = values[name].data_ptr()
        for name in self._others:
            addresses[name] = values[name].data_ptr()
        for field, name in self._numbers:
            fields[field] = values[name]
        for written, name, low, high, may_be_it in self._hazards:
            if low < (distance := addresses[name] - addresses[written]) < high and (
                distance or not may_be_it
            ):
                raise ValueError(f"{written} and {name} span the same memory. Give {written} its own.")
        return self._pack(*fields)


def _check_groups_apart(packers: Sequence[_Packer], groups: Sequence[_Values]) -> None:
    spans = sorted(
        (values[name].data_ptr(), size, f"{name}[{group}]")
        for group, (packer, values) in enumerate(zip(packers, groups, strict=True))
        for name, size in packer.written_spans.items()
    )
    for (start, size, one), (next_start, _, other) in itertools.pairwise(spans):
        if next_start < start + size:
            raise ValueError(f"{one} and {other} span the same memory. Give each its own.")


class _Plan(NamedTuple):
    packers: list[_Packer]
    problems: bytes
    """Empty if there is nothing to compute."""
    workspace_bytes: int
    device: int


class _Function:
    def __init__(self, library: Library, arch: str, limits: Mapping[str, tuple[int, int]]) -> None:
        """`limits` has, for each extent, what it must be a multiple of and the most that it may be."""
        self._library, self._arch, self._limits = library, arch, limits
        self._plans: dict[object, _Plan] = {}

    def _check(self, checker: _Checker) -> _Packer:
        raise NotImplementedError

    def _check_extents(self, m: int, n: int, k: int, batch: int) -> None:
        extents = {"M": m, "N": n, "K": k, "L": batch, "M*K": m * k, "N*K": n * k}
        for name, (multiple, most) in self._limits.items():
            if extents[name] % multiple or extents[name] > most:
                rule = f"a multiple of {multiple}" if extents[name] % multiple else f"at most {most}"
                raise ValueError(f"{name}={extents[name]}, but this kernel needs it to be {rule}.")

    def _plan(self, groups: Sequence[_Values]) -> _Plan:
        packers = [self._check(_Checker(values, self._arch)) for values in groups]
        if len(devices := {packer.device for packer in packers}) > 1:
            raise ValueError(f"The groups are on {' and '.join(map(str, devices))}. Move them to one GPU.")
        device = torch.device(devices.pop() or 0).index
        if all(packer.is_empty for packer in packers):
            return _Plan(packers, b"", 0, device)
        sm_count = torch.cuda.get_device_properties(device).multi_processor_count
        problems = b"".join(packer.problem._replace(sm_count=sm_count).pack() for packer in packers)
        return _Plan(
            packers, problems, self._library.entry_points.workspace_bytes(problems, len(groups)), device
        )

    def launch(self, groups: Sequence[_Values]) -> bool:
        """Whether there was anything to compute."""
        signature = tuple([_signature(value) for values in groups for value in values.values()])
        if (plan := self._plans.get(signature)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[signature] = self._plan(groups)
        packers, problems, workspace_bytes, device = plan
        if problems and torch._C._cuda_getDevice() != device:
            with torch.cuda.device(device):
                return self.launch(groups)
        arguments = b"".join([pack(values) for pack, values in zip(packers, groups, strict=True)])
        if len(groups) > 1 and any(packer.written_spans for packer in packers):
            _check_groups_apart(packers, groups)
        if problems:
            workspace = (
                torch.empty(workspace_bytes, dtype=torch.uint8, device=device) if workspace_bytes else None
            )
            address = 0 if workspace is None else workspace.data_ptr()
            stream = torch._C._cuda_getCurrentRawStream(device)
            if error := self._library.entry_points.launch(problems, arguments, len(groups), address, stream):
                raise RuntimeError(f"The kernel did not launch: {error.decode(errors='replace')}.")
        return bool(problems)


def _check_divisor(name: str, value: Any) -> None:
    if isinstance(value, int | float) and not 2.0**-149 <= value <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name}={value} must be positive and finite in float32.")


class Rewriting(_Function):
    """Quantises `source` to `target`, or changes its layouts. Without `writes`, only finds a global scale."""

    def __init__(self, *, source: Storage, target: Storage, writes: bool = True, **common: Any) -> None:
        super().__init__(**common)
        self._source, self._target, self._writes = source, target, writes

    def _check(self, checker: _Checker) -> _Packer:
        source, target = self._source, self._target
        shape, read = checker.matrices(source, _A)
        batch, m, k = (1, 1, *shape)[-3:]
        self._check_extents(m, 1, k, batch)
        finds_scale = bool(target.global_scale) and checker.values[target.global_scale] is None
        if finds_scale:
            checker.make(target.global_scale, (), "float32")
            checker.tensor(target.global_scale, _D, ("float32",))
        written = OperandStrides()
        if self._writes:
            if self._keeps_data:
                checker.values["out"] = checker.values[source.name]
            checker.make("out", (*shape[:-1], k // target.elements_per_item), "uint8")
            checker.make("out_scales", target.scale_shape(shape), target.held_scale_dtype)
            written = checker.matrices(target, _B)[1]
        return _Packer(checker, Problem(m, int(finds_scale), k, batch, read, written), 0 in shape)

    @property
    def _keeps_data(self) -> bool:
        return bool(self._source.block) and self._source.layout == self._target.layout

    def __call__(self, values: _Values) -> tuple[Any, ...]:
        """The data and the scales if it writes them, and then the global scale if there is one."""
        if factor := self._target.global_scale:
            _check_divisor(factor, values[factor])
        if self._keeps_data:
            values["out"] = values[self._source.name]
        self.launch([values])
        return tuple([values[name] for name in (*("out", "out_scales") * self._writes, factor) if name])
