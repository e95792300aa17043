"""The error that users are meant to read."""

from collections.abc import Mapping
from typing import Any


class DPUError(ValueError):
    """Something is wrong with an input, a model or a setting. The message names the cause."""


def differences(left: Mapping[str, Any], right: Mapping[str, Any], names: tuple[str, str]) -> str:
    """One indented line for each key on which two descriptions differ; empty if they agree."""
    return "".join(
        f"\n  {key}: {names[0]} {left.get(key)}, {names[1]} {right.get(key)}"
        for key in {**left, **right}
        if left.get(key) != right.get(key)
    )
