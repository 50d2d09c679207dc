"""Tencent's AngelSlim."""

from tgi_eagle.drafts.layouts import common
from tgi_eagle.drafts.layouts.source import DraftLayout, Fields, Source, has_architecture


def _read(source: Source) -> Fields:
    fields = common.read_eagle3(source, source.settings) | common.image_rows(source)
    if fields["mrope_section"]:
        fields |= source.assume("mrope_interleaved", True, "its trainer always interleaves")
    return fields


LAYOUT = DraftLayout("AngelSlim", lambda s: has_architecture(s, "Eagle3LlamaForCausalLM"), _read)
