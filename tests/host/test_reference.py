"""The reference itself: it agrees with known values, and its assertion can fail."""

import pytest
import reference
import torch
from reference import assert_product, random_operand


def test_its_tables_are_the_formats():
    codes = torch.arange(256, dtype=torch.uint8)
    assert reference.E2M1[:9] == [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0]
    for table, dtype in ((reference.E4M3, torch.float8_e4m3fn), (reference.E8M0, torch.float8_e8m0fnu)):
        torch.testing.assert_close(
            torch.tensor(table, dtype=torch.float64),
            codes.view(dtype).double(),
            rtol=0,
            atol=0,
            equal_nan=True,
        )


def test_its_quantiser_rounds_ties_to_the_even_code():
    block = torch.zeros(32)
    block[:8] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5, 6])
    assert reference.quantized(block, "mxfp4")[:8].tolist() == [0, 1, 1, 2, 2, 4, -4, 6]


@pytest.mark.parametrize("fault", ["three ulps", "nan", "a lost block"])
def test_one_wrong_element_fails(fault):
    a, b = (random_operand("nvfp4", 16, 2048, seed=seed, device="cpu") for seed in (1, 2))
    exact = reference.gemm(a, b).values
    out = exact.half()
    assert_product(out, a, b)
    row, column = divmod(exact.abs().argmax().item(), 16)
    out[row, column] += {
        "three ulps": 3 * reference.ulp(exact, torch.float16)[row, column],
        "nan": torch.nan,
        "a lost block": -(reference.decode(a)[row] * reference.decode(b)[column]).view(-1, 16).sum(1).max(),
    }[fault]
    with pytest.raises(AssertionError, match="1 of 256 elements"):
        assert_product(out, a, b)
