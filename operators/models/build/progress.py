"""Shows how far a build is and how long it will take: a bar on a terminal, and lines in a log."""

import sys
from typing import Any

from tqdm import tqdm

_LOG_SECONDS = 15


def progress_bar(title: str, total: float) -> "tqdm[Any]":
    times = "{elapsed} so far, {remaining} left"
    # With no smoothing, the time left follows from the whole build's pace.
    options: dict[str, Any] = {"desc": title, "total": total, "smoothing": 0, "miniters": 0}
    if sys.stderr.isatty():
        return tqdm(bar_format="{desc}: {percentage:3.0f}%|{bar}| " + times, **options)
    options |= {"file": _Lines(), "mininterval": _LOG_SECONDS, "position": 0}
    return tqdm(bar_format="{desc}: {percentage:.0f}%, " + times, **options)


class _Lines:
    """Ray and log collectors pass on only whole lines."""

    def write(self, text: str) -> None:
        if line := text.strip().removesuffix(", 00:00 so far, ? left"):
            print(line, file=sys.stderr, flush=True)
