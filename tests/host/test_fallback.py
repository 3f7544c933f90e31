"""With compiling off, a call that names no config uses the best kernel that is present."""

import pytest
import reference
import torch
from emulated_gpu import EmulatedGpu
from expert_layers import check, random_layer
from reference import assert_product, random_operand, random_tensor

import cutjit
from cutjit import cache
from cutjit.runtime import libraries

REQUEST = {"op": "gemm", "a": "bfloat16", "b": "nvfp4", "arch": "sm_90a"}


@pytest.fixture
def gpu(monkeypatch):
    return EmulatedGpu().install(monkeypatch)


@pytest.fixture
def present(gpu, monkeypatch):
    """The configs, as dicts, of the only kernels that can be loaded."""
    configs = []

    def entry_points(resolved):
        if resolved.config.to_dict() not in configs:
            raise cutjit.CacheMissError("Compiling is off.")
        return gpu.entry_points(resolved)

    monkeypatch.setattr(libraries, "entry_points", entry_points)
    monkeypatch.setattr(cache, "configs", lambda: dict(enumerate(configs)))
    monkeypatch.setattr(cache, "lookup", lambda recipe: recipe.config in configs)
    return configs


def unlisted(**fields):
    """A legal config that selection would never try."""
    return cutjit.get_kernel(REQUEST, stages=2, **fields).config


@pytest.mark.parametrize("m", [1, 300])
def test_any_present_kernel_of_the_same_meaning_serves_and_is_logged(gpu, present, caplog, m):
    present += [unlisted(epilogue="relu(acc)").to_dict(), unlisted().to_dict() | {"novelty": 1}]
    present.append(unlisted(b_scale_layout="128x4").to_dict())  # It would need a converter, which is absent.
    x, w = random_tensor("bfloat16", m, 64), random_operand("nvfp4", 32, 64)
    with pytest.raises(cutjit.CacheMissError):
        cutjit.gemm(x, w)
    present.append(unlisted().to_dict())
    assert_product(cutjit.gemm(x, w), x, w)
    assert gpu.launches[-1][0] == unlisted() and "is not present" in caplog.text


def test_a_config_that_names_a_kernel_gets_no_other(gpu, present):
    present.append(unlisted().to_dict())
    x, w = random_tensor("bfloat16", 8, 64), random_operand("nvfp4", 32, 64)
    with pytest.raises(cutjit.CacheMissError):
        cutjit.gemm(x, w, config={"stages": 3})
    with pytest.raises(cutjit.CacheMissError):
        cutjit.get_kernel(REQUEST)(x, w)
    assert not gpu.launches


def test_a_kernel_built_with_extra_flags_does_not_stand_in(gpu, present):
    present.append(unlisted(nvcc_flags="--use_fast_math").to_dict())
    with pytest.raises(cutjit.CacheMissError):
        cutjit.gemm(random_tensor("bfloat16", 8, 64), random_operand("nvfp4", 32, 64))


def test_a_kernel_that_follows_indices_does_not_stand_in_where_there_are_none(gpu, present):
    present.append(unlisted(op="grouped_gemm", a_layout="indexed").to_dict())
    x, w = random_tensor("bfloat16", 8, 64), random_operand("nvfp4", 2, 32, 64)
    offsets, rows = torch.tensor([3, 8], dtype=torch.int32), torch.arange(8, dtype=torch.int32).flip(0)
    with pytest.raises(cutjit.CacheMissError):
        cutjit.grouped_gemm(x, w, offsets=offsets)
    result = cutjit.grouped_gemm(x, w, offsets=offsets, a_rows=rows)
    reference.assert_matches(result, reference.grouped_gemm(x.flip(0), w, offsets))


def test_a_layer_goes_the_way_whose_kernels_are_present(gpu, present):
    layer = REQUEST | {"op": "moe", "n": 32, "k": 64, "groups": 16, "top_k": 2}
    assert cutjit.select(**layer, m=1).config.grouping == "ids"
    present += [each.config.to_dict() for each in cutjit.select(**layer, m=500).builds]
    check(random_layer(1, 16, 2, 64, 32))
    assert [config.grouping for config, _ in gpu.launches] == ["offsets"] * 2
