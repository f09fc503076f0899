"""How long work says where it is, without knowing who is watching."""

from collections.abc import Callable

# What is being done, how much of it is done, and how much there is if that is known.
Progress = Callable[[str, int, int | None], None]


def silent(task: str, done: int, total: int | None) -> None:
    pass
