"""Requests and exchanges between the ranks of a process group.

They go through a gloo group of their own, so no order has to be kept with the model's collectives.
Rows are in host memory, which is where gloo needs them, whatever back end the model uses. A thread
for each other rank answers its requests, so a rank can be asked while it does something else.
"""

import pickle
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ssdcache.arrays import Array
from ssdcache.errors import Error, StateError

_REQUEST, _REPLY, _UNUSED = range(3)  # tags
_FOREVER = timedelta(days=3650)
_IN_BAND_BYTES = 2**16  # a larger array is sent from where it lies
_MOST_FRAMES = 32
_HEAD_BYTES = 512  # of a message's first frame: the sizes of the others, or all of a short one
_COLLECTIVES = 0  # the first handler
_POLL_SECONDS = 0.5
_links_made: Counter[tuple[int, ...]] = Counter()  # by their members


class Link:
    """Every rank of the group makes one at the same point. No wait outlasts the group's timeout."""

    def __init__(self, group: Any) -> None:
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.handlers: list[Callable[..., Any]] = [self._collectives]
        self.lost: set[int] = set()
        self.changed = threading.Condition()  # of whatever `wait` may wait for
        self.meeting: dict[int, Any] = {}  # the round that a rank waits in here, of whichever table
        backend = group._get_backend(group._device_types[0])  # TORCH_DISTRIBUTED_DEBUG wraps it
        self._timeout: timedelta = getattr(backend, "wrapped_pg", backend).options._timeout
        self._user_groups: dict[Any, str] = dict(dist.distributed_c10d._world.pg_names)
        self._inboxes: list[deque[tuple[Any, Any]]] = [deque() for _ in range(self.size)]
        self._peers = [rank for rank in range(self.size) if rank != self.rank]
        self._heard_at = 0.0
        self._turn, self._sending = threading.RLock(), False
        self.members = dist.get_process_group_ranks(group)
        _links_made[members := tuple(self.members)] += 1
        store = dist.distributed_c10d._get_process_group_store(group)
        self._group: Any = dist.ProcessGroupGloo(
            torch._C._distributed_c10d.PrefixStore(f"ssdcache-{_links_made[members]}", store),
            self.rank,
            self.size,
            self._timeout,
        )
        self._threads = [
            threading.Thread(target=self._serve, args=[peer], name="ssdcache-rank", daemon=True)
            for peer in self._peers
        ]
        for thread in self._threads:
            thread.start()

    def ask(self, handler: int, requests: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Each rank's answer to its request, this one's included."""
        with self._sent([(handler, request) for request in requests]) as failed:
            replies = {self.rank: self._answer(self.rank, handler, requests[self.rank])}
            for peer in set(self._peers) - failed:
                with _noting_failure(peer, failed):
                    replies[peer] = self._receive(peer, _REPLY, self._timeout)
        for error, _ in replies.values():
            if error:
                raise error
        return [replies[rank][1] for rank in range(self.size)]

    def exchange(
        self,
        topic: str,
        values: Sequence[Any],
        left: Collection[int] = (),
        may_be_alone: bool = False,
    ) -> list[Any]:
        """Give each rank its value, and take one from each. Those that have `left` give none."""

        def absent() -> list[int]:
            return [rank for rank, inbox in enumerate(self._inboxes) if not inbox]

        def ended() -> list[int]:
            return [rank for rank in absent() if rank in left or rank in self.lost]

        self._post([(topic, value) for value in values])
        self.wait(lambda: not absent() or bool(ended()), watched=absent if may_be_alone else None)
        with self.changed:
            late, gone = absent(), ended()
            taken = [] if late else [inbox.popleft() for inbox in self._inboxes]
        if gone and gone[0] not in left:
            raise _lost(gone[0])
        if late:
            with suppress(StateError):
                self._post([None] * self.size)
            what = f"{gone[0]} has ended" if gone else f"{late[0]} did not come"
            raise StateError(f"every rank must {topic}, and rank {what}. {_TOGETHER}")
        for rank, (other, _) in enumerate(taken):
            if other != topic:
                raise StateError(
                    f"rank {self.rank} is to {topic}, and rank {rank} to {other}. {_TOGETHER}"
                )
        return [value for _, value in taken]

    def is_exchanging(self, rank: int) -> bool:
        return bool(self._inboxes[rank])

    def wait(
        self,
        condition: Callable[[], bool],
        seconds: float = np.inf,
        watched: Callable[[], Iterable[int]] | None = None,
    ) -> None:
        """It gives up once no rank has been heard from for so long.

        Or once a `watched` rank waits for this one, in a collective such as a barrier.
        """
        limit, began = min(self._timeout.total_seconds(), seconds), time.monotonic()
        ahead = set[int]()
        while (remaining := max(began, self._heard_at) + limit - time.monotonic()) > 0:
            with self.changed:
                if self.changed.wait_for(condition, min(remaining, _POLL_SECONDS)):
                    return
            if watched:
                # Only now, so that what it sent before the collective has arrived.
                if ahead.intersection(watched()):
                    return
                with suppress(StateError):
                    ahead = self._ranks_ahead()

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.changed:
            yield
            self.changed.notify_all()

    def disconnect(self) -> None:
        """A thread that woke inside gloo while Python ends would abort the process."""
        with self.changing():
            self.lost.update(self._peers)
        for peer in self._peers:
            # Gloo has no call for this, but closes a group's connections when a wait times out.
            with suppress(RuntimeError):
                unused = torch.empty(1, device="cpu")
                self._group.recv([unused], peer, _UNUSED).wait(timedelta(milliseconds=1))
        for thread in self._threads:
            thread.join()
        self._user_groups = {}

    def _ranks_ahead(self) -> set[int]:
        """Those that have begun a collective which this one has not."""
        counts = self.ask(_COLLECTIVES, [()] * self.size)
        return {
            rank
            for rank, theirs in enumerate(counts)
            if any(theirs.get(name, 0) > own for name, own in counts[self.rank].items())
        }

    def _collectives(self, asker: int) -> Counter[str]:
        counts = Counter[str]()
        for group, name in self._user_groups.items():
            for device in group._device_types:
                with suppress(RuntimeError):  # not every back end counts them
                    counts[name] += group._get_backend(device)._get_sequence_number_for_group()
        return counts

    def _post(self, messages: Sequence[tuple[Any, Any] | None]) -> None:
        """None withdraws the last."""
        with self._sent([(None, message) for message in messages]):
            self._deliver(self.rank, messages[self.rank])

    def _deliver(self, sender: int, message: tuple[Any, Any] | None) -> None:
        with self.changing():
            if message:
                self._inboxes[sender].append(message)
            elif self._inboxes[sender]:
                self._inboxes[sender].pop()

    @contextmanager
    def _sent(self, messages: Sequence[Any]) -> Iterator[set[int]]:
        """Yields the ranks that failed. The others' replies must be taken all the same."""
        failed = set[int]()
        with self._turn:
            if self._sending:
                raise StateError("a signal handler cannot use a table of several ranks")
            self._sending = True
            try:
                sending = {}
                for peer in self._peers:
                    with _noting_failure(peer, failed):
                        sending[peer] = self._send(peer, _REQUEST, messages[peer])
                for peer, works in sending.items():
                    with _noting_failure(peer, failed):
                        _finish(works)
                yield failed
            except BaseException:
                self.disconnect()  # half a message may be on its way
                raise
            finally:
                self._sending = False
        if failed:
            raise _lost(min(failed))

    def _serve(self, peer: int) -> None:
        try:
            with suppress(RuntimeError):
                while True:
                    handler, content = self._receive(peer, _REQUEST, _FOREVER)
                    if handler != _COLLECTIVES:  # or two that wait would do so for ever
                        self._heard_at = time.monotonic()
                    if handler is None:
                        self._deliver(peer, content)
                    else:
                        _finish(self._send(peer, _REPLY, self._answer(peer, handler, content)))
                    del content
        finally:
            with self.changing():
                self.lost.add(peer)

    def _answer(self, asker: int, handler: int, request: Any) -> tuple[Exception | None, Any]:
        try:
            return None, self.handlers[handler](asker, *request)
        except Exception as error:
            if asker == self.rank:
                return error, None
            kind = type(error) if isinstance(error, Error) else Error
            return kind(f"on rank {self.rank}: {error}"), None

    def _send(self, peer: int, tag: int, message: Any) -> list[Any]:
        large: list[Array] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if is_large := buffer.raw().nbytes > _IN_BAND_BYTES and len(large) < _MOST_FRAMES:
                large.append(np.frombuffer(buffer.raw(), np.uint8))
            return not is_large

        body = pickle.dumps(message, 5, buffer_callback=in_band)
        if len(body) + 10 * len(large) > _HEAD_BYTES - 64:
            large.append(np.frombuffer(bytearray(body), np.uint8))
            body = b""
        head = bytearray(pickle.dumps((body, list(map(len, large)))).ljust(_HEAD_BYTES))
        frames = np.frombuffer(head, np.uint8), *large
        return [self._group.send([torch.from_numpy(frame)], peer, tag) for frame in frames]

    def _receive(self, peer: int, tag: int, timeout: timedelta) -> Any:
        def frames(sizes: list[int]) -> list[Any]:
            arrays = [np.empty(size, np.uint8) for size in sizes]
            for work in [self._group.recv([torch.from_numpy(each)], peer, tag) for each in arrays]:
                work.wait(timeout)
            return arrays

        body, sizes = pickle.loads(frames([_HEAD_BYTES])[0])
        large = frames(sizes)
        return pickle.loads(body or large.pop(), buffers=large)


_TOGETHER = (
    "A rank alone can read or save the table, but all change it together. To load on one rank "
    "alone, load into a new model that is not wrapped"
)


def _lost(rank: int) -> StateError:
    return StateError(
        f"rank {rank}, which holds some of the table's rows, has died, or did not answer within "
        "the process group's timeout"
    )


def _finish(works: list[Any]) -> None:
    for work in works:
        work.wait()


@contextmanager
def _noting_failure(peer: int, failed: set[int]) -> Iterator[None]:
    try:
        yield
    except RuntimeError:  # gloo has no other kind
        failed.add(peer)
