"""What any process can know of a model's tower without loading it."""

import hashlib
from dataclasses import dataclass

from operators.models.vision.patches import Patches
from operators.models.vision.processors import AnyProcessor

TOWER_FOLDER = "vision"


@dataclass(frozen=True)
class Vision:
    processor: AnyProcessor
    patches: Patches
    embedding_size: int
    tower_fingerprint: str
    steps: int  # The runs of its graph that a tile takes.
    checked_error: float = 0.0  # What a quantized build measured against float32.

    @property
    def fingerprint(self) -> str:
        """An image has the same embeddings wherever this is the same."""
        facts = repr((self.tower_fingerprint, self.processor, self.patches))
        return hashlib.blake2b(facts.encode(), digest_size=8).hexdigest()
