"""What optimus_fx refuses. In a distributed run, every rank raises the same error."""


class OptimusError(Exception):
    """Base of every refusal."""


class PlanError(OptimusError, ValueError):
    """The plan is malformed, or does not fit the ranks, the model or what is done to its shards."""


class CaptureError(OptimusError, RuntimeError):
    """The model cannot be traced into a graph that computes what it does."""


class BatchError(OptimusError, ValueError):
    """The batch is malformed, cannot be split, or differs within a replica."""


class CheckpointError(OptimusError, RuntimeError):
    """A checkpoint cannot be written, or does not belong to this model."""


class RankError(OptimusError, RuntimeError):
    """Another rank has failed, is in another call, or does not answer."""


class JobError(OptimusError, ValueError):
    """A job file is malformed, or past the limits on size."""


class ScheduleError(OptimusError, RuntimeError):
    """The verifier rejected a program. This is a fault in optimus_fx."""


class DataError(OptimusError, ValueError):
    """A data file, one of its samples or one of their images cannot be trained on."""
