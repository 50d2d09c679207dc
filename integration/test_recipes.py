"""The ways to install that docs/deployment.md gives, as far as they run without Docker."""

import os
import re
import shutil
import venv
import zipfile
from pathlib import Path

from integration.support.processes import SHARD_PROGRAM, run_command

ROOT = Path(__file__).parent.parent


def shell(script, **options):
    return run_command("-c", script, program="sh", **options)


def test_the_recipe_for_tgis_image_outlasts_its_entrypoint(tmp_path):
    theirs, ours = tmp_path / "theirs", Path(SHARD_PROGRAM).parent.parent
    venv.create(theirs)
    (program := theirs / "bin/text-generation-server").write_text("#!/bin/sh\necho TGI\n")
    program.chmod(0o755)
    recipe = (ROOT / "docs/deployment.md").read_text().partition("## Inside TGI's image")[2]
    recipe = recipe.replace("/usr/src/.venv", str(theirs)).replace("/opt/eagle", str(ours))
    _, link, check = re.findall(r"^RUN (.*)", recipe, re.MULTILINE)

    ours_first = os.environ | {"PATH": f"{ours}/bin:{os.environ['PATH']}"}
    assert shell(check, env=ours_first).returncode == 1
    assert shell(f"{link} && {check}").returncode == 0


def test_make_takes_pytorch_from_the_index_that_it_is_given(tmp_path):
    built = {project: f"{project}-99+cpu" for project in ("torch", "torchvision")}
    for project, name in built.items():
        (index := tmp_path / "index" / project).mkdir(parents=True)
        with zipfile.ZipFile(index / f"{name}-py3-none-any.whl", "w") as wheel:
            fields = f"Name: {project}\nVersion: 99+cpu\nRequires-Dist: sympy\n"
            wheel.writestr(f"{name}.dist-info/METADATA", f"Metadata-Version: 2.1\n{fields}")
            wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}.dist-info/RECORD", "")
        (index / "index.html").write_text(f'<a href="{name}-py3-none-any.whl">{project}</a>')
    for file in ("Makefile", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / file, tmp_path)

    def installs(url):
        arguments = ("--dry-run", ".venv/installed", f"TORCH_INDEX_URL={url}")
        planned = run_command(*arguments, program="make", cwd=tmp_path).stdout
        return [line for line in planned.splitlines() if "pip install" in line]

    first, *others = installs(index.parent.as_uri())
    assert others == installs("")
    pip = first.replace(".venv/bin/pip", str(Path(SHARD_PROGRAM).with_name("pip")))
    assert shell(f"{pip} --target site", cwd=tmp_path).returncode == 0
    installed = {path.name for path in (tmp_path / "site").iterdir()}
    assert installed == {f"{name}.dist-info" for name in built.values()}
