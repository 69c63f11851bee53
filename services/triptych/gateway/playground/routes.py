"""Serves the playground's files from the package."""

from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse

from triptych.core.errors import NotFound

_FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
PATHS = ("", "/", *(f"/playground/{name}" for name in _FILES))
"""Every path of the playground. None needs the API key, since the page is what asks for it."""

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy allowed, the browser refuses every way of turning a string into markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_playground(app: FastAPI) -> None:
    """Adds the routes of the page and of its files to `app`."""

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(_FILES["index.html"], headers=_HEADERS)

    @app.get("/playground/{name}", include_in_schema=False)
    async def file(name: str) -> FileResponse:
        if name not in _FILES:
            raise NotFound(f"the playground has no file {name[:100]!r}")
        return FileResponse(_FILES[name], headers=_HEADERS)
