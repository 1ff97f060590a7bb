"""Gets a row the embeddings of those of its images whose KV it has to compute."""

from concurrent.futures import Future

from operators.generation.images.stage import Embed, ImageJob
from operators.models.transformer import Floats
from operators.models.vision.layout import PlacedImage, run_cut_at
from scheduler.messages import Prompt


class RowImages:
    def __init__(self, prompt: Prompt, length: int) -> None:
        """The row has the KV of `length` tokens."""
        self.placed = [PlacedImage(image.start, image.file.layout) for image in prompt.images]
        self._prompt = prompt
        self._asked: dict[int, Future[Floats]] = {}
        self.is_waiting = bool(self._beyond(length))

    def gather(self, length: int, embed: Embed) -> None:
        """Asks for what is missing, and takes it once all has come. Raises an image's error.

        Call it only when no more KV is on its way, so that no cached image is encoded.
        """
        prompt, needed = self._prompt, self._beyond(length)
        for index in needed:
            if index not in self._asked:
                file = prompt.images[index].file
                job = ImageJob(file, prompt.tenant, prompt.salt, prompt.priority)
                self._asked[index] = embed(job)
        done = (index for index in needed if self._asked[index].done())
        arrived = {index: self._asked[index].result() for index in done}
        if len(arrived) == len(needed):
            self.release()
            for index, embeddings in arrived.items():
                self.placed[index] = self.placed[index]._replace(embeddings=embeddings)
            self.is_waiting = False

    def chunk_end(self, start: int, end: int) -> int:
        """Tokens that see each other must be in one chunk, so it stops before them or after."""
        if run := run_cut_at(self.placed, end):
            return run.start if run.start > start else run.stop
        return end

    def release(self) -> None:
        """Frees the embeddings, and stops the encoding of those that have not come."""
        for future in self._asked.values():
            future.cancel()
        self._asked = {}
        self.placed = [image._replace(embeddings=None) for image in self.placed]

    def _beyond(self, length: int) -> list[int]:
        ends = (image.start + image.layout.runs[-1].stop for image in self.placed)
        return [index for index, end in enumerate(ends) if end > length]
