"""Read and write requests as JSONL in the OpenAI chat format."""

import json
from dataclasses import dataclass
from pathlib import Path

from tgi_eagle.train.starter.templates import Table


@dataclass(frozen=True)
class Request:
    prompt: str
    picture_path: str | None = None


def write_requests(path: Path, requests: list[Request]) -> None:
    rows = [{"messages": [{"role": "user", "content": _content(each)}]} for each in requests]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def read_requests(path: Path) -> list[Request]:
    requests = []
    for line in path.read_text(encoding="utf-8").splitlines():
        content = json.loads(line)["messages"][0]["content"]
        if isinstance(content, str):
            requests.append(Request(content))
        else:
            picture, text = content
            requests.append(Request(text["text"], picture["image_url"]["url"]))
    return requests


def _content(request: Request) -> str | list[Table]:
    if request.picture_path is None:
        return request.prompt
    return [
        {"type": "image_url", "image_url": {"url": request.picture_path}},
        {"type": "text", "text": request.prompt},
    ]
