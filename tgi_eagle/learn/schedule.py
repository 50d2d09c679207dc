"""Which stored samples the learner holds out, and which it trains on in its next round."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import chain, count

import numpy as np

from tgi_eagle.learn.traffic_files import StoredSample

_SUBJECTS_PER_HELD_OUT = 10
_WARMUP_SHARE = 0.05
_USUAL_WIDTH = 576  # at which the learning rates were tuned


@dataclass(frozen=True)
class Schedule:
    """Tokens are those of answers. Rounds never follow the clock, which a pause would upset."""

    least_new_tokens: int = 2048  # for a round, once the last has gained nothing
    least_new_share: float = 0.1  # of the stored tokens, likewise
    least_held_out_tokens: int = 128
    most_held_out_tokens: int = 4096
    first_round_tokens: int = 65_536  # each later round may be twice as long as the last
    longest_round_tokens: int = 1 << 22
    epochs: int = 8  # a round has at most this many
    batch_tokens: int = 1024
    least_updates: int = 64  # of a round; a short one gets smaller batches
    learning_rate: float = 2e-3
    warm_learning_rate: float = 1e-3  # for a draft that was trained elsewhere
    least_gain: float = 0.01  # in held-out speed, for another round on the same traffic
    retry_seconds: float = 60.0  # after a candidate could not be written


@dataclass
class Round:
    queue: list[int]  # the serials of the samples still to come, the next one last
    tokens: int
    done_tokens: int = 0

    def batch_tokens(self, schedule: Schedule) -> int:
        return min(schedule.batch_tokens, self.tokens // schedule.least_updates)

    def skip_deleted(self) -> None:
        """Counts the sample that has just left the queue, or the rate would not fall to zero."""
        self.done_tokens += max(0, self.tokens - self.done_tokens) // (len(self.queue) + 1)

    def rate_share(self, batch_tokens: int) -> float:
        """Of the peak learning rate, for the next batch. It ends near zero, as a draft should."""
        middle = (self.done_tokens + batch_tokens / 2) / self.tokens
        return max(0.0, min(middle / _WARMUP_SHARE, 1 - middle))


def peak_rate(schedule: Schedule, is_warm: bool, hidden_size: int) -> float:
    """Muon's update has a fixed size for each weight, so a wider layer needs a smaller rate."""
    rate = schedule.warm_learning_rate if is_warm else schedule.learning_rate
    return rate * _USUAL_WIDTH / hidden_size


def is_held_out(sample: StoredSample) -> bool:
    """By its subject alone, so no round of any process ever trains on it."""
    return int(sample.subject, 16) % _SUBJECTS_PER_HELD_OUT == 0


def count_tokens(samples: Sequence[StoredSample]) -> int:
    return sum(sample.answer_tokens for sample in samples)


def newest_held_out(schedule: Schedule, stored: Sequence[StoredSample]) -> list[StoredSample]:
    """Empty if they are too few to judge by. `stored` has the oldest first."""
    chosen, tokens = [], 0
    for sample in filter(is_held_out, reversed(stored)):
        if tokens >= schedule.most_held_out_tokens:
            break
        chosen.append(sample)
        tokens += sample.answer_tokens
    return chosen if tokens >= schedule.least_held_out_tokens else []


def is_one_sided(schedule: Schedule, stored: Sequence[StoredSample]) -> bool:
    """Whether there is traffic enough, but all of it is held out or none is."""
    is_enough = count_tokens(stored) >= 2 * schedule.least_new_tokens
    return is_enough and len(set(map(is_held_out, stored))) == 1


def plan_round(
    schedule: Schedule,
    training: Sequence[StoredSample],
    seen: Container[int],
    last_tokens: int,
    has_gained: bool,
    seed: int,
) -> Round | None:
    """None if there is nothing to gain until more traffic comes."""
    new = [sample for sample in training if sample.serial not in seen]
    stored_tokens, new_tokens = count_tokens(training), count_tokens(new)
    worthwhile = stored_tokens if has_gained else new_tokens
    if worthwhile < max(schedule.least_new_tokens, schedule.least_new_share * stored_tokens):
        return None
    wanted = min(
        max(schedule.first_round_tokens, 2 * last_tokens),
        schedule.longest_round_tokens,
        schedule.epochs * worthwhile,
    )

    # New samples are sure of a place. The old ones keep the draft from forgetting.
    random = np.random.default_rng(seed)
    old = [sample for sample in training if sample.serial in seen]
    passes = chain([new, old], (training for _ in count()))
    shuffled = (samples[i] for samples in passes for i in random.permutation(len(samples)))
    chosen, tokens = [], 0
    while tokens < wanted:
        chosen.append(sample := next(shuffled))
        tokens += sample.answer_tokens
    serials = [sample.serial for sample in chosen]
    first_epoch = random.permutation(serials[: len(training)]).tolist()
    return Round([*first_epoch, *serials[len(training) :]][::-1], tokens)
