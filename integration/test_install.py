"""Builds the package as a user's pip would, and runs it away from the checkout."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from integration.support.processes import run_command

ROOT = Path(__file__).parent.parent
NOT_SOURCE = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
OLD_COMPILER = '#!/bin/sh\ncase "$*" in *-mavx2*) exit 1;; esac\nexec c++ "$@"\n'


def python(*arguments, **options):
    result = run_command(*arguments, program=sys.executable, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def file_names(folder):
    return {path.name for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("compiler", [True, False], ids=["compiler", "no-compiler"])
def test_an_installed_wheel_generates_with_its_draft(tmp_path, compiler):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=NOT_SOURCE)
    if compiler:  # installing this checkout has built every instruction set, which takes minutes
        (old := tmp_path / "old-compiler").write_text(OLD_COMPILER)
        old.chmod(0o755)
    tools = dict.fromkeys(["CC", "CXX"], str(tmp_path / "old-compiler"))
    # This builds the wheel from the source archive, so that is proved whole as well.
    python("-m", "build", "--no-isolation", "-o", tmp_path, source, env=os.environ | tools)
    shutil.rmtree(source)
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"))

    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "FORCE_COLOR": "1"}}
    located = python("-c", "from tgi_eagle.core.shipped import MODELS; print(MODELS)", **away)
    image = Path(located.stdout.strip(), "smolvlm-256m-instruct/held-out/cat.jpg")
    assert image.is_relative_to(site)
    page = "router_adapter/routes/playground"
    assert file_names(site / page) == file_names(ROOT / page) >= {"index.html", "sample.jpg"}
    away["env"] |= {"TERM": "xterm", "NO_COLOR": ""}
    arguments = ("generate", "Describe this in detail.", "--image", image, "--max-new-tokens", 16)
    arguments += ("--speculate", 3)  # `auto` goes by the clock, and may rest the draft
    result = python(site / "bin/tgi-eagle", *arguments, **away)
    assert "cat" in result.stdout
    assert "\x1b[32m" in result.stdout  # a drafted token, in green
    assert ("slow reference backend" in result.stderr) != compiler
