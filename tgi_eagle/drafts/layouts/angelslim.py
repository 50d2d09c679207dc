"""Tencent's AngelSlim."""

from tgi_eagle.drafts.layouts import common, specforge
from tgi_eagle.drafts.layouts.source import DraftLayout, Fields, Settings, Source, has_architecture


def _claims(settings: Settings) -> bool:
    """Some carry SpecForge's name, for the servers that know no other."""
    is_renamed = "modal_type" in settings and has_architecture(settings, specforge.ARCHITECTURE)
    return is_renamed or has_architecture(settings, "Eagle3LlamaForCausalLM")


def _read(source: Source) -> Fields:
    fields = common.read_eagle3(source, source.settings) | common.image_rows(source)
    if fields["mrope_section"]:
        fields |= source.assume("mrope_interleaved", True, "its trainer always interleaves")
    elif (theta := fields["rope_theta"]) != common.DEFAULT_ROPE_THETA:
        source.assume("rope_theta", theta, "servers read that; without M-RoPE it trains at 10000")
    return fields


LAYOUT = DraftLayout("AngelSlim", _claims, _read)
