"""An in-memory loopback server for the Cloud Storage JSON API calls of gcsfs and tensorstore."""

import base64
import contextlib
import hashlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "bucket"
_GENERATIONS = itertools.count(1)
_TIMESTAMP = "2020-01-01T00:00:00.000Z"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _serve(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path_match = re.search(rf"/b/{BUCKET}(/o/?(.*))?$", url.path)
        with self.server.lock:
            status, data, headers = (
                self._handle_request(path_match, body) if path_match else (404, None, {})
            )
        if status >= 400:
            data = {"error": {"code": status, "message": "The request failed"}}
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def _handle_request(self, path_match, body):
        objects, query = self.server.objects, self.query
        if not path_match[1]:
            return 200, {"kind": "storage#bucket", "name": BUCKET}, {}
        name, _, target = map(unquote, path_match[2].partition(f"/rewriteTo/b/{BUCKET}/o/"))
        name = name or query.get("name", "")
        generation = str(objects[name][0]) if name in objects else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, None, {}
        if "uploadType" in query:
            return self._handle_upload(name, body)
        if not name:
            return 200, self._list_objects(query.get("prefix", ""), query.get("delimiter")), {}
        if name not in objects:
            return 404, None, {}
        if self.command == "DELETE":
            del objects[name]
            return 204, b"", {}
        if target:
            return 200, {"done": True, "resource": self._store_object(target, objects[name][1])}, {}
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        if query.get("alt") != "media":
            return 200, self._get_metadata(name), {}
        data, headers = objects[name][1], {"x-goog-generation": generation}
        if not (byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, headers
        start, end = int(byte_range[1]), min(int(byte_range[2] or len(data)) + 1, len(data))
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        return 206 if start < end else 416, data[start:end], headers

    def _handle_upload(self, name, body):
        upload_type, pending = self.query["uploadType"], self.server.pending
        if upload_type == "multipart":
            _, metadata_part, content, _ = body.split(body.partition(b"\n")[0])
            name = json.loads(metadata_part.partition(b"\n\n")[2])["name"]
            body = content.partition(b"\n\n")[2][:-1]
        elif upload_type == "resumable" and "upload_id" not in self.query:
            upload_id = str(next(_GENERATIONS))
            pending[upload_id] = (json.loads(body)["name"], bytearray())
            return (
                200,
                {},
                {"Location": f"http://{self.headers['Host']}{self.path}&upload_id={upload_id}"},
            )
        elif upload_type == "resumable":
            name, received = pending[self.query["upload_id"]]
            received += body
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(received) - 1}"}
            body = bytes(received)
        return 200, self._store_object(name, body), {}

    def _store_object(self, name, data):
        self.server.objects[name] = (next(_GENERATIONS), data)
        return self._get_metadata(name)

    def _get_metadata(self, name):
        generation, data = self.server.objects[name]
        metadata = {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(data)),
        }
        metadata["md5Hash"] = base64.b64encode(hashlib.md5(data).digest()).decode()
        return metadata | {
            "generation": str(generation),
            "updated": _TIMESTAMP,
            "timeCreated": _TIMESTAMP,
        }

    def _list_objects(self, prefix, delimiter):
        names = sorted(name for name in self.server.objects if name.startswith(prefix))
        prefix_ends = {name: name.find("/", len(prefix)) + 1 if delimiter else 0 for name in names}
        return {
            "kind": "storage#objects",
            "items": [self._get_metadata(name) for name in names if not prefix_ends[name]],
            "prefixes": sorted({name[:end] for name, end in prefix_ends.items() if end}),
        }


@contextlib.contextmanager
def serve_bucket():
    """Serve one empty bucket.

    Yields:
        The objects as `{name: (generation, data)}`, and the environment variables that direct
        every client to this server.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.objects, server.pending, server.lock = {}, {}, threading.Lock()
        server.handle_error = lambda *_: None  # Clients disconnect when a read fails.
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        yield (
            server.objects,
            {
                **dict.fromkeys(
                    ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{address}"
                ),
                **dict.fromkeys(
                    ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address
                ),
                "NO_GCE_CHECK": "true",
                "GOOGLE_APPLICATION_CREDENTIALS": "no such file",
                "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
                "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
                "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
                "FSSPEC_GS_TOKEN": "anon",
            },
        )
        server.shutdown()
