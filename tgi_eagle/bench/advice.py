"""What a case comes to, in words."""

from tgi_eagle.bench.caveats import differ_in_length
from tgi_eagle.bench.comparison import decoding, whole_request
from tgi_eagle.bench.results import Case, Result

_MIN_USEFUL_SPEEDUP = 1.05


def advice(case: Case) -> str:
    """A line for the best tree against each other contender, and then any verdict."""
    best = case.best
    lines = [
        f"{case}: --{best.name} against {other.name}: {_against(case, other)}."
        for other in case.results
        if not other.speculates
    ]
    if verdict := _verdict(case):
        lines.append(f"{case}: {verdict}")
    return "\n".join(lines)


def _against(case: Case, other: Result) -> str:
    parts = []
    if whole := whole_request(case.best, other, case.rounds):
        label = "whole request" if case.streams == 1 else "throughput"
        lengths = " on answers of unlike length" if differ_in_length(case.best, other) else ""
        parts.append(f"{label} {whole}{lengths}")
    if decode := decoding(case.best, other, case.rounds):
        parts.append(f"decoding {decode}")
    return ", ".join(parts) or "too short to time"


def _verdict(case: Case) -> str:
    best, plain = case.best, case.results[0]
    whole, decode = whole_request(best, plain, case.rounds), decoding(best, plain, case.rounds)
    if not (whole and decode):
        return "the answers were too short to time their decoding."
    ceiling = best.tokens_per_step  # a step with a tree is never quicker than a plain one
    is_slower = whole.is_different and whole.ratio < 1
    gain = whole.ratio if is_slower else min(max(whole.ratio, decode.ratio), ceiling)
    if gain < _MIN_USEFUL_SPEEDUP:
        return "speculation gains too little. Leave it off, with --draft none."
    if whole.is_different is False and decode.is_different is False:
        return "speculation makes no difference beyond the noise."
    if max(whole.ratio, decode.ratio) > ceiling:
        return (
            f"at {ceiling:.2f} tokens a step, any gain over plain beyond {ceiling:.2f}x is noise."
        )
    if whole.is_different is False and decode.ratio > 1:
        return "speculation speeds up decoding, but whole requests do not show it."
    return ""
