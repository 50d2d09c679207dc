"""Data sets as other tools save them give the rows that plain JSONL does."""

import base64
import gzip
import json
import os

import pyarrow as pa
import pytest
from pyarrow.parquet import write_table

from tests.support.checkpoints import picture
from tests.test_data import HELLO, ROW, saved, turns
from tgi_eagle.core.errors import SetupError
from tgi_eagle.inputs.dataset.rows import Skips, read_rows, stream_rows
from tgi_eagle.train.store import Dataset

PICTURE = picture(0)
ASKED = [("user", [PICTURE, "What?"])]
MARKED = [{"role": "user", "content": "<image>What?"}]
SAID = [{"role": "user", "content": "Add\n1 1"}, {"role": "assistant", "content": "2"}]


def read(tmp_path, record):
    (row,) = read_rows(saved(tmp_path, json.dumps(record)))
    return turns(row)


def parquet(tmp_path, table, **options):
    table = pa.Table.from_pylist(table) if isinstance(table, list) else table
    write_table(table, tmp_path / "rows.parquet", **options)
    return tmp_path / "rows.parquet"


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Add", "input": "1 1", "output": "2"},
        {"instruction": "Add\n1 1", "input": "", "output": "2", "history": [], "system": None},
        {"instruction": "Add\n1 1", "input": float("nan"), "output": "2", "image": float("nan")},
        {"instruction": "", "input": "Add\n1 1", "output": "2"},
        {"instruction": "Add", "context": "1 1", "response": "2"},
        {"prompt": "Add\n1 1", "completion": "2"},
        {"prompt": SAID[:1], "completion": SAID[1:]},
        {"prompt": "Only a title", "messages": SAID},
        {"conversation": SAID},
        {"messages": [{**turn, "role": f"{turn['role'].title()} "} for turn in SAID]},
        {"messages": json.dumps(SAID)},
        {"conversations": {"from": ["human", "gpt"], "value": ["Add\n1 1", "2"]}},
    ],
    ids=str,
)
def test_each_kind_of_row_is_the_same_chat(tmp_path, record):
    assert read(tmp_path, record) == [("user", ["Add\n1 1"]), ("assistant", ["2"])]


def test_a_prompt_takes_a_system_message_a_history_and_a_picture(tmp_path):
    (tmp_path / "a.png").write_bytes(PICTURE)
    assert read(tmp_path, {"prompt": "What?", "image": "a.png"}) == ASKED
    record = {"system": "Be brief.", "history": [["Hi", "Yes?"]], "instruction": "Why?"}
    assert read(tmp_path, record) == [
        ("system", ["Be brief."]),
        ("user", ["Hi"]),
        ("assistant", ["Yes?"]),
        ("user", ["Why?"]),
    ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": ""}, "is empty"),
        ({"prompt": 7}, '"prompt" must be text'),
        ({"prompt": ["a", "b"]}, "a message needs"),
        ({"instruction": "a", "output": ["b"]}, '"output" must be text'),
        ({"instruction": "a", "history": ["bc"]}, "pairs"),
        ({"messages": [{"role": "tool", "content": "7"}]}, "the role 'tool' is not one of"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, 'needs a "text"'),
        ({"messages": "Hi"}, "must be a list of messages"),
        ({"messages": {"role": ["user"], "content": []}}, "must be a list of messages"),
        ({"messages": MARKED, "image": {"bytes": None, "path": None}}, "an image must be"),
        ({"messages": MARKED, "image": "A" * 5000}, "files or data URIs$"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_row_in_doubt_is_refused_by_its_cause(tmp_path, record, message):
    with pytest.raises(SetupError, match=f"rows.jsonl:1: .*{message}"):
        read(tmp_path, record)


def test_each_spelling_of_an_image_is_read(tmp_path):
    (path := tmp_path / "my pictures" / "é.png").parent.mkdir()
    path.write_bytes(PICTURE)
    for image in (
        path.as_uri(),
        f"file://{path}",
        f"file://localhost{path}",
        "my pictures\\é.png",
        {"bytes": None, "path": "my pictures/é.png"},
        {"bytes": base64.b64encode(PICTURE).decode(), "path": "gone.png"},
    ):
        assert read(tmp_path, {"messages": MARKED, "images": [image]}) == ASKED
        content = [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]
        assert read(tmp_path, {"messages": [{"role": "user", "content": content}]}) == ASKED


def test_rows_with_audio_or_without_their_video_are_refused_by_line(tmp_path):
    about_html = {"prompt": "What does <video> do?", "videos": []}
    records = [
        {"prompt": "<video>What happens?", "videos": ["clip.mp4"]},
        {"prompt": "<image>What happens?", "video": "clip.mp4"},
        {"prompt": "<video>What happens?", "video_path": "clip.mp4"},
        {"messages": [{"role": "user", "content": [{"type": "video_url", "video_url": "a.mp4"}]}]},
        {"prompt": "<audio>Who speaks?", "audios": ["a.wav"]},
        about_html,
        {"prompt": "Sum it up.", "video_id": "17"},
    ]
    path, skips = saved(tmp_path, "\n".join(map(json.dumps, records))), Skips()
    assert [turns(row) for row in stream_rows(path, skips)] == [
        [("user", ["What does <video> do?"])],
        [("user", ["Sum it up."])],
    ]
    assert str(skips) == "4 with a missing video, 1 with audio"
    with pytest.raises(SetupError, match=r"rows.jsonl:1: the video .*clip.mp4 does not exist"):
        read_rows(path)


@pytest.mark.parametrize("text", [f"{HELLO}\n\n{HELLO}\n", f"[{HELLO},\n\n{HELLO}]"])
def test_gzip_gives_the_same_rows_and_hash(tmp_path, text):
    plain = Dataset.survey(saved(tmp_path, text), Skips())
    packed = Dataset.survey(saved(tmp_path, gzip.compress(text.encode("utf-8-sig"))), Skips())
    assert (packed.rows, packed.content) == (2, plain.content)
    assert list(packed)[1].location.endswith(":3")


def test_parquet_with_embedded_pictures_gives_the_same_rows_and_hash(tmp_path):
    (tmp_path / "a.png").write_bytes(PICTURE)
    parts = [{"type": "image"}, {"type": "text", "text": "What?"}]
    plain = [{"role": "user", "content": parts}], [{"role": "user", "content": parts[1:]}]
    records = [{"messages": plain[0], "images": ["a.png"]}, {"messages": plain[1], "images": []}]
    expected = Dataset.survey(saved(tmp_path, json.dumps(records)), Skips())

    records[0]["images"] = [{"bytes": PICTURE, "path": "gone.png"}]
    table = pa.Table.from_pylist(records)
    table = table.append_column("seen", pa.array([1, 2], pa.timestamp("ns")))  # Python has none
    data = Dataset.survey(parquet(tmp_path, table, row_group_size=1), Skips(strict=True))
    assert [turns(row) for row in data] == [ASKED, [("user", ["What?"])]]
    assert data.content == expected.content


def test_a_parquet_field_that_is_stored_as_json_is_decoded(tmp_path):
    parts = [{"type": "image"}, {"type": "text", "text": "What?"}]
    contents = pa.array([json.dumps(parts), json.dumps("A.")], pa.json_())
    said = pa.StructArray.from_arrays([["user", "assistant"], contents], ["role", "content"])
    table = pa.table({"messages": pa.ListArray.from_arrays([0, 2], said), "image": [PICTURE]})
    assert turns(read_rows(parquet(tmp_path, table))[0]) == [*ASKED, ("assistant", ["A."])]


def test_a_bad_parquet_row_is_reported_with_its_number(tmp_path):
    records = [{"prompt": "Hi", "audio": None}] * 20 + [{"prompt": "Hi", "audio": b"clip"}]
    with pytest.raises(SetupError, match=r"rows.parquet:21: audio"):
        read_rows(parquet(tmp_path, records))


def test_a_parquet_file_is_never_held_in_memory(tmp_path):
    records = [{"prompt": "What?", "image": os.urandom(20_000)} for _ in range(2000)]
    path, idle = parquet(tmp_path, records, write_batch_size=16), pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - idle for _ in stream_rows(path, Skips(strict=True))]
    assert (len(held), max(held) < path.stat().st_size / 4) == (2000, True)


def test_a_file_that_cannot_be_read_is_refused_whole(tmp_path):
    packed, table = gzip.compress(HELLO.encode()), parquet(tmp_path, [ROW]).read_bytes()
    for content, message in [
        (packed[:-9], "gzip file is damaged"),
        (packed[:10] + b"\xff" * 30, "gzip file is damaged"),
        (table[:-9], "Parquet file is damaged"),
        (parquet(tmp_path, [{"text": "Hi"}]).read_bytes(), r"its columns are \['text'\]"),
        (PICTURE, "expected JSONL or JSON"),
    ]:
        with pytest.raises(SetupError, match=f"rows.jsonl: .*{message}"):
            Dataset.survey(saved(tmp_path, content), Skips())
