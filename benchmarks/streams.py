"""Whether memory stays flat over a long video, and how much of the time the network is running.

python benchmarks/streams.py MODEL [--frames 10000] [--only stream|detect]

MODEL finds squares, discs and wedges, as that of `mrcnn demo` does. The clip has 64 x 64 pixels, and shows new shapes
every ten frames, so that tracks keep starting and ending. The exit status is 1 if the memory grows. It needs Linux.
"""

import argparse
import contextlib
import io
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import mrcnn
from mrcnn.datasets import Shapes
from mrcnn.inference.limit import InstanceLimitWarning
from mrcnn.io.video import video_writer

SIDE, RATE, SCENE_FRAMES, SCENES = 64, 30, 10, 100
# Growth is measured from the end of the first fifth, by when the caches and the allocator have settled.
PARTS, MOST_GROWTH_MB = 5, 5


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def write_scenes(path, frames):
    shapes = Shapes(range(SCENES), SIDE)
    scenes = [shapes.load_image(index) for index in range(SCENES)]
    with video_writer(path, RATE, (SIDE, SIDE)) as append:
        for number in range(frames):
            append(scenes[number // SCENE_FRAMES % SCENES])
    return scenes[0]


def stream(model, clip):
    return max(found.track_ids.max(initial=0) for found in model.stream(clip, track=True))


def detect(model, clip):
    with contextlib.redirect_stderr(io.StringIO()):
        return sum(mrcnn.detect(model, clip, clip.with_name("out"), track=True).tracked.values())


def measure(job, model, clip, frames):
    """Print one line about `job`, and return by how many megabytes the memory grew."""
    run, sizes, calls, in_network = model.engine.run, [], 0, 0.0

    def timed_run(*arguments):
        nonlocal calls, in_network
        started = time.perf_counter()
        predictions = run(*arguments)
        calls, in_network = calls + 1, in_network + time.perf_counter() - started
        if calls % (frames // PARTS) == 0:
            sizes.append(resident_megabytes())
        return predictions

    model.engine.run, started = timed_run, time.perf_counter()
    tracks = job(model, clip)
    model.engine.run, seconds = run, time.perf_counter() - started
    growth = max(sizes) - sizes[0]
    print(
        f"{job.__name__}: {frames} frames, {tracks} tracks, {1000 * seconds / frames:.1f} ms a frame, "
        f"{in_network / seconds:.0%} in the network. MB after each fifth: {', '.join(f'{x:.1f}' for x in sizes)}. "
        f"Growth: {growth:.1f} MB.",
        flush=True,
    )
    return growth


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--frames", type=int, default=10_000)
    parser.add_argument("--only", choices=["stream", "detect"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", InstanceLimitWarning)
    model = mrcnn.load(arguments.model, DETECTION_MIN_CONFIDENCE=0.5)
    with tempfile.TemporaryDirectory() as folder:
        clip = Path(folder, "clip.mp4")
        model(write_scenes(clip, arguments.frames))  # The first call is slow, and is not measured.
        jobs = [job for job in (stream, detect) if arguments.only in (None, job.__name__)]
        return int(max(measure(job, model, clip, arguments.frames) for job in jobs) > MOST_GROWTH_MB)


if __name__ == "__main__":
    sys.exit(main())
