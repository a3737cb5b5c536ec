"""Links from Dagster's UI to an audit's pages. A browser does not follow a link from a web page to a file."""

import os
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import dagster as dg

ADDRESS_VARIABLE = "CIRCUITS_PAGES_URL"
"""Where the output folder's pages are served. `circuits ui` sets it, unless a team has its own server for them."""


def link(output: Path, page: Path) -> dg.MetadataValue:
    address = os.environ.get(ADDRESS_VARIABLE)
    if not address:
        return dg.MetadataValue.path(str(page))
    return dg.MetadataValue.url(f"{address.rstrip('/')}/{quote(page.relative_to(output).as_posix())}")


def serve_pages(output: Path, host: str, port: int) -> str:
    """Serve the HTML files under `output`, and nothing else, from a thread. Gives the address."""

    class Pages(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            parts = (unquote(urlsplit(self.path).path).strip("/") or "index.html").split("/")
            page = output.joinpath(*parts)
            local = self.headers.get("Host", "").rpartition(":")[0] in (host, "localhost")
            if (
                not local
                or page.suffix != ".html"
                or any(x.startswith(".") or "\\" in x for x in parts)
                or not page.is_file()
            ):
                return self.send_error(HTTPStatus.NOT_FOUND)
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.end_headers()
            self.wfile.write(page.read_bytes())
            return None

        def log_message(self, *_: object) -> None:
            pass

    try:
        server = ThreadingHTTPServer((host, port), Pages)
    except OSError, OverflowError:  # Links that were recorded under the usual port then fail, but new ones work.
        server = ThreadingHTTPServer((host, 0), Pages)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://{host}:{server.server_port}"
