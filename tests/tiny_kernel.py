"""The smallest real kernel. The cache's tests start many processes that import this, so it imports little."""

from cutjit.cache import Recipe

_SOURCE = """\
#include <cuda_fp16.h>

#include "tiny/answer.h"

__global__ void twice(half* x) { *x = *x + *x; }

int hidden() { return ANSWER; }

extern "C" __attribute__((visibility("default"))) int answer() { return hidden(); }
"""


def tiny(answer=42, arch="sm_90a", **fields):
    """A recipe whose library's `answer()` returns `answer`."""
    config = {"op": "tiny", "arch": arch, "answer": answer, **fields}
    return Recipe(config, _SOURCE, {"tiny/answer.h": f"#define ANSWER {answer}\n"}, arch)
