"""Merges an engine's frames, because a message between processes costs as much as a step."""

import threading

from scheduler.messages import Frame

MAX_MERGE_SECONDS = 0.05


class FrameOutbox:
    """One thread may add while another takes."""

    def __init__(self) -> None:
        self._frame: Frame | None = None
        self._oldest = 0.0
        self._lock = threading.Lock()

    def add(self, frame: Frame, now: float) -> bool:
        """Returns whether the next send is now due sooner."""
        with self._lock:
            if self._frame is None:
                self._frame, self._oldest = frame, now
                return True
            self._frame.merge(frame)
            return frame.urgent

    def due_in(self, now: float) -> float | None:
        """Seconds until what is held must be sent, or None if nothing is held."""
        with self._lock:
            if self._frame is None:
                return None
            return 0.0 if self._frame.urgent else max(0.0, self._oldest + MAX_MERGE_SECONDS - now)

    def take(self) -> Frame | None:
        with self._lock:
            frame, self._frame = self._frame, None
            return frame
