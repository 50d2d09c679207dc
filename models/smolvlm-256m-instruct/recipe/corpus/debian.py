"""Fetch Debian packages without installing them, and read pictures from them."""

import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from .common import RecipeError, read_toml, to_small_rgb
from .qt_resources import read_resource


class PackageCache:
    """A folder holding one unpacked tree per package, filled on first use."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read_picture(self, package: str, folder: str, name: str) -> Image.Image:
        """Read `name` from `folder`, a directory or a Qt resource file inside `package`."""
        container = self._unpacked(package) / folder
        try:
            if container.suffix == ".rcc":
                content = read_resource(container, name)
            else:
                content = (container / name).read_bytes()
        except FileNotFoundError:
            raise RecipeError(
                f"{package} has no {folder}/{name}; the recipe needs the Debian 12 package"
            ) from None
        return to_small_rgb(Image.open(io.BytesIO(content)))

    def _unpacked(self, package: str) -> Path:
        tree = self._folder / package
        if tree.is_dir():
            return tree
        self._folder.mkdir(parents=True, exist_ok=True)
        print(f"downloading {package}", file=sys.stderr)
        # Unpack aside and rename, so that an interrupted run leaves no partial tree.
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch_name:
            scratch = Path(scratch_name)
            _run(["apt-get", "download", package], scratch)
            archive = next(scratch.glob("*.deb")).name
            _warn_if_other_version(package, _run(["dpkg-deb", "-f", archive, "Version"], scratch))
            _run(["dpkg-deb", "-x", archive, "tree"], scratch)
            (scratch / "tree").rename(tree)
        return tree


def _warn_if_other_version(package: str, version: str) -> None:
    # Not an error: Debian withdraws a version when it ships a fix, and pictures rarely change.
    expected = read_toml("package_versions.toml")[package]
    if version != expected:
        print(f"warning: {package} is {version}, not {expected}", file=sys.stderr)


def _run(command: list[str], folder: Path) -> str:
    if shutil.which(command[0]) is None:
        raise RecipeError(f"{command[0]} not found; run the recipe on Debian 12")
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        reason = result.stderr.strip().rpartition("\n")[2]
        hint = " (run `apt-get update` first?)" if command[0] == "apt-get" else ""
        raise RecipeError(f"`{' '.join(command)}` failed: {reason}{hint}")
    return result.stdout.strip()
