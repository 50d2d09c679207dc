"""OpenAI's replies leave the stop sequence out, so a stream holds back what may become one."""

from collections.abc import Sequence

from router_adapter.jobs import Update


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""

    def push(self, update: Update) -> str:
        """The text that is now known to come before the stop sequence, if one ends the answer."""
        text = self._held + "".join(token.text for token in update.tokens if not token.special)
        if (ending := update.ending) is None:
            return self._hold_back(text)
        newest = ending.unsent
        if ending.reason == "stop_sequence" and not update.tokens[-1].special:
            newest = update.tokens[-1].text
        return self._cut(text + ending.unsent, len(newest))

    def _hold_back(self, text: str) -> str:
        undecided = (
            start
            for start in range(len(text))
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        cut = next(undecided, len(text))
        self._held = text[cut:]
        return text[:cut]

    def _cut(self, text: str, newest_characters: int) -> str:
        """The stop sequence ends in the newest text. One that `min_tokens` passed over stays."""
        earlier = len(text) - newest_characters
        starts = [text.find(stop, max(0, earlier + 1 - len(stop))) for stop in self._stops]
        return text[: min((start for start in starts if start >= 0), default=len(text))]
