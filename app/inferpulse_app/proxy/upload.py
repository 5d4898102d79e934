"""Sends the client's request to the upstream, and then waits for the client to leave."""

from collections.abc import Callable

from starlette.types import Message, Receive, Scope

from inferpulse_app.proxy.headers import Headers
from inferpulse_app.proxy.upstream import Connection

# A larger body passes unedited. It is twice what vLLM's Rust front end takes by default.
MAX_EDITED_BYTES = 64 * 1024 * 1024

Edit = Callable[[bytes], bytes]


async def upload(
    connection: Connection, scope: Scope, headers: Headers, receive: Receive, edit: Edit | None
) -> None:
    """Returns once the client has left. `edit` is given the whole body."""
    message = await receive()
    if message["type"] != "http.request":
        return
    length = dict(headers).get(b"content-length", b"")
    if not message.get("more_body"):
        body = message.get("body", b"")
        body = edit(body) if edit else body
        length = b"%d" % len(body) if body or length or scope["method"] == "POST" else b""
        connection.write(_head(scope, headers, length and b"content-length: " + length) + body)
        del body
    else:
        is_chunked = edit is not None or not length
        framing = b"transfer-encoding: chunked" if is_chunked else b"content-length: %b" % length
        # The head goes first even where the body is held, so that a bad API key ends the upload.
        connection.write(_head(scope, headers, framing))
        if edit is not None:
            message = await _read_and_edit(message, receive, edit)
        while message["type"] == "http.request":
            if part := message.get("body"):
                connection.write(b"%x\r\n%b\r\n" % (len(part), part) if is_chunked else part)
            del part
            if not message.get("more_body"):
                connection.write(b"0\r\n\r\n" if is_chunked else b"")
                break
            # A part ahead, so that a client's leaving is seen while the upstream does not read.
            if (message := await receive())["type"] == "http.request":
                await connection.wait_until_writable()
        else:
            return
    connection.is_sent = True
    del message  # or the prompt would stay in memory for as long as the answer runs
    await receive()


def _head(scope: Scope, headers: Headers, framing: bytes) -> bytes:
    query = scope["query_string"]
    target = scope["raw_path"] + b"?" + query if query else scope["raw_path"]
    lines = [b"%b %b HTTP/1.1" % (scope["method"].encode(), target)]
    lines += [b"%b: %b" % header for header in headers if header[0] != b"content-length"]
    return b"\r\n".join([*lines, framing, b"\r\n"] if framing else [*lines, b"\r\n"])


async def _read_and_edit(message: Message, receive: Receive, edit: Edit) -> Message:
    """Joins the body's parts into one message."""
    body = bytearray()
    while message["type"] == "http.request":
        body += message.get("body", b"")
        if not message.get("more_body"):
            return {**message, "body": edit(bytes(body))}
        if len(body) > MAX_EDITED_BYTES:
            return {**message, "body": body}
        message = await receive()
    return message
