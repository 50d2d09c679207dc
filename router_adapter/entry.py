"""One choice of a request, from the queue to its end."""

import asyncio
import time
from dataclasses import dataclass, field

from router_adapter import messages
from router_adapter.errors import GenerationError, RouterError
from router_adapter.jobs import Ending, Speculation, Timings, Update
from router_adapter.messages import Checked
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3

_USUAL_ANSWER_TOKENS = 256

Outbox = asyncio.Queue[Update | RouterError]


@dataclass
class Entry:
    id: int
    choice: int  # counted through all the jobs of a request
    seed: int
    checked: Checked  # shared by the choices of a job
    outbox: Outbox  # shared by the choices of a request
    received: float
    queued: float = field(default_factory=time.monotonic)
    started: float = 0.0
    last_sent: float | None = None
    tokens_sent: int = 0
    characters_sent: int = 0

    @property
    def max_new_tokens(self) -> int:
        return self.checked.request.stopping_parameters.max_new_tokens

    @property
    def expected_answer_tokens(self) -> int:
        """Most answers end well short of their limit, so this is a guess."""
        return min(self.max_new_tokens, self.tokens_sent + _USUAL_ANSWER_TOKENS)

    def shares_prompt_with(self, other: "Entry") -> bool:
        """Whether one Prefill needs the input only once. An older shard gives no `prepared_id`."""
        return self.checked is other.checked and bool(self.checked.options.prepared_id)

    def read(self, steps: list[v3.Generation], report: eagle.Report | None) -> Update | RouterError:
        if report is not None and report.error:
            return GenerationError(report.error)
        checked, first, whole = self.checked, steps[0], steps[-1].generated_text
        tokens = [token for step in steps for token in messages.read_generated(step)]
        if checked.wants_no_answer:
            tokens, whole = [], v3.GeneratedText(finish_reason=v3.FINISH_REASON_LENGTH)
        self.tokens_sent += len(tokens)
        self.characters_sent += sum(len(token.text) for token in tokens if not token.special)
        return Update(
            self.choice,
            tokens,
            prompt=messages.ScoredPrompt(first) if first.HasField("prefill_tokens") else None,
            ending=None if report is None else self._ending(whole, report),
            prompt_tokens=checked.prompt_tokens,
            prompt_text=checked.prompt_text,
        )

    def _ending(self, whole: v3.GeneratedText, report: eagle.Report) -> Ending:
        return Ending(
            text=whole.text,
            unsent=whole.text[self.characters_sent :],
            reason=messages.FINISH_REASONS[whole.finish_reason],
            prompt_tokens=self.checked.prompt_tokens,
            cached_tokens=report.cached_tokens,
            generated_tokens=whole.generated_tokens,
            seed=whole.seed if whole.HasField("seed") else None,
            speculation=Speculation(report.steps, report.drafted, report.accepted),
            timings=Timings(
                validation=self.queued - self.received,
                queue=self.started - self.queued,
                inference=time.monotonic() - self.started,
            ),
        )
