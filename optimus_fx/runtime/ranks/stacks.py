"""Reads the stack of a thread that may be running."""

import contextlib
import faulthandler
import re
import tempfile
from typing import NamedTuple

_FRAME = re.compile(r'^  File "(.*)", line (\S+) in (.*)$', re.MULTILINE)


class Frame(NamedTuple):
    filename: str
    lineno: str
    name: str

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}"


def stack_of(thread: int) -> list[Frame]:
    """Returns the thread's innermost hundred frames, outermost first, or none if it has ended.

    Walking the frames of `sys._current_frames` can crash CPython 3.11 if their thread runs
    meanwhile. faulthandler holds the interpreter's lock throughout, and makes no frame objects.
    """
    dumps: list[str] = []
    with (
        contextlib.suppress(OSError),  # a full disk must not end the watchdog
        tempfile.TemporaryFile("w+", encoding="unicode_escape", errors="replace") as file,
    ):
        faulthandler.dump_traceback(file)
        file.seek(0)
        dumps = file.read().split("\n\n")
    dump = next((x for x in dumps if f"{thread:016x}" in x.partition("\n")[0]), "")
    return [Frame(*fields) for fields in reversed(_FRAME.findall(dump))]
