"""How each tool names and arranges a quantised weight's tensors, and their gathering into a `BlockScaled`."""

from collections.abc import Callable, Collection

import torch

from cutjit.codegen.formats import BLOCK_FORMATS, FP4_FORMATS
from cutjit.errors import OperandError
from cutjit.nn import packed
from cutjit.nn.checkpoints import fp8
from cutjit.nn.checkpoints.descriptions import COMFY_MARKER, Description
from cutjit.nn.checkpoints.files import Stored
from cutjit.runtime.block_scaled import BlockScaled

Weights = dict[str, torch.Tensor | BlockScaled]

INPUT_SCALES = ("input_scale", "pre_quant_scale")

_FP4_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)


def beside(weight: str, leaf: str) -> str:
    """The name of another tensor of a weight's: `layer.input_scale`, or `experts.down_proj_input_scale`."""
    return (
        weight.removesuffix("weight") + leaf if weight.rpartition(".")[2] == "weight" else f"{weight}_{leaf}"
    )


def _integers(tensor: torch.Tensor) -> list[int] | None:
    return None if tensor.is_floating_point() else tensor.tolist()


class _Gatherer:
    """Takes the tensors of one weight at a time out of a checkpoint's."""

    def __init__(self, stored: Stored, description: Description) -> None:
        self.tensors, self._description = dict(stored.tensors), description
        self.taken: list[str] = []

    def dialect(self, key: str) -> tuple[str, Callable[[str], BlockScaled]] | None:
        """The name and the reader of the weight whose elements are under `key`, if any are."""
        leaf, tensor = key.rpartition(".")[2], self.tensors[key]
        if leaf == "weight_packed":
            return key.removesuffix("_packed"), self._compressed_tensors
        if tensor.dtype in (torch.float8_e4m3fn, torch.int8):
            read = self._fp8 if tensor.is_floating_point() else self._deepseek_mxfp4
            return (key, read) if self._scales_of_bytes(key) else None
        if tensor.dtype not in _FP4_DTYPES:
            return None
        if leaf == "weight":
            return key, self._comfy if self._description.comfy_layers else self._modelopt
        if key.endswith(("_blocks", ".blocks")) and tensor.ndim > 1:
            return key[: -len(".blocks")], self._gpt_oss
        if tensor.ndim == 3 and beside(key, "weight_scale") in self.tensors:
            return key, self._modelopt
        return None

    def _scales_of_bytes(self, name: str) -> str | None:
        """Where an fp8 weight, or an MXFP4 one that is typed as int8, has its scales."""
        data = self.tensors[name]
        if self._description.other_schemes or data.ndim not in (2, 3):
            return None
        for key in (beside(name, "weight_scale"), f"{name}_scale_inv", beside(name, "scale")):
            if (scales := self.tensors.get(key)) is not None and packed.is_float(scales):
                return key if data.is_floating_point() or scales.dtype == torch.float8_e8m0fnu else None
        return None

    def _take(self, name: str) -> torch.Tensor:
        if name not in self.tensors:
            raise OperandError(f"{name} is missing. If the checkpoint is sharded, name its folder.")
        self.taken.append(name)
        return self.tensors.pop(name)

    def _take_factor(self, name: str) -> torch.Tensor:
        factor = self._take(name)
        if not packed.is_float(factor):
            raise OperandError(f"{name} is {factor.dtype}, but a global scale is a float.")
        return factor.float()

    def _format(self, scales: str, global_scale: str = "") -> str:
        """The described format. Where there is a choice, the block scales' dtype or a global scale tells."""
        dtype = self.tensors[scales].dtype if scales in self.tensors else None
        described = set[str]().union(*self._description.formats.values())
        if dtype == torch.uint8 and global_scale:
            is_nvfp4 = global_scale in self.tensors or described.intersection(FP4_FORMATS) == {"nvfp4"}
        else:
            is_nvfp4 = bool(global_scale) and dtype != torch.float8_e8m0fnu
        format = "nvfp4" if is_nvfp4 else "mxfp4"
        if format not in self._allowed(FP4_FORMATS):
            raise self._unlike_described(format)
        if format == "mxfp4" and global_scale in self.tensors:
            raise OperandError(f"it has {global_scale}, but mxfp4 has no global scale.")
        return format

    def _allowed(self, kin: Collection[str]) -> set[str]:
        """Those of these formats on which the descriptions agree that name any. With no description, all."""
        described = self._description.formats.values()
        named = [own for formats in described if (own := formats.intersection(kin))]
        return set(kin).intersection(*named) if all(described) and (named or not described) else set()

    def _unlike_described(self, format: str) -> OperandError:
        source, formats = next(each for each in self._description.formats.items() if format not in each[1])
        said = (
            f"{source} describes {' and '.join(sorted(formats))}"
            if formats
            else self._description.other_schemes[0]
        )
        return OperandError(f"its tensors are named and typed as {format}'s are, but {said}.")

    def _fp8(self, name: str) -> BlockScaled:
        """DeepSeek's weight_scale_inv is a factor like the others, whatever its name says."""
        scales = self._take(str(self._scales_of_bytes(name)))
        if not (formats := self._allowed(fp8.FORMATS)):
            raise self._unlike_described("fp8")
        if (unused := beside(name, "activation_scale")) in self.tensors:
            self._take(unused)
        return fp8.weight_of(self._take(name), scales, formats)

    def _deepseek_mxfp4(self, name: str) -> BlockScaled:
        """Its quantization_config describes only the other layers, which are fp8."""
        scales = self._take(str(self._scales_of_bytes(name)))
        return BlockScaled(self._take(name).view(torch.uint8), scales, "mxfp4")

    def _compressed_tensors(self, name: str) -> BlockScaled:
        """This library stores the reciprocals of global scales."""
        data, layer = self._take(f"{name}_packed"), name.removesuffix("weight")
        if data.dtype not in _FP4_DTYPES:
            raise OperandError(f"it is packed as {data.dtype}, but only NVFP4 and MXFP4 can be read.")
        if self._format(f"{name}_scale", f"{name}_global_scale") == "mxfp4":
            return BlockScaled(data, self._take(f"{name}_scale"), "mxfp4")
        if f"{layer}input_global_scale" in self.tensors:
            if f"{layer}input_scale" in self.tensors:
                raise OperandError("it has both an input_scale and an input_global_scale.")
            self.tensors[f"{layer}input_scale"] = self._take_factor(f"{layer}input_global_scale").reciprocal()
        scales, factor = self._take(f"{name}_scale"), self._take_factor(f"{name}_global_scale").reciprocal()
        return BlockScaled(data, scales, "nvfp4", global_scale=factor)

    def _modelopt(self, name: str) -> BlockScaled:
        stem = beside(name, "weight_scale")
        format = self._format(stem, f"{stem}_2")
        data, scales = self._take(name), self._take(stem)
        # It stacks the experts of gpt-oss and Llama 4 as those models do: [experts, K / 2, N].
        if data.ndim == scales.ndim == 3 and data.shape[1] != scales.shape[1]:
            data, scales = data.view(torch.uint8).mT.contiguous(), scales.mT.contiguous()
        if format == "mxfp4":
            return BlockScaled(data, scales, format)
        if self._description.may_be_swizzled and not self._description.shows_row_major:
            raise OperandError(
                "ModelOpt wrote its quantization_config into the header, and does not record there whether "
                "the block scales are swizzled. Export without enable_swizzle_layout and its kin."
            )
        factor = self._take_factor(f"{stem}_2")
        is_by_expert = data.ndim == 3 and factor.shape == data.shape[:1]
        return BlockScaled(data, scales, format, global_scale=factor[:, None] if is_by_expert else factor)

    def _comfy(self, name: str) -> BlockScaled:
        """ModelOpt's names, with the even element in the high nibble, and swizzled block scales."""
        # A header may leave out a prefix of the tensors' names, such as model.diffusion_model.
        parts, layers = name.split(".")[:-1], self._description.comfy_layers
        names = (".".join(parts[start:]) for start in range(len(parts) + 1))
        format = next((layers[layer] for layer in names if layer in layers), None)
        if format != "nvfp4":
            raise OperandError(
                f"the file is ComfyUI's, and gives this layer the format {format!r}, not nvfp4."
            )
        if self._description.may_be_swizzled:
            raise OperandError(
                "the header has both ModelOpt's quantization_config and ComfyUI's _quantization_metadata, "
                "which order the nibbles and the block scales differently. Remove the one that is untrue."
            )
        data, scales = self._take(name).view(torch.uint8), self._take(f"{name}_scale")
        factor = self._take_factor(f"{name}_scale_2")
        weight = BlockScaled(data << 4 | data >> 4, scales, format, scale_layout="128x4", global_scale=factor)
        return packed.in_layouts(weight, "row_major", "row_major")

    def _gpt_oss(self, name: str) -> BlockScaled:
        stem = f"{name}_" if f"{name}_blocks" in self.tensors else f"{name}."
        format = self._format(f"{stem}scales")
        return BlockScaled(self._take(f"{stem}blocks").flatten(-2), self._take(f"{stem}scales"), format)

    def take_inert_tensors(self, name: str, weight: BlockScaled) -> None:
        """Drops a weight's other tensors if they say nothing new, and refuses them if they redefine it."""
        keys = (f"{name}_{leaf}" for leaf in ("zero_point", "g_idx", "shape"))
        zero_point, groups, shape = (self._take(key) if key in self.tensors else None for key in keys)
        if weight.device.type == "meta":
            return
        if zero_point is not None and zero_point.flatten().view(torch.uint8).any():
            raise OperandError(f"{name}_zero_point is not zero, and cutjit's formats have no zero points.")
        k, block = weight.shape[-1], BLOCK_FORMATS[weight.format].block
        # compressed-tensors writes -1 where it has not ordered the columns.
        if groups is not None and _integers(groups) not in (
            [-1] * k,
            [column // block for column in range(k)],
        ):
            raise OperandError(f"{name}_g_idx reorders the columns, but a block must be a run of them.")
        if shape is not None and _integers(shape) != list(weight.shape):
            raise OperandError(f"{name}_shape disagrees with the packed shape, {list(weight.shape)}.")


def gather(stored: Stored, description: Description) -> tuple[Weights, dict[str, list[str]]]:
    """The tensors by name, with each quantised weight as one row-major `BlockScaled` that can be served.

    Also the stored names of each such weight's tensors, the scales of its input included.
    """
    gatherer = _Gatherer(stored, description)
    quantized: Weights = {}
    parts = {}
    for key in stored.tensors:
        if key not in gatherer.tensors or not (dialect := gatherer.dialect(key)):
            continue
        name, read = dialect
        parts[name] = gatherer.taken = [
            own for leaf in INPUT_SCALES if (own := beside(name, leaf)) in stored.tensors
        ]
        try:
            weight = read(name)
            if name in quantized or name in gatherer.tensors:
                raise OperandError("the checkpoint holds it twice, in different forms.")
            gatherer.take_inert_tensors(name, weight)
            quantized[name] = packed.checked(weight)
        except OperandError as error:
            raise OperandError(f"Cannot read {name} from {stored.path}: {error}") from None
    plain = {name: t for name, t in gatherer.tensors.items() if name.rpartition(".")[2] != COMFY_MARKER}
    return dict(sorted((plain | quantized).items())), parts
