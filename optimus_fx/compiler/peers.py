"""What the compiler needs of the other ranks."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

Result = TypeVar("Result")


class Peers(Protocol):
    rank: int
    everyone: tuple[int, ...]

    def agree(self, compute: Callable[[], Result]) -> list[Result]: ...

    def exchange(self, item: Any, ranks: tuple[int, ...]) -> list[Any]: ...


class SingleProcess:
    """The `Peers` of `explain`, in which one process stands for all ranks."""

    rank = 0
    everyone: tuple[int, ...] = (0,)

    def agree(self, compute: Callable[[], Result]) -> list[Result]:
        return [compute()]

    def exchange(self, item: Any, ranks: tuple[int, ...]) -> list[Any]:
        return [item]
