"""Updates each matrix on one rank, for optimizers such as Muon that need it whole.

In a round, each rank is sent the pieces of a few matrices, with their gradients and state. It
steps on the wholes, and sends the pieces back. Small state, such as Adafactor's, goes to all ranks.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.weights.places import Place, check_same_tensors, share_places
from optimus_fx.runtime.weights.sharded import Sharded, sharded_as
from optimus_fx.storage.chunks import InMemory
from optimus_fx.torch_private import tree_map_only

Tensor = torch.Tensor
IsPerElement = Callable[[Tensor, str, Any], bool]
_ROUND_ELEMENTS = 1 << 26  # that a rank holds whole at a time, unless one matrix has more


class Update(NamedTuple):
    """A whole parameter, with its gradient in `.grad`, and its optimizer state."""

    parameter: nn.Parameter
    state: dict[str, Any]


@dataclass(frozen=True)
class _OnOwner:
    """Stands for a small tensor of state, which is a copy in host memory."""

    values: Tensor
    is_on_device: bool


def update_by_matrix(
    states: Mapping[Any, dict[str, Any]],
    step: Callable[[dict[Tensor, Update]], None],
    is_per_element: IsPerElement,
) -> None:
    """Collective. `states` maps each sharded parameter to its state, and both are changed in place.
    `step` changes the wholes that this rank is given."""
    if not states:
        return
    world = next(iter(states)).cell.place.world
    with world.collective("optimizer.step"), torch.no_grad():
        check_same_tensors(world, [parameter.cell.place.name for parameter in states])
        share_places(world, [parameter.cell.place for parameter in states])
        for shares in _rounds(list(states), world.size):
            _run_round(world, shares, states, step, is_per_element)


def _rounds(parameters: list[Any], ranks: int) -> Iterator[list[list[Any]]]:
    """Yields each rank's parameters. The largest come first, so a round's shares are alike."""
    shares: list[list[Any]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for parameter in sorted(parameters, key=lambda parameter: -parameter.numel()):
        if min(loads) and min(loads) + parameter.numel() > _ROUND_ELEMENTS:
            yield shares
            shares, loads = [[] for _ in range(ranks)], [0] * ranks
        rank = loads.index(min(loads))
        shares[rank].append(parameter)
        loads[rank] += parameter.numel()
    yield shares


def _run_round(
    world: World,
    shares: list[list[Any]],
    states: Mapping[Any, dict[str, Any]],
    step: Callable[[dict[Tensor, Update]], None],
    is_per_element: IsPerElement,
) -> None:
    def given(parameter: Any) -> list[Any]:
        gradient = sharded_as(parameter.cell.place, parameter.grad, parameter.device)
        return [parameter, gradient, *(x for x in states[parameter].values() if type(x) is Sharded)]

    wholes = iter(_gather(world, [[x for p in share for x in given(p)] for share in shares]))
    updates: dict[Tensor, Update] = {}
    for parameter in shares[world.rank]:
        whole, whole.grad = nn.Parameter(next(wholes)), next(wholes)
        state = {k: next(wholes) if type(x) is Sharded else x for k, x in states[parameter].items()}
        updates[parameter] = Update(whole, state)

    def describe(parameter: Tensor, key: str, value: Any) -> Any:
        if is_per_element(parameter, key, value):
            return value.dtype
        return tree_map_only(Tensor, lambda x: _OnOwner(x.cpu(), not x.is_cpu), [value])

    def step_and_describe() -> list[dict[str, Any]]:
        if updates:
            step(updates)
        return [{k: describe(p, k, x) for k, x in state.items()} for p, state in updates.values()]

    targets: list[list[Any]] = []
    for share, described in zip(shares, world.agree(step_and_describe), strict=True):
        targets.append([])
        for parameter, description in zip(share, described, strict=True):
            _take_state(states[parameter], description, parameter.cell.place, world.device)
            sharded = (x for x in states[parameter].values() if type(x) is Sharded)
            targets[-1] += parameter, *sharded
    results = [
        tensor
        for whole, state in updates.values()
        for tensor in (whole, *(x for key, x in state.items() if is_per_element(whole, key, x)))
    ]
    _scatter(world, results, targets)


def _take_state(
    state: dict[str, Any], description: dict[str, Any], place: Place, device: torch.device
) -> None:
    """Gives `state` the owner's small values, and a sharded tensor for each of its whole ones."""
    before = dict(state)
    state.clear()
    for key, kind in description.items():
        if not isinstance(kind, torch.dtype):
            (state[key],) = tree_map_only(
                _OnOwner, lambda x: x.values.to(device if x.is_on_device else "cpu"), kind
            )
        elif type(before.get(key)) is Sharded and before[key].dtype == kind:
            state[key] = before[key]
        else:
            piece = torch.empty(place.piece_shape, dtype=kind, device=device)
            state[key] = Sharded.of(place, piece)


def _gather(world: World, shares: list[list[Any]]) -> list[Tensor]:
    """Collective. Returns the wholes of this rank's share of the sharded tensors."""
    own = shares[world.rank]
    parcels = [_parcel(world, [x.cell.piece for x in share]) for share in shares]
    places = [[x.cell.place.on_all_ranks[rank] for x in own] for rank in world.everyone]
    received = world.swap(parcels, [sum(_lengths(own, of_rank)) for of_rank in places])
    wholes = [torch.empty(x.shape, dtype=x.dtype, device=world.device) for x in own]
    for parcel, of_rank in zip(received, places, strict=True):
        for whole, place, piece in zip(wholes, of_rank, _pieces(parcel, own, of_rank), strict=True):
            for chunk in place.chunks(piece):
                whole[chunk.slices] = chunk.values
    return wholes


def _scatter(world: World, wholes: list[Tensor], shares: list[list[Any]]) -> None:
    """Collective. Undoes `_gather`: each rank's `wholes` become the values of its share."""
    pairs = list(zip(shares[world.rank], map(InMemory, wholes), strict=True))
    parcels = [
        _parcel(world, [x.cell.place.on_all_ranks[rank].cut(y, world.device) for x, y in pairs])
        for rank in world.everyone
    ]
    places = [[x.cell.place for x in share] for share in shares]
    received = world.swap(parcels, [sum(x) for x in map(_lengths, shares, places)])
    for parcel, share, own in zip(received, shares, places, strict=True):
        for tensor, piece in zip(share, _pieces(parcel, share, own), strict=True):
            tensor.cell.piece.copy_(piece)
            tensor.cell.note_change()


def _parcel(world: World, pieces: Sequence[Tensor]) -> Tensor:
    nothing = torch.empty(0, dtype=torch.uint8, device=world.device)
    return torch.cat([nothing, *(x.reshape(-1).view(torch.uint8) for x in pieces if x.numel())])


def _lengths(tensors: Sequence[Tensor], places: Sequence[Place]) -> list[int]:
    pairs = zip(tensors, places, strict=True)
    return [math.prod(place.piece_shape) * tensor.dtype.itemsize for tensor, place in pairs]


def _pieces(parcel: Tensor, tensors: Sequence[Tensor], places: Sequence[Place]) -> Iterator[Tensor]:
    runs = parcel.split(_lengths(tensors, places)) if tensors else ()
    for run, tensor, place in zip(runs, tensors, places, strict=True):
        piece = parcel.new_empty(place.piece_shape, dtype=tensor.dtype)  # a run may be unaligned
        if len(run):
            piece.view(-1).view(torch.uint8).copy_(run)
        yield piece
