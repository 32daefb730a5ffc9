"""Serving a model over HTTP. The `serve` extra's FastAPI and uvicorn are imported by the first call."""

from mrcnn.serving.launch import create_app, serve
from mrcnn.serving.limits import Limits

__all__ = ["Limits", "create_app", "serve"]
