"""The dashboard's HTTP server. It answers only GET, on loopback, and gives no data without its token."""

import re
import socket
import sys
from base64 import b64encode
from collections.abc import Callable, Mapping
from functools import partial
from hashlib import sha256
from hmac import compare_digest
from pathlib import Path

import orjson
import uvicorn
from prometheus_client import generate_latest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from ...events.errors import CohortqError, Refused
from .answers import ANSWERS
from .metrics import Metrics
from .monitor import Monitor
from .query import Query
from .source import Source
from .times import zone_rules

HOST = "127.0.0.1"

_STATIC = Path(__file__).parent / "static"
_SWITCH_INTERVAL_S = 0.0005  # At Python's 5 ms, a thread that folds would slow each of a request's many small waits.

Endpoint = Callable[[Request], Response]


def make_app(monitor: Monitor, token: str) -> Starlette:
    page = (_STATIC / "index.html").read_text()

    def metrics(_: Request) -> Response:
        text = monitor.use(lambda source: generate_latest(Metrics(source)))
        return Response(text, media_type="text/plain; version=0.0.4")

    def about(_: Request) -> Response:
        zone = [tuple(rule) for rule in zone_rules()]
        return _as_json({"name": monitor.source.name, "live": bool(monitor.source.link), "zone": zone})

    endpoints: dict[str, Endpoint] = {
        "/": lambda _: HTMLResponse(page),
        "/metrics": metrics,
        "/api/about": about,
        "/api/health": lambda _: _as_json(monitor.health()),
        **{f"/api/{name}": partial(_answered, monitor, answer) for name, answer in ANSWERS.items()},
    }
    headers = _headers(page)
    routes = [Route(path, _guarded(endpoint, token, headers)) for path, endpoint in endpoints.items()]
    return Starlette(
        routes=[*routes, Mount("/static", StaticFiles(directory=_STATIC))],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])],
    )


def _headers(page: str) -> dict[str, str]:
    """The page may load only our files, and turn no text into markup. Its one inline script is its import map."""
    [import_map] = re.findall(r'<script type="importmap">(.*?)</script>', page)
    policy = (
        f"default-src 'self'; script-src 'self' 'sha256-{b64encode(sha256(import_map.encode()).digest()).decode()}'; "
        "require-trusted-types-for 'script'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return {
        "Content-Security-Policy": policy,
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }


def _answered(monitor: Monitor, answer: Callable[[Query], Mapping[str, object]], request: Request) -> Response:
    """An answer, with the time of its moment as `now`."""

    def read(source: Source) -> Response:
        query = Query(source, request.query_params)
        return _as_json({**answer(query), "now": query.moment.time})

    return monitor.use(read)


def _as_json(answer: object) -> Response:
    return Response(orjson.dumps(answer), media_type="application/json")


def _guarded(endpoint: Endpoint, token: str, headers: Mapping[str, str]) -> Endpoint:
    def respond(request: Request) -> Response:
        given = request.query_params.get("token") or request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not compare_digest(given.encode(), token.encode()):
            refusal = "The token is missing or wrong. Open the address that `cohortq dashboard` printed."
            return PlainTextResponse(refusal, 401, {"WWW-Authenticate": "Bearer"})
        try:
            response = endpoint(request)
        except CohortqError as error:
            response = PlainTextResponse(str(error), 400 if isinstance(error, Refused) else 503)
        response.headers.update(headers)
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
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    config = uvicorn.Config(app, log_level="error", access_log=False, lifespan="off", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])
