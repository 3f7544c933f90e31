"""Stands in for a GPU, so that the runtime's host logic is tested on CPU tensors.

Its one "kernel" knows only the resolved config and the packed bytes of abi.h. It follows their addresses and
strides as a real kernel would, holds them to the family's alignment, and computes in float64.
"""

import ctypes
import dataclasses
import functools
import math

import bounded
import reference
import torch

import cutjit
from cutjit.codegen.family import Shape
from cutjit.runtime import abi, builds, devices, libraries
from cutjit.runtime.launch import checks, plans
from cutjit.runtime.ops import moe
from cutjit.runtime.tensors import relayout


def _view(address, dtype, shape, strides_bytes, alignment_bytes=1):
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    assert address, "the kernel needs a tensor that it was not given"
    assert all(each % alignment_bytes == 0 for each in (address, *strides_bytes[:-1])), "misaligned"
    span = dtype.itemsize + sum((n - 1) * stride for n, stride in zip(shape, strides_bytes, strict=True))
    memory = torch.frombuffer((ctypes.c_char * span).from_address(address), dtype=dtype)
    return memory.as_strided(shape, [stride // dtype.itemsize for stride in strides_bytes])


def _factor(pointer, value, shape, strides_bytes):
    return _view(pointer, torch.float32, shape, strides_bytes) if pointer else value


def _operand(config, name, problem, arguments, batch, needs):
    format, strides = getattr(config, name), getattr(problem, name)
    rows, k = problem.m if name == "a" else problem.n, problem.k
    data, scales, *factor = arguments[:4] if name == "a" else arguments[4:8]
    layout, alignment = getattr(config, f"{name}_layout") or "row_major", getattr(needs, f"{name}_bytes")
    if format in reference.FP8_BLOCKS:
        data = _view(data, torch.uint8, (batch, rows, k), (*strides.data[::-1], 1), alignment)
        shape = reference.fp8_scale_shape(format, batch, rows, k)
        return cutjit.BlockScaled(
            data, _view(scales, torch.float32, shape, (*strides.scales[::-1], 4)), format
        )
    if format not in reference.BLOCKS:
        dtype, is_rows = getattr(torch, format), layout == "row_major"
        shape = (batch, rows, k) if is_rows else (batch, k, rows)
        stored = _view(data, dtype, shape, (*strides.data[::-1], dtype.itemsize), alignment)
        return stored if is_rows else stored.mT
    scale_layout, columns = getattr(config, f"{name}_scale_layout"), k // reference.BLOCKS[format]
    row_bytes = k if format == "mxfp8" else k // 2
    row = row_bytes if layout == "aiter" else strides.data.row
    data = _view(data, torch.uint8, (batch, rows, row_bytes), (strides.data.batch, row, 1), alignment)
    if scale_layout == "row_major":
        scales = _view(scales, torch.uint8, (batch, rows, columns), (*strides.scales[::-1], 1))
    else:
        size = math.prod(reference.padded_extents(scale_layout, rows, columns))
        scales = _view(
            scales, torch.uint8, (batch, size), (strides.scales.batch, 1), needs.swizzled_scale_bytes
        )
        if needs.needs_zero_scale_padding:
            padding = reference.scale_offsets(scale_layout, rows, -(-columns // 4) * 4, "cpu")[:, columns:]
            assert not scales[:, padding].any(), "the scales' padding is not zero"
    factor = _factor(*factor, (batch, rows), strides.global_scale[::-1])
    return cutjit.BlockScaled(
        data, scales, format, scale_layout=scale_layout, data_layout=layout, global_scale=factor
    )


def _epilogue_operand(operand, fields, extents, needs):
    """As [batch, M or 1, N or 1]."""
    pointer, value, dtype, row, batch = fields
    if not pointer and operand.axes in ("", "n"):
        return value
    dtype, (batches, m, n) = getattr(torch, abi.DTYPES[dtype]), extents
    if operand.is_matrix:
        assert dtype == getattr(torch, operand.dtype)
        return _view(pointer, dtype, extents, (batch, row, dtype.itemsize), needs.out_bytes)
    shape = (batches, m if operand.axes == "m" else 1, n if operand.axes == "n" else 1)
    return _view(pointer, dtype, shape, (batch, row, row))


def _write(target, source):
    target.data.copy_(source.data)
    target.scales.copy_(source.scales.reshape(target.scales.shape))


def _rewrite(resolved, problem, arguments):
    """The quantize family, whose arithmetic and layouts have tests of their own."""
    config, needs = resolved.config, resolved.family.alignment(resolved.config)
    if config.a in reference.BLOCKS and config.a_layout == config.out_layout:
        needs = dataclasses.replace(needs, a_bytes=1)
    x = _operand(config, "a", problem, arguments, problem.batch, needs)
    if problem.n:
        _view(arguments.d, torch.float32, (), ()).copy_(cutjit.quantize(x, "nvfp4").global_scale)
    if not arguments.b_data:
        return
    as_b = config.replace(
        b=config.out_dtype, b_layout=config.out_layout, b_scale_layout=config.out_scale_layout
    )
    target = arguments._replace(b_scales=arguments.b_scales or arguments.a_scales)
    unaligned = dataclasses.replace(needs, b_bytes=1, swizzled_scale_bytes=1)
    out = _operand(as_b, "b", problem._replace(n=problem.m), target, problem.batch, unaligned)
    if torch.is_tensor(x):
        rules = {"global_scale": out.global_scale, "scale_rounding": config.scale_rounding}
        _write(out, cutjit.quantize(x, out.format, scale_layout=out.scale_layout, **rules))
    else:
        _write(out, relayout.with_torch(x.parts, x.format, out.data_layout, out.scale_layout))


def _indices(fields, number):
    """One of the three arrays of the `Routing` that ends the fields."""
    pointer, count, size = fields[-10:][3 * number : 3 * number + 3]
    return (
        _view(pointer, {4: torch.int32, 8: torch.int64}[size], (count,), (size,)).long() if pointer else None
    )


def _groups_of_rows(fields, groups):
    return reference.experts_of(_indices(fields, 0), _indices(fields, 1), groups)


def _route(resolved, problem, arguments, fields):
    tokens, width, top_k, experts = problem[:4]
    chosen, slots = _groups_of_rows(fields, experts), tokens * top_k
    if not width:
        order = torch.where(chosen < 0, experts, chosen).argsort(stable=True)
        ends = torch.bincount(chosen[chosen >= 0], minlength=experts).cumsum(0)
        parts = [ends, order // top_k, torch.where(chosen < 0, -1, order.argsort())]
        _view(arguments.d, torch.int32, (experts + 2 * slots,), (4,)).copy_(torch.cat(parts))
        return
    weights, bias, residual = (
        _view(pointer, getattr(torch, abi.DTYPES[dtype]), shape, (row, step)).double()
        if pointer
        else torch.zeros(shape)
        for (pointer, _, dtype, step, row), shape in zip(
            (fields[0:5], fields[5:10], fields[10:15]),
            ((tokens, top_k), (experts, width), (tokens, width)),
            strict=True,
        )
    )
    results, rows = (
        _view(arguments.a_data, torch.float32, (slots, width), (problem.a.data.row, 4)),
        _indices(fields, 2),
    )
    terms = (results if rows is None else results[rows]) + bias[chosen]
    terms = torch.where(chosen[:, None] < 0, 0, terms * weights.reshape(slots, 1))
    dtype = getattr(torch, resolved.config.out_dtype)
    out = _view(arguments.d, dtype, (tokens, width), (problem.d.row, dtype.itemsize))
    out.copy_(residual + terms.view(tokens, top_k, width).sum(1))


def _tokens(config, problem, arguments, needs, fields):
    if not config.is_routed:
        return _operand(config, "a", problem, arguments, problem.batch, needs)
    height = fields[-1]
    a = _operand(
        config.replace(a_layout=None), "a", problem._replace(m=height), arguments, problem.batch, needs
    )
    if config.grouping == "ids":
        return a.repeat_interleave(problem.m // height, dim=1)
    return a[:, _indices(fields, 2).clamp(0, height - 1)]


def _decode(resolved, problem, arguments):
    """The decode family, which fills what it may leave out with NaN. Its factors are never all 1."""
    config, (m, groups, k, batch) = resolved.config, problem[:4]
    needs = resolved.family.alignment(config)
    if config.out_dtype == "mxfp8":
        row = k // 2 if config.a_layout == "aiter" else problem.a.data.row
        data = _view(
            arguments.a_data, torch.uint8, (batch, m, k // 2), (problem.a.data.batch, row, 1), needs.a_bytes
        )
        ones = torch.full((batch, m, k // 32), 127, dtype=torch.uint8)
        x = reference.decode(cutjit.BlockScaled(data, ones, "mxfp4", data_layout=config.a_layout))
        _view(arguments.b_data, torch.float8_e4m3fn, (batch, m, k), (*problem.b.data[::-1], 1), 16).copy_(x)
        return
    x = _operand(config, "a", problem, arguments, batch, dataclasses.replace(needs, swizzled_scale_bytes=1))
    factors = torch.ones(batch, m)
    if config.a == "fp8_rowwise":
        factors = x.scales[..., 0] / 2
        x = 2 * x.data.view(torch.float8_e4m3fn).double()
    elif arguments.d:
        factors *= x.global_scale / 2
        x = 2 * reference.decode(x.with_tensors(x.data, x.scales, 1.0))
    dtype = getattr(torch, config.out_dtype)
    numbers = _view(arguments.b_data, dtype, (batch, m, k), (*problem.b.data[::-1], 2), 16).copy_(x)
    if arguments.d:
        _view(arguments.d, torch.float32, (batch, m), problem.d[::-1]).copy_(factors)
    if arguments.offsets:
        ends = _view(arguments.offsets, torch.int32, (groups or batch,), (4,))
        unread = (0, slice(int(ends[-1]), None)) if groups else ends.diff(prepend=ends.new_zeros(1)) <= 0
        numbers[unread] = torch.nan


def _multiplied(resolved, problem, arguments, up_fields):
    config, needs = resolved.config, resolved.family.alignment(resolved.config)
    m, n, k, batch = problem[:4]
    shape = Shape(m, n, k, groups=batch) if config.grouping in ("offsets", "ids") else Shape(*problem[:4])
    assert not resolved.family.refusal(config, shape)
    assert config.op != "gemv" or n == 1
    a = _tokens(config, problem, arguments, needs, up_fields)
    if config.quantize_a:
        factor = _factor(*arguments[2:4], (batch, m), problem.a.global_scale[::-1])
        a = reference.quantized(
            a.nan_to_num(), config.rounded_format, global_scale=factor, scale_rounding=config.scale_rounding
        )
    values = functools.partial(reference.as_multiplied, a_format=config.rounded_format or config.a)
    if not config.takes_up:
        rows = 2 * n if config.gating else n
        b = _operand(config, "b", problem._replace(n=rows), arguments, batch, needs)
        return reference.accumulated(a, values(b))
    strides = abi.OperandStrides(*(abi.Strides(*up_fields[i : i + 2]) for i in (4, 6, 8)))
    gate = _operand(config, "b", problem, arguments, batch, needs)
    up = _operand(config, "b", problem._replace(b=strides), (*arguments[:4], *up_fields[:4]), batch, needs)
    return reference.accumulated(a, torch.cat([values(gate), values(up)], dim=-2))


def _stored_sums(config, problem, arguments):
    width = problem.n * (2 if config.gating in ("halves", "interleaved") else 1)
    parts = [(arguments.a_data, problem.a), (arguments.b_data, problem.b)][: 1 + (config.gating == "pair")]
    extents = (problem.batch, problem.m, width)
    sums = torch.cat([_view(at, torch.float32, extents, (*of.data[::-1], 4)) for at, of in parts], dim=-1)
    return bounded.Expected(sums.double(), torch.zeros_like(sums).double())


def _compute(resolved, problem, arguments, fields):
    config, needs = resolved.config, resolved.family.alignment(resolved.config)
    m, n, _, batch = problem[:4]
    has_offsets, dtype = config.grouping == "offsets", getattr(torch, config.out_dtype)
    if config.op == "epilogue":
        sums = _stored_sums(config, problem, arguments)
    else:
        sums = _multiplied(resolved, problem, arguments, fields[5 * len(config.operands) :])
    named = {
        operand.name: _epilogue_operand(operand, fields[5 * i : 5 * i + 5], (batch, m, n), needs)
        for i, operand in enumerate(config.operands)
    }
    before = {name: value.clone() if torch.is_tensor(value) else value for name, value in named.items()}
    out, further = bounded.program(bounded.gate_and_up(sums, config.gating), config.epilogue, before)
    d = _view(arguments.d, dtype, (batch, m, n), (*problem.d[::-1], dtype.itemsize), needs.out_bytes)
    ends = _view(arguments.offsets, torch.int32, (batch,), (4,)).tolist() if has_offsets else None
    for group in range(batch):
        rows = slice([0, *ends][group], ends[group]) if has_offsets else slice(None)
        if config.grouping == "ids":
            rows = _groups_of_rows(fields, batch) == group
        values = out.values[group, rows]
        d[group, rows] = (values.clamp(-448, 448) if dtype.itemsize == 1 else values).to(dtype)
        for name, (terms, index, reduction) in further.items():
            own = (
                terms[group, rows].reduced(reduction, bounded.REDUCED_DIMS[index])
                if reduction
                else terms[group, rows]
            )
            target = named[name][group, rows] if "m" in index else named[name][group]
            target.copy_(own.values.reshape(target.shape))


def _trailers(config):
    return (
        (3, False, True)
        if config.op == "route"
        else (len(config.operands), config.takes_up, config.is_routed)
    )


def _problem(fields):
    pairs = [abi.Strides(*fields[i : i + 2]) for i in range(4, 18, 2)]
    a, b = abi.OperandStrides(*pairs[:3]), abi.OperandStrides(*pairs[3:6])
    return abi.Problem(*fields[:4], a, b, pairs[6], fields[18])


@dataclasses.dataclass
class EmulatedGpu:
    properties: tuple = ("NVIDIA H100 80GB HBM3", 90, 132)
    launches: list = dataclasses.field(default_factory=list)
    """The family's config and the problems of each launch of a product."""
    launched: set = dataclasses.field(default_factory=set)
    """The config of every library that was launched."""
    workspace_bytes: int = 0
    workspaces: set = dataclasses.field(default_factory=set)
    error: bytes | None = None

    def entry_points(self, resolved):
        def launch(problems, arguments, count, workspace, stream):
            assert (workspace in self.workspaces) == bool(self.workspace_bytes)
            problems = [_problem(fields) for fields in abi.PROBLEM.iter_unpack(problems)]
            self.launched.add(resolved.config)
            packed = abi.arguments_with(*_trailers(resolved.config)).iter_unpack(arguments)
            calls = [(p, abi.Arguments(*f[:10]), f[10:]) for p, f in zip(problems, packed, strict=True)]
            assert len(calls) == count
            if resolved.config.op == "quantize":
                return _rewrite(resolved, *calls[0][:2])
            if resolved.config.op == "route":
                with torch.no_grad():
                    return _route(resolved, *calls[0])
            if resolved.config.op == "decode":
                return _decode(resolved, *calls[0][:2])
            busy = [call for call in calls if call[0].m * call[0].n * call[0].batch]
            assert busy
            if resolved.config.op != "epilogue":
                self.launches.append((resolved.config, problems))
            with torch.no_grad():
                for call in calls if any(each.result for each in resolved.config.operands) else busy:
                    _compute(resolved, *call)
            return self.error

        return abi.EntryPoints(lambda problems, count: self.workspace_bytes, launch)

    def _allocate(self, size, stream):
        self.workspaces.add(address := 256 * (len(self.launches) + 1))
        return address

    def become(self, name, capability, sm_count):
        self.properties = (name, capability, sm_count)
        plans.forget()

    def install(self, monkeypatch):
        """Makes cutjit take the CPU for cuda:0."""
        monkeypatch.setattr(reference, "DEVICE", "cpu")
        monkeypatch.setattr(devices, "_properties", lambda index: self.properties)
        monkeypatch.setattr(devices, "gpu_of", lambda index: devices.describe(*self.properties))
        monkeypatch.setattr(devices, "current_gpu", lambda: devices.gpu_of(0))
        monkeypatch.setattr(checks, "device_of", lambda tensors: torch.device("cpu", 0))
        monkeypatch.setattr(moe, "_is_on_cpu", lambda layer: False)
        monkeypatch.setattr(libraries, "entry_points", self.entry_points)
        monkeypatch.setattr(builds, "_build_side_by_side", lambda kernels: None)
        monkeypatch.setattr(libraries, "is_loaded", lambda resolved: False)
        monkeypatch.setattr(plans, "_plans", type(plans._plans)())
        for name, function in {
            "_cuda_getDevice": lambda: 0,
            "_cuda_getCurrentRawStream": lambda index: 0,
            "_cuda_cudaCachingAllocator_raw_alloc": self._allocate,
            "_cuda_cudaCachingAllocator_raw_delete": self.workspaces.remove,
        }.items():
            monkeypatch.setattr(torch._C, name, function, raising=False)
        return self
