"""The GPU tests whose subject is host logic, on the emulated GPU, so that they run on every machine."""

import pytest
from emulated_gpu import EmulatedGpu
from gpu.test_builder_gating import *  # noqa: F403
from gpu.test_compiled import *  # noqa: F403
from gpu.test_drop_in import *  # noqa: F403
from gpu.test_released_programs import *  # noqa: F403


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    return EmulatedGpu().install(monkeypatch)
