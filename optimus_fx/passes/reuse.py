"""Has a kernel write over an operand that nothing will read again.

That spares an allocation, and writes to memory that is already in the cache.
"""

from collections.abc import Collection, Sequence
from typing import Any

from torch.fx import Node

from optimus_fx.ir.graphs import aten, calls, is_view, kernel_name, shape, site, value
from optimus_fx.ir.sizes import is_tensor
from optimus_fx.torch_private import OpOverload

_IN_PLACE: dict[Any, Any] = {
    aten.add.Tensor: aten.add_.Tensor,
    aten.mul.Tensor: aten.mul_.Tensor,
    aten.sub.Tensor: aten.sub_.Tensor,
    aten.div.Tensor: aten.div_.Tensor,
    aten.addcmul.default: aten.addcmul_.default,
    aten.addmm.default: aten.addmm_.default,
}
_COMMUTATIVE = aten.add.Tensor, aten.mul.Tensor
# Their results are dense, and share memory with nothing.
_ALLOCATING = (
    *_IN_PLACE,
    *(aten.mm.default, aten.cat.default),
    *(aten.silu.default, aten.silu_backward.default, aten.gelu_backward.default),
)
_WHOLE_VIEWS = aten.reshape.default, aten.permute.default


def overwritable(nodes: Sequence[Node]) -> list[int | None]:
    """For each node of a segment, the place of the operand that it may overwrite."""
    earlier: set[Node] = set()
    places = []
    for node in nodes:
        may_swap = calls(node, *_COMMUTATIVE) and not node.kwargs and len(node.args) == 2
        options = range((node.target in _IN_PLACE) + may_swap)
        places.append(next((i for i in options if _is_spent(node.args[i], node, earlier)), None))
        earlier.add(node)
    return places


def overwrite(node: Node, place: int) -> None:
    node.target, node.args = _IN_PLACE[node.target], node.args[::-1] if place else node.args


def _is_spent(operand: Any, reader: Node, earlier: Collection[Node]) -> bool:
    if not isinstance(operand, Node) or not is_tensor(value(operand)):
        return False
    if (shape(operand), value(operand).dtype) != (shape(reader), value(reader).dtype):
        return False
    if calls(reader, aten.addmm.default) and operand in reader.args[1:]:
        return False  # a product reads each of its factors' elements many times
    root = operand
    while calls(root, *_WHOLE_VIEWS):
        root = root.all_input_nodes[0]
    if not calls(root, *_ALLOCATING) or site(root).home != site(reader).home:
        return False
    aliases = [root]
    for alias in aliases:
        for user in alias.users:
            if user is reader and alias is operand:
                continue
            if not _has_run(user, reader, earlier):
                return False
            if is_view(user) or "unsafe" in kernel_name(user):  # the latter are unmarked views
                aliases.append(user)
    return True


def _has_run(user: Node, reader: Node, earlier: Collection[Node]) -> bool:
    """Whether `user` is surely done by `reader`. Segments are reordered, but a stage's forward ends
    before its backward. A send, or any function outside ATen, may read its input later."""
    is_aten = isinstance(user.target, OpOverload) and user.target.namespace == "aten"
    if not is_aten or site(user).home != site(reader).home:
        return False
    is_before = user in earlier or (site(reader).backward and not site(user).backward)
    return is_before or (is_view(user) and user is not reader)
