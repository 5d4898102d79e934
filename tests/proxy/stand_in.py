"""An upstream that the test drives byte by byte, for faults that no real server makes on cue."""

import contextlib
import http.client
import queue
import socket
import threading

SSE = "Content-Type: text/event-stream"
CHUNKED = "Transfer-Encoding: chunked"


def as_chunk(data):
    data = data.encode() if isinstance(data, str) else data
    return b"%x\r\n%b\r\n" % (len(data), data)


def read_head(connection):
    """The headers of the answer on a client's socket, with the body still to be read."""
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


class Call:
    """One request, of which only the head has been read."""

    def __init__(self, connection):
        connection.settimeout(30)
        self.connection = connection
        self.file = connection.makefile("rb")
        self.line = self.file.readline().decode().strip()
        self.headers = []
        while line := self.file.readline().strip():
            name, _, value = line.decode("latin-1").partition(":")
            self.headers.append((name.lower(), value.strip()))

    def header(self, name):
        return dict(self.headers).get(name)

    def read_chunk(self):
        size = int(self.file.readline(), 16)
        return self.file.read(size + 2)[:-2]

    def read_body(self):
        if self.header("transfer-encoding"):
            return b"".join(iter(self.read_chunk, b""))
        return self.file.read(int(self.header("content-length") or 0))

    def start(self, status, *headers):
        self.send("\r\n".join([f"HTTP/1.1 {status} Status", *headers, "", ""]))

    def send(self, data):
        self.connection.sendall(data.encode("latin-1") if isinstance(data, str) else data)

    def answer(self, status=200, *headers, body=b""):
        self.start(status, f"Content-Length: {len(body)}", *headers)
        self.send(body)
        self.close()

    def hung_up(self):
        """Waits for the proxy to close the connection; true if it sent nothing more first."""
        return self.file.read() == b""

    def close(self):
        self.file.close()
        self.connection.close()


class StandIn:
    """Answers `/health` and `/metrics` by itself. Any other request waits for `take`."""

    def __init__(self):
        self.routes = {"/health": (200, b""), "/metrics": (404, b"")}
        self.polls = 0
        self.waiting = queue.Queue()
        self._calls = []
        # Bound for the whole test, so that nothing else can take the port while we are down.
        self._port_holder = socket.socket()
        self._port_holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._port_holder.bind(("127.0.0.1", 0))
        self.port = self._port_holder.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.come_up()

    def come_up(self):
        self._listener = socket.create_server(
            ("127.0.0.1", self.port), backlog=512, reuse_port=True
        )
        threading.Thread(target=self._accept, args=[self._listener], daemon=True).start()

    def go_down(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def take(self):
        return self.waiting.get(timeout=30)

    def take_whole(self):
        call = self.take()
        call.body = call.read_body()
        return call

    def close(self):
        self.go_down()
        self._port_holder.close()
        for call in self._calls:
            with contextlib.suppress(OSError):
                call.connection.shutdown(socket.SHUT_RDWR)
            call.close()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                connection, _ = listener.accept()
                threading.Thread(target=self._sort, args=[connection], daemon=True).start()

    def _sort(self, connection):
        with contextlib.suppress(OSError, UnicodeDecodeError):
            call = Call(connection)
            if not call.line:
                call.close()
            elif (path := call.line.split()[1]) in self.routes:
                status, body = self.routes[path]
                call.answer(status, "Content-Type: text/plain", body=body)
                self.polls += 1
            else:
                self._calls.append(call)
                self.waiting.put(call)
