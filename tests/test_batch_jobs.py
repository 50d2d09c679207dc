"""`tgi-eagle generate --data`, and `bench --batch`, in this process."""

import json
import os
import resource
from unittest import mock

import jsonschema
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from tests.support.checkpoints import picture
from tgi_eagle.cli import app
from tgi_eagle.core.errors import SetupError
from tgi_eagle.generate.answer_file import AnswerFile, open_answer_file

ROWS = [{"id": f"q{number}", "prompt": f"Say {number}"} for number in range(5)]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    # A command sets the log level and some variables, which other tests must not inherit.
    with mock.patch.dict(os.environ), caplog.at_level("WARNING", "tgi_eagle"):
        yield


@pytest.fixture
def run(zoo):
    def run(*flags, command=("generate", "--out", "out.jsonl"), family="qwen2_5_vl"):
        model = ("--model-id", zoo.folder(family), "--draft", "none", "--max-new-tokens", 6)
        arguments = [str(argument) for argument in (*command, *model, *flags)]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", ROWS)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def expected_text(zoo, parts):
    oracle = zoo.oracle("qwen2_5_vl")
    return oracle.tokenizer.decode(oracle.greedy(parts, 6), skip_special_tokens=True)


def test_each_row_gets_its_answer_or_its_error_and_errors_are_retried(zoo, run, out, tmp_path):
    rows = [ROWS[0], {"id": 7, "prompt": "What?", "image": "a.png"}, {"prompt": "<image>"}, ROWS[1]]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    data.write_text(data.read_text() + "\n{broken\n")
    result = run("--data", data)
    assert (result.exit_code, "5 rows: 2 answered, 3 failed" in result.stdout) == (0, True)
    labels = [(row["index"], row["line"], row.get("id")) for row in read(out)]
    assert labels == [(0, 1, "q0"), (1, 2, 7), (2, 3, None), (3, 4, "q1"), (4, 6, None)]
    assert "a.png does not exist" in read(out)[1]["error"]
    assert read(out)[3]["text"] == expected_text(zoo, ["Say 1"])

    (tmp_path / "a.png").write_bytes(picture(1))
    out.chmod(0o600)
    assert "3 answered, 2 failed.\nAn earlier run answered 2 " in run("--data", data).stdout
    assert [row["index"] for row in read(out)] == list(range(5))
    assert read(out)[1]["text"] == expected_text(zoo, [picture(1), "What?"])
    assert out.stat().st_mode & 0o777 == 0o600


def test_a_folder_gives_a_row_for_each_visible_picture(zoo, run, out, tmp_path, caplog):
    folder, odd = tmp_path / "photos", os.fsdecode(b"caf\xe9 [1]\n.PNG")
    for seed, name in enumerate(["b.png", "sub/no suffix", odd, ".hidden.png", ".cache/a.png"]):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(picture(seed))
    (folder / "notes.txt").write_text("notes")
    (folder / "damaged.jpg").write_text("no picture")
    (folder / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe.png")
    run("What?", "--data", folder)
    rows = {row["path"]: row for row in read(out)}
    assert list(rows) == ["b.png", odd, "damaged.jpg", "sub/no suffix"]
    assert rows["sub/no suffix"]["text"] == expected_text(zoo, [picture(1), "What?"])
    assert "cannot be used" in rows["damaged.jpg"]["error"]
    assert "not a picture, 3 in all" in caplog.text

    (folder / "a.png").write_bytes(picture(9))
    assert "An earlier run answered 3 " in run("What?", "--data", folder).stdout
    assert [(row["index"], row["path"]) for row in read(out)] == list(enumerate(["a.png", *rows]))
    with pytest.raises(SetupError, match="another prompt"):
        run("Why?", "--data", folder)


def test_parquet_keeps_its_ids_and_system_and_schema_reach_every_row(zoo, run, out, tmp_path):
    schema = {"enum": ["red", "blue"]}
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    (tmp_path / "schema.json").write_text(json.dumps(schema), encoding="utf-16")
    run("--data", "rows.parquet", "--schema", "schema.json", "--max-new-tokens", 20)
    assert [row["id"] for row in read(out)] == [row["id"] for row in ROWS]
    for row in read(out):
        jsonschema.validate(json.loads(row["text"]), schema)

    texts = []
    for systems, flags in ((["A", "A\n\nB"], ()), ([None, "B"], ("--system", "A"))):
        out.unlink()
        rows = [{"system": system, "prompt": "Go"} for system in systems]
        run("--data", write_rows(tmp_path / "rows.jsonl", rows), *flags)
        texts.append([row["text"] for row in read(out)])
    assert texts[0] == texts[1] != [expected_text(zoo, ["Go"])] * 2


def test_a_job_resumes_from_wherever_its_file_was_cut(run, data, out):
    flags = ("--data", data, "--temperature", 1, "--seed", 2)
    run(*flags)
    whole = out.read_bytes()
    line = whole.index(b"\n") + 1
    for left in (whole[:4], whole[: line - 1], whole[: line + 30], whole[:line] + b"\0" * 9, whole):
        out.write_bytes(left)
        run(*flags)
        assert out.read_bytes() == whole


def test_a_job_resumes_after_ctrl_c_and_a_full_disk(run, data, out, monkeypatch):
    append = AnswerFile.append

    def append_and_stop(self, row):
        append(self, row)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(AnswerFile, "append", append_and_stop)
        assert run("--data", data).exit_code == 130
    assert len(read(out)) == 1

    def append_to_a_full_disk(self, row):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (out.stat().st_size + 20, limits[1]))
        try:
            append(self, row)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch, pytest.raises(SetupError, match="cannot be written"):
        patch.setattr(AnswerFile, "append", append_to_a_full_disk)
        run("--data", data)
    assert "An earlier run answered 1 " in run("--data", data).stdout
    assert [row["id"] for row in read(out)] == [row["id"] for row in ROWS]


def test_answers_to_other_data_or_settings_are_never_mixed(run, data, out, tmp_path):
    run("--data", data)
    before = out.read_bytes()
    for flags in (("--system", "Be brief."), ("--max-new-tokens", 7), ("--temperature", 1)):
        with pytest.raises(SetupError, match="another --system"):
            run("--data", data, *flags)
    with pytest.raises(SetupError, match="another model"):
        run("--data", data, family="llama")
    for rows in (ROWS[:4], ROWS[::-1], [*ROWS[:4], ROWS[4] | {"prompt": "Other"}]):
        with pytest.raises(SetupError, match="has changed or is gone"):
            run("--data", write_rows(tmp_path / "other.jsonl", rows))
    assert out.read_bytes() == before


@pytest.mark.parametrize(
    "content", [b"notes", b'{"index": 0}', b'{"index": \nnotes\n', b'{"index": 0}\r{}', b"\0\0"]
)
def test_a_file_of_another_kind_is_left_alone(run, data, out, content):
    out.write_bytes(content)
    with pytest.raises(SetupError, match="did not write"):
        run("--data", data)
    assert out.read_bytes() == content


def test_two_jobs_cannot_share_a_file(run, data, out):
    with open_answer_file(out), pytest.raises(SetupError, match="another job"):
        run("--data", data)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("Why?", "need --data"),
        ("Why? --data rows.jsonl", "a PROMPT is for a folder"),
        ("--data .", "give a PROMPT"),
        ("Why? --data .", "no rows or pictures"),
        ("Why? --data . --image-dir .", "--image-dir is for a file"),
        ("--data gone", "No such file"),
        ("--data rows.jsonl --out rows.jsonl", "must not be the same"),
        ("--data rows.jsonl --out .", "regular file"),
        ("--data rows.jsonl --compare", "for one answer"),
        ("--data rows.jsonl --image a.png", "for one answer"),
        ("--data rows.jsonl --num-shard 2", "--num-shard must be 1"),
        ("--data rows.jsonl --schema rows.jsonl", "rows.jsonl: the schema is not valid JSON"),
        ("--data rows.jsonl --model-id ./gone", "no such folder"),
    ],
)
def test_a_job_that_cannot_start_says_why_and_leaves_no_file(run, data, out, flags, message):
    with pytest.raises(SetupError, match=message):
        run(*flags.split())
    assert not out.exists()
    assert read(data) == ROWS


def test_bench_compares_a_batch_of_16_distinct_chats_with_one_after_another(run, tmp_path):
    result = run(command=("bench", "--batch", "--rounds", 2, "--out", "."), family="llama")
    figures = json.loads((tmp_path / "bench.json").read_text())
    assert (figures["format_version"], figures["batch"]["same_answers"]) == (1, 16)
    assert [len(times) for times in figures["batch"]["seconds"].values()] == [2, 2]
    low, high = sorted(figures["batch"]["comparison"]["samples"])
    assert f"in a batch ({low:.2f}-{high:.2f} by round), with 16/16" in result.stdout
    with pytest.raises(SetupError, match="none of --streams"):
        run(command=("bench", "--batch", "--streams", 4))
