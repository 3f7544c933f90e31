"""The floor: the longer of reading the weights' bytes and doing the FLOPs at cuBLAS's best rate."""

import ctypes
import functools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks import peers
from benchmarks.contender import Contender, WrongResultError
from benchmarks.suites import SUITES, AnyCase
from cutjit import cache
from cutjit.cache.recipe import Recipe
from cutjit.codegen.formats import FORMATS
from cutjit.deploy import timing
from cutjit.deploy.probes import Probe, ProductProbe, make_probe
from cutjit.runtime.devices import gpu_of

_LARGE_GEMM = 4096


def _read_recipe(arch: str) -> Recipe:
    source = Path(__file__).with_name("read.cu").read_text(encoding="utf-8")
    return Recipe({"benchmark": "read", "arch": arch}, source, {}, arch)


@functools.cache
def _read_bytes() -> Callable[..., int]:
    function = cache.load(cache.obtain(_read_recipe(gpu_of(torch.cuda.current_device()).arch))).read_bytes
    pointer = ctypes.c_void_p
    function.argtypes = [pointer, ctypes.c_int64, pointer, ctypes.c_bool, pointer]
    return function


def _folded(words: torch.Tensor) -> int:
    """The XOR of all the words."""
    while len(words) > 1:
        words = torch.nn.functional.pad(words, (0, len(words) % 2)).view(2, -1)
        words = words[0] ^ words[1]
    return int(words)


def _reader(case: AnyCase, probe: Probe, pdl: bool) -> Contender:
    extents = (timing.cold_copies(probe.weight_bytes), -(-probe.weight_bytes // 512) * 128)
    copies = torch.empty(extents, dtype=torch.int32, device="cuda").random_()

    def read(words: torch.Tensor, checksum: int | None = None) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        if error := _read_bytes()(words.data_ptr(), len(words) // 4, checksum, pdl, stream):
            raise RuntimeError(f"The read kernel's launch failed with CUDA error {error}.")

    def check() -> float:
        checksum = copies.new_zeros(())
        read(copies[0], checksum.data_ptr())
        if int(checksum) != _folded(copies[0]):
            raise WrongResultError("the checksum differs, so not every byte was read once")
        return 0.0

    return Contender([partial(read, words) for words in copies], check)


def readers() -> dict[str, Callable[..., Contender]]:
    """Each takes a case and its probe."""
    plain: dict[str, Callable[..., Contender]] = {"read": partial(_reader, pdl=False)}
    has_pdl = torch.cuda.get_device_capability() >= (9, 0)
    return plain | {"read+PDL": partial(_reader, pdl=True)} if has_pdl else plain


@functools.cache
def _best_flops_per_us(a: str) -> float:
    rates = []
    for case in SUITES["dense"]:
        if case.a == a and min(case.shape.m, case.n, case.k) >= _LARGE_GEMM:
            probe = make_probe(case.config, case.shape)
            assert isinstance(probe, ProductProbe)
            graph = timing.capture(peers.cublas(case, probe).calls)
            rates.append(case.flops / timing.median_us({case: graph}, rounds=5)[case])
    return max(rates)


def arithmetic_us(case: AnyCase) -> float:
    """The time of the case's FLOPs at the best rate that cuBLAS reaches on large GEMMs in this process."""
    is_eight_bit = FORMATS[str(case.config.a_format or case.config.a)].element_bits == 8
    return case.flops / _best_flops_per_us("float8_e4m3fn" if is_eight_bit else "bfloat16")
