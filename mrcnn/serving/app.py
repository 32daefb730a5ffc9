"""The server's routes, and how it turns errors into refusals."""

import asyncio
import functools
import io
import reprlib
import string
import traceback
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import Annotated

from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.requests import ClientDisconnect

from mrcnn.inference.model import Model
from mrcnn.io.limits import most_pixels
from mrcnn.serving.answers import answer_for, warm_up
from mrcnn.serving.images import FORMATS, check_image, decode
from mrcnn.serving.limits import Limits
from mrcnn.serving.queue import Queue
from mrcnn.serving.schemas import Answer, Health, Refusal
from mrcnn.serving.sites import OwnSiteOnly
from mrcnn.serving.uploads import LingeringClose, client_left, read_upload
from mrcnn.version import __version__

_PARAMETERS = ("min_score", "preview")
_FILE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"image": _FILE}, "additionalProperties": _FILE}
_REQUEST_BODY = {
    "required": True,
    "description": f"One image ({', '.join(FORMATS)}): the body itself, whatever its Content-Type, "
    "or the only field of a form, whatever its name.",
    "content": {
        "application/octet-stream": {"schema": _FILE},
        "multipart/form-data": {"schema": _FORM | {"minProperties": 1, "maxProperties": 1}},
    },
}
_REFUSALS = {
    400: "The upload is empty, or the form is not one file.",
    403: "The Host or the Origin header names another site.",
    408: "The upload took too long.",
    413: "The request or the image is past one of the limits that `GET /health` lists.",
    415: "The upload is in none of the formats.",
    422: "The image is damaged, is a stack or does not suit the model, or a parameter cannot be used.",
    500: "A fault of the server's, which its log describes.",
    503: "The queue is full.",
}
_RETRY_AFTER = {"headers": {"Retry-After": {"description": "Seconds to wait.", "schema": {"type": "integer"}}}}
_PAGE_FILES = ("page.html", "page.css", "overlay.js", "result.js", "upload.js")
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'"
)


def build_app(model: Model, limits: Limits, allowed_hosts: frozenset[str], is_public: bool = False) -> FastAPI:
    """Warm up the model and return its app. `allowed_hosts` and `is_public` are passed to OwnSiteOnly."""
    if limits.max_megapixels * 1e6 > most_pixels():
        raise ValueError(
            f"max_megapixels is {limits.max_megapixels:g}, and at most {most_pixels() // 10**6} are read. "
            "Lower it, or raise PIL.Image.MAX_IMAGE_PIXELS."
        )
    warm_up(model)
    lowest_score = float(model.config.DETECTION_MIN_CONFIDENCE or 0)
    page = _page()
    # FastAPI's documentation pages are turned off, because they load their scripts from a CDN.
    app = FastAPI(title="Mask R-CNN", version=__version__, docs_url=None, redoc_url=None)
    app.add_middleware(OwnSiteOnly, allowed=allowed_hosts, is_public=is_public)
    app.add_middleware(LingeringClose, seconds=limits.transfer_seconds)
    for kind in (AnyHTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    queue = app.state.queue = Queue(limits)
    # Headers are read in a thread of their own, so that a refusal does not wait for the model.
    header_reader = ThreadPoolExecutor(1, "mrcnn-headers")

    @app.post(
        "/detect",
        operation_id="detect",
        response_model=Answer,
        responses={
            status: {"model": Refusal, "description": meaning, **(_RETRY_AFTER if status == 503 else {})}
            for status, meaning in _REFUSALS.items()
        },
        openapi_extra={"requestBody": _REQUEST_BODY},
    )
    async def detect(
        request: Request,
        min_score: Annotated[float, Query(ge=lowest_score, le=1, description="The lowest score kept.")] = lowest_score,
        preview: Annotated[bool, Query(description="Also return a picture, and the scores as text.")] = False,
    ) -> Response:
        """Find the objects in one image."""
        _check_parameter_names(request)
        wanted_score = min_score if min_score > lowest_score else None
        with queue.admission() as reserve, io.BytesIO() as upload:
            await read_upload(request, upload, limits, reserve)
            with queue.place():
                await asyncio.wrap_future(header_reader.submit(check_image, upload, model.config, limits))
                job = functools.partial(_detect, model, upload, limits, wanted_score, preview)
                text = await queue.run(job, client_left(request))
        return Response(text, media_type="application/json")

    @app.get("/health", operation_id="health")
    async def health() -> Health:
        """Report the server's state. This route answers at once, however busy the model is."""
        classes = model.class_names[1:]
        return Health(status="ok", queue=queue.length, classes=classes, min_score=lowest_score, limits=limits)

    @app.get("/", include_in_schema=False)
    async def drop_page() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    return app


def _page() -> str:
    """Return the upload page as one document, with its styles and scripts inside it."""
    folder = resources.files("mrcnn.serving") / "page"
    html, style, *scripts = ((folder / name).read_text("utf-8") for name in _PAGE_FILES)
    return string.Template(html).substitute(style=style, script="\n".join(['"use strict";', *scripts]))


def _check_parameter_names(request: Request) -> None:
    for name in request.query_params:
        if name not in _PARAMETERS:
            raise HTTPException(422, f"{reprlib.repr(name)} is not a parameter. Use {' or '.join(_PARAMETERS)}.")
        if len(request.query_params.getlist(name)) > 1:
            raise HTTPException(422, f"{name} is given several times. Give it once.")


def _detect(model: Model, upload: io.BytesIO, limits: Limits, min_score: float | None, preview: bool) -> str:
    try:
        answer = answer_for(model, decode(upload, limits), min_score, preview)
    except ValueError as error:
        raise HTTPException(422, f"The model cannot take this image. {error}") from None
    except model.engine.memory_errors:
        raise HTTPException(413, "The server has too little memory for this image. Send a smaller one.") from None
    return answer.model_dump_json(by_alias=True, exclude_unset=True)


async def _refuse(request: Request, error: Exception) -> JSONResponse:
    status, headers, detail = 500, None, "The server failed on this request. Its log says why."
    if isinstance(error, AnyHTTPException):
        status, headers, detail = error.status_code, error.headers, error.detail
        if status in (404, 405):
            detail += ". The routes are POST /detect, GET /health, GET /openapi.json and GET /."
    elif isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        status, detail = 422, f"{fault['loc'][-1]} is {reprlib.repr(fault['input'])}. {fault['msg']}."
        if fault["type"] == "greater_than_equal":
            detail += " The model keeps no lower score; the server's --min-score sets that."
    elif isinstance(error, ClientDisconnect):
        status, detail = 400, "The connection was closed before the answer."
    _release_frames(error)
    return JSONResponse({"detail": detail}, status, headers)


def _release_frames(error: BaseException | None) -> None:
    """Clear the error's stack frames. They form a reference cycle, which would keep the image in memory."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
