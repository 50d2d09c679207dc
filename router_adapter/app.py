"""The HTTP application."""

from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from router_adapter.gate import Gate
from router_adapter.routes import chat, completions, playground, responses, status, tgi
from router_adapter.routes.endpoints import add_openapi_schemas
from router_adapter.routes.examples import add_examples
from router_adapter.routes.responses_input import ResponsesBody
from router_adapter.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPIOffline(
        title="tgi-eagle",
        version=version("tgi-eagle"),
        openapi_url="/api-doc/openapi.json",
        redoc_url=None,
    )
    for module in (tgi, chat, completions, responses, status):
        app.include_router(module.routes(service))
    app.include_router(playground.routes())

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> JSONResponse:
        body = {"error": error.detail, "error_type": "validation"}
        return JSONResponse(body, error.status_code, error.headers)

    add_openapi_schemas(
        app, [tgi.GenerateBody, chat.ChatBody, completions.CompletionBody, ResponsesBody]
    )
    add_examples(app.openapi(), service)
    post_routes = [path for path, methods in app.openapi()["paths"].items() if "post" in methods]
    app.add_middleware(Gate, service=service, post_routes=post_routes)
    if service.settings.cors_allow_origin:
        app.add_middleware(  # outermost, so that pages can read refusals too
            CORSMiddleware,
            allow_origins=service.settings.cors_allow_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    return app
