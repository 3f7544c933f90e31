import epilogue_probe
import pytest

from cutjit.codegen.epilogue import FUNCTIONS


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_matches_torch_in_float64(name):
    epilogue_probe.check(name, "sm_80", "cuda")
