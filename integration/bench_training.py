"""Measures τ against the tokens that `train` learns from, with no data, and draws the chart.

python -m integration.bench_training MODEL FOLDER ROWS,ROWS,... [DRAFT=TOKENS ...]

FOLDER gets the drafts, the answers that they share, and tokens-and-tau.svg. A draft that is
already there is only measured, and so is each DRAFT, which learnt from TOKENS of other data.
"""

import re
import subprocess
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from integration.support.processes import TGI_EAGLE
from tests.support.driving import answer, make_request, token_ids
from tgi_eagle.core.options import NO_DRAFT, USUAL_SPECULATE, ModelOptions, default_aux_layer_ids
from tgi_eagle.core.shipped import held_out_requests
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine.builder import load_engine
from tgi_eagle.engine.replay import Recording, replay
from tgi_eagle.inputs.dataset.rows import read_rows
from tgi_eagle.train.expectation import BREAK_EVEN


class HeldOut:
    """The greedy answers about the held-out pictures, at one tile."""

    def __init__(self, model):
        engine = load_engine(ModelOptions(model, draft=NO_DRAFT, max_image_edge=512))
        target = self._target = engine.target
        layers = default_aux_layer_ids(len(target.spec.layers))
        self._recordings = []
        for row in read_rows(held_out_requests(takes_images=True)):
            request = make_request(target, row.read_question()[0].parts, 128, ignore_eos=False)
            tokens = token_ids(answer(engine, request))
            self._recordings.append(Recording.make(target, request.prompt, tokens, layers))

    def tokens_per_step(self, folder):
        drafter = create_drafter(load_draft(folder, self._target), self._target)
        return replay(self._target, drafter, self._recordings, USUAL_SPECULATE).tokens_per_step


def train(model, out, work_dir, rows):
    """Returns the answer tokens."""
    report = out / "report.txt"
    if not report.exists():
        flags = ["--model-id", model, "--out", out, "--work-dir", work_dir, "--starter-rows", rows]
        report.write_bytes(subprocess.check_output([TGI_EAGLE, "train", *flags]))
    return int(re.search(r"of (\d+) tokens in all", report.read_text())[1])


def draw(path, model, points):
    figure = Figure((6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.semilogx(*zip(*points, strict=True), marker="o", label=model)
    axes.axhline(BREAK_EVEN, color="grey", linestyle=":", label="About as fast as no draft")
    axes.set(xlabel="Answer tokens learnt from", ylabel=f"τ at {USUAL_SPECULATE} nodes")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main():
    model, folder = sys.argv[1], Path(sys.argv[2])
    drafts = []
    for rows in sys.argv[3].split(","):
        out = folder / f"rows-{rows}"
        drafts.append((out, train(model, out, folder / "work", rows)))
    for argument in sys.argv[4:]:
        path, tokens = argument.rsplit("=", 1)
        drafts.append((Path(path), int(tokens)))
    held_out, points = HeldOut(model), []
    print("| Draft | Answer tokens | τ |\n| --- | --: | --: |")
    for path, tokens in drafts:
        points.append((tokens, held_out.tokens_per_step(path)))
        print(f"| {path.name} | {tokens:,} | {points[-1][1]:.2f} |", flush=True)
    draw(folder / "tokens-and-tau.svg", model, points)


if __name__ == "__main__":
    main()
