"""Videos over HTTP and from the command line."""

import asyncio
import base64
import json
import threading
from contextlib import suppress
from functools import partial
from http.client import HTTPConnection
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from integration.support.asking import answer_about_video, chat_body, error_message, image_parts
from integration.support.held_router import held_engine, router, until
from integration.support.processes import run_forked, start_attached_server
from router_adapter import messages
from tests.support.checkpoints import encoded, picture
from tests.support.driving import make_engine
from tests.support.videos import clip, moving_frames
from tests.support.zoo import data_uri
from tgi_eagle import api

FAMILY = "qwen2_5_vl"
CLIP = clip(1)
CHAT = "/v1/chat/completions"


def uri(*files, kind="mp4"):
    return f"data:video/{kind};base64," + ",".join(base64.b64encode(f).decode() for f in files)


def video_parts(*urls):
    return [{"type": "video_url", "video_url": {"url": url}} for url in urls]


def body_about(*urls, **fields):
    content = [*video_parts(*urls), {"type": "text", "text": "What?"}]
    return chat_body(content, **{"max_tokens": 24, "temperature": 0, **fields})


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def server(zoo):
    shard_flags = ("--video-fps", 2, "--video-max-frames", 10, "--dtype", "bfloat16")
    router_flags = ("--allow-image-network", "127.0.0.1/32")
    with start_attached_server(zoo.folder(FAMILY), *shard_flags, router_flags=router_flags) as each:
        yield each


@pytest.fixture(scope="module")
def expected(zoo):
    return partial(answer_about_video, zoo.target(FAMILY), question="What?")


@pytest.fixture
def site(tmp_path):
    """The URL of a mock that serves `tmp_path`."""

    class Handler(SimpleHTTPRequestHandler):
        def copyfile(self, source, outputfile):
            with suppress(OSError):  # the router hangs up on what is too large
                super().copyfile(source, outputfile)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{mock.server_port}"
        mock.shutdown()


def test_every_route_gives_the_same_answer(server, expected, site, tmp_path):
    text = expected(CLIP, fps=2)
    assert text != expected(clip(2), fps=2)
    reply = server.openai.chat.completions.create(model="tgi", **body_about(uri(CLIP), n=2))
    assert [choice.message.content for choice in reply.choices] == [text] * 2

    (tmp_path / "a.mp4").write_bytes(CLIP)
    recorded = uri(CLIP, kind="mp4;codecs=avc1,opus")  # as a browser's recorder names it
    tower_calls = server.metric("tgi_eagle_tower_calls_total")
    for url in (f"{site}/a.mp4", recorded):
        assert text_of(server.http.post(CHAT, json=body_about(url))) == text
    assert server.metric("tgi_eagle_tower_calls_total") == tower_calls > 0

    content = [{"type": "input_video", "video_url": uri(CLIP)}, {"type": "text", "text": "What?"}]
    response = server.openai.responses.create(
        model="tgi",
        input=[{"role": "user", "content": content}],
        max_output_tokens=24,
        temperature=0,
    )
    assert response.output_text == text

    body = {"inputs": f"user:\n![]({uri(CLIP)})What?<end_of_turn>model:"}
    body["parameters"] = {"max_new_tokens": 24}
    assert server.http.post("/generate", json=body).json()["generated_text"] == text
    assert len(server.http.post("/tokenize", json=body).json()) == reply.usage.prompt_tokens
    info = server.http.get("/info").json()
    assert (info["takes_videos"], info["payload_limit"]) == (True, 128 << 20)


def test_vllms_fields_choose_the_frames(server, expected):
    def ask(url=None, **fields):
        return text_of(server.http.post(CHAT, json=body_about(url or uri(CLIP), **fields)))

    four, six, eight = expected(CLIP, max_frames=4), expected(CLIP, fps=2), expected(CLIP, fps=2.7)
    assert len({four, six, eight}) == 3
    assert ask(mm_processor_kwargs={"fps": 2.7, "do_sample_frames": True}) == eight
    assert ask(media_io_kwargs={"video": {"fps": 2.7, "num_frames": -1}}) == eight
    assert ask(media_io_kwargs={"video": {"num_frames": 8}}) == eight
    assert ask(mm_processor_kwargs={"max_frames": 4}) == four
    assert ask(mm_processor_kwargs={"max_frames": 8}, media_io_kwargs={}) == six

    frames = [encoded(frame, "JPEG") for frame in moving_frames(3, 4)]
    listed = uri(*frames, kind="jpeg")
    assert ask(listed) == expected(frames)
    assert ask(listed, mm_processor_kwargs={"fps": [0.25]}) == expected(frames, fps=0.25)
    assert expected(frames) != expected(frames, fps=0.25)


def test_a_bad_video_or_field_is_refused_by_its_cause(server, expected, site, tmp_path):
    with (tmp_path / "film.mp4").open("wb") as film:
        film.truncate(129 << 20)
    about_clip = partial(body_about, uri(CLIP))
    for body, cause in [
        (body_about(uri(CLIP), uri(CLIP[:600])), "video 2 cannot be used"),
        (body_about(uri(b"")), "video 1 cannot be used: it is empty"),
        (body_about("data:video/mp4;base64,A"), "video 1 is not valid base64"),
        (body_about("data:video/jpeg;base64," + "," * 4096), "limit of 4,096 listed frames"),
        (body_about(f"{site}/film.mp4"), "video 1 exceeds the limit of 134,217,728 bytes"),
        (body_about(f"{site}/gone.mp4"), "video 1 could not be fetched: status 404"),
        (body_about(f"file://{tmp_path}/film.mp4"), "video 1 must be a data URI, or an http"),
        (body_about(*[uri(CLIP)] * 9), "9 videos exceed the limit of 8"),
        (chat_body(image_parts(uri(CLIP))), "image 1 is a video; give it as `video_url`"),
        (chat_body([{"type": "video", "video": uri(CLIP)}]), '"type": "video_url"'),
        (chat_body([video_parts(uri(CLIP))[0] | {"fps": 1}]), "`fps` is not supported"),
        (about_clip(mm_processor_kwargs={"max_frames": 12}), "--video-max-frames"),
        (about_clip(mm_processor_kwargs={"fps": 0}), "`mm_processor_kwargs.fps`"),
        (about_clip(mm_processor_kwargs={"fps": [1, 2]}), "the same rate"),
        (about_clip(mm_processor_kwargs={"max_pixels": 9}), "`max_pixels` is not supported"),
        (about_clip(mm_processor_kwargs={"do_sample_frames": False}), "do_sample_frames"),
        (about_clip(media_io_kwargs={"video": {"backend": "a"}}), "`backend` is not supported"),
        (about_clip(media_io_kwargs={"image": {"a": 1}}), "`image` is not supported"),
        (
            about_clip(media_io_kwargs={"video": {"fps": 1}}, mm_processor_kwargs={"fps": 2}),
            "disagree",
        ),
    ]:
        response = server.http.post(CHAT, json=body)
        assert (response.status_code, cause in error_message(response)) == (422, True), cause
    assert text_of(server.http.post(CHAT, json=about_clip())) == expected(CLIP, fps=2)


def test_too_large_a_body_is_refused_before_it_is_sent(server):
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    connection.request("POST", CHAT, headers={"Content-Length": str((128 << 20) + 1)})
    response = connection.getresponse()
    assert (response.status, "--payload-limit" in json.dumps(json.load(response))) == (413, True)
    connection.close()


def test_a_video_is_sent_again_only_if_the_shard_has_dropped_its_prompt(zoo, expected, monkeypatch):
    engine = held_engine(zoo.target(FAMILY), max_batch_size=1)
    resent, add_videos = [], messages.add_videos

    def noting(request, videos):
        assert request.ByteSize() < 500
        resent.append([video.content for video in videos])
        add_videos(request, videos)

    monkeypatch.setattr(messages, "add_videos", noting)
    monkeypatch.setattr("tgi_eagle.shard.preparation._HELD_PROMPTS", 1)
    clips = [CLIP, clip(2), clip(3)]
    fields = {"mm_processor_kwargs": {"max_frames": 4}}

    async def scenario():
        async with router(engine) as (client, batcher):
            sent = []
            for content in clips:  # the first runs, and the third's prompt pushes out the second's
                asking = client.post(CHAT, json=body_about(uri(content), **fields))
                sent.append(asyncio.create_task(asking))
                await until(lambda: len(batcher.running) + len(batcher.waiting) == len(sent))
            engine.free = True
            return [text_of(response) for response in await asyncio.gather(*sent)]

    assert asyncio.run(scenario()) == [expected(content, max_frames=4) for content in clips]
    assert resent == [[clips[1]]]


def test_pictures_pass_slow_videos_whose_decoders_end_when_their_clients_leave(
    zoo, monkeypatch, tmp_path
):
    (stuck := tmp_path / "stuck.py").write_text("import time; time.sleep(60)")
    monkeypatch.setattr("tgi_eagle.inputs.clips.decoder._WORKER", stuck)
    engine = held_engine(zoo.target(FAMILY))
    engine.free = True

    def decoders():
        found = []
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                found += [child] if str(stuck) in child.cmdline() else []
        return found

    async def scenario():
        async with router(engine) as (client, _):
            bodies = [body_about(uri(CLIP + bytes(count))) for count in range(1, 6)]
            slow = [asyncio.create_task(client.post(CHAT, json=body)) for body in bodies]
            await until(lambda: len(decoders()) == 4)
            body = chat_body(image_parts(data_uri(picture(1))), max_tokens=2)
            assert (await client.post(CHAT, json=body)).status_code == 200
            assert len(decoders()) == 4
            assert all(task.cancel() for task in slow)
            async with asyncio.timeout(30):
                await until(lambda: not decoders())

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("revision", "cause"), [(2, "not supported by this model"), (1, "needs a newer shard")]
)
def test_a_shard_that_takes_no_video_is_sent_none(zoo, monkeypatch, revision, cause):
    monkeypatch.setattr("tgi_eagle.shard.eagle_service.REVISION", revision)

    async def scenario():
        async with router(held_engine(zoo.target("gemma3"))) as (client, _):
            assert cause in error_message(await client.post(CHAT, json=body_about(uri(CLIP))))
            as_image = await client.post(CHAT, json=chat_body(image_parts(uri(CLIP))))
            assert "image 1 is a video, and this model takes none" in error_message(as_image)
            info = (await client.get("/info")).json()
            assert (info["takes_videos"], info["payload_limit"]) == (False, 32 << 20)

    asyncio.run(scenario())


def test_generate_takes_videos_beside_a_picture(zoo, tmp_path):
    files = {"a.png": picture(1), "b.mp4": CLIP, "c.gif": clip(2, container="gif")}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    flags = ("--model-id", zoo.folder(FAMILY), "--dtype", "bfloat16", "--draft", "none")
    flags += ("--image", tmp_path / "a.png", "--video", tmp_path / "b.mp4")
    flags += ("--video", tmp_path / "c.gif", "--video-max-frames", 4, "--max-new-tokens", 24)
    result = run_forked("generate", "What?", *flags)
    videos = [{"type": "video", "video": files[n], "max_frames": 4} for n in ("b.mp4", "c.gif")]
    model = api.Model(make_engine(zoo.target(FAMILY)))
    answer = model.generate([files["a.png"], *videos, "What?"], max_new_tokens=24)
    assert result.stdout.strip() == answer.text.strip() != "", result.stderr
