"""Sharing the parts of one scan among threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor


def shared[Part, Done](work: Callable[[Part], Done], parts: Sequence[Part], threads: int) -> list[Done]:
    """`work` on each part, in order."""
    if threads == 1 or len(parts) < 2:
        return list(map(work, parts))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, parts))
