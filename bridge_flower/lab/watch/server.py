"""The live page's server, which only this machine's own browsers can read."""

import json
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from typing import Any

from bridge_flower.common import os_errors
from bridge_flower.lab.watch.view import View

_FILES = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/labels.js": ("labels.js", "text/javascript"),
}
# Any port, since an SSH tunnel may end on another.
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class PageServer(ThreadingHTTPServer):
    """Serves the last view that it was shown, so that no request reaches a peer or the disk."""

    def __init__(self, port: int) -> None:
        self.pages = {
            path: (kind, files(__package__).joinpath(name).read_bytes())
            for path, (name, kind) in _FILES.items()
        }
        super().__init__(("127.0.0.1", port), _Handler)

    def show(self, view: View) -> None:
        sent = vars(view) | {"time": time.time()}
        data = json.dumps(sent, default=vars, allow_nan=False, separators=(",", ":"))
        self.pages["/view.json"] = "application/json", data.encode()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # such as a tab that was closed
            super().handle_error(request, client_address)


@contextmanager
def serving_page(port: int) -> Iterator[PageServer]:
    """Port 0 stands for any that is free."""
    with os_errors(f"Cannot serve the page on port {port}", "Choose another --port."):
        server = PageServer(port)
    with server:
        server.show(View("Starting"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    """The base class refuses every method but GET."""

    server: PageServer
    timeout = 30
    error_content_type, error_message_format = "text/plain", "%(message)s\n"

    def do_GET(self) -> None:
        # Another site's name may be made to resolve to loopback, but it still sends that name.
        if not _LOOPBACK.fullmatch(self.headers.get("Host", "")):
            self.send_error(HTTPStatus.FORBIDDEN, "Open this page as localhost or 127.0.0.1.")
        elif page := self.server.pages.get(self.path.partition("?")[0]):
            kind, data = page
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def end_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        super().end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass
