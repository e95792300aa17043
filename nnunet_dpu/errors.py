"""The error that users are meant to read."""

from collections.abc import Mapping
from typing import Any

_RUNTIME_EXTRAS = {"SimpleITK": "itk", "imagecodecs": "codecs", "tifffile": "codecs", "nibabel": "mgh"}
"""The extra of `runtime/pyproject.toml` that brings each module."""


class DPUError(ValueError):
    """Something is wrong with an input, a model or a setting. The message names the cause."""


def not_installed(error: ModuleNotFoundError) -> str:
    """The end of a sentence that names a missing module, and the command that installs it."""
    module = (error.name or "a package").partition(".")[0]
    target = f'"./runtime[{_RUNTIME_EXTRAS[module]}]"' if module in _RUNTIME_EXTRAS else "."
    return f"needs {module}, which is not installed. In a checkout of nnunet-dpu, run: pip install {target}"


def differences(left: Mapping[str, Any], right: Mapping[str, Any], names: tuple[str, str]) -> str:
    """One indented line for each key on which two descriptions differ; empty if they agree."""
    return "".join(
        f"\n  {key}: {names[0]} {left.get(key)}, {names[1]} {right.get(key)}"
        for key in {**left, **right}
        if left.get(key) != right.get(key)
    )
