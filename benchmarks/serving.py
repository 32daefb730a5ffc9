"""Whether `mrcnn serve` gives every client the right answer or a clear refusal, at flat memory.

python benchmarks/serving.py ../shared/reference [--set IMAGE_RESIZE_MODE=fit]
"""

import argparse
import contextlib
import functools
import http.client
import importlib
import io
import json
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import tifffile
from PIL import Image
from pycocotools import mask as rle

import mrcnn
from mrcnn.config import Config
from mrcnn.scripting.options import import_user_code
from mrcnn.scripting.settings import add_settings_option, parse_settings

JUNK_SHARE, PERIODS = 0.25, 10
# From the medians of the second period to those of the last.
ALLOWED = {"MiB": 20, "threads": 2, "files": 4}
# The scenes' backbone is a function, and the command can only be given one that is registered.
REGISTRATION = """
import sys
sys.path.append({reference!r})
from mrcnn.model import Backbone, register_backbone
from scenes import small_backbone
register_backbone("scenes", Backbone(small_backbone))
"""


class Case(NamedTuple):
    """An upload, and the status that it should get."""

    file: Path
    status: int = 200
    query: str = ""
    size: int | None = None  # of junk that is made when it is sent


def write_checkpoint(reference: Path, folder: Path) -> Path:
    """The scenes model with its settings and class names, which its own file lacks."""
    (folder / "scenes_backbone.py").write_text(REGISTRATION.format(reference=str(reference.resolve())))
    import_user_code(str(folder / "scenes_backbone.py"))
    from mrcnn.model import MaskRCNN

    scenes = importlib.import_module("scenes")
    config = scenes.configure(scenes.SmallConfig, BACKBONE="scenes", COMPUTE_BACKBONE_SHAPE=None)
    model = MaskRCNN("inference", config, None)
    model.load_weights(reference / "mask_rcnn_scenes.h5", by_name=True)
    model.keras_model.save_weights(folder / "scenes.h5")
    return folder / "scenes.h5"


def write_case(folder: Path, seed: int) -> Case:
    """A scene at a size of its own, in one of four formats. Some are spoilt."""
    rng, file = np.random.default_rng(seed), folder / str(seed)
    shape = rng.integers(96, 160, 2)
    scale = np.exp(rng.uniform(0, np.log(10)))
    scene = Image.fromarray(importlib.import_module("scenes").draw_scene(seed, *shape)[0])
    picture, exif, data = scene.resize((shape[::-1] * scale).astype(int).tolist()), Image.Exif(), io.BytesIO()
    exif[274] = int(rng.choice([1, 1, 6]))
    kind = rng.choice(["JPEG", "JPEG", "PNG", "WEBP", "TIFF"])
    (picture.rotate(90, expand=True) if exif[274] == 6 else picture).save(
        data, kind, exif=exif, **{"PNG": {"compress_level": 1}, "WEBP": {"method": 0}}.get(kind, {})
    )
    file.write_bytes(data.getvalue())
    if rng.random() >= JUNK_SHARE:
        return Case(file)
    fault = rng.choice(["empty", "noise", "path", "cut", "stack", "pixels", "strip", "bytes", "parameter"])
    if fault in ("empty", "noise", "bytes"):
        status, size = {"empty": (400, 0), "noise": (415, rng.integers(1, 10**7)), "bytes": (413, 51 * 10**6)}[fault]
        return Case(file, status, size=int(size))
    if fault == "path":
        file.write_text('{"image": "photo.jpg"}')
    elif fault == "cut":
        file.write_bytes(data.getvalue()[: int(data.tell() * rng.uniform(0.1, 0.9))])
    elif fault == "stack":
        tifffile.imwrite(file, np.zeros((20, *shape), np.uint8))
    elif fault in ("pixels", "strip"):
        file.write_bytes(blank_png((9000, 9000) if fault == "pixels" else (20_000, 2)))
    status = {"path": 415, "pixels": 413, "strip": 413}.get(fault, 422)
    return Case(file, status, "?min_score=high" * (fault == "parameter"))


@functools.cache
def blank_png(size: tuple[int, int]) -> bytes:
    Image.new("1", size).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


@contextlib.contextmanager
def started(flags: list[str], log: Path) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    """The command's process and its port."""
    with open(log, "w") as output:
        server = subprocess.Popen([sys.executable, "-m", "mrcnn", "serve", *flags], stdout=output, stderr=output)
    try:
        while not (address := re.search(r"Serving at http://127.0.0.1:(\d+)", log.read_text())):
            if server.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.1)
        yield server, int(address[1])
    finally:
        server.kill()


def send(port: int, case: Case, number: int) -> tuple[int, dict[str, Any], float]:
    """The status, the answer and the seconds. Requests are raw, chunked and forms in turn."""
    data = case.file.read_bytes() if case.size is None else bytes(case.size)
    head = b'--cut\r\nContent-Disposition: form-data; name="photo"; filename="a"\r\n\r\n'
    body = iter([head, data, b"\r\n--cut--\r\n"]) if number % 3 == 2 else iter([data]) if number % 3 else data
    headers = {"Content-Type": "multipart/form-data; boundary=cut"} if number % 3 == 2 else {}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        start = time.perf_counter()
        connection.request("POST", "/detect" + case.query, body, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read()), time.perf_counter() - start


def is_right(answer: dict[str, Any], found: mrcnn.Detections) -> bool:
    objects, size = answer["objects"], found.image.shape[:2]
    return (
        (answer["height"], answer["width"], answer["capped"]) == (*size, found.capped)
        and [x["class"] for x in objects] == found.names.tolist()
        and [x["box"] for x in objects] == found.boxes[:, [1, 0, 3, 2]].tolist()
        and np.allclose([x["score"] for x in objects], found.scores, rtol=0, atol=1e-5)
        and all(np.array_equal(rle.decode(x["mask"]), mask) for x, mask in zip(objects, found.masks, strict=True))
    )


def count_wrong(cases: list[Case], replies: list[Any], detect: Callable[[Path], mrcnn.Detections]) -> int:
    wrong = 0
    for number, (case, (status, answer, *_)) in enumerate(zip(cases, replies, strict=True)):
        if status != case.status or not (is_right(answer, detect(case.file)) if status == 200 else answer["detail"]):
            wrong += 1
            print(f"request {number}: expected {case.status}, received {status} {str(answer)[:200]}")
    return wrong


def report(replies: list[Any]) -> bool:
    """Print the latencies and the server's use over time, and return whether that is flat."""
    seconds, flat = defaultdict(list), True
    for status, _, taken, _ in replies:
        seconds[status].append(taken)
    for status, values in sorted(seconds.items()):
        median, slow, most = np.percentile(values, [50, 99, 100]) * 1000
        print(f"{status}: {len(values):5} requests, ms: median {median:.0f}, 99% {slow:.0f}, most {most:.0f}")
    for name, allowed in ALLOWED.items():
        used = [reply[3][name] for reply in replies]
        medians = [round(np.median(period)) for period in np.array_split(used, PERIODS)]
        flat &= (within := medians[-1] - medians[1] <= allowed)
        print(f"{name}, median of each tenth: {medians}, most {max(used):.0f}{'' if within else ' GROWS'}")
    return flat


def main(arguments: argparse.Namespace, folder: Path) -> int:
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="pycocotools")
    checkpoint, names = write_checkpoint(arguments.reference, folder), ["square", "disc", "wedge"]
    model = mrcnn.load(checkpoint, class_names=names, **parse_settings(arguments.settings, Config()))
    cases = [write_case(folder, seed) for seed in range(arguments.requests)]
    flags = [str(checkpoint), "--port=0", f"--import={folder}/scenes_backbone.py", f"--class-names={','.join(names)}"]
    with started(flags + [f"--set={text}" for text in arguments.settings], folder / "log") as (server, port):
        process = psutil.Process(server.pid)

        def request(number: int) -> tuple[Any, ...]:
            reply = send(port, cases[number], number)
            used = process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()
            return *reply, dict(zip(ALLOWED, used, strict=True))

        start = time.perf_counter()
        with ThreadPoolExecutor(arguments.clients) as clients:
            replies = list(clients.map(request, range(len(cases))))
        elapsed = time.perf_counter() - start
        server.terminate()
        status = server.wait(60)
    flat, wrong = report(replies), count_wrong(cases, replies, model)
    answers = [answer for code, answer, *_ in replies if code == 200]
    objects = Counter(x["class"] for answer in answers for x in answer["objects"])
    sizes = sorted({(x["width"], x["height"]) for x in answers}, key=np.prod)
    print(f"{len(cases) / elapsed:.0f} requests a second; {len(sizes)} sizes, from {sizes[0]} to {sizes[-1]}")
    print(f"{wrong} wrong; compared {dict(objects)}; exit status after SIGTERM: {status}")
    return int(bool(wrong or status or not flat or not objects))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path, help="the folder with scenes.py and mask_rcnn_scenes.h5")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=8, choices=range(1, 17), metavar="N")
    add_settings_option(parser)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(parser.parse_args(), Path(scratch)))
