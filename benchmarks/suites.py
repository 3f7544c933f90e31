"""The shapes that are measured."""

from dataclasses import asdict, dataclass
from typing import Any

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import LayerShape, Shape
from cutjit.codegen.formats import BYTE_SCALED_FORMATS


@dataclass(frozen=True)
class Case:
    """One problem, in a config's vocabulary. With groups, `m` holds the rows of each."""

    op: str
    a: str
    b: str | None
    out_dtype: str
    m: int | tuple[int, ...]
    n: int
    k: int
    batch: int = 1
    scale_layout: str = "128x4"
    quantize_a: bool = False
    a_format: str | None = None
    prepared: bool = False
    epilogue: str | None = None
    gating: str | None = None
    is_indexed: bool = False
    note: str = ""

    @property
    def group_rows(self) -> tuple[int, ...]:
        return self.m if isinstance(self.m, tuple) else ()

    @property
    def shape(self) -> Shape:
        rows = sum(self.m) if isinstance(self.m, tuple) else self.m
        return Shape(rows, self.n, self.k, self.batch, len(self.group_rows) or 1)

    @property
    def config(self) -> KernelConfig:
        """What is computed, and how the operands are stored."""
        formats = {"a": self.a, "b": self.b, "out": self.out_dtype}
        return KernelConfig(
            op=self.op,
            a=self.a,
            b=self.b,
            out_dtype=self.out_dtype,
            epilogue=self.epilogue,
            gating=self.gating,
            quantize_a=self.quantize_a or bool(self.a_format) or None,
            a_format=self.a_format,
            a_layout="indexed" if self.is_indexed else None,
            b_layout="prepared" if self.prepared else None,
            **{
                f"{name}_scale_layout": self.scale_layout
                for name in formats
                if formats[name] in BYTE_SCALED_FORMATS
            },
        )

    @property
    def weight_rows(self) -> int:
        return 2 * self.n if self.gating else self.n

    @property
    def flops(self) -> int:
        return 0 if self.op == "quantize" else 2 * self.shape.m * self.weight_rows * self.k * self.batch

    @property
    def label(self) -> str:
        extents = (self.shape.m, self.k) if self.op == "quantize" else (self.shape.m, self.n, self.k)
        groups = f"in {len(self.group_rows)} groups" if self.group_rows else ""
        batch = f"batch {self.batch}" if self.batch > 1 else ""
        return " ".join(filter(None, ("x".join(map(str, extents)), groups, batch, self.note)))

    def workload(self) -> dict[str, Any]:
        """The case as a manifest's `[[workload]]` entry."""
        return self.config.to_dict() | asdict(self.shape)


@dataclass(frozen=True)
class LayerCase:
    """A whole expert layer with prepared weights, from routed bf16 tokens to their weighted sum."""

    note: str
    b: str
    experts: int
    top_k: int
    hidden: int
    width: int
    tokens: int
    a_format: str | None = None

    @property
    def shape(self) -> LayerShape:
        return LayerShape(self.tokens, self.width, self.hidden, groups=self.experts, top_k=self.top_k)

    @property
    def config(self) -> KernelConfig:
        stored = {"b_layout": "row_major" if self.a_format else "prepared", "b_scale_layout": "128x4"}
        return KernelConfig(op="moe", a="bfloat16", b=self.b, a_format=self.a_format, **stored)

    @property
    def flops(self) -> int:
        return 6 * self.tokens * self.top_k * self.hidden * self.width

    @property
    def label(self) -> str:
        return f"{self.tokens} tokens {self.note}"

    def workload(self) -> dict[str, Any]:
        return self.config.to_dict() | asdict(self.shape)


AnyCase = Case | LayerCase

NVFP4 = ("nvfp4", "nvfp4", "float16")
W4A16 = ("bfloat16", "nvfp4", "bfloat16")
MX_W4A16 = ("bfloat16", "mxfp4", "bfloat16")
_BF16 = ("bfloat16", "bfloat16", "bfloat16")
_FP8 = ("float8_e4m3fn", "float8_e4m3fn", "bfloat16")
BLOCK8 = ("fp8_1x128", "fp8_128x128", "bfloat16")

_DENSE_SHAPES = (
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (2048, 7168, 2048),
    (512, 4096, 7168),
    (128, 7168, 16384),
)

# Shapes that the cost models were not fitted to, apart from Llama-3-8B's N and K.
_LAYERS = (
    ("Llama-3-8B qkv", W4A16, 1, 6144, 4096),
    ("Llama-3-8B gate+up", W4A16, 8, 28672, 4096),
    ("Llama-3-8B down", W4A16, 48, 4096, 14336),
    ("Llama-3-70B qkv", NVFP4, 96, 10240, 8192),
    ("Llama-3-70B down", W4A16, 16, 8192, 28672),
    ("Qwen2.5-7B qkv", W4A16, 200, 4608, 3584),
    ("Qwen2.5-7B gate+up", W4A16, 2, 37888, 3584),
    ("Qwen2.5-7B down", NVFP4, 32, 3584, 18944),
    ("Qwen3-32B qkv", W4A16, 128, 10240, 5120),
    ("Qwen3-32B o", NVFP4, 512, 5120, 8192),
    ("Qwen3-32B down", W4A16, 4, 5120, 25600),
    ("Gemma-2-9B o", W4A16, 1024, 3584, 4096),
    ("Gemma-2-9B down", W4A16, 24, 3584, 14336),
    ("Phi-3-mini qkv", NVFP4, 16, 9216, 3072),
    ("Phi-3-mini down", W4A16, 384, 3072, 8192),
    ("DeepSeek-V3 q_b", NVFP4, 64, 24576, 1536),
    ("DeepSeek-V3 kv_b", W4A16, 2048, 32768, 512),
    ("gpt-oss qkv", MX_W4A16, 32, 5120, 2880),
    ("gpt-oss o", MX_W4A16, 8, 2880, 4096),
    ("Mistral-Nemo gate+up", W4A16, 72, 28672, 5120),
)

SWIGLU = "silu(gate) * up"
_GATED_LAYERS = (
    ("Llama-3-8B", W4A16, "pair", 1, 14336, 4096),
    ("Llama-3-8B", W4A16, "halves", 48, 14336, 4096),
    ("Qwen2.5-7B", NVFP4, "pair", 128, 18944, 3584),
    ("Phi-3-mini", NVFP4, "halves", 384, 8192, 3072),
    ("gpt-oss", MX_W4A16, "interleaved", 200, 2880, 2880),
    ("Qwen3-4B", W4A16, "pair", 2048, 9728, 2560),
)
_DENSE_GATED_LAYERS = (
    ("Llama-3-8B", "pair", 16, 14336, 4096),
    ("Qwen2.5-7B", "halves", 128, 18944, 3584),
    ("Phi-3-mini", "halves", 384, 8192, 3072),
    ("gpt-oss", "interleaved", 1000, 2880, 2880),
    ("Qwen3-4B", "pair", 2048, 9728, 2560),
    ("Llama-3-8B", "halves", 4096, 14336, 4096),
)
_PROGRAM = "h = acc + residual[m, n]; stream[m, n] = h; squares[m] = sum(h * h); out = h * gain[n]"
_GPT_OSS, _QWEN3 = ("gpt-oss-20b", "mxfp4", 32, 4, 2880, 2880), ("Qwen3-30B-A3B", "nvfp4", 128, 8, 2048, 768)
_TOKENS = (1, 16, 128, 1024, 8192)

SUITES = {
    "gemm": [Case("gemm", *NVFP4, 128, n, k) for n, k in ((7168, 16384), (4096, 7168), (7168, 2048))],
    "gemv": [
        Case("gemv", *NVFP4, m, 1, k, batch, scale_layout="row_major")
        for m, k, batch in ((7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4))
    ],
    "grouped": [
        Case("grouped_gemm", *NVFP4, (80, 176, 128, 72, 64, 248, 96, 160), 4096, 7168),
        Case("grouped_gemm", *NVFP4, (40, 76, 168, 72, 164, 148, 196, 160), 7168, 2048),
        Case("grouped_gemm", *NVFP4, (192, 320), 3072, 4096),
        Case("grouped_gemm", *NVFP4, (128, 384), 4096, 1536),
    ],
    "quant": [
        Case("gemm", *MX_W4A16, *shape, quantize_a=True)
        for shape in (
            (4, 2880, 512),
            (16, 2112, 7168),
            (32, 4096, 512),
            (32, 2880, 512),
            (64, 7168, 2048),
            (256, 3072, 1536),
        )
    ],
    "w4a16": [Case("gemm", *W4A16, m, 8192, 8192, prepared=True) for m in (1, 16, 64, 256, 4096)],
    "w4a8": [
        Case("gemm", *MX_W4A16, m, 8192, 8192, a_format="fp8_rowwise") for m in (16, 64, 256, 1024, 4096)
    ],
    "block8": [
        Case("gemm", *BLOCK8, *shape)
        for shape in (*((m, 8192, 8192) for m in (16, 256, 4096)), (1024, 1536, 7168), (6144, 7168, 2048))
    ],
    "dense": [
        Case("gemm", *formats, *shape, epilogue=epilogue, note=note)
        for note, formats, epilogue in (("bf16", _BF16, None), ("fp8", _FP8, "alpha * acc"))
        for shape in _DENSE_SHAPES
    ],
    "gelu": [Case("gemm", *_BF16, 4096, 4096, 1024, epilogue="gelu(acc + bias) + c")],
    "gated": [
        Case("gemm", *NVFP4, *shape, epilogue=SWIGLU, gating="pair")
        for shape in ((256, 4096, 7168), (512, 4096, 7168), (256, 3072, 4096), (512, 3072, 7168))
    ],
    "mlp": [
        Case("gemm", *formats, m, n, k, prepared=formats != NVFP4, epilogue=SWIGLU, gating=gating, note=note)
        for note, formats, gating, m, n, k in _GATED_LAYERS
    ],
    "dense_mlp": [
        Case("gemm", *formats, m, n, k, epilogue=epilogue, gating=gating, note=f"{note} {name}")
        for name, formats, epilogue in (
            ("bf16", _BF16, SWIGLU),
            ("fp8", _FP8, "silu(alpha * gate) * (alpha * up)"),
        )
        for note, gating, m, n, k in _DENSE_GATED_LAYERS
    ],
    "program": [
        Case("gemm", *formats, 4096, 4096, 4096, prepared=note == "w4a16", epilogue=_PROGRAM, note=note)
        for note, formats in (("w4a16", W4A16), ("nvfp4", NVFP4), ("bf16", _BF16))
    ],
    "quantize": [
        Case("quantize", "bfloat16", None, to, 8192, 1, 8192, note=to) for to in ("nvfp4", "mxfp4", "mxfp8")
    ],
    "layers": [Case("gemm", *formats, m, n, k, note=note) for note, formats, m, n, k in _LAYERS],
    "sweep": [Case("gemm", *W4A16, 2**power, 8192, 8192, prepared=True) for power in range(14)],
}
LAYER_SUITES = {
    "moe": [LayerCase(*layer, tokens) for layer in (_GPT_OSS, _QWEN3) for tokens in _TOKENS],
    "moe8": [LayerCase(*_GPT_OSS, tokens, "fp8_rowwise") for tokens in _TOKENS],
}
FP4_SUITES = ("gemm", "gemv", "grouped", "quant", "w4a16")
