"""Reads a TOML file into pydantic models, and words their errors for the person who typed it."""

import re
import tomllib
import uuid
from pathlib import Path
from typing import Annotated, Any, TypeVar

import ftfy
from pydantic import BaseModel, ValidationError, ValidationInfo, model_validator

from optimus_fx.errors import OptimusError, PlanError
from optimus_fx.files.values import count, folded, number
from optimus_fx.words import suggest

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 20
# TOML wants `80GB` in quotes, and `True` in lower case.
_BARE_VALUE = re.compile(
    r"^(\s*[\w-]+\s*=\s*)(\d[\d.]*[ ]?(?![eE][+-]?\d|[xob][\da-fA-F])[A-Za-zµ%][A-Za-z/]*"
    r"|True|TRUE|False|FALSE)(?=\s*(#|$))",
    re.MULTILINE,
)


class BadKey(ValueError):
    """Raised by a table's own check, with a key of that table and what is wrong with it."""


class Table(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, content: Any, info: ValidationInfo) -> dict[str, Any]:
        if not isinstance(content, dict):
            raise ValueError(f"must be a table, not {content!r}")
        known = [field.alias or name for name, field in cls.model_fields.items()]
        values = {}
        for key, value in zip(map(folded, content), content.values(), strict=True):
            if key not in known:
                hint = suggest(key, known) or f" The keys are {', '.join(known)}."
                raise BadKey(key, f"is not a known key.{hint}")
            if key in values:
                raise BadKey(key, "is given twice")
            values[key] = value
        return cls.completed(values, info.context)

    @classmethod
    def completed(cls, values: dict[str, Any], folder: Any) -> dict[str, Any]:
        """Adds what the `values` imply, before they are checked. `folder` holds the file."""
        return values

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}


class File(Table):
    version: Annotated[int, count()] = FORMAT_VERSION


Contents = TypeVar("Contents", bound=File)


def read_file(path: Path, kind: type[Contents], error: type[OptimusError]) -> Contents:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as cause:
        raise error(f"{path} cannot be read: {cause.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise error(f"{path} is larger than the limit, {MAX_FILE_BYTES:,} bytes.")
    try:
        text = ftfy.guess_bytes(data)[0].removeprefix("\N{BYTE ORDER MARK}")
        text = re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")
        content = tomllib.loads(_BARE_VALUE.sub(r'\1"\2"', text))
    except (ValueError, RecursionError) as cause:
        raise error(f"{path} is not valid TOML: {cause}.") from None
    version = next((value for key, value in content.items() if folded(key) == "version"), None)
    if (number(version, {}) or 0) > FORMAT_VERSION:
        raise error(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade optimus_fx."
        )
    try:
        return kind.model_validate(content, context=path.parent)
    except ValidationError as failure:
        raise error(f"{path}: {first_complaint(failure)}") from None


def first_complaint(failure: ValidationError) -> str:
    detail = failure.errors()[0]
    cause = detail.get("ctx", {}).get("error", "is missing")
    *inner, complaint = cause.args if isinstance(cause, BadKey) else (cause,)
    keys = [*detail["loc"], *inner]
    place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
    return f"{place[1:]} {complaint}{'' if str(complaint).endswith(('.', '?')) else '.'}"


def write_file(path: Path, text: str) -> None:
    """A write that fails leaves the previous file whole. Several ranks may write at once."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_text(text.rstrip("\n") + "\n", encoding="utf-8")
        partial.replace(path)
    except OSError as cause:
        partial.unlink(missing_ok=True)
        raise PlanError(f"{path} cannot be written: {cause.strerror}.") from None
