"""What a reader must know before trusting a case's ratios."""

from collections.abc import Sequence

from tgi_eagle.bench.comparison import whole_request
from tgi_eagle.bench.pause import PauseCase
from tgi_eagle.bench.results import Case, Result, Timed

_LENGTH_TOLERANCE = 0.05


def differ_in_length(ours: Result, theirs: Result) -> bool:
    return _differ(ours.tokens_per_answer, theirs.tokens_per_answer)


def caveats(case: Case) -> list[str]:
    plain, *others = case.results
    notes = []
    for result in others:
        if differ_in_length(result, plain):
            notes.append(
                f"{result.name} writes {result.tokens_per_answer:.1f} tokens an answer, and plain "
                f"{plain.tokens_per_answer:.1f}. Seconds favour the shorter answer, and tokens/s "
                "the longer. Use --ignore-eos, if the server honours it."
            )
        ours, theirs = plain.prompt_tokens, result.prompt_tokens
        if ours and theirs and _differ(ours, theirs):
            notes.append(
                f"{result.name} reads {theirs:.0f} tokens a prompt, and plain {ours:.0f}. "
                "Give both the same chat template and picture size."
            )
        if result.is_external and not case.cached:
            notes += _cache_caveats(result.name, result.answers)
    if case.repeats_in_a_turn and not case.cached and any(r.is_external for r in others):
        notes.append(
            "There are more streams than requests, so a turn repeats prompts. Our shards reuse "
            "those, which a server without caches cannot."
        )
    comparison = whole_request(others[0], plain, case.rounds)
    if comparison and comparison.is_different is None:
        notes.append("One turn has no spread, so any ratio may be noise. Use --rounds 5.")
    elif case.rounds == 1:
        notes.append("Spreads are over parts of the only round. --rounds 5 gives firmer ones.")
    return notes


def pause_caveats(case: PauseCase) -> list[str]:
    notes = []
    for result in case.results:
        if missed := sum(not pause.is_covered for pause in result.pauses):
            notes.append(
                f"{result.name} ended its text before it had read the picture in {missed} of "
                f"{len(result.pauses)} turns, so its gap may be longer. It must take two requests "
                "at once and honour ignore_eos. --pause-tokens lengthens the text."
            )
        if result.is_external:
            notes += _cache_caveats(result.name, [pause.picture for pause in result.pauses])
    return notes


def _cache_caveats(name: str, answers: Sequence[Timed]) -> list[str]:
    if cached := sum(answer.cached_tokens or 0 for answer in answers):
        return [
            f"{name} took {cached / len(answers):.1f} tokens a prompt from its cache, and our "
            "shards' caches were emptied. Start it without caches, or use --cached."
        ]
    if any(answer.cached_tokens is None for answer in answers):
        return [f"{name} does not say whether it reused prompts. Start it without caches."]
    return []


def _differ(one: float, other: float) -> bool:
    return abs(one - other) > _LENGTH_TOLERANCE * max(one, other)
