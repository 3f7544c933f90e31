"""Times cold builds, alone or beside those of another checkout, and a hit in a new process.

It needs no GPU. Builds run one at a time and from empty caches, so that none slows or spares another.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from cutjit.cli.output import print_table
from cutjit.codegen.family import all_families
from cutjit.deploy.selftest import samples_of

Kernels = dict[str, dict[str, Any]]

_THIS_CHECKOUT = Path(__file__).resolve().parent.parent
_HOPPER = {"op": "gemm", "a": "bfloat16", "b": "nvfp4", "arch": "sm_90a", "schedule": "decode"}
_BLACKWELL = {"op": "gemm", "a": "nvfp4", "b": "nvfp4", "arch": "sm_100a", "schedule": "1sm"}
_FIRST = {"hopper_fp4, a process's first": _HOPPER | {"tile": (128, 128, 128)}}
# The kernels of each process. Hopper's differ in their output alone, so that they are as much work.
_PROCESSES: list[Kernels] = [
    _FIRST | {"hopper_fp4, its next": _HOPPER | {"tile": (128, 128, 128), "out_dtype": "float16"}},
    {"sm100_block_scaled": _BLACKWELL | {"tile": (128, 128, 256), "out_dtype": "float16"}},
]

_BUILD = """
import contextlib, json, os, pathlib, sys, time
from cutjit import get_kernel

def cpu_seconds():
    # os.times leaves out a child that is still alive, as the build worker is, and all that it has waited for.
    ticks = 0
    for stat in pathlib.Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = stat.read_bytes().rpartition(b")")[2].split()
            if fields and int(fields[1]) == os.getpid():
                ticks += sum(map(int, fields[11:15]))
    return sum(os.times()[:4]) + ticks / os.sysconf("SC_CLK_TCK")

for fields in json.loads(sys.argv[1]):
    cpu, started = cpu_seconds(), time.perf_counter()
    get_kernel(**fields).build()
    print(time.perf_counter() - started, cpu_seconds() - cpu)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float


def _build(checkout: Path, kernels: Kernels, cache: Path) -> dict[str, Cost]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CUTJIT_")}
    printed = subprocess.check_output(
        [sys.executable, "-P", "-c", _BUILD, json.dumps(list(kernels.values()))],
        env=environment | {"CUTJIT_CACHE_DIR": str(cache), "PYTHONPATH": str(checkout)},
        text=True,
    )
    costs = (Cost(*map(float, line.split())) for line in printed.splitlines())
    return dict(zip(kernels, costs, strict=True))


def _print(ours: dict[str, Cost], theirs: dict[str, Cost]) -> None:
    print(f"Each build alone on {len(os.sched_getaffinity(0))} cores")
    beside = ["theirs", "their CPU", "ratio", "CPU ratio"] if theirs else []
    rows = []
    for name, cost in ours.items():
        other = theirs.get(name, ())
        ratios = (f"{mine / its:.2f}" for mine, its in zip(cost, other, strict=False))
        rows.append((name, *(f"{value:.1f}" for value in (*cost, *other)), *ratios))
    print_table(["build", "seconds", "CPU", *beside], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.build_time", description=__doc__)
    parser.add_argument("--beside", type=Path, metavar="DIR", help="another checkout, to compare with")
    parser.add_argument("--families", action="store_true", help="also build one kernel of each family")
    parser.add_argument("--quick", action="store_true", help="leave out the Blackwell kernel")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    arguments = parser.parse_args()
    if arguments.beside and not (arguments.beside / "cutjit/__init__.py").is_file():
        parser.error(f"--beside {arguments.beside} is not the top of a checkout of cutjit")
    processes = _PROCESSES[:1] if arguments.quick else _PROCESSES.copy()
    for family in all_families() if arguments.families else ():
        sample = next(samples_of(family, family.archs[0])).requested
        processes.append({f"{family.name} {family.archs[0]}": sample.to_dict()})

    ours: dict[str, Cost] = {}
    theirs: dict[str, Cost] = {}
    with tempfile.TemporaryDirectory() as folder:
        for index, kernels in enumerate(processes):
            if arguments.beside:
                theirs |= _build(arguments.beside.resolve(), kernels, Path(folder, f"theirs-{index}"))
            ours |= _build(_THIS_CHECKOUT, kernels, Path(folder, f"ours-{index}"))
        [hit] = _build(_THIS_CHECKOUT, _FIRST, Path(folder, "ours-0")).values()

    _print(ours, theirs)
    print(f"A hit in a new process, after imports: {1000 * hit.seconds:.0f} ms.")
    if arguments.json:
        tables = {"builds": ours, "beside": theirs}
        report = {
            title: {name: cost._asdict() for name, cost in costs.items()} for title, costs in tables.items()
        }
        arguments.json.write_text(json.dumps({**report, "hit_seconds": hit.seconds}, indent=1) + "\n")


if __name__ == "__main__":
    main()
