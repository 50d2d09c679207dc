"""What the flags and variables of learning become, up to the start of the shard."""

import logging
import os
import re
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from tgi_eagle import cli
from tgi_eagle.cli import text_generation_server


@pytest.fixture(params=["tgi-eagle", "text-generation-server"])
def serve(request, monkeypatch, tmp_path):
    """Returns the shard's options, or the refusal."""
    started = []

    def start(options, *_):
        started.append(options)
        raise SystemExit

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "home")})
    for module in ("tgi_eagle.cli.serve", "tgi_eagle.cli.text_generation_server"):
        monkeypatch.setattr(sys.modules[module], "configure_logging", lambda verbose: None)
    monkeypatch.setattr(sys.modules["tgi_eagle.cli.serve"], "unmap_large_blocks", lambda: None)
    monkeypatch.setattr(sys.modules["tgi_eagle.cli.serve"], "shard_program", start)
    monkeypatch.setattr(text_generation_server, "run_shard", start)
    app, command = cli.app, ["serve", "--port", "0"]
    if request.param == "text-generation-server":
        app, command = text_generation_server.app, ["serve", "model"]

    def run(*flags, **variables):
        result = CliRunner().invoke(app, [*command, *flags], env=variables)
        if started:
            return started.pop()
        assert result.exit_code == 2, result.exception
        return " ".join(re.sub(r"\x1b\[[\d;]*m|│", "", result.output).split())

    loggers = [logging.getLogger(name) for name in ("tgi_eagle", "router_adapter")]
    levels = [logger.level for logger in loggers]
    yield run
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)


def test_learning_is_off_unless_a_folder_is_named(serve):
    assert serve().learn is None
    assert serve(TGI_EAGLE_LEARN="", TGI_EAGLE_LEARN_MAX_GIB="2").learn is None
    assert "is empty" in serve("--learn", "")
    assert "needs --learn" in serve("--learn-max-gib", "4")


def test_the_folder_is_made_absolute_and_is_not_yet_created(serve, tmp_path):
    options = serve("--learn-max-days", "0.5", "--learn", "a/b", TGI_EAGLE_LEARN_MAX_GIB="2")
    assert (options.learn_max_days, options.learn_max_gib) == (0.5, 2)
    assert options.learn == str(tmp_path / "a/b")
    options = serve("--learn-max-gib", "1", TGI_EAGLE_LEARN="~/draft")
    assert options.learn == str(tmp_path / "home/draft")
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_a_folder_is_refused(serve, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "broken").symlink_to("gone")
    for path in ("file", "file/below", "broken"):
        assert "is not a folder" in serve("--learn", path)
    assert "not known" in serve(TGI_EAGLE_LEARN="~no-such-user/draft")


@pytest.mark.parametrize("flag", ["--learn-max-gib", "--learn-max-days"])
def test_a_bound_is_a_positive_number(serve, flag):
    for value in ("0", "-1", "nan", "inf", "1e300"):
        assert "is not a number above 0" in serve("--learn", "draft", flag, value)


def test_no_other_command_reads_the_variables():
    readers = {
        name
        for name, command in get_command(cli.app).commands.items()
        if any(str(each.envvar).startswith("TGI_EAGLE_LEARN") for each in command.params)
    }
    assert readers == {"serve"}


@pytest.mark.parametrize("serve", ["text-generation-server"], indirect=True)
def test_a_shard_behind_tgi_warns_that_no_request_can_opt_out(serve, caplog):
    serve("--otlp-service-name", "tgi")
    serve("--learn", "draft", "--tcp-address", "127.0.0.1:0")
    assert not caplog.text
    serve("--otlp-service-name", "tgi", TGI_EAGLE_LEARN="draft")
    assert "no request can opt out" in caplog.text
