"""`tgi-eagle train`: a draft for a target, from starter prompts, chats or captured features."""

import time
from pathlib import Path
from typing import Annotated, Any

import psutil
from typer import Context, Option

from tgi_eagle.cli import flags
from tgi_eagle.cli.capture import (
    CAPTURE,
    Data,
    ImageDir,
    StarterRows,
    Strict,
    check_data,
    is_quiet_rank,
    loading,
    report_skips,
    tell,
)
from tgi_eagle.core.deadline import NEVER, Deadline
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.logs import configure_logging
from tgi_eagle.core.memory import keep_large_blocks
from tgi_eagle.core.options import MAX_SPECULATE, ModelOptions
from tgi_eagle.inputs.dataset.rows import Skips
from tgi_eagle.learn.private_files import is_locked
from tgi_eagle.train.settings import (
    MOST_TIMED_EPOCHS,
    STARTER_LOOKBACK,
    USUAL_EPOCHS,
    CaptureSettings,
    DrafterKind,
    DraftShape,
    ImageRows,
    Loss,
    Parallelism,
    TrainSettings,
)

_EXIT_SECONDS = 3  # of a time limit, kept back for the interpreter to end in
_ANY_INIT = "--init, whose settings only --draft-override changes"


def _shape(kind: Any, meaning: str, **options: Any) -> Any:
    return Annotated[kind, Option(help=meaning, rich_help_panel="A new draft", **options)]


def _learning(kind: Any, meaning: str, **options: Any) -> Any:
    callback = flags.finite if kind is float else None
    return Annotated[
        kind, Option(help=meaning, rich_help_panel="Learning", callback=callback, **options)
    ]


_SHAPE: flags.Flags = {
    "drafter": _shape(
        DrafterKind,
        "EAGLE guesses a token a pass. dflash, dspark and peagle guess a block in one pass, "
        "and medusa has a head for each of --unroll-steps.",
    ),
    "draft_vocab_size": _shape(int, "How many of the likeliest tokens it can propose.", min=1),
    "layers": _shape(int, "Of the draft, or of each Medusa head.", min=1, max=64),
    "parallel_heads": _shape(int, "Heads that guess further from one pass.", min=0, max=64),
    "image_rows": _shape(ImageRows, "What it reads where the prompt has an image."),
    "mrope": _shape(bool, "Take the target's M-RoPE positions, if it has them."),
    "eagle31_norms": _shape(bool, "Norm each aux state, and the state that is passed on."),
    "lookback": _shape(
        int | None,
        "It attends to only this many of the latest tokens.",
        min=1,
        show_default=f"all, or {STARTER_LOOKBACK} with starter prompts",
    ),
    "block_size": _shape(
        int, "A block drafter's rows: the newest token, and masks.", min=1, max=64
    ),
    "markov_rank": _shape(int, "Of DSpark's Markov head; 0 for none.", min=0, max=4096),
}
_LEARNING: flags.Flags = {
    "unroll_steps": _learning(int, "The depth of EAGLE's training-time test.", min=1, max=64),
    "loss_decay": _learning(float, "The weight of a depth, against the last.", min=0, max=1),
    "loss": _learning(Loss, "Against the target's distributions."),
    "mix_hidden_states": _learning(
        float, "The share of EAGLE's unrolled rows that get the target's state.", min=0, max=1
    ),
    "train_head": _learning(bool, "Train and store the output head too."),
    "epochs": _learning(
        int | None,
        "Passes over the answers, at most.",
        min=1,
        show_default=f"{USUAL_EPOCHS}, or {MOST_TIMED_EPOCHS} with --max-minutes",
    ),
    "learning_rate": _learning(float, "At its peak.", min=1e-8),
    "batch_tokens": _learning(int, "Answer tokens an update, over all ranks.", min=1),
    "mixed_precision": _learning(
        bool | None,
        "Multiply in bfloat16.",
        show_default="if the processor has it",
    ),
    "speculate": _learning(int, "The tree size to judge it at.", min=1, max=MAX_SPECULATE),
    "seed": _learning(int, "For the weights and the order.", min=0, max=2**63 - 1),
    "anchors": _learning(int, "The most blocks that a block drafter draws from a sample.", min=1),
}
_PARALLELISM: flags.Flags = {
    "fsdp": Annotated[
        bool,
        Option(
            "--fsdp",
            help="Shard the draft's weights, gradients and optimiser state over the ranks.",
            rich_help_panel="Under torchrun",
        ),
    ],
    "context_parallel_size": Annotated[
        int,
        Option(
            help="This many ranks get the same samples, and split their rows.",
            min=1,
            rich_help_panel="Under torchrun",
        ),
    ],
}
_KEEP_STATES: flags.Flags = {
    "keep_states": Annotated[
        bool,
        Option(
            "--keep-states/--online",
            help="Keep the target's states on disk, or compute them for every batch.",
            rich_help_panel="Data",
        ),
    ]
}


@flags.model_options(flags.TARGET, flags.RANKS, {"draft_override": flags.DRAFT["draft_override"]})
@flags.gathered("parallelism", Parallelism, _PARALLELISM)
@flags.gathered("settings", TrainSettings, _LEARNING)
@flags.gathered("shape", DraftShape, _SHAPE)
@flags.gathered("capture", CaptureSettings, {**CAPTURE, **_KEEP_STATES})
def train(
    context: Context,
    options: ModelOptions,
    settings: TrainSettings,
    parallelism: Parallelism,
    shape: DraftShape,
    capture: CaptureSettings,
    out: Annotated[Path, Option(help="The folder to write the draft to.")],
    data: Data = None,
    features: Annotated[
        Path | None, Option(help="Instead: from `capture`, SpecForge, ModelOpt or speculators.")
    ] = None,
    init: Annotated[str | None, Option(help="A draft to start from, in any layout.")] = None,
    max_minutes: Annotated[
        float | None,
        Option(
            min=0, callback=flags.finite, help="Use less data, or fewer epochs, to end in time."
        ),
    ] = None,
    work_dir: Annotated[
        Path | None, Option(help="Where a stopped run resumes from.", show_default="OUT/work")
    ] = None,
    starter_rows: StarterRows = None,
    image_dir: ImageDir = None,
    strict: Strict = False,
) -> None:
    """Train a draft on the target's hidden states. For several devices, start it with torchrun."""
    configure_logging(verbose=False)
    if data and features:
        raise SetupError("give either --data or --features")
    if features:
        _refuse("--features", **_changed(capture), image_dir=image_dir, strict=strict)
        _refuse("--features", starter_rows=starter_rows)
    if init:
        changed = _changed(shape) | {"drafter": False}  # it may name the kind that it has
        _refuse(_ANY_INIT, **changed, aux_boundaries=capture.aux_boundaries)
    else:
        _refuse("a new draft", draft_override=options.draft_override)
    if shape.drafter in ("eagle1", "medusa"):
        _refuse(f"--drafter {shape.drafter}", aux_boundaries=capture.aux_boundaries)
    check_data(data, starter_rows, image_dir)
    if is_locked(out):
        raise SetupError(f"a server is learning in {out}; choose another --out")
    quiet = is_quiet_rank()
    skips = Skips(strict, quiet)
    keep_large_blocks()
    with loading(options) as progress:
        from tgi_eagle.train.commands import run_training

        report = run_training(
            options,
            data=data,
            rows=starter_rows,
            image_dir=image_dir,
            skips=skips,
            capture=capture,
            features=features,
            init=init,
            shape=shape,
            settings=settings,
            given=_given(context),
            parallelism=parallelism,
            out=out,
            work_dir=work_dir or out / "work",
            deadline=_deadline(max_minutes),
            progress=progress,
            tell=tell,
        )
    if not quiet:
        more_data = _how_to_get_more(data, features, starter_rows, max_minutes is not None)
        print(report.describe(out, settings.speculate, more_data))
        report_skips(skips)


def _deadline(max_minutes: float | None) -> Deadline:
    """The minutes count from the start of the process."""
    if max_minutes is None:
        return NEVER
    age = time.time() - psutil.Process().create_time()
    return Deadline(time.monotonic() - age + 60 * max_minutes - _EXIT_SECONDS)


def _given(context: Context) -> set[str]:
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}


def _changed(values: Any) -> dict[str, bool]:
    """For each field of a dataclass, whether it differs from its default."""
    defaults = vars(type(values)())
    return {name: getattr(values, name) != default for name, default in defaults.items()}


def _refuse(other: str, **is_given: object) -> None:
    for name, given in is_given.items():
        if given:
            flag = "online" if name == "keep_states" else name.replace("_", "-")
            raise SetupError(f"--{flag} does not apply to {other}")


def _how_to_get_more(
    data: Path | None, features: Path | None, starter_rows: int | None, is_timed: bool
) -> str:
    if features:
        return "Capture more answers."
    ways = ["a larger --max-minutes"] if is_timed else []
    if starter_rows or not (data or is_timed):
        ways.append("more --starter-rows")
    if data:
        ways += ["more pictures" if data.is_dir() else "more rows", "more --answers-per-prompt"]
    return f"Repeat the command with {', or '.join(ways)}."
