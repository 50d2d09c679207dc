"""What `tgi-eagle train` writes."""

from tgi_eagle.drafts.config import FORMAT, FORMAT_VERSION
from tgi_eagle.drafts.layouts.source import DraftLayout, Fields, Source


def _read(source: Source) -> Fields:
    if (version := source.settings.get("format_version")) != FORMAT_VERSION:
        raise ValueError(f"format_version is {version!r}, and this release reads {FORMAT_VERSION}")
    return {k: v for k, v in source.settings.items() if k not in ("format", "format_version")}


LAYOUT = DraftLayout("tgi-eagle", lambda settings: settings.get("format") == FORMAT, _read)
