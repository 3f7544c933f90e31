"""Makes each of cutjit's calls once with the profiler on, for Nsight Compute.

ncu --profile-from-start off --set full -o report python -m benchmarks.once gemm grouped
"""

import argparse

import torch

from benchmarks import measure
from benchmarks.blind import all_suites


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.once", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=all_suites(0))
    parser.add_argument("--seed", type=int, default=0, help="which shapes the blind suites draw")
    arguments = parser.parse_args()
    for suite in arguments.suites:
        for case in all_suites(arguments.seed)[suite]:
            contender = measure.default_call(case)
            contender.check()
            print(suite, case.label, contender.describe(), flush=True)
            with torch.cuda.profiler.profile():
                contender.calls[0]()
                torch.cuda.synchronize()


if __name__ == "__main__":
    main()
