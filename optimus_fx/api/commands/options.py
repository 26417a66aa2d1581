"""Types of options that several commands share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path


def whole(least: int = 1, most: int = 1 << 30) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, not {text}")
        return int(text)

    return number


def real(below: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 <= float(text) < below:
            bounds = "0 or more" if math.isinf(below) else f"from 0 to below {below:g}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return float(text)

    return number


def new_file(text: str) -> Path:
    if not Path(text).parent.is_dir() or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} must be a file in a folder that exists")
    return Path(text)
