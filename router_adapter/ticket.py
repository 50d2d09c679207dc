"""What one POST request holds while it lasts, and its line in the log."""

import json
import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from router_adapter.errors import RouterError
from router_adapter.jobs import Ending, Speculation, Update

logger = logging.getLogger(__name__)

_CAUSE_CHARACTERS = 300


@dataclass
class Ticket:
    route: str
    claims: ExitStack = field(default_factory=ExitStack)  # closed once the reply is sent
    received: float = field(default_factory=time.monotonic)
    first_token: float | None = None
    generated_tokens: int = 0
    prompt_tokens: int = 0
    endings: list[Ending] = field(default_factory=list)
    error: RouterError | None = None

    def note(self, update: Update, choices: int) -> None:
        """Each prompt counts once, however many `choices` it has."""
        self.first_token = self.first_token or time.monotonic()
        self.generated_tokens += len(update.tokens)
        if update.ending:
            self.endings.append(update.ending)
            if update.choice % choices == 0:
                self.prompt_tokens += update.prompt_tokens

    def log(self, status: int) -> None:
        """A stream that fails has sent 200 already, so its error's status is the one shown."""
        status = self.error.status if self.error else status
        facts = {"status": str(status)}
        if self.endings:
            facts["prompt_tokens"] = str(self.prompt_tokens)
        if self.first_token is not None:
            facts["generated_tokens"] = str(self.generated_tokens)
            facts["first_token"] = f"{self.first_token - self.received:.3f}s"
        facts["total"] = f"{time.monotonic() - self.received:.3f}s"
        if self.endings:
            speculation = Speculation.total(ending.speculation for ending in self.endings)
            facts["queue"] = f"{max(ending.timings.queue for ending in self.endings):.3f}s"
            facts["tau"] = f"{speculation.tokens_per_step:.2f}"
            facts["finish"] = ",".join(sorted({ending.reason for ending in self.endings}))
        if self.error:
            facts["cause"] = json.dumps(self.error.cause[:_CAUSE_CHARACTERS])
        line = " ".join(f"{name}={value}" for name, value in facts.items())
        logger.log(
            logging.INFO if status < 400 else logging.WARNING, "POST %s %s", self.route, line
        )
