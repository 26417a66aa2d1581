"""Every private PyTorch name that optimus_fx uses, so that an upgrade breaks one file."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import sympy
import torch
import torch.utils.checkpoint
from torch._C import DisableTorchFunction, DisableTorchFunctionSubclass, _DisableTorchDispatch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import SLoc
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.fx.graph import _BoxedCodeGen
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as outside_tracing
from torch.utils._pytree import (
    keystr,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "DisableTorchFunction",
    "DisableTorchFunctionSubclass",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "enable_python_dispatcher",
    "keystr",
    "outside_tracing",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

without_dispatch = _DisableTorchDispatch
# What tracing with fixed sizes raises where a size or a branch follows from a tensor's values.
DEPENDS_ON_VALUES = DataDependentOutputException, DynamicOutputShapeException


class _QuietShapeEnv(ShapeEnv):
    """Skips finding the line of code behind each guard, which takes seconds of imports."""

    def _get_stack_summary(self, *_: Any, **__: Any) -> Any:
        return SLoc(None, None), ""


class Symbols:
    """Makes the sizes that a trace leaves open. Tensors of `mode` can have them in their shapes."""

    def __init__(self) -> None:
        self._environment = _QuietShapeEnv(allow_dynamic_output_shape_ops=False, duck_shape=False)
        self.mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=self._environment)
        self.mode.cache_enabled = False  # an entry costs as much as the kernel, and few recur
        self._names: dict[Any, Any] = {}

    def new(self, hint: int, name: Any) -> torch.SymInt:
        """Returns a new size of 2 or more, which expressions will call `name`, a sympy symbol."""
        from torch._dynamo.source import ConstantSource  # slow to import

        source = ConstantSource(str(name))
        symbol = self._environment.create_symbol(hint, source, DimDynamic.DYNAMIC)
        self._names[symbol] = name
        return self._environment.create_symintnode(symbol, hint=hint, source=source)  # type: ignore[return-value]

    def expression(self, number: Any) -> Any:
        """Returns a symbolic number's expression, simplified by all that is known so far."""
        return self._renamed(self._environment.simplify(number.node.expr))

    def _renamed(self, expression: Any) -> Any:
        """Renames symbols. Refuses one for a tensor's value, which code may read but not use."""
        if not expression.free_symbols <= self._names.keys():
            raise ValueError("it computes with a value that it reads from a tensor")
        return expression.xreplace(self._names)

    def guards(self) -> list[Any]:
        """All that the trace has assumed of the sizes, apart from their being 2 or more."""
        environment = self._environment
        asserts = itertools.chain(*environment.deferred_runtime_asserts.values())
        facts = [guard.expr for guard in environment.guards] + [check.expr for check in asserts]
        facts += [sympy.Eq(*pair) for pair in environment.replacements.items()]
        return list(dict.fromkeys(map(self._renamed, facts)))


def as_python(expression: Any) -> str:
    above, below = sympy.fraction(expression) if expression.is_Mul else (expression, 1)
    if below != 1:  # sizes divide with functions of PyTorch's own, so this is a cost
        return f"({as_python(above)}) / ({as_python(below)})"
    if expression.is_Add and expression.has(sympy.Pow):
        return " + ".join(f"({as_python(term)})" for term in expression.args)
    return str(PythonPrinter().doprint(expression))


def hint_of(number: Any) -> Any:
    """A number's value in this trace. Unlike `int`, it leaves no guard."""
    return number.node.hint if isinstance(number, SYMBOLIC_NUMBERS) else number


def without_storage(
    kind: type[torch.Tensor], like: torch.Tensor, device: torch.device, requires_grad: bool
) -> Any:
    """A tensor of a subclass, with the layout of `like`. C++ that asks for its memory raises."""
    tensor = torch.Tensor._make_wrapper_subclass(
        kind,
        like.shape,
        like.stride(),
        dtype=like.dtype,
        device=device,
        requires_grad=requires_grad,
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    everywhere = torch.nn.modules.module
    local = module._backward_hooks or module._backward_pre_hooks
    return bool(local or everywhere._global_backward_hooks or everywhere._global_backward_pre_hooks)


# The owner and name of the function that every module call, custom function's `apply` or
# non-reentrant checkpoint passes through. By PyTorch 2.16 `apply` is native, so an alias of it
# passes through no Python, and shows only by reading the attribute `APPLY_READS` of its class.
MODULE_CALL = torch.nn.Module, "_call_impl"
IS_APPLY_NATIVE = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)
FUNCTION_APPLY = (
    torch.autograd.Function if IS_APPLY_NATIVE else torch.autograd.function._SingleLevelFunction,
    "apply",
)
APPLY_READS = "_backward_cls"
_STEPS = "_checkpoint_without_reentrant_generator"
CHECKPOINT = (
    torch.utils.checkpoint,
    f"{_STEPS}_impl" if hasattr(torch.utils.checkpoint, f"{_STEPS}_impl") else _STEPS,
)
MODULE_MEMBERS = "_parameters", "_buffers", "_modules"
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
grouped_mm = torch._grouped_mm
SYMBOLIC_NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool


def newest_autograd_number() -> int:
    """The sequence number of the autograd node that was created last."""
    return torch.autograd._get_sequence_nr() - 1


def running_autograd_number() -> int | None:
    """The sequence number of the autograd node whose backward is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def written_values(op: OpOverload, args: Any, kwargs: Any) -> list[Any]:
    """What a call passes for each argument that `op` changes in place."""
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def written_arguments(op: OpOverload, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors that a call of `op` changes in place."""
    leaves = tree_leaves(written_values(op, args, kwargs))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def operator_named(name: str) -> OpOverload:
    """Returns the operator for a name such as `aten::mul.Tensor` or `aten::linear`."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def with_plain_scalars(op: OpOverload, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """Fixes each symbolic size that the operator takes as a scalar, as few kernels allow those."""
    names = [argument.name for argument in op._schema.arguments]
    sizes = {arg.name for arg in op._schema.arguments if "number" not in str(arg.type)}

    def fixed(name: str, arg: Any) -> Any:
        return int(arg) if isinstance(arg, torch.SymInt) and name not in sizes else arg

    return list(map(fixed, names, args)), {name: fixed(name, arg) for name, arg in kwargs.items()}


def is_mutating(target: object) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def named_arguments(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by their names in the schema, with defaults filled in."""
    return {
        argument.name: args[position]
        if position < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for position, argument in enumerate(op._schema.arguments)
    }


def gradient_hooks(parameter: torch.Tensor) -> tuple[list[Any], list[Any]]:
    """Returns the hooks from `register_hook` and from `register_post_accumulate_grad_hook`."""
    before, after = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    return list((before or {}).values()), list((after or {}).values())


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def state_dict_hooks(module: torch.nn.Module) -> Iterable[Any]:
    return module._state_dict_hooks.values()


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """Lets clipping and optimizers take a list of such tensors in one call, as for DTensor."""
    from torch.optim.optimizer import _foreach_supported_types as of_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as of_clipping

    of_optimizers.append(kind)
    of_clipping.append(kind)


def as_parameter(tensor: torch.Tensor) -> torch.Tensor:
    """Makes `tensor` a parameter. A subclass keeps its type, and only passes for one."""
    if type(tensor) is torch.Tensor:
        return torch.nn.Parameter(tensor, tensor.requires_grad)
    tensor._is_param = True
    return tensor


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Gives `tensor` the type and contents of `other` in place, so ties, hooks and optimizers stay.
    `swap_tensors` would refuse a tensor to which an LSTM or an old graph refers."""
    if isinstance(tensor, torch.nn.Parameter):
        other = as_parameter(other.requires_grad_(tensor.requires_grad))
    for name in getattr(type(tensor), "STATE", ()):
        vars(tensor).pop(name, None)
    vars(tensor).update(vars(other))
    tensor.__class__, other.__class__ = type(other), type(tensor)
    torch._C._swap_tensor_impl(tensor, other)


_LIBRARY = torch.library.Library("aten", "IMPL")


def before_setting_data(check: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Calls `check(tensor, x)` in each `tensor.data = x` with a Python subclass or under a mode."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def checked(tensor: torch.Tensor, other: torch.Tensor) -> bool:
        check(tensor, other)
        return bool(op.decompose(tensor, other))

    _LIBRARY.impl(op, checked, "PythonTLSSnapshot")


def has_aliases(tensor: torch.Tensor) -> bool:
    """Whether another tensor shares its memory. The storage's Python object counts once."""
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2)


def abort_process_groups() -> None:
    """Ends them all without waiting for any other rank."""
    torch.distributed.distributed_c10d._abort_process_group()


@contextlib.contextmanager
def lazy_connections() -> Iterator[None]:
    """New groups connect at first use, even after `init_process_group(device_id=...)`."""
    default: Any = torch.distributed.group.WORLD
    bound, default.bound_device_id = default.bound_device_id, None
    try:
        yield
    finally:
        default.bound_device_id = bound


def launched_collectives() -> dict[str, int]:
    """Maps the name of each of this process's groups to how many collectives it has begun."""
    groups: list[Any] = list(torch.distributed.distributed_c10d._world.pg_map)
    counts = {}
    for group in groups:
        with contextlib.suppress(RuntimeError):  # a third party's back end may not count them
            counts[group.group_name] = group._get_sequence_number_for_group()
    return counts


def version_of(tensor: torch.Tensor) -> int:
    """Returns a counter that grows when the tensor is changed in place."""
    return tensor._version


def watch_for_writes(tensor: torch.Tensor) -> None:
    """Marks the memory as copy-on-write. The clone is dropped, so a write will copy nothing."""
    with contextlib.suppress(RuntimeError):  # memory that PyTorch does not own takes no mark
        torch._lazy_clone(tensor)


def is_unwritten(tensor: torch.Tensor) -> bool:
    """Whether nothing has asked to write to the tensor's memory since `watch_for_writes`."""
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


@contextlib.contextmanager
def autograd_bookkeeping(enabled: bool) -> Iterator[None]:
    """Switches autograd's tracking of views and versions, which doubles a view's cost even under
    `no_grad`. `inference_mode` skips it too, but its results cannot be changed in place later."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        exclude(keys.AutogradFunctionality, not enabled),
        exclude(keys.ADInplaceOrView, not enabled),
    ):
        yield


def compile_with_inductor(module: GraphModule, examples: list[Any]) -> Any:
    """Compiles without Dynamo, whose guards would cost more than a small segment's kernels."""
    import torch._inductor  # slow to import

    # AOTAutograd watches a compiled graph's first call with a mode, and traces by autograd's views.
    with outside_tracing(), autograd_bookkeeping(True), warnings.catch_warnings():
        # Its advice is about the graphs that it sees, such as a rotary table's float32 product.
        warnings.filterwarnings("ignore", r"TensorFloat32|\s*Online softmax", UserWarning)
        return torch._inductor.compile(module, examples)


def trace_with_autograd(
    function: Callable[..., Any],
    rewrite: Callable[[GraphModule, int], None],
    finish: Callable[[GraphModule], GraphModule],
) -> Callable[..., Any]:
    """At its first call, AOTAutograd traces `function`. `rewrite` gets the graph of forward and
    backward, with the number of the forward's results; `finish` gets each half."""
    from functorch.compile import aot_function, default_partition

    def partition(joint: GraphModule, inputs: Any, **options: Any) -> Any:
        rewrite(joint, options["num_fwd_outputs"])
        return default_partition(joint, inputs, **options)

    def compile_half(half: GraphModule, _: Any) -> Any:
        half = finish(half)
        half.graph.set_codegen(_BoxedCodeGen())  # so that inputs are freed at their last use
        half.recompile()
        run = functools.partial(half.forward)
        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def compile_forward(forward: GraphModule, inputs: Any) -> Any:
        rewrite(forward, len(forward.graph.output_node().args[0]))  # type: ignore[arg-type]
        return compile_half(forward, inputs)

    halves: Any = compile_half, compile_half, partition
    return aot_function(function, *halves, inference_compiler=compile_forward)


def is_module_state(placeholder: torch.fx.Node) -> bool:
    """Whether an input of Dynamo's graph is a parameter or a buffer."""
    return "_parameters_" in placeholder.name or "_buffers_" in placeholder.name


def mark_impure(module: torch.nn.Module) -> None:
    """Keeps FX's dead-code elimination from dropping calls of `module`."""
    module._is_impure = True  # type: ignore[assignment]


def is_profiler_running() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def compile_symbolically(
    prepare: Callable[[Callable[[int, bool], Any]], tuple[GraphModule, list[Any], list[Any]]],
) -> tuple[Any, Callable[[list[int]], bool]]:
    """Compiles with Inductor for symbolic sizes, and without Dynamo.

    `prepare` runs on fake tensors, and gets a function that makes a symbol from a value and whether
    it is a size. It returns a module, its inputs, and all the numbers that describe those. The
    result is the compiled module, and a test of whether it is right for other such numbers.
    """
    from torch._dynamo.source import LocalSource  # slow to import

    environment = ShapeEnv(duck_shape=False)
    sources: list[LocalSource] = []

    def new_symbol(hint: int, is_size: bool) -> Any:
        sources.append(source := LocalSource(f"symbol_{len(sources)}"))
        create: Any = environment.create_unspecified_symbol
        create = environment.create_symbol if is_size else create
        symbol = create(hint, source, DimDynamic.DYNAMIC)
        return environment.create_symintnode(symbol, hint=hint, source=source)

    with outside_tracing(), autograd_bookkeeping(True):
        with FakeTensorMode(shape_env=environment), enable_python_dispatcher():
            module, examples, numbers = prepare(new_symbol)
            module(*examples)  # Inductor's cache expects the graph's own guards to be there already
        compiled = compile_with_inductor(module, examples)
    text = environment.produce_guards_expression(numbers, ignore_static=False) or "True"
    guards, names = compile(text, "<guards>", "eval"), [f"t{at}" for at in range(len(numbers))]
    return compiled, lambda new: eval(
        guards, SYMPY_INTERP, {"L": dict(zip(names, new, strict=True))}
    )
