"""Finds the turns of a chat in a row, under the keys that each kind of data set uses."""

import json
from typing import Any

EXPECTED_KEYS = 'a "messages" or "conversations" list, a "prompt" or an "instruction"'

_CHAT_KEYS = ("messages", "conversations", "conversation")
_QUESTION_KEYS = ("instruction", "prompt")
_INPUT_KEYS = ("input", "context")  # what an instruction is about
_ANSWER_KEYS = ("output", "response", "completion")
_OTHER_KEYS = ("system", "history", "image", "images")
_MEDIA = ("video", "audio")  # how their keys begin


class AudioError(ValueError):
    """Without its sound, a row would teach an answer to half a question."""

    def __init__(self) -> None:
        super().__init__("audio is not supported")


def is_read(key: str) -> bool:
    known = (*_CHAT_KEYS, *_QUESTION_KEYS, *_INPUT_KEYS, *_ANSWER_KEYS, *_OTHER_KEYS)
    return key in known or key.startswith(_MEDIA)


def find_turns(record: Any) -> list[Any]:
    """Each is as the file has it, and is yet to be checked."""
    if not isinstance(record, dict):
        raise ValueError(f"expected an object with {EXPECTED_KEYS}")
    if key := _first(record, _CHAT_KEYS):
        turns = _listed_turns(record[key], key)
    elif isinstance(record.get("prompt"), list):  # TRL's conversational rows
        turns = [*record["prompt"], *_answer(record)]
    elif record.keys() & _QUESTION_KEYS:
        turns = [*_history(record), _turn("user", _question(record)), *_answer(record)]
    else:
        keys = json.dumps(list(record))[:200]
        raise ValueError(f"expected {EXPECTED_KEYS} that is not empty; its keys are {keys}")
    if record.get("audio") or record.get("audios") or names_unread(record, turns, "audio"):
        raise AudioError
    return [_turn("system", record["system"]), *turns] if record.get("system") else turns


def names_unread(record: dict[str, Any], turns: list[Any], medium: str) -> bool:
    """A mark alone may be a question about HTML, and a `video_id` alone a picture's source."""
    has_key = any(value and key.startswith(medium) for key, value in record.items())
    return has_key and f"<{medium}>" in str(turns)


def _first(record: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if record.get(key)), None)


def _turn(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}


def _listed_turns(turns: Any, key: str) -> list[Any]:
    if isinstance(turns, str):  # a table's cell that holds JSON
        try:
            turns = json.loads(turns)
        except (ValueError, RecursionError) as error:
            raise ValueError(f'"{key}" must be a list of messages, and is text') from error
    match turns:
        case [_, *_]:
            return list(turns)
        # A `Sequence` of records in `datasets` is stored as a list for each field.
        case {"role": list(roles), "content": list(contents)} | {
            "from": list(roles),
            "value": list(contents),
        } if roles and len(roles) == len(contents) and not any(turns.get("tool_calls") or []):
            return list(map(_turn, roles, contents))
    raise ValueError(f'"{key}" must be a list of messages')


def _history(record: dict[str, Any]) -> list[Any]:
    pairs = record.get("history") or []
    if not isinstance(pairs, list) or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        raise ValueError('"history" must be a list of [question, answer] pairs')
    return [turn for pair in pairs for turn in map(_turn, ("user", "assistant"), pair)]


def _question(record: dict[str, Any]) -> str:
    keys = [key for key in (_first(record, _QUESTION_KEYS), _first(record, _INPUT_KEYS)) if key]
    if not keys:
        raise ValueError("its prompt or instruction is empty")
    for key in keys:
        if not isinstance(record[key], str):
            raise ValueError(f'"{key}" must be text')
    return "\n".join(record[key] for key in keys)


def _answer(record: dict[str, Any]) -> list[Any]:
    if not (key := _first(record, _ANSWER_KEYS)):
        return []
    if isinstance(answer := record[key], list) and all(isinstance(a, dict) for a in answer):
        return answer
    if not isinstance(answer, str):
        raise ValueError(f'"{key}" must be text')
    return [_turn("assistant", answer)]
