"""A mock Hugging Face Hub on loopback, which serves one folder and fails the requests that a test names."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from safetensors.torch import load_file, save_file

from triptych.core.settings import DECODER, ENCODER

MODEL = "owner/tiny"
COMMIT = "c0ffee" + "0" * 34
DROP = "drop"
"""A fault: the connection is closed without an answer."""
CUT = "cut"
"""A fault: the connection is closed halfway through the body."""


def shard_by_stage(folder):
    """Splits a checkpoint into a shard for each stage, and one that has a tensor of both."""
    shards = {"encoder.safetensors": {}, "decoder.safetensors": {}, "both.safetensors": {}}
    for name, tensor in load_file(folder / "model.safetensors").items():
        stage = ENCODER if name.startswith("model.vision_model") else DECODER
        is_shared = name.startswith(("model.connector", "lm_head"))
        shards[f"{'both' if is_shared else stage}.safetensors"][name] = tensor
    for filename, tensors in shards.items():
        save_file(tensors, folder / filename)
    (folder / "model.safetensors").unlink()
    weight_map = {name: filename for filename, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@dataclass
class MockHub:
    """Serves `folder` as `MODEL`. Pass `handler_class()` to `fake_hub`."""

    folder: Path
    faults: dict = field(default_factory=dict)
    """For each kind of request, what its next ones get: `DROP`, `CUT`, or a status and headers."""
    requests: list = field(default_factory=list)
    """The kind and the path of each request so far."""

    def handler_class(self):
        return type("Handler", (_Handler,), {"hub": self})


class _Handler(BaseHTTPRequestHandler):
    hub: MockHub

    def do_GET(self):
        path = self.path.partition("?")[0]
        kind = self._kind(path)
        self.hub.requests.append((kind, path))
        fault = self.hub.faults[kind].pop(0) if self.hub.faults.get(kind) else None
        if fault == DROP:
            return
        if fault and fault != CUT:
            self._send(*fault)
        elif MODEL not in path:
            self._send(404, {"X-Error-Code": "RepoNotFound"})
        elif kind == "lookup":
            self._send(200, {}, json.dumps({"id": MODEL, "sha": COMMIT}).encode())
        elif kind == "tree":
            files = sorted(self.hub.folder.iterdir())
            tree = [
                {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": "0"} for file in files
            ]
            self._send(200, {}, json.dumps(tree).encode())
        else:
            self._send_file(self.hub.folder / Path(path).name, is_cut=fault == CUT)

    def do_HEAD(self):
        self.do_GET()

    def _kind(self, path):
        if path.startswith("/api/models"):
            return "tree" if "/tree/" in path else "lookup"
        if path.startswith("/api/"):
            return "other"
        if not path.endswith(".safetensors"):
            return "config"
        if self.command == "HEAD":
            return "metadata"
        return "header" if re.fullmatch(r"bytes=\d+-\d+", self.headers.get("Range", "")) else "weights"

    def _send_file(self, file, is_cut):
        data = file.read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            self._send(206, headers, data[int(byte_range[1]) : int(byte_range[2] or len(data)) + 1], is_cut)
        else:
            self._send(200, headers, data, is_cut)

    def _send(self, status, headers, body=b"", is_cut=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if is_cut else body)

    def log_message(self, *_):
        pass
