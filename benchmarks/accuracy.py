"""Mask AP and CPU time of `mrcnn train` on real datasets, beside torchvision from the same backbone and images.

    python benchmarks/accuracy.py ../shared/data --peer PYTHON               # on the parts kept for choosing
    python benchmarks/accuracy.py ../shared/data --name sgd -- --set OPTIMIZER=sgd
    python benchmarks/accuracy.py ../shared/data --name boxes --boxes
    python benchmarks/accuracy.py ../shared/data --peer PYTHON --part report

Finished runs are kept, so it can be stopped and started again. The table has every kept run of that part, size and
length. docs/accuracy.md describes the sets and the method. Linux only.
"""

import argparse
import json
import os
import queue
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import accuracy_scores
import accuracy_sets

from mrcnn.inference.scoring_model import SCORING
from mrcnn.io.files import write_json
from mrcnn.training import recipe

HERE = Path(__file__).resolve().parent
PEER = "torchvision"
COLUMNS = ("AP", "AP50", "boundary AP", "box AP", "TP/(TP+FP+FN)", "small", "medium", "large", "CPU minutes")


@dataclass(frozen=True)
class Job:
    """One training. `data` is a folder from `accuracy_sets.prepare`, and `flags` go to the training command."""

    data: Path
    flags: tuple[str, ...]
    result: Path
    peer_python: str | None = None
    labels: str = "labelled"

    @property
    def scratch(self) -> Path:
        return self.result.with_suffix("")

    def command(self, cores: Sequence[int], *words: object) -> float:
        """Run on `cores` alone, and return the CPU seconds of the process and its children."""
        with open(self.scratch / "log.txt", "a") as log:
            pinned = ["taskset", "--cpu-list", ",".join(map(str, cores)), *map(str, words)]
            process = subprocess.Popen(pinned, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise RuntimeError(f"A run failed with status {process.returncode}. See {log.name}.")
        return usage.ru_utime + usage.ru_stime

    def run(self, cores: Sequence[int]) -> None:
        # A run that was cut off starts again, since the time that it had taken is not known.
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(parents=True)
        labelled, scored, found = self.data / self.labels, self.data / "scored", self.scratch / "detections.json"
        if self.peer_python:
            script = HERE / "accuracy_peer.py"
            self.command(cores, self.peer_python, script, labelled / "train", scored, found, *self.flags)
            seconds = json.loads(found.read_bytes())["info"]["cpu_seconds"]
        else:
            ours = (sys.executable, "-m", "mrcnn")
            seconds = self.command(cores, *ours, "train", labelled, "--out", self.scratch / "run", *self.flags)
            *earlier, last = sorted(self.scratch.glob("run/*/mask_rcnn_*.h5"))
            rules = [word for name, value in SCORING.items() for word in ("--set", f"{name}={value}")]
            self.command(cores, *ours, "detect", last, scored, "--out", self.scratch, "--no-pictures", *rules)
            for checkpoint in earlier:
                checkpoint.unlink()
        scores = accuracy_scores.score(scored / "annotations.json", found) | {"CPU minutes": seconds / 60}
        write_json(self.result, {"flags": self.flags, "scores": scores})
        print(f"{self.result}: mask AP {scores['AP']:.3f} in {seconds / 60:.1f} CPU minutes", flush=True)


def run_unfinished(jobs: Sequence[Job], at_once: int) -> None:
    for job in jobs:
        if job.result.exists() and (kept := tuple(json.loads(job.result.read_bytes())["flags"])) != job.flags:
            sys.exit(f"{job.result} was run with {' '.join(kept)}. Give these flags another --name.")
    free, cores = queue.SimpleQueue(), sorted(os.sched_getaffinity(0))
    for index in range(at_once := min(at_once, len(cores))):
        free.put(cores[index::at_once])

    def run(job: Job) -> None:
        own = free.get()
        try:
            job.run(own)
        finally:
            free.put(own)

    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(run, [job for job in jobs if not job.result.exists()]))


def cell(values: Sequence[float | None], digits: int) -> str:
    """The mean over seeds, and half of their range."""
    if None in values:
        return ""
    spread = f" ± {(max(values) - min(values)) / 2:.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{spread}"


def print_tables(folder: Path) -> None:
    runs = defaultdict(list)
    for file in sorted(folder.glob("*/*/seed*.json")):
        runs[file.parts[-3:-1]].append(json.loads(file.read_bytes())["scores"])
    print(f"\n| Set | Who | Seeds | {' | '.join(COLUMNS)} |\n{'|---' * (3 + len(COLUMNS))}|")
    for (name, who), seeds in runs.items():
        cells = (cell([each.get(key) for each in seeds], 1 if "CPU" in key else 3) for key in COLUMNS)
        print(f"| {name} | {who} | {len(seeds)} | {' | '.join(cells)} |")
    means = {key: statistics.mean(each["AP"] for each in seeds) for key, seeds in runs.items()}
    leads = defaultdict(dict)
    for (name, who), mean in means.items():
        if who != PEER and (name, PEER) in means:
            leads[who][name] = mean - means[name, PEER]
    for who, lead in leads.items():
        each = ", ".join(f"{name} {value:+.3f}" for name, value in lead.items())
        print(f"\n{who}'s mask AP over {PEER}'s: {statistics.mean(lead.values()):+.3f} ({each})")


def code_version() -> str:
    """The last commit that changed the package, so that runs of other code are never taken for this code's."""

    def git(*words: str) -> str:
        return subprocess.run(["git", *words, "mrcnn"], cwd=HERE.parent, capture_output=True, text=True).stdout.strip()

    if git("status", "--porcelain") or not (commit := git("log", "-1", "--format=%h")):
        sys.exit("The package differs from every commit. Commit it, or give this code a --name.")
    return commit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="holds balloon/ and nucleus/; the other sets are downloaded")
    parser.add_argument("--part", choices=accuracy_sets.PARTS, default="choose", help="(default: choose)")
    parser.add_argument("--sets", nargs="*", choices=accuracy_sets.SETS, default=list(accuracy_sets.SETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--size", type=int, default=384, help="0 leaves it to `mrcnn train` (default: 384)")
    parser.add_argument("--epochs", type=int, default=8, help="0 leaves it to `mrcnn train` (default: 8)")
    parser.add_argument("--name", help="of our runs in the table (default: the package's last commit)")
    parser.add_argument("--boxes", action="store_true", help="train on the boxes alone, and score the masks")
    parser.add_argument("--validation", type=int, default=1, help="photos that a run validates on (default: 1)")
    parser.add_argument("--peer", metavar="PYTHON", help="with the [torch] extra; train the peer too")
    parser.add_argument("--peer-only", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, each on its own cores (default: 1)")
    parser.add_argument("--folder", type=Path, default=Path("runs/accuracy"), help="(default: runs/accuracy)")
    words = [*sys.argv[1:], "--"]
    arguments, own_flags = parser.parse_args(words[: words.index("--")]), words[words.index("--") + 1 : -1]
    if (arguments.peer or arguments.peer_only) and not (arguments.peer and arguments.size and arguments.epochs):
        parser.error("the peer needs --peer, a --size and --epochs")
    if (own_flags or arguments.boxes or arguments.validation != 1) and not arguments.name:
        parser.error("give a run with --boxes, --validation or flags after -- a --name")
    if arguments.boxes and arguments.peer:
        parser.error("the peer cannot learn masks from --boxes")

    length = [f"--{name}={value}" for name in ("size", "epochs") if (value := getattr(arguments, name))]
    results = arguments.folder.resolve() / f"{arguments.part}-size{arguments.size}-epochs{arguments.epochs}"
    contenders = {} if arguments.peer_only else {arguments.name or code_version(): (own_flags, None)}
    if arguments.peer:
        contenders[PEER] = ([f"--backbone={recipe.WEIGHTS.removeprefix('timm/')}"], arguments.peer)
    sets = arguments.folder.resolve() / "sets"
    data = {
        name: accuracy_sets.prepare(name, arguments.part, arguments.data, sets, arguments.validation)
        for name in arguments.sets
    }
    labels = "boxes" if arguments.boxes else "labelled"
    jobs = [
        Job(folder, (*length, f"--seed={seed}", *flags), results / name / who / f"seed{seed}.json", python, labels)
        for seed in arguments.seeds
        for name, folder in data.items()
        for who, (flags, python) in contenders.items()
    ]
    run_unfinished(jobs, arguments.jobs)
    print_tables(results)


if __name__ == "__main__":
    main()
