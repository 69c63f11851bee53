"""Calls that are serialized beforehand, so that sending one costs the client nothing, and that can hang up.

`run` blocks until the server has answered. It returns None for success, and otherwise the server's refusal.
"""

import contextlib
import http.client
import json
import socket
import threading

import grpc
from websockets.frames import Frame, Opcode

_READ_BYTES = 1 << 20
_LAST_EVENT_TYPE = "end.of.the.input"
_WEBSOCKET_HANDSHAKE = (
    b"GET /v1/realtime HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


class _SocketCall:
    def __init__(self):
        self._socket = socket.socket()

    def hang_up(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send(self, pieces):
        # A server that refuses may close the connection before all is sent.
        with contextlib.suppress(OSError):
            for piece in pieces:
                self._socket.sendall(piece)


class HttpCall(_SocketCall):
    """An HTTP request whose body is a list of bytes. `endpoint` is a method and a path."""

    def __init__(self, endpoint, pieces=(), content_type="application/json", *, is_chunked=False):
        super().__init__()
        length = "Transfer-Encoding: chunked" if is_chunked else f"Content-Length: {sum(map(len, pieces))}"
        head = f"{endpoint} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {content_type}\r\n{length}\r\n\r\n"
        self._pieces = [head.encode(), *pieces]

    def run(self, server):
        with self._socket:
            self._socket.connect(("127.0.0.1", server.port))
            self._send(self._pieces)
            with contextlib.closing(http.client.HTTPResponse(self._socket)) as response:
                response.begin()
                if response.status != 200:
                    return f"{response.status} {response.read().decode()}"
                while response.read(_READ_BYTES):
                    pass
        return None


class WebSocketCall(_SocketCall):
    """A session of /v1/realtime that sends frames without waiting for their answers."""

    def __init__(self, frames):
        super().__init__()
        # The error for this unknown event shows that the server has handled all before it.
        self._frames = [*frames, event_frame(_LAST_EVENT_TYPE)]

    def run(self, server):
        with self._socket:
            self._socket.connect(("127.0.0.1", server.port))
            self._socket.sendall(_WEBSOCKET_HANDSHAKE)
            received = self._socket.recv(_READ_BYTES)
            sender = threading.Thread(target=self._send, args=[self._frames])
            sender.start()
            try:
                return self._first_error(bytearray(received))
            finally:
                self.hang_up()
                sender.join()

    def _first_error(self, received):
        # A server's frames are not masked, so their text can be searched as it is.
        while _LAST_EVENT_TYPE.encode() not in received[-1000:]:
            try:
                data = self._socket.recv(_READ_BYTES)
            except ConnectionResetError:
                data = b""
            if not data:
                return "the connection was closed"
            received += data
        marker = b'"type":"error"'
        if received.count(marker) == 1:
            return None
        start = received.index(marker)
        return received[start : start + 400].decode(errors="replace")


def frame(data, opcode=Opcode.TEXT, fin=True):
    """Returns the bytes of a client's WebSocket frame."""
    return Frame(opcode, data, fin).serialize(mask=True)


def event_frame(event_type, **fields):
    return frame(json.dumps({"type": event_type} | fields, ensure_ascii=False).encode())


class GrpcCall:
    """A gRPC call to the model of this index. Each message is a protobuf message or its bytes."""

    def __init__(self, method, messages, model_index=0):
        self._method = method
        self._messages = [data if isinstance(data, bytes) else data.SerializeToString() for data in messages]
        self._model_index = model_index
        self._call = None

    def run(self, server):
        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(server.grpc_address(self._model_index), options) as channel:
            self._call = channel.stream_stream(f"/{self._method}")(iter(self._messages))
            try:
                for _ in self._call:
                    pass
            except grpc.RpcError as error:
                return f"{error.code().name} {error.details()}"
        return None

    def hang_up(self):
        if self._call:
            self._call.cancel()
