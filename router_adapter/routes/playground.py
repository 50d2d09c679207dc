"""The page that shows plain and speculative answers side by side."""

import base64
import hashlib
import re
from importlib.resources import files

from fastapi import APIRouter
from fastapi.responses import HTMLResponse


def routes() -> APIRouter:
    router = APIRouter()
    page = (files(__package__) / "playground.html").read_text(encoding="utf-8")
    # Only the page's own script may run, and it can reach this server alone.
    policy = (
        f"default-src 'none'; script-src {_hash('script', page)}; "
        f"style-src {_hash('style', page)}; img-src data:; connect-src 'self'"
    )

    @router.get("/playground", include_in_schema=False)
    async def playground() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    return router


def _hash(tag: str, page: str) -> str:
    (source,) = re.findall(f"<{tag}>(.*?)</{tag}>", page, re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
