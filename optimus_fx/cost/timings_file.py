"""A step profile's file: the times of segments and links, as JSON."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from optimus_fx.cost.hardware import MEASURED_LINKS, Link, Links
from optimus_fx.cost.model import Timings
from optimus_fx.errors import PlanError
from optimus_fx.files.tables import write_file

FORMAT_VERSION = 1


def write_timings(timings: Timings, path: Path) -> None:
    content = {"version": FORMAT_VERSION, **dataclasses.asdict(timings)}
    content["links"] = {name: content["links"][name] for name in MEASURED_LINKS}
    write_file(path, json.dumps(content, indent=1))


def read_timings(path: Path) -> Timings:
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != FORMAT_VERSION:
            raise PlanError(
                f"{path} has format version {content['version']!r}. Upgrade optimus_fx."
            )
        return _timings_from(content)
    except PlanError:
        raise
    except OSError as cause:
        raise PlanError(f"{path} cannot be read: {cause.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as cause:
        raise PlanError(f"{path} is not a file that Profile.save wrote: {cause!r}") from None


def _timings_from(content: Any) -> Timings:
    links: dict[str, Any] = {
        name: Link(_number(x["latency"]), _number(x["bandwidth"], 1), _number(x["slowdown"]))
        for name, x in content["links"].items()
    }
    segments = {int(key): _number(seconds) for key, seconds in content["segments"].items()}
    return Timings(Links(**links), segments, _number(content["scale"], 1e-6))


def _number(number: Any, least: float = 0.0) -> float:
    if not least <= number < math.inf:
        raise ValueError(f"{number} is out of range")
    return float(number)
