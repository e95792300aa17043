"""The error that users are meant to read."""

from collections.abc import Mapping
from typing import Any

_PACKAGES = {"PIL": "pillow", "tifffile": "tifffile imagecodecs"}
"""What to install for a module that prediction needs, where that is not its name."""


class DPUError(ValueError):
    """Something is wrong with an input, a model or a setting. The message names the cause."""


def not_installed(error: ModuleNotFoundError, *, runtime: bool = True) -> str:
    """The end of a sentence that names a missing module, and the command that installs it.

    Unless only the `runtime` is wanted, that is the whole package, since more would be missing next.
    """
    module = (error.name or "a package").partition(".")[0]
    remedy = f"Run: pip install {_PACKAGES.get(module, module)}"
    return f"needs {module}, which is not installed. " + (remedy if runtime else "In a checkout, run: pip install .")


def differences(left: Mapping[str, Any], right: Mapping[str, Any], names: tuple[str, str]) -> str:
    """One indented line for each key on which two descriptions differ; empty if they agree."""
    return "".join(
        f"\n  {key}: {names[0]} {left.get(key)}, {names[1]} {right.get(key)}"
        for key in {**left, **right}
        if left.get(key) != right.get(key)
    )
