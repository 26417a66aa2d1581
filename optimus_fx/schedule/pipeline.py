"""The order in which a stage of the LLM takes its microbatches."""

from optimus_fx.schedule.work import Phase


def one_f_one_b(stage: int, stages: int, microbatches: int) -> list[tuple[Phase, int]]:
    """Warm up with one forward for each later stage, then alternate, then cool down."""
    ahead = stages - stage - 1
    order: list[tuple[Phase, int]] = []
    for index in range(microbatches + ahead):
        if index < microbatches:
            order.append(("F", index))
        if index >= ahead:
            order.append(("B", index - ahead))
    return order
