"""Runs a range of seeds: `PYTHONPATH=tests python -m hunt 0 10000 --on cpu gpu`.

The log has a line for each seed and back end, with the compiler's paths that it took.
A run with the same log skips what has passed.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import jointmatrix as jm
from hunt.generator import LARGE, Kernel
from hunt.ops import Conv2d, Matmul, Search
from hunt.trial import Trial
from hunt.work_group_trial import WorkGroupTrial
from hunt.work_groups import WorkGroupKernel

SUBJECTS = {
    "kernels": Trial,
    "work_groups": WorkGroupTrial,
    "matmul": Matmul,
    "conv2d": Conv2d,
    "search": Search,
}
PATIENCE_S = 300


def record(log, seed, backend, verdict, paths=()):
    with log.open("a") as file:
        file.write(" ".join([str(seed), backend, verdict, *paths]) + "\n")


def verdicts(log):
    rows = map(str.split, log.read_text().splitlines())
    return {(int(seed), backend): verdict for seed, backend, *verdict in rows}


def work(subject, tasks, taken, current, log, deadline):
    trial = None
    while time.time() < deadline:
        with taken.get_lock():
            current.value, taken.value = taken.value, taken.value + 1
        if current.value >= len(tasks):
            return
        (seed, backend), verdict, spoiled = tasks[current.value], "passed", False
        signal.alarm(PATIENCE_S)  # ends the process, even inside compiled code
        try:
            trial = trial if trial and trial.seed == seed else subject(seed)
            trial.check(backend)
        except Exception as error:
            verdict = "failed" if trial and trial.seed == seed else "unread"
            spoiled = isinstance(error, jm.DeviceError)  # a fault on a GPU lasts as long as the process
            print(f"seed {seed} on {backend}:", *traceback.format_exception(error, limit=-1), flush=True)
        paths = getattr(trial, "paths", ()) if verdict == "passed" else ()
        record(log, seed, backend, verdict if verdict != "passed" or trial.exact else "matched", paths)
        if spoiled:
            return


def main():
    parser = argparse.ArgumentParser("hunt", description=__doc__)
    parser.add_argument("start", type=int)
    parser.add_argument(
        "stop", type=int, nargs="?", help="without it, one seed is run, and its kernel printed"
    )
    parser.add_argument(
        "--on",
        nargs="+",
        default=["cpu"],
        help="cpu, gpu, an AMD target, or check:, emulate: or ptxas: and a target",
    )
    parser.add_argument("--of", choices=SUBJECTS, default="kernels")
    parser.add_argument("--large", action="store_true", help=f"only the large kernels: one seed in {LARGE}")
    parser.add_argument("--log", type=Path, help="by default, hunt-SUBJECT.log")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no kernel after this")
    options = parser.parse_args()
    subject, log = SUBJECTS[options.of], options.log or Path(f"hunt-{options.of}.log")
    if options.stop is None:
        if subject is Trial:
            x = Kernel(options.start)
            print(x.source, x.arguments, f"grid {x.grid}, {x.subgroups} sub-groups", sep="\n")
        if subject is WorkGroupTrial:
            x = WorkGroupKernel(options.start)
            print(x.source, x.arguments, f"grid {x.grid or jm.persistent}, stages {x.stages}", sep="\n")
        for backend in options.on:
            subject(options.start).check(backend)
        return 0

    deadline, context = time.time() + options.seconds, multiprocessing.get_context("fork")
    log.touch()
    seeds = [seed for seed in range(options.start, options.stop) if not (options.large and seed % LARGE)]
    wanted = [(seed, backend) for seed in seeds for backend in options.on]
    good = {task for task, (verdict, *_) in verdicts(log).items() if verdict in ("passed", "matched")}
    tasks, taken, workers = [task for task in wanted if task not in good], context.Value("q"), {}
    while workers or (taken.value < len(tasks) and time.time() < deadline):
        while len(workers) < options.jobs and taken.value < len(tasks) and time.time() < deadline:
            current = context.Value("q", len(tasks))
            worker = context.Process(target=work, args=(subject, tasks, taken, current, log, deadline))
            worker.start()
            workers[worker.sentinel] = worker, current
        for worker, current in map(workers.pop, wait([*workers]) if workers else []):
            worker.join()
            if worker.exitcode and current.value < len(tasks):
                print(
                    "seed {} on {}: aborted with".format(*tasks[current.value]), worker.exitcode, flush=True
                )
                record(log, *tasks[current.value], "aborted")

    found = verdicts(log)
    counts = Counter((task[1], found[task][0]) for task in wanted if task in found)
    for (backend, verdict), count in sorted(counts.items()):
        print(f"{backend}: {count} {verdict}")
    for backend in options.on:
        taken = [found[task][1:] for task in wanted if task in found and task[1] == backend]
        if paths := Counter(path for paths in taken for path in paths):
            print(f"{backend}:", ", ".join(f"{n / len(taken):.0%} {path}" for path, n in paths.most_common()))
    return any(verdict not in ("passed", "matched") for _, verdict in counts)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    with tempfile.TemporaryDirectory(prefix="jointmatrix-hunt-") as os.environ["JOINTMATRIX_CACHE"]:
        try:
            sys.exit(main())
        finally:
            for child in multiprocessing.active_children():
                child.kill()
                child.join()
