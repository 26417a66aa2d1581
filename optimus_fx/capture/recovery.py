"""After a host pass fails, chooses what to do differently in the next, or explains the failure."""

from optimus_fx.capture.arguments import FieldIsRead
from optimus_fx.capture.decisions import LOOP, summary_of
from optimus_fx.capture.deferred import NeedsValues, Refusal
from optimus_fx.capture.forward_run import ForwardRun, Frame
from optimus_fx.capture.probing import RaisedInEager
from optimus_fx.errors import CaptureError


def work_around(error: Exception, run: ForwardRun) -> bool:
    """Changes a decision so that the next pass may succeed. Returns whether it found one."""
    decisions, frames = run.decisions, run.failed_in
    if isinstance(error, FieldIsRead) and error.field not in decisions.read_fields:
        decisions.read_fields.add(error.field)
        return True
    if isinstance(error, Refusal):
        return False
    needs_weights = isinstance(error, NeedsValues) and error.has_weights
    if run.mode.has_deferred_tables and not decisions.computes_tables and not needs_weights:
        decisions.computes_tables = True
        return True
    # The model itself cannot be opaque, nor can a module that it does not hold.
    paths = run.context.paths
    frames = [f for f in frames if isinstance(f.unit, type) or paths.get(id(f.unit))]
    if frames and decisions.opaque.get(frames[-1].kind) == LOOP:
        decisions.never_opaque.add(frames[-1].kind)  # it can be recorded, if slowly
        del decisions.opaque[frames[-1].kind]
        return True
    if not isinstance(error, RaisedInEager):
        reason = summary_of(error, "recording")
        for frame in reversed(frames):
            if frame.kind not in decisions.opaque:
                decisions.opaque[frame.kind] = reason
                decisions.inlined.clear()
                return True
            reason = decisions.opaque[frame.kind]
    if run.has_dropped_cache and not decisions.keeps_caches:
        decisions.keeps_caches = True
        return True
    return False


def failure_message(error: Exception, frames: list[Frame]) -> str:
    where = f"module {frames[-1].path!r}" if frames and frames[-1].path else "the model's forward"
    where = where if frames else "the loss function"
    if isinstance(error, NeedsValues):
        return (
            f"Cannot trace {where}: {error}. Use torch.where or a mask in place of .item(), "
            ".numpy(), `if tensor` or boolean indexing. Or move that code into a submodule whose "
            "results have the shapes of its inputs, which then runs as it is. To log a "
            'number, return it as a metric: {"loss": loss, "name": scalar}.'
        )
    if isinstance(error, CaptureError):
        return f"Cannot trace {where}: {error}"
    cause = error.__cause__ if isinstance(error, RaisedInEager) else error
    return (
        f"Cannot trace {where}: {type(cause).__name__}: {cause}\n"
        "Try model(**microbatch) on a model that is not compiled. If that fails too, mend the "
        "batch. If not, move what is no torch operation into a submodule, which then runs as it is."
    )
