"""Runs a function on each rank of a gloo group. The processes are kept, since they start slowly."""

import multiprocessing.connection
import os
import tempfile
import traceback
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

TIMEOUT_SECONDS = 300  # a rank may be compiling kernels, on a busy machine


def join_group(rank, ranks, file):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group("gloo", f"file://{file}", timeout, ranks, rank)


def _serve(pipe):
    while task := pipe.recv():
        folder, group, function, arguments = task
        os.chdir(folder)
        try:
            join_group(*group)
            result = None, function(*arguments)
            with suppress(RuntimeError, ValueError):  # a rank may have been killed
                dist.barrier()
                dist.destroy_process_group()
        except BaseException:
            result = traceback.format_exc(), None
        pipe.send(result)


class Ranks:
    def __init__(self):
        self._workers = []

    def __call__(self, ranks, function, *arguments):
        """Each rank's result."""
        context = multiprocessing.get_context("spawn")
        while len(self._workers) < ranks:
            ours, theirs = context.Pipe()
            self._workers.append((context.Process(target=_serve, args=[theirs]), ours))
            self._workers[-1][0].start()
            theirs.close()
        pipes = [pipe for _, pipe in self._workers[:ranks]]
        with tempfile.TemporaryDirectory() as folder:
            for rank, pipe in enumerate(pipes):
                group = rank, ranks, f"{folder}/group"
                pipe.send((os.getcwd(), group, function, arguments))  # noqa: PTH109
            try:
                return self._results(pipes)
            except BaseException:
                self.close()
                raise

    def close(self):
        while self._workers:
            process, _ = self._workers.pop()
            process.kill()
            process.join()

    def _results(self, pipes):
        """The first failure is raised at once. A rank's death is raised once the others end."""
        results, died = {}, False
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, 600)
            assert ready, "a rank hangs"
            try:
                failure, results[ready[0]] = ready[0].recv()
            except EOFError:
                failure, results[ready[0]], died = None, None, True
            assert not failure, failure
        if died:
            raise EOFError("a rank has died")
        return [results[pipe] for pipe in pipes]
