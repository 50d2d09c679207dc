"""Chats as people have them."""

import json
import tracemalloc

import pytest

from tests.support.checkpoints import picture
from tests.support.zoo import data_uri
from tgi_eagle.core.errors import SetupError
from tgi_eagle.inputs.dataset.rows import Skips, read_rows, stream_rows
from tgi_eagle.train.store import Dataset

ROW = {"messages": [{"role": "user", "content": "héllo"}]}
HELLO = json.dumps(ROW, ensure_ascii=False)


def saved(tmp_path, content):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def turns(row):
    return [
        (m.role, [p if isinstance(p, str) else p.read() for p in m.parts]) for m in row.messages
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    ("text", "line"),
    [
        (f"\r\n{HELLO}\r\n  \r\n{HELLO}", 4),
        (f"{HELLO}\r{HELLO}\r", 2),
        (f" [{HELLO},\r\n\n {HELLO}]\n", 3),
        (json.dumps([ROW, ROW], indent=2), 10),
        (json.dumps(ROW, indent=2) + "\n" + json.dumps(ROW, indent=2), 9),
    ],
)
def test_rows_as_editors_save_them(tmp_path, text, line, encoding):
    rows = read_rows(saved(tmp_path, text.encode(encoding)))
    assert [turns(row) for row in rows] == [[("user", ["héllo"])]] * 2
    assert rows[1].location.endswith(f"rows.jsonl:{line}")


@pytest.mark.parametrize(
    "record",
    [
        {
            "system": "Be brief.",
            "image": "a.png",
            "conversations": [
                {"from": "human", "value": "<image>\nWhat?"},
                {"from": "gpt", "value": "A."},
            ],
        },
        {
            "images": [data_uri(picture(0))],
            "conversations": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": "What?"},
                {"role": "assistant", "content": "A."},
            ],
        },
        {
            "messages": [
                {"role": "developer", "content": "Be brief."},
                {
                    "role": "user",
                    "content": [
                        {"type": "image", "image": "a.png"},
                        {"type": "text", "text": "What?"},
                    ],
                },
                {"role": "assistant", "content": [{"type": "text", "text": "A."}]},
            ],
        },
    ],
)
def test_sharegpt_and_openai_rows_mean_the_same(tmp_path, record):
    (tmp_path / "a.png").write_bytes(picture(0))
    (row,) = read_rows(saved(tmp_path, json.dumps(record)))
    expected = [("system", ["Be brief."]), ("user", [picture(0), "What?"]), ("assistant", ["A."])]
    assert (turns(row), row.has_answer, len(row.question)) == (expected, True, 2)


@pytest.mark.parametrize("blank", ["", None])
def test_a_blank_answer_is_no_answer(tmp_path, blank):
    record = {"messages": [*ROW["messages"], {"role": "assistant", "content": blank}]}
    assert not read_rows(saved(tmp_path, json.dumps(record)))[0].has_answer


def image_row(url):
    part = {"type": "image_url", "image_url": {"url": url}}
    return json.dumps({"messages": [{"role": "user", "content": [part]}]})


BAD = [
    ("{,", "one JSON object a line"),
    ("[" * 100_000, "one JSON object a line"),
    ('{"query": "x"}', '"messages" or "conversations" list.*keys are \\["query"'),
    ('{"messages": [{"role": "assistant", "content": "x"}]}', "role user"),
    ('{"messages": [{"role": "user"}]}', '"content"'),
    ('{"messages": [{"role": "user", "content": [{"type": "file"}]}]}', "content part"),
    ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "more places"),
    ('{"messages": [{"role": "user", "content": "\\ud800"}]}', "surrogate"),
    (image_row("gone.png"), "gone.png does not exist"),
    (image_row("data:image/png;base64,%%"), "base64"),
    (image_row("https://example.com/a.png"), "files or data URIs"),
]


@pytest.mark.parametrize(("line", "message"), BAD, ids=[message for _, message in BAD])
def test_a_bad_row_is_reported_with_its_line(tmp_path, line, message):
    with pytest.raises(SetupError, match=f"rows.jsonl:2: .*{message}"):
        read_rows(saved(tmp_path, f"{HELLO}\n{line}\n"))


def test_skipped_rows_are_logged_and_counted_by_reason(tmp_path, caplog):
    text = "\n".join([HELLO, *(line for line, _ in BAD), HELLO]).encode() + b"\n"
    skips = Skips()
    rows = list(stream_rows(saved(tmp_path, text + HELLO.encode("latin-1")), skips))
    assert (len(rows), str(skips)) == (2, "11 malformed, 1 with a missing image")
    assert "rows.jsonl:14: the text is not UTF-8" in caplog.text


@pytest.mark.parametrize(
    "text", [f"[{HELLO},\n{HELLO}", f"[{HELLO}\n{HELLO}]", f'[{HELLO},\n{{"a"]']
)
def test_a_broken_json_list_is_reported_with_its_line(tmp_path, text):
    with pytest.raises(SetupError, match=r"rows.jsonl:2: "):
        read_rows(saved(tmp_path, text))


@pytest.mark.parametrize("as_list", [False, True])
def test_a_file_is_never_held_in_memory(tmp_path, as_list):
    rows = [json.dumps({"messages": [{"role": "user", "content": "x" * 2000}]})] * 4000
    path = saved(tmp_path, f"[{','.join(rows)}]" if as_list else "\n".join(rows))
    tracemalloc.start()
    try:
        assert Dataset.survey(path, Skips()).rows == 4000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()
