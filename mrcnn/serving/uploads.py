"""From a request to the bytes of one file, within the limits of size and time. Nothing is written to disk."""

import asyncio
import contextlib
import io
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

from fastapi import HTTPException, Request
from starlette.datastructures import Headers, MutableHeaders
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mrcnn.serving.images import SIGNATURE_BYTES, format_of
from mrcnn.serving.limits import Limits

_CHUNK_BYTES = 2**16
_ONE_FILE = "Send one image as the form's only field, as in curl -F image=@photo.jpg, and options in the URL."


async def read_upload(request: Request, file: io.BytesIO, limits: Limits, reserve: Callable[[int], None]) -> None:
    """Fill `file` with the body or, if that is a form, with its one file. `reserve` is told each chunk's size."""
    try:
        await asyncio.wait_for(_read_body(request, file, limits, reserve), limits.transfer_seconds)
    except asyncio.TimeoutError:
        limit = f"{limits.transfer_seconds:g} s (--transfer-seconds)"
        raise HTTPException(408, f"Only {file.tell():,} bytes arrived within the limit of {limit}.") from None
    file.seek(0)
    says_form = request.headers.get("content-type", "").lower().startswith("multipart/form-data")
    if says_form and not format_of(file.read(SIGNATURE_BYTES)):
        await _unwrap_form(request.headers, file)
    if not file.seek(0, io.SEEK_END):
        raise HTTPException(400, "The upload is empty. Send an image, as in curl --data-binary @photo.jpg.")


async def _read_body(request: Request, file: io.BytesIO, limits: Limits, reserve: Callable[[int], None]) -> None:
    def check(size: int) -> None:
        if size > limits.max_megabytes * 1e6:
            limit = f"{limits.max_megabytes:g} MB (--max-megabytes)"
            raise HTTPException(413, f"The request is larger than the limit of {limit}. Send a smaller file.")

    check(int(request.headers.get("content-length", 0)))
    async for chunk in request.stream():
        check(file.tell() + len(chunk))
        reserve(len(chunk))
        file.write(chunk)


async def _unwrap_form(headers: Headers, file: io.BytesIO) -> None:
    async def chunks() -> AsyncGenerator[bytes, None]:
        file.seek(0)
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
            await asyncio.sleep(0)  # This lets other requests go on meanwhile.

    parser = MultiPartParser(headers, chunks(), max_files=1, max_fields=0)
    parser.spool_max_size = 0  # With 0, the file is never moved to disk.
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        cause = error.message if isinstance(error, MultiPartException) else "It is malformed."
        raise HTTPException(400, f"Cannot use the form. {cause} {_ONE_FILE}") from None
    try:
        upload = next(iter(form.values()), "")
        if isinstance(upload, str):
            raise HTTPException(400, f"The form has no file, or is cut off. {_ONE_FILE}")
        file.seek(0)
        file.truncate()
        upload.file.seek(0)
        file.write(upload.file.read())
    finally:
        await form.close()


async def client_left(request: Request) -> None:
    """Return when the client has closed the connection. Call it after the body has been read."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


def has_body(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    return "transfer-encoding" in headers or headers.get("content-length", "0") != "0"


@dataclass
class LingeringClose:
    """Middleware for an answer that comes before the body's end. It discards the rest for a while, then closes.

    Most clients read only when they have sent everything, and closing at once would show them a broken pipe.
    """

    app: ASGIApp
    seconds: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        is_sending, deadline = has_body(scope), time.monotonic() + self.seconds

        async def watched_receive() -> Message:
            nonlocal is_sending
            message = await receive()
            is_sending = message.get("more_body", False)
            return message

        async def discard_body() -> None:
            while is_sending:
                await watched_receive()

        async def lingering_send(message: Message) -> None:
            if is_sending and message["type"] == "http.response.start":
                MutableHeaders(scope=message)["connection"] = "close"
            elif is_sending and not message.get("more_body"):
                await send({**message, "more_body": True})
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(discard_body(), deadline - time.monotonic())
                message = {"type": "http.response.body"}
            await send(message)

        await self.app(scope, watched_receive, lingering_send)
