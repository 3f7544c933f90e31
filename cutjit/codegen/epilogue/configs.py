"""A config's epilogue beside its other fields, and the parts of it that can be kernels of their own."""

from cutjit.codegen.config import KernelConfig, unchecked_replace, with_a_format
from cutjit.codegen.epilogue.programs import is_gated, with_bias_along
from cutjit.codegen.formats import BLOCK_FORMATS, has_scale_rounding
from cutjit.codegen.spelling import shown, suggestion
from cutjit.errors import ConfigError


def _written_as(config: KernelConfig, out_dtype: str | None, of: KernelConfig) -> KernelConfig:
    """With the matrices that `of` has. `dtypes` then names only those that it must."""
    config = unchecked_replace(config, out_dtype=out_dtype)
    others = [each for each in of.operands if each.is_matrix and each.dtype != config.matrix_dtype]
    return unchecked_replace(config, dtypes=tuple(sorted((each.name, each.dtype) for each in others)) or None)


def _gating(config: KernelConfig) -> str | None:
    epilogue = config.epilogue or "acc"
    if not is_gated(epilogue):
        if config.gating:
            raise ConfigError(
                f"gating={config.gating} needs an epilogue of gate and up, such as 'silu(gate) * up', "
                f"not {epilogue!r}."
            )
        return None
    if not config.operation.has_n or config.grouping == "list":
        raise ConfigError(
            f"The epilogue {epilogue!r} is gated, which is for gemm, and for grouped_gemm with offsets."
        )
    return config.gating or "pair"


def check_rows_stay_apart(config: KernelConfig) -> None:
    """Raises `ConfigError` if A is rounded in blocks of several rows, of which some may be in no group."""
    if config.a_format and (rows := BLOCK_FORMATS[config.a_format].block_rows) > 1:
        raise ConfigError(
            f"a_format={config.a_format} is refused: {rows} rows would share a scale, across groups and with "
            "rows that are in none. Use fp8_1x128."
        )


def checked(config: KernelConfig) -> KernelConfig:
    """With `gating`, `dtypes` and `a_format` in their one form. Raises `ConfigError` if unsuitable."""
    config = with_a_format(config)
    if not config.operation.has_epilogue:
        for name in (name for name in ("gating", "dtypes") if getattr(config, name)):
            raise ConfigError(
                f"{name}={shown(getattr(config, name))} is refused: op={config.op} has no epilogue."
            )
        return config
    if config.grouping == "ids" and (
        config.fusion == "separate" or is_encoded(config) or any(each.result for each in config.operands)
    ):
        raise ConfigError(
            "grouping=ids takes no further outputs, quantised result or separate epilogue. Use offsets."
        )
    if config.grouping == "offsets":
        check_rows_stay_apart(config)
    matrices = [each.name for each in config.operands if each.is_matrix]
    for name in (name for name, _ in config.dtypes or () if name not in matrices):
        raise ConfigError(
            f"dtypes names {name}, which is no matrix of the epilogue's. Scalars and vectors may have any "
            f"dtype.{suggestion(name, matrices)}"
        )
    return _written_as(unchecked_replace(config, gating=_gating(config)), config.out_dtype, config)


def is_encoded(config: KernelConfig) -> bool:
    """Whether it is a product with a block-scaled result."""
    return config.operation.multiplies and config.out_dtype in BLOCK_FORMATS


def without_encoder(config: KernelConfig) -> tuple[KernelConfig, KernelConfig]:
    """An encoded product as one with a float32 result, and the kernel that quantises that."""
    is_for_out = has_scale_rounding(config.out_dtype)
    is_for_a = has_scale_rounding(config.rounded_format)
    encoder = KernelConfig(
        op="quantize",
        a="float32",
        out_dtype=config.out_dtype,
        out_scale_layout=config.out_scale_layout or "row_major",
        scale_rounding=config.scale_rounding if is_for_out or not is_for_a else None,
        arch=config.arch,
    )
    rounding = config.scale_rounding if is_for_a else None
    product = unchecked_replace(config, out_scale_layout=None, scale_rounding=rounding)
    return _written_as(product, "float32", config), encoder


def with_encoder(product: KernelConfig, encoder: KernelConfig) -> KernelConfig:
    rounding = product.scale_rounding or encoder.scale_rounding
    config = unchecked_replace(product, out_scale_layout=encoder.out_scale_layout, scale_rounding=rounding)
    return _written_as(config, encoder.out_dtype, product)


def without_finisher(config: KernelConfig) -> tuple[KernelConfig, KernelConfig]:
    """A product that writes its float32 sums, and the kernel that applies the epilogue to those."""
    epilogue = config.epilogue or "acc"
    finisher = KernelConfig(
        op="epilogue",
        a="float32",
        out_dtype=config.out_dtype,
        epilogue=epilogue if config.operation.has_n else with_bias_along("m", epilogue),
        dtypes=config.dtypes,
        gating=config.gating,
        grouping="offsets" if config.operation.groupings and config.grouping != "list" else None,
        arch=config.arch,
    )
    plain = {"epilogue": "acc", "out_dtype": "float32", "dtypes": None, "gating": None}
    return unchecked_replace(config, **plain), finisher


def with_finisher(product: KernelConfig, finisher: KernelConfig) -> KernelConfig:
    fields = {name: getattr(finisher, name) for name in ("epilogue", "out_dtype", "dtypes", "gating")}
    if not product.operation.has_n:
        fields["epilogue"] = with_bias_along("m", fields["epilogue"], is_implied=True)
    return unchecked_replace(product, **fields, fusion="separate")
