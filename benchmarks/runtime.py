"""The installation without TensorFlow: its size, and how soon `mrcnn detect` has an export's first result.

This installs locks/runtime.txt and the package in a new environment, and times the export there. The checkpoint is
timed with this Python, which needs TensorFlow, and with the source in --release. Not for Windows.
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Without cached bytecode, every run would compile its imports again.
VARIABLES = {name: x for name, x in os.environ.items() if name not in ("PYTHONDONTWRITEBYTECODE", "PYTHONPATH")}


def install(scratch: Path) -> Path:
    """Return a new environment, made by the documented commands. pip gets a copy, since it builds in the source."""
    environment, source = scratch / "environment", scratch / "source"
    shutil.copytree(ROOT / "mrcnn", source / "mrcnn", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "venv", environment], env=VARIABLES, check=True)
    for words in (["--requirement", ROOT / "locks/runtime.txt"], ["--no-deps", source]):
        subprocess.run([environment / "bin/pip", "install", "--quiet", *words], env=VARIABLES, check=True)
    return environment


def print_size(environment: Path) -> None:
    entries = [path.lstat() for path in environment.rglob("*")]
    on_disk, in_files = sum(x.st_blocks * 512 for x in entries) / 2**20, sum(x.st_size for x in entries) / 1e6
    print(f"Installed, with pip and bytecode: {on_disk:.0f} MB by `du -m`, and {in_files:.0f} million bytes in files")


def seconds_for(command: list[str | Path], variables: dict[str, str]) -> tuple[float, float]:
    """Return the wall and the CPU seconds of a command, which runs in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=VARIABLES | variables, capture_output=True, text=True)
        wall, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(done.stderr)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("export", "checkpoint", "photo"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--release", type=Path, default=ROOT, help="the checkpoint's source tree (default: this one)")
    parser.add_argument("--runs", type=int, default=7, help="of each command, after one to warm the caches")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print_size(environment := install(Path(scratch)))
        export = [environment / "bin/mrcnn", "detect", arguments.export, arguments.photo]
        checkpoint = [sys.executable, "-m", "mrcnn", "detect", arguments.checkpoint, arguments.photo]
        release = {"PYTHONPATH": str(arguments.release.absolute())}
        # The commands take turns, so that a change in the machine's load reaches both.
        runs = [(seconds_for(export, {}), seconds_for(checkpoint, release)) for _ in range(arguments.runs + 1)][1:]
    for index, clock in enumerate(("Wall", "CPU")):
        ours, theirs = (statistics.median(run[side][index] for run in runs) for side in (0, 1))
        print(f"{clock} time, median: export {ours:.2f} s, checkpoint {theirs:.2f} s, ratio {ours / theirs:.3f}")


if __name__ == "__main__":
    main()
