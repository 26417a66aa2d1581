"""What `compile` does before the first trace: ranks agree on the model, and get its weights."""

from torch import nn

from optimus_fx.capture.objective import Loss, Objective
from optimus_fx.clock import is_reproducible
from optimus_fx.compiler.lowering import check_triton
from optimus_fx.errors import PlanError
from optimus_fx.plan import Plan, check_fit
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.weights.downloads import download_on_each_host
from optimus_fx.runtime.weights.parameters import ParameterStore
from optimus_fx.runtime.weights.standins import StandIn
from optimus_fx.storage.chunks import Stored
from optimus_fx.storage.meta import values_of_buffers
from optimus_fx.storage.pretrained import Source, Weights, find_weights
from optimus_fx.torch_private import become


def agree_on_objective(model: nn.Module, loss: Loss | None, plan: Plan, world: World) -> Objective:
    """Collective. Raises on every rank unless all have the same modules and a plan that fits."""
    made: list[Objective] = []

    def describe() -> dict[str, object]:
        check_fit(plan, model, world.size)
        check_triton(plan)
        made.append(objective := Objective(model, loss))
        described: dict[str, object] = {f"Plan.{key}": item for key, item in vars(plan).items()}
        described["torch.use_deterministic_algorithms"] = is_reproducible()
        for name, tensor in (*objective.named_parameters(), *objective.named_buffers()):
            described[name] = tuple(tensor.shape), tensor.dtype
        for path, module in objective.named_modules():
            described[path or "The model"] = f"{type(module).__name__}({module.extra_repr()})"
        return described

    _check_same(world.agree(describe))
    return made[0]


def take_weights(
    objective: Objective, store: ParameterStore, world: World, weights: Weights | None
) -> list[Source]:
    """Collective. Broadcasts rank 0's weights. Weights in files are read once they are placed."""
    in_files: dict[str, Stored] = {}
    sources: list[Source] = []
    values = {}
    downloads = download_on_each_host(weights, world)

    def find() -> dict[str, object]:
        if weights is not None:
            stored, sources[:] = find_weights(objective.model, weights, world.rank == 0, downloads)
            in_files.update(stored)
        values.update(values_of_buffers(objective, in_files))
        return dict.fromkeys(in_files, "in `weights`")

    _check_same(world.agree(find))
    for name, buffer in objective.named_buffers():
        if name in values or buffer.device != world.device:
            become(buffer, values.get(name, buffer).detach().to(world.device))
        world.broadcast(buffer.detach())
    for name, parameter in store.parameters.items():
        if name in in_files:
            store.read_later(name, in_files[name])
        elif not isinstance(parameter, StandIn):  # a StandIn belongs to another compiled model
            world.broadcast(parameter.detach())
    store.relink()
    return sources


def _check_same(of_ranks: list[dict[str, object]]) -> None:
    first, *others = of_ranks
    for rank, other in enumerate(others, start=1):
        for key in () if other is first else first | other:
            if first.get(key) != other.get(key):
                raise PlanError(
                    f"{key} is {first.get(key, 'missing')} on rank 0 and "
                    f"{other.get(key, 'missing')} on rank {rank}. Compile the same model and plan "
                    "on every rank."
                )
