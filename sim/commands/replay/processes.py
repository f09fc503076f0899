"""A process for each rank, as a job has. In one, Python's lock would hold the ranks back."""

import os
import resource
import subprocess
import sys
import threading
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from sim.commands.replay.player import RankPlan, Report, play, rehearse
from sim.layout.parts import TraceParts
from sim.support.files import remove_leftovers, removed_if_killed
from sim.support.progress import Progress, silent
from sim.traces.saved import open_prepared, save_prepared
from ssdcache.errors import Error, InputError


def play_together(
    parts: TraceParts, plans: Sequence[RankPlan], progress: Progress
) -> Generator[list[Report], None, None]:
    """The reports of all ranks, none of which goes on until all have made theirs."""
    if sum(len(plan.caches) for plan in plans) > 1:
        # Each store may keep half as many files open as a process usually may.
        with suppress(ValueError):
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    progress("Compiling", 0, None)
    if len(plans) == 1:
        with closing(play(parts, plans[0], progress)) as reports:
            yield from ([report] for report in reports)
        return
    prefetch = plans[0].caches[0][0].prefetch
    if prefetch.custom and not prefetch.spelled:
        raise InputError(f"each rank has a process of its own, so give {prefetch.name} as a file")
    rehearse(parts.trace, plans[0])  # so that they do not all compile the same kernels
    progress("Loading the stores", 0, None)
    save_prepared(parts.trace, file := plans[0].folder.parent / "trace.npz")
    with ExitStack() as stack:
        pipes = [_start(stack, file) for _ in plans]
        try:
            for pipe, plan in zip(pipes, plans, strict=True):
                pipe.send(plan)
            while all(made := [_received(pipe) for pipe in pipes]):
                for pipe in pipes:
                    pipe.send(None)
                yield made
        except (EOFError, ConnectionError) as error:
            raise Error("a rank's process ended early, perhaps for lack of memory") from error


def _start(stack: ExitStack, trace_file: Path) -> Connection:
    """Not by `multiprocessing`, which would run the user's script again."""
    ours, theirs = Pipe()
    stack.enter_context(ours)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), trace_file],
            stdin=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # Ctrl-C is for this process alone
        )
    stack.callback(stack.enter_context(process).kill)
    return ours


def _received(pipe: Connection) -> Report:
    message: Report | Exception = pipe.recv()
    if isinstance(message, Exception):
        raise message
    return message


def _serve(pipe: Connection, trace_file: Path) -> None:
    def end_with_parent() -> None:
        os.read(0, 1)
        with removed_if_killed(trace_file.parent):
            remove_leftovers()
        os._exit(1)

    watcher = threading.Thread(target=end_with_parent)
    watcher.start()
    with suppress(EOFError, ConnectionError):
        try:
            plan = pipe.recv()
            for report in play(TraceParts(open_prepared(trace_file)), plan, silent):
                pipe.send(report)
                pipe.recv()
            pipe.send(None)
        except Exception as error:
            pipe.send(error)
    pipe.close()
    watcher.join()


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), Path(sys.argv[2]))
