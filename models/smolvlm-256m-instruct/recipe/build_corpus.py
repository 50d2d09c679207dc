"""Build the pictures and questions that the SmolVLM-256M-Instruct draft is trained on."""

import argparse
import sys
from pathlib import Path

from corpus import held_out, leaks, training
from corpus.common import RecipeError
from corpus.debian import PackageCache

from tgi_eagle.core.errors import SetupError

HELD_OUT_FOLDER = Path(__file__).resolve().parent.parent / "held-out"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="folder to write the requests and pictures to")
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path.home() / ".cache" / "tgi-eagle" / "debian",
        help="folder for the unpacked Debian packages (default: %(default)s)",
    )
    parser.add_argument(
        "--rewrite-held-out", action="store_true", help="write the held-out folder again first"
    )
    arguments = parser.parse_args()
    if arguments.out is None and not arguments.rewrite_held_out:
        parser.error("give --out, --rewrite-held-out or both")
    return arguments


def build_training_corpus(out: Path, packages: PackageCache) -> None:
    counts = training.write_corpus(out, packages, leaks.HeldOutSet(HELD_OUT_FOLDER))
    kinds = ", ".join(f"{count} {kind}" for kind, count in counts.most_common())
    print(f"Wrote {out / training.ROWS_FILE}, about {counts.total()} pictures: {kinds}")


def main() -> None:
    arguments = parse_arguments()
    packages = PackageCache(arguments.cache)
    try:
        if arguments.rewrite_held_out:
            held_out.write_held_out(HELD_OUT_FOLDER, packages)
        if arguments.out is not None:
            build_training_corpus(arguments.out, packages)
    except (RecipeError, SetupError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
