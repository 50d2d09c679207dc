"""Back-off: what does not pay is tried only now and then, so that it can come back."""


class Backoff:
    def __init__(self, retry: bool = False) -> None:
        """With `retry`, it is due at the first step."""
        self.last_step = 0  # at which it was tried
        self.retry = retry  # that try showed promise, so the next does not wait

    def is_due(self, step: int, interval: int) -> bool:
        return self.retry or step - self.last_step >= interval

    def record_try(self, step: int, retry: bool) -> None:
        self.last_step, self.retry = step, retry
