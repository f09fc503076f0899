"""Background threads that a caller can wait on whatever happens to it.

`concurrent.futures` refuses work once the main thread has ended, and takes locks in Python code,
where a signal can leave them held or ask for them again. Here a caller only ever puts a task on a
`SimpleQueue` and waits on a lock of that task's own.
"""

import atexit
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar, cast

from ssdcache.errors import StateError

_Result = TypeVar("_Result")
# A waiter is woken at once. This is for a second one, and for threads that stop first.
_RECHECK_SECONDS = 0.05


class _Background(threading.Thread):
    pass


class Threads:
    """They start at once, since Python may refuse to start one while it shuts down."""

    def __init__(self, count: int, name: str, stack_bytes: int = 0) -> None:
        """Without `stack_bytes`, each gets the process's usual stack."""
        self.stopped = False
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads = [
            _Background(target=self._serve, name=name, daemon=True) for _ in range(count)
        ]
        with _starting:
            usual = threading.stack_size()
            try:
                threading.stack_size(stack_bytes or usual)
                for thread in self._threads:
                    thread.start()
            finally:
                threading.stack_size(usual)

    def backlog(self) -> int:
        return self._tasks.qsize()

    def post(self, task: Callable[[], object]) -> None:
        """Queue a task that raises nothing."""
        self._tasks.put(task)

    def submit(self, task: Callable[[], _Result]) -> "Outcome[_Result]":
        outcome: Outcome[_Result] = Outcome(self)
        self.post(partial(outcome.settle, task))
        return outcome

    def stop(self) -> None:
        """Finish what is queued, and wait for that unless it is a task which asks."""
        _awaited_at_exit.discard(self)
        for _ in self._threads:
            self._tasks.put(None)
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join()

    def await_at_exit(self) -> None:
        """A thread that is inside RocksDB when Python ends aborts the process."""
        _awaited_at_exit.add(self)

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task
        self.stopped = True


class Outcome(Generic[_Result]):
    """A value or an error that one of `threads` will give."""

    def __init__(self, threads: Threads) -> None:
        self.done = False
        self.error: BaseException | None = None
        self._threads = threads
        self._value: _Result | None = None
        self._pending = threading.Lock()
        self._pending.acquire()

    def settle(self, task: Callable[[], _Result]) -> None:
        try:
            self.set(task())
        except BaseException as error:
            self.fail(error)

    def set(self, value: _Result) -> None:
        self._value, self.done = value, True
        self._pending.release()

    def fail(self, error: BaseException) -> None:
        self.error, self.done = error, True
        self._pending.release()

    def result(self) -> _Result:
        while not self.done:
            if self._threads.stopped and not self.done:
                raise StateError("the cache is closed")
            self._pending.acquire(timeout=_RECHECK_SECONDS)
        if self.error:
            raise self.error
        return cast(_Result, self._value)


def in_background() -> bool:
    """The collector runs users' code on any thread, and on ours that must never wait for a user."""
    return isinstance(threading.current_thread(), _Background)


def outlived_by_exit() -> bool:
    """Whether this is a daemon thread that Python, which is exiting, may stop at any moment."""
    return _exiting.is_set() and threading.current_thread().daemon


def _await_threads() -> None:
    """The threads go on serving, so that exit handlers which run after this one can use them."""
    _exiting.set()
    for threads in list(_awaited_at_exit):
        with suppress(StateError):
            threads.submit(lambda: None).result()


_awaited_at_exit: set[Any] = set()
_exiting = threading.Event()
_starting = threading.RLock()  # the size of new stacks is one setting for the whole process
atexit.register(_await_threads)
os.register_at_fork(after_in_child=_awaited_at_exit.clear)
