"""Which public entry points of Liger, FlagGems and torchao are native through `tff.launcher`."""

import argparse
import collections
import contextlib
import faulthandler
import importlib.metadata
import importlib.util
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import torch

import torch_triton_ffi as tff

from library_cases import Library, flaggems, liger, torchao
from library_trial import DEVICE, Row, Verdict, device_is_usable, shorten_tuning, try_case

LIBRARIES = {module.LIBRARY.name: module.LIBRARY for module in (liger, flaggems, torchao)}
SECONDS_FOR_A_ROW = 180
NOTE_LENGTH, LOGGED_NOTE_LENGTH = 140, 500
LAUNCHER_STARTS = "the launcher starts"


class Task(NamedTuple):
    library: str
    case: int
    with_gradients: bool = False


def serve(parent: Connection, scratch: str, seconds_for_a_row: float) -> None:
    """Answers each task with its row, and with whether this process can take another."""
    # FlagGems keeps its tuning on disk, where ours would race, and mislead its later users.
    os.environ["FLAGGEMS_CACHE_DIR"] = tempfile.mkdtemp(dir=scratch)
    torch.set_num_threads(1)
    shorten_tuning()
    faulthandler.enable()
    # The first call may build native code, which should not count as a row's time.
    tff.launcher(lambda x: x + x)(torch.ones(2, device=DEVICE))
    while task := parent.recv():
        library = LIBRARIES[task.library]
        faulthandler.dump_traceback_later(seconds_for_a_row, exit=True)
        row = try_case(
            library,
            library.cases[task.case],
            task.with_gradients,
            on_launcher=lambda: parent.send(LAUNCHER_STARTS),
        )
        parent.send((row, device_is_usable()))
        faulthandler.cancel_dump_traceback_later()


class Worker:
    """A process, and the task that it is busy with."""

    def __init__(self, task: Task, scratch: str, seconds_for_a_row: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        arguments = theirs, scratch, seconds_for_a_row
        self.process = context.Process(target=serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()  # so that the worker's death ends a wait for it
        self.give(task)

    def give(self, task: Task) -> None:
        self.task, self.has_reached_launcher = task, False
        # If the process has died, the next read says so.
        with contextlib.suppress(OSError):
            self.connection.send(task)

    def row_of_crash(self) -> Row:
        self.process.join()
        library, case, with_gradients = self.task
        verdict = Verdict.WRONG if self.has_reached_launcher else Verdict.DOES_NOT_RUN
        note = f"its process crashed or ran out of time, with status {self.process.exitcode}"
        return Row(library, LIBRARIES[library].cases[case].name, with_gradients, verdict, note)

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.send(None)


def survey(tasks: list[Task], jobs: int, scratch: str, seconds_for_a_row: float) -> Iterator[Row]:
    """The rows, as they end. A worker keeps to one library while it can, as imports are slow."""
    waiting, workers = list(tasks), {}

    def take(library: str | None = None) -> Task:
        counts = collections.Counter(task.library for task in waiting)
        if library not in counts:
            busy = collections.Counter(worker.task.library for worker in workers.values())
            library = max(counts, key=lambda name: counts[name] / (busy[name] + 1))
        task = next(task for task in waiting if task.library == library)
        waiting.remove(task)
        return task

    while waiting or workers:
        while waiting and len(workers) < jobs:
            worker = Worker(take(), scratch, seconds_for_a_row)
            workers[worker.connection] = worker
        for connection in wait(list(workers)):
            worker = workers[connection]
            try:
                message = worker.connection.recv()
            except (EOFError, OSError):
                message = worker.row_of_crash(), False
            if message == LAUNCHER_STARTS:
                worker.has_reached_launcher = True
                continue
            row, can_go_on = message
            if row:
                yield row
            if not worker.task.with_gradients:
                # It comes next, to reuse the kernels that this worker has just compiled.
                waiting.insert(0, worker.task._replace(with_gradients=True))
            if can_go_on and waiting:
                worker.give(take(worker.task.library))
            else:
                workers.pop(connection).stop()


def cells(row: Row, note_length: int) -> list[str]:
    times = [f"{value:.0f}" for value in row.microseconds] if row.microseconds else ["", ""]
    note = " ".join(row.note.replace("|", "/").split())
    if len(note) > note_length:
        note = f"{note[: note_length - 1]}…"
    gradients = "with" if row.with_gradients else "without"
    return [row.library, f"`{row.name}`", gradients, row.verdict.value, *times, note]


def print_table(titles: list[str], lines: list[list[str]]) -> None:
    print()
    for line in (titles, ["---"] * len(titles), *lines):
        print("|", " | ".join(line), "|")


def totals(rows: list[Row]) -> list[str]:
    def native_share(among: list[Row]) -> str:
        excluded = Verdict.READS_DATA, Verdict.DOES_NOT_RUN
        eligible = sum(row.verdict not in excluded for row in among)
        native = sum(row.verdict is Verdict.NATIVE for row in among)
        return f"{native} / {eligible} ({native / eligible:.0%})" if eligible else "0 / 0"

    by_mode = ([row for row in rows if row.with_gradients is mode] for mode in (False, True))
    counts = collections.Counter(row.verdict for row in rows)
    others = Verdict.READS_DATA, Verdict.DOES_NOT_RUN, Verdict.WRONG
    return [*map(native_share, [*by_mode, rows]), *(str(counts[verdict]) for verdict in others)]


def print_report(rows: list[Row]) -> None:
    groups = {name: [row for row in rows if row.library == name] for name in LIBRARIES}
    ordered = [row for group in groups.values() for row in sorted(group, key=lambda r: r[:3])]
    times = ["Undecorated (µs)", "Launcher (µs)"]
    print_table(
        ["Library", "Entry point", "Gradients", "Runs as", *times, "Why"],
        [cells(row, NOTE_LENGTH) for row in ordered],
    )
    shares = ["Native without gradients", "Native with gradients", "Native in all"]
    print_table(
        ["Library", *shares, "Read data", "Do not run", "Wrong"],
        [[name, *totals(group)] for name, group in (groups | {"All": rows}).items() if group],
    )


def why_skipped(library: Library) -> str | None:
    if importlib.util.find_spec(library.package) is None:
        return f"it is not installed. Run `pip install {library.requirement}`"
    return None if DEVICE == "cuda" or library.runs_on_cpu else "it needs a CUDA device"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="matches 'library name'")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="the worker processes")
    parser.add_argument(
        "--timeout", type=float, default=SECONDS_FOR_A_ROW, metavar="SECONDS", help="for one row"
    )
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    tasks, packages = [], ["torch", "triton"]
    for library in LIBRARIES.values():
        chosen = [
            Task(library.name, index)
            for index, case in enumerate(library.cases)
            if re.search(options.only, f"{library.name} {case.name}")
        ]
        if chosen and (reason := why_skipped(library)):
            print(f"{library.name} is skipped, because {reason}.")
        elif chosen:
            tasks += chosen
            packages.append(library.requirement)
    setting = []
    for name in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            setting.append(f"{name} {importlib.metadata.version(name)}")
    print(*setting, torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", sep=", ")

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for row in survey(tasks, options.jobs, scratch, options.timeout):
            print(*filter(None, cells(row, LOGGED_NOTE_LENGTH)), sep="  ", flush=True)
            rows.append(row)
    print_report(rows)
    sys.exit(int(any(row.verdict is Verdict.WRONG for row in rows)))


if __name__ == "__main__":
    main()
