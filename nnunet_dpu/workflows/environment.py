"""Pointing nnU-Net at folders of our own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def variables(**values: object) -> Iterator[None]:
    """Set environment variables for the length of a block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update({name: str(value) for name, value in values.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
