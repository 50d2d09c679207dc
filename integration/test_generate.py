"""`tgi-eagle generate` in processes of its own."""

import json
import signal

from integration.support.processes import TGI_EAGLE, run_command, running, wait_until
from tgi_eagle import api


def test_one_prompt_takes_a_system_message_and_a_schema(zoo):
    schema = {"type": "string", "pattern": "^[a-z]{12}$"}
    flags = ("--model-id", zoo.folder("llama"), "--draft", "none", "--schema", json.dumps(schema))
    result = run_command("generate", "Go", "--system", "Be brief.", *flags)
    model = api.load(zoo.folder("llama"), draft="none")
    chats = [[api.Turn("system", "Be brief."), api.Turn("user", "Go")], "Go"]
    with_system, without = model.generate_batch(chats, schema=schema)
    assert result.stdout.strip() == with_system.text.strip() != without.text.strip(), result.stderr
    assert len(json.loads(result.stdout)) == 12


def test_a_killed_job_resumes_without_losing_or_repeating_a_row(zoo, tmp_path):
    data, out = tmp_path / "rows.jsonl", tmp_path / "answers.jsonl"
    data.write_text("".join(f'{{"id": {n}, "prompt": "Say {n}"}}\n' for n in range(400)))
    command = ("generate", "--data", data, "--out", out, "--max-new-tokens", 4)
    command += ("--model-id", zoo.folder("llama"), "--draft", "none")
    with running([TGI_EAGLE, *command]) as job:
        wait_until(lambda: out.exists() and b"\n" in out.read_bytes())
        job.send_signal(signal.SIGKILL)
        job.wait()
    before = out.read_bytes()
    result = run_command(*command)
    assert "400 answered, 0 failed" in result.stdout, result.stderr
    assert "An earlier run answered" in result.stdout
    assert out.read_bytes().startswith(before)
    assert [json.loads(line)["id"] for line in out.read_text().splitlines()] == list(range(400))
