"""What `compile` does before the first trace: ranks agree on the model, and get its weights."""

import warnings

from torch import nn

from optimus_fx.compiler.lowering import check_triton
from optimus_fx.errors import PlanError
from optimus_fx.plan import Plan, check_fit, is_reproducible
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.weights.parameters import IS_PIECE, ParameterStore
from optimus_fx.storage.chunks import Stored
from optimus_fx.storage.meta import replace_data, values_of_buffers
from optimus_fx.storage.pretrained import Weights, find_weights


def check_agreement(model: nn.Module, plan: Plan, world: World) -> None:
    """Collective."""

    def describe() -> dict[str, object]:
        check_fit(plan, model, world.size)
        check_triton(plan)
        described: dict[str, object] = {f"Plan.{key}": item for key, item in vars(plan).items()}
        described["torch.use_deterministic_algorithms"] = is_reproducible()
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if getattr(tensor, IS_PIECE, False):
                raise PlanError(
                    f"{name} was sharded by an earlier compile. Build the model again, and give "
                    "it that one's full_state_dict()."
                )
            described[name] = tuple(tensor.shape), tensor.dtype
        for path, module in model.named_modules():
            described[path or "The model"] = f"{type(module).__name__}({module.extra_repr()})"
        return described

    _check_same(world.agree(describe))


def take_weights(
    model: nn.Module, store: ParameterStore, world: World, weights: Weights | None
) -> None:
    """Collective. Those in files are read once they are placed. The others become rank 0's."""
    found: dict[str, Stored] = {}
    values = {}

    def find() -> dict[str, object]:
        found.update({} if weights is None else find_weights(model, weights, world.rank == 0))
        values.update(values_of_buffers(model, found))
        return dict.fromkeys(found, "in `weights`")

    _check_same(world.agree(find))
    for name, buffer in model.named_buffers():
        replace_data(buffer, values.get(name, buffer.data).to(world.device))
        world.broadcast(buffer.detach())
    for name, parameter in store.parameters.items():
        if name in found:
            store.read_later(name, found[name])
        else:
            world.broadcast(parameter.detach())
    store.relink()


def watch_state_dicts(model: nn.Module) -> None:
    """`save_pretrained` and `torch.save` would write a rank's pieces as if they were the model."""
    for module in model.modules():
        if next(module.parameters(recurse=False), None) is not None:
            module.register_state_dict_pre_hook(_warn_of_pieces)


def _warn_of_pieces(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    if not keep_vars and any(getattr(own, IS_PIECE, False) for own in module.parameters(False)):
        warnings.warn(
            "This model is compiled, so state_dict() and save_pretrained() give only this rank's "
            "pieces of its weights, which make no model. Use compiled.export(folder), "
            "compiled.save(path) or compiled.full_state_dict(), on every rank.",
            stacklevel=1,  # from one place, so that it is shown once
        )


def _check_same(of_ranks: list[dict[str, object]]) -> None:
    first, *others = of_ranks
    for rank, other in enumerate(others, start=1):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise PlanError(
                    f"{key} is {first.get(key, 'missing')} on rank 0 and "
                    f"{other.get(key, 'missing')} on rank {rank}. Compile the same model and plan "
                    "on every rank."
                )
