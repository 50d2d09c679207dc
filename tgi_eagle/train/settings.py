"""The choices of a capture and of a training run. This imports nothing heavy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import USUAL_SPECULATE, default_aux_layer_ids

if TYPE_CHECKING:
    from tgi_eagle.inputs.dataset.rows import Row
    from tgi_eagle.layers.spec import DecoderSpec

DrafterKind = Literal["eagle3", "eagle1", "medusa", "dflash", "dspark", "peagle"]
ImageRows = Literal["placeholder", "vision", "blank"]
Loss = Literal["cross-entropy", "acceptance"]

# Told the phase, how much of it is done (0 to 1), and a remark.
Progress = Callable[[str, float, str], None]
Tell = Callable[[str], None]  # a few sentences that the user should keep seeing

MOST_ANSWERS_PER_PROMPT = 16
STARTER_ROWS = 2000  # without a time limit
STARTER_LOOKBACK = 256  # about the length of a starter prompt and its answer
DISK_BYTES_PER_WEIGHT = 24  # a draft and its optimiser's state, the old beside the new
USUAL_EPOCHS = 6
MOST_TIMED_EPOCHS = 12  # under a time limit. It bounds the overfitting to a small set of answers
BLOCK_FIELDS = ("block_size", "markov_rank", "anchors")  # which only block drafters have


def no_progress(phase: str, done: float, remark: str) -> None:
    pass


def tell_nobody(text: str) -> None:
    pass


@dataclass(frozen=True)
class CaptureSettings:
    max_new_tokens: int = 160  # of each answer that the target writes
    answers_per_prompt: int = 1
    regenerate: bool = False  # the target answers even where the data has an answer
    aux_boundaries: tuple[int, ...] | None = None  # None: the usual three
    keep_states: bool = True  # otherwise the target runs again for every batch

    def keeps_answer(self, row: "Row") -> bool:
        return row.has_answer and not self.regenerate

    def aux_layer_ids(self, spec: "DecoderSpec") -> tuple[int, ...]:
        layers = len(spec.layers)
        if self.aux_boundaries and max(self.aux_boundaries) > layers:
            raise SetupError(f"--aux-boundaries must not exceed the target's {layers} layers")
        return self.aux_boundaries or default_aux_layer_ids(layers)


@dataclass(frozen=True)
class DraftShape:
    """Of a draft that starts from nothing."""

    drafter: DrafterKind = "eagle3"
    draft_vocab_size: int = 6144
    layers: int = 1
    parallel_heads: int = 0
    image_rows: ImageRows = "placeholder"
    mrope: bool = True  # if the target has it
    eagle31_norms: bool = True  # `fc_norm` and `norm_output`
    lookback: int | None = None
    block_size: int = 4  # of the block drafters: the newest token and the masks
    markov_rank: int = 64  # DSpark's


@dataclass(frozen=True)
class TrainSettings:
    unroll_steps: int = 3
    loss_decay: float = 0.8  # a deeper guess counts only if the earlier ones were right
    loss: Loss = "cross-entropy"
    mix_hidden_states: float = 0.0  # the share of unrolled rows that get the target's own state
    train_head: bool = False
    epochs: int | None = None  # None: the usual ones, or as many as a time limit has room for
    learning_rate: float = 2e-3
    batch_tokens: int = 1024  # answer tokens an update, over all ranks
    mixed_precision: bool | None = None  # None: where it pays
    speculate: int = USUAL_SPECULATE  # at which checkpoints are compared
    seed: int = 0
    anchors: int = 512  # the most blocks that a block drafter learns from in one sample


@dataclass(frozen=True)
class Parallelism:
    """How the target's copies share the learning. The result and its checkpoint are the same."""

    fsdp: bool = False  # they shard the draft's weights, gradients and optimiser state
    context_parallel_size: int = 1  # this many consecutive ones split each sample's rows

    def check(self, processes: int, num_shard: int) -> None:
        size = self.context_parallel_size
        if self.fsdp and processes < 2 * num_shard:
            flag, needed = "--fsdp", f"at least {2 * num_shard}"
        elif size > 1 and processes % (size * num_shard):
            flag, needed = f"--context-parallel-size {size}", f"a multiple of {size * num_shard}"
        else:
            return
        if num_shard > 1:
            flag += f" with --num-shard {num_shard}"
        raise SetupError(
            f"{flag} needs {needed} processes, not {processes}; "
            "start that many with torchrun --nproc-per-node"
        )


DATA_PARALLEL = Parallelism()


def recipe_fields(values: DraftShape | TrainSettings, is_block: bool) -> dict[str, object]:
    """For a checkpoint's name, which for the other kinds stays that of release 0.1.0."""
    return {k: v for k, v in vars(values).items() if is_block or k not in BLOCK_FIELDS}
