"""Merges an engine's frames, because a message between processes costs as much as a step."""

from scheduler.messages import Frame

MAX_MERGE_SECONDS = 0.05


class FrameOutbox:
    def __init__(self) -> None:
        self._frame: Frame | None = None
        self._oldest = 0.0

    def add(self, frame: Frame, now: float) -> None:
        if self._frame is None:
            self._frame, self._oldest = frame, now
        else:
            self._frame.merge(frame)

    def due_in(self, now: float) -> float | None:
        """Seconds until what is held must be sent, or None if nothing is held."""
        if self._frame is None:
            return None
        return 0.0 if self._frame.urgent else max(0.0, self._oldest + MAX_MERGE_SECONDS - now)

    def take(self) -> Frame | None:
        frame, self._frame = self._frame, None
        return frame
