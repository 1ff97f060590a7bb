"""Sizes as people read them."""

from tqdm import tqdm


def in_bytes(count: float) -> str:
    return tqdm.format_sizeof(count, "B") if count else "0B"
