"""OpenAI's replies leave the stop sequence out, so a stream holds back what may become one."""

from collections.abc import Sequence


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""

    def push(self, text: str, last: bool) -> str:
        """The text that is now known to come before any stop sequence."""
        text = self._held + text
        if last:
            return text[: min((text.find(s) for s in self._stops if s in text), default=len(text))]
        undecided = (
            start
            for start in range(len(text))
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        cut = next(undecided, len(text))
        self._held = text[cut:]
        return text[:cut]
