"""Cuts a prompt that is too long."""

from collections.abc import Sequence
from typing import NamedTuple

from scheduler.messages import PromptImage


class PromptTokens(NamedTuple):
    ids: tuple[int, ...]
    images: Sequence[PromptImage] = ()

    def first(self, count: int) -> "PromptTokens":
        """An image that the cut would pass through goes as a whole, here and in `last`."""
        stop = next((i.start for i in self.images if i.start < count < i.stop), count)
        return PromptTokens(self.ids[:stop], [i for i in self.images if i.stop <= stop])

    def last(self, count: int) -> "PromptTokens":
        cut = max(0, len(self.ids) - count)
        cut = next((image.stop for image in self.images if image.start < cut < image.stop), cut)
        kept = (image for image in self.images if image.start >= cut)
        moved = [image._replace(start=image.start - cut, stop=image.stop - cut) for image in kept]
        return PromptTokens(self.ids[cut:], moved)
