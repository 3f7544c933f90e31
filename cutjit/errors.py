"""The exceptions that cutjit raises."""


class CutjitError(Exception):
    """Base of every error that cutjit raises on purpose."""


class ConfigError(CutjitError, ValueError):
    """A config, an epilogue, a manifest or a setting asks for something that cannot be done."""


class OperandError(CutjitError, ValueError):
    """A tensor or a number does not suit the operation. Nothing was launched."""


class ToolchainError(CutjitError, RuntimeError):
    """A compiler, a header set or a library is missing or unsuitable."""


class CompileError(CutjitError, RuntimeError):
    """The compiler ran and failed. Failures are never cached."""


class CacheMissError(CutjitError, LookupError):
    """A kernel is not present and may not, or cannot, be compiled."""


class LaunchError(CutjitError, RuntimeError):
    """A kernel cannot run on this GPU, or CUDA refused its launch."""
