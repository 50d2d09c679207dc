"""Choose the questions about a picture, and the text-only prompts."""

from random import Random

from .common import Part, read_lines, read_toml

TEXT_PROMPT_COUNT = 250


def choose_questions(kind: str, part: Part, rng: Random) -> list[str]:
    """Return distinct questions: half suit any picture, and half only this kind."""
    questions: list[str] = []
    for pool_name in ("any", kind):
        pool = read_toml(f"questions/{pool_name}.toml")
        count = part.questions_per_picture // 2
        long_count = sum(rng.random() < part.long_answer_share for _ in range(count))
        questions += rng.sample(pool["long"].splitlines(), long_count)
        questions += rng.sample(pool["short"].splitlines(), count - long_count)
    rng.shuffle(questions)
    return questions


def choose_text_prompts(rng: Random) -> list[str]:
    """Return prompts that each put a different subject into one of its family's wordings."""
    prompts = read_lines("text_prompts.txt")
    for family in read_toml("text_prompt_families.toml").values():
        subjects = family["subjects"].splitlines()
        prompts += [rng.choice(family["wordings"]).format(subject) for subject in subjects]
    return rng.sample(prompts, min(TEXT_PROMPT_COUNT, len(prompts)))
