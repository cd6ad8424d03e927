"""The dashboard's HTTP server. It answers only GET, on loopback, and gives no data without its token."""

import socket
from collections.abc import Callable
from hmac import compare_digest
from pathlib import Path

import orjson
import redis
import uvicorn
from prometheus_client import generate_latest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from ...events.errors import CohortqError, Refused
from ...events.transport.retry import explained
from .answers import Answers
from .metrics import Metrics
from .source import Source

HOST = "127.0.0.1"

_STATIC = Path(__file__).parent / "static"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

Endpoint = Callable[[Request], Response]


def make_app(source: Source, token: str) -> Starlette:
    def page(_: Request) -> Response:
        return FileResponse(_STATIC / "index.html")

    def metrics(_: Request) -> Response:
        return Response(generate_latest(Metrics(source)), media_type="text/plain; version=0.0.4")

    endpoints: dict[str, Endpoint] = {"/": page, "/metrics": metrics}
    endpoints |= {f"/api/{name}": _as_json(answer) for name, answer in Answers(source).by_name().items()}
    routes = [Route(path, _guarded(endpoint, token)) for path, endpoint in endpoints.items()]
    return Starlette(
        routes=[*routes, Mount("/static", StaticFiles(directory=_STATIC))],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])],
    )


def _as_json(answer: Callable[[dict[str, str]], object]) -> Endpoint:
    return lambda request: Response(orjson.dumps(answer(dict(request.query_params))), media_type="application/json")


def _guarded(endpoint: Endpoint, token: str) -> Endpoint:
    def respond(request: Request) -> Response:
        given = request.query_params.get("token") or request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not compare_digest(given.encode(), token.encode()):
            refusal = "The token is missing or wrong. Open the address that `cohortq dashboard` printed."
            return PlainTextResponse(refusal, 401, {"WWW-Authenticate": "Bearer"})
        try:
            response = endpoint(request)
        except CohortqError as error:
            response = PlainTextResponse(str(error), 400 if isinstance(error, Refused) else 503)
        except redis.RedisError as error:
            response = PlainTextResponse(str(explained(error)), 503)
        response.headers.update(_HEADERS)
        return response

    return respond


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise Refused(f"Port {port} can't be used: {cause}. Give another with --port, or 0 for any.") from None


def serve(app: Starlette, listener: socket.socket) -> None:
    """Serve until SIGTERM or Ctrl-C. There is no access log, as URLs hold the token."""
    config = uvicorn.Config(app, log_level="error", access_log=False, lifespan="off", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])
