"""A loopback HTTP server for a directory, with selectable faults."""

import base64
import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PASSWORD, TOKEN = "hunter2", "s3cr3t%2Fsig"


class Handler(SimpleHTTPRequestHandler):
    """Serves ranges, unless `server.modes` has any of these.

    no_ranges: ignore the Range header.
    truncate: close the connection at a line boundary near the middle of the body.
    no_length: omit Content-Length in response to GET. no_size: and to HEAD.
    stall: send the headers, and then nothing.
    private: require `PASSWORD` and `TOKEN`.
    """

    def do_HEAD(self):
        self.send_file_headers()

    def do_GET(self):
        body = self.send_file_headers()
        if body is None:
            return
        self.server.downloads.append(self.path)
        if "stall" in self.server.modes:
            self.server.is_stopping.wait()
        if "truncate" in self.server.modes:
            body = body[: body.rfind(b"\n", 0, len(body) // 2) + 1 or len(body) // 2]
        self.wfile.write(body)

    def send_file_headers(self):
        modes, path = self.server.modes, Path(self.translate_path(self.path))
        authorization = "Basic " + base64.b64encode(f"alice:{PASSWORD}".encode()).decode()
        is_authorized = self.headers["Authorization"] == authorization and TOKEN in self.path
        if "private" in modes and not is_authorized:
            return self.send_error(403)
        if path.name == "forbidden":
            return self.send_error(403)
        if not path.exists():
            return self.send_error(404)
        if path.is_dir():
            return self.list_directory(path).read()
        body = path.read_bytes()
        requested = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if requested and "no_ranges" not in modes:
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {requested[1]}-{requested[2]}/{len(body)}")
            body = body[int(requested[1]) : int(requested[2]) + 1]
        else:
            self.send_response(200)
        self.send_header("Accept-Ranges", "none" if "no_ranges" in modes else "bytes")
        if "no_size" not in modes and ("no_length" not in modes or self.command == "HEAD"):
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), partial(Handler, directory=directory))
        self.modes, self.downloads, self.is_stopping = set(), [], threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def get_private_url(self, name):
        return f"http://alice:{PASSWORD}@127.0.0.1:{self.server_port}/{name}?token={TOKEN}"

    def handle_error(self, *_):
        pass  # a client may disconnect early


@contextmanager
def serve_directory(directory):
    with Server(directory) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.is_stopping.set()
            server.shutdown()
