"""The page that shows plain and speculative answers side by side.

`sample.jpg` is scikit-image's `chelsea.png`, a photograph by Stefan van der Walt, under CC0.
"""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Response

_FOLDER = Path(__file__).parent
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".jpg": "image/jpeg"}
_HEADERS = {
    # Only the page's own scripts may run, and they can reach this server alone.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; "
        "media-src blob:; connect-src 'self'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # or an upgrade could leave old scripts under a new page
}


def routes() -> APIRouter:
    router = APIRouter(prefix="/playground", include_in_schema=False)
    router.add_api_route("", _sender(_FOLDER / "index.html", "text/html"))
    for file in _FOLDER.iterdir():
        if media_type := _MEDIA_TYPES.get(file.suffix):
            router.add_api_route(f"/{file.name}", _sender(file, media_type))
    return router


def _sender(file: Path, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = file.read_bytes()

    async def send() -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)

    return send
