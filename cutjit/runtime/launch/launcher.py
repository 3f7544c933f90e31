"""Enqueues a kernel on a device's current stream, with a workspace of the launch's own."""

from collections.abc import Sequence

import torch

from cutjit.codegen.legality import Resolved
from cutjit.errors import LaunchError
from cutjit.runtime import abi, devices, libraries


class Launcher:
    """A loaded kernel and the problems that it is to compute. It holds no tensor and no state of a call."""

    def __init__(self, resolved: Resolved, device: int, problems: Sequence[abi.Problem]) -> None:
        library = libraries.entry_points(resolved)
        sm_count = devices.gpu_of(device).sm_count
        self._config = resolved.requested
        self._device = device
        self._launch = library.launch
        self._problems = b"".join([problem._replace(sm_count=sm_count).pack() for problem in problems])
        self._count = len(problems)
        self._workspace_bytes = library.workspace_bytes(self._problems, self._count)
        # What torch.cuda's public functions wrap, at a tenth of their cost. A CPU build of torch has none.
        self._current_device = torch._C._cuda_getDevice
        self._current_stream = torch._C._cuda_getCurrentRawStream
        self._allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
        self._free = torch._C._cuda_cudaCachingAllocator_raw_delete

    def __call__(self, arguments: bytes) -> None:
        """Takes the packed arguments of each problem. Raises `LaunchError` if CUDA refuses."""
        if self._current_device() != self._device:
            with torch.cuda.device(self._device):
                return self(arguments)
        stream = self._current_stream(self._device)
        if self._workspace_bytes:
            # The allocator reuses a freed block only later on the same stream, and during a capture takes it
            # from the graph's private pool, so the launch has it for as long as it needs it.
            workspace = self._allocate(self._workspace_bytes, stream)
            try:
                error = self._launch(self._problems, arguments, self._count, workspace, stream)
            finally:
                self._free(workspace)
        else:
            error = self._launch(self._problems, arguments, self._count, 0, stream)
        if error is not None:
            raise LaunchError(f"{self._config} did not launch: {error.decode(errors='replace')}.")
        return None
