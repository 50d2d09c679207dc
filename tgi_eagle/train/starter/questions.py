"""What to ask about a picture."""

from random import Random

from tgi_eagle.train.starter.templates import Filler, read_table

# A short answer repays little of what its picture and prompt cost.
_SHORT_SHARE = 0.08
_HINTED_SHARE = 0.7


def questions_about_any_picture() -> list[str]:
    """Each asks for a long answer, whatever the picture shows."""
    return _pool("any", "long")


def choose_questions(kind: str, count: int, rng: Random, caption: str = "") -> list[str]:
    """Distinct questions, of which every other one suits only this kind of picture.

    With a `caption`, most questions also say what the picture shows.
    """
    questions: list[str] = []
    while len(questions) < count:
        length = "short" if rng.random() < _SHORT_SHARE else "long"
        question = rng.choice(_pool(kind if len(questions) % 2 else "any", length))
        if caption and rng.random() < _HINTED_SHARE:
            hint = rng.choice(_pool("hints", "wordings"))
            question = Filler(rng, caption=caption, question=question).fill(hint)
        if question not in questions:
            questions.append(question)
    rng.shuffle(questions)
    return questions


def _pool(name: str, key: str) -> list[str]:
    lines: str = read_table(f"questions/{name}")[key]
    return lines.splitlines()
