"""The work of `verify`: which checks run, and on which rows."""

from tgi_eagle.core.options import ModelOptions
from tgi_eagle.core.shipped import held_out_requests
from tgi_eagle.inputs.dataset.rows import Row, read_rows
from tgi_eagle.verify.verifier import Verifier


def run_verification(
    options: ModelOptions,
    *,
    rows: list[Row] | None,
    limit: int,
    max_new_tokens: int,
    try_variants: bool | None,
) -> bool:
    """Whether the answers are those of transformers. Without `rows`, it takes held-out ones."""
    verifier = Verifier(options, max_new_tokens)
    if rows is None:
        takes_images = verifier.target.input_processor.takes_images
        rows = read_rows(held_out_requests(takes_images), limit)
    is_right = verifier.check_answers(rows)
    verifier.report_speculation()
    if try_variants is None:
        try_variants = verifier.draft_is_foreign
    if try_variants:
        verifier.report_variants()
    return is_right
