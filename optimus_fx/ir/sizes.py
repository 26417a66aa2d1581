"""Sizes that vary from microbatch to microbatch, as sympy expressions.

A graph runs with a tuple of *sizes*, and the symbol `s3` stands for `sizes[3]`. Expressions compare
by their form: equal ones are equal for every microbatch, but unequal ones may agree by chance.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from optimus_fx.torch_private import as_python, tree_leaves, tree_map

Size = Any  # an int, or an expression
Sizes = tuple[int, ...]
_STAND_IN = 2  # replaces a symbolic size where only the memory order matters
# A lowered graph's last size. It is 1 on the last rank of the LLM's TP group, and 0 on the others.
IS_LAST_RANK = sympy.Symbol("is_last_rank", integer=True, nonnegative=True)


def symbol(index: int) -> sympy.Symbol:
    return sympy.Symbol(f"s{index}", integer=True, positive=True)


def index_of(size: sympy.Symbol) -> int:
    return -1 if size == IS_LAST_RANK else int(size.name[1:])


def is_symbolic(size: object) -> bool:
    return isinstance(size, sympy.Basic)


def plain(size: Size) -> Size:
    """Returns `size` as a Python number if it has no symbol, and unchanged otherwise."""
    return evaluate(size, ()) if is_symbolic(size) and not size.free_symbols else size


@functools.lru_cache(maxsize=1 << 14)
def quotient(dividend: Size, divisor: Size) -> Size | None:
    """Returns the exact quotient, or None unless it is a whole number for every microbatch."""
    if not is_symbolic(dividend) and not is_symbolic(divisor):
        return None if dividend % divisor else dividend // divisor
    ratio = sympy.sympify(dividend) / divisor
    ratio = sympy.cancel(ratio) if ratio.has(sympy.Add) else ratio
    return plain(ratio) if ratio.as_numer_denom()[1] == 1 else None


@functools.lru_cache(maxsize=1 << 14, typed=True)
def cancelled(size: Size) -> Size:
    """Carries out each floor division that is exact. PyTorch leaves `s**2 // s` as it is."""

    def is_exact(term: Any) -> bool:
        return term.func.__name__ == "FloorDiv" and quotient(*term.args) is not None

    if not is_symbolic(size):
        return size
    return size.replace(is_exact, lambda term: sympy.sympify(quotient(*term.args)))


@functools.lru_cache(maxsize=1 << 14, typed=True)
def _code(size: Any) -> str:
    return as_python(size) if is_symbolic(size) else repr(size)


def _compiled(body: str, expressions: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
    symbols = set().union(*(size.free_symbols for size in set(expressions) if is_symbolic(size)))
    lines = "".join(f"    {name} = sizes[{index_of(name)}]\n" for name in symbols)
    names: dict[str, Any] = {"math": math, "torch": torch, "__name__": __name__}
    exec(f"def sizes_of(sizes):\n{lines}    return {body}", names)
    return names["sizes_of"]


def evaluator(expressions: Sequence[Size]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """A function from a graph's sizes to the values of `expressions`."""
    return _compiled(f"({''.join(f'{_code(size)}, ' for size in expressions)})", expressions)


evaluator_of_shape = functools.lru_cache(maxsize=1024)(evaluator)


def checker(conditions: Sequence[Any]) -> Callable[[Sequence[int]], bool]:
    """Compiles a test of `conditions`. It stops at a failure, as a later one may divide by zero."""
    return _compiled(" and ".join(f"({_code(test)})" for test in conditions) or "True", conditions)


@functools.lru_cache(maxsize=1 << 14)
def _evaluator_of(size: sympy.Basic) -> Callable[[Sequence[Any]], Any]:
    return _compiled(_code(size), [size])


def evaluate(size: Any, sizes: Sequence[Any]) -> Any:
    """Returns an expression's value at `sizes`. Anything else is returned unchanged."""
    return _evaluator_of(size)(sizes) if is_symbolic(size) else size


def substitute(size: Any, symbols: Mapping[sympy.Symbol, Size]) -> Any:
    return plain(size.xreplace(symbols)) if is_symbolic(size) else size


@dataclass(frozen=True, eq=False)
class SymbolicTensor:
    """Takes a meta tensor's place where a size varies. `example` has its type and layout."""

    shape: tuple[Size, ...]
    example: torch.Tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.example.dtype

    @property
    def device(self) -> torch.device:
        return self.example.device

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> Size:
        return plain(math.prod(self.shape))

    def element_size(self) -> int:
        return self.example.element_size()

    def is_floating_point(self) -> bool:
        return self.example.is_floating_point()


def is_tensor(val: object) -> bool:
    return isinstance(val, torch.Tensor | SymbolicTensor)


def example_of(val: Any) -> torch.Tensor:
    """A tensor with the layout of `val`, though perhaps not with its sizes."""
    return val.example if isinstance(val, SymbolicTensor) else val


def memory_order(val: Any) -> tuple[int, ...]:
    """Returns a value's dimensions as they lie in memory, the outermost first."""
    example = example_of(val)
    return tuple(sorted(range(example.dim()), key=example.stride, reverse=True))


def blank(sizes: Sequence[Size], dtype: torch.dtype, order: Sequence[int] | None = None) -> Any:
    """Returns a dense value for a node, with its dimensions in this `order` in memory."""
    sizes = tuple(map(plain, sizes))
    numbers = [_STAND_IN if is_symbolic(size) else size for size in sizes]
    order = range(len(sizes)) if order is None else order
    example = torch.empty_permuted(numbers, tuple(order), dtype=dtype, device="meta")
    return SymbolicTensor(sizes, example) if any(map(is_symbolic, sizes)) else example


def resized(val: Any, change: Callable[[Size], Size]) -> Any:
    """Returns a node's value, or tuple of values, with `change` applied to each symbolic size."""
    if isinstance(val, tuple | list):
        return tuple(resized(item, change) for item in val)
    if not isinstance(val, SymbolicTensor):
        return val
    sizes, example = [change(size) for size in val.shape], val.example
    if any(map(is_symbolic, sizes)):
        return SymbolicTensor(tuple(sizes), example)
    if tuple(sizes) == example.shape:
        return example
    stored = [
        size if step else min(size, 1) for size, step in zip(sizes, example.stride(), strict=True)
    ]
    return blank(stored, val.dtype, memory_order(val)).expand(sizes)


def infer(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The value of a call, each of whose sizes must be a product of sizes that it is given.

    The call runs on meta tensors, with a prime in place of each symbolic factor. Factorising the
    result's sizes then says which of those they are made of.
    """
    leaves = tree_leaves((args, kwargs))
    given = [size for leaf in leaves for size in (leaf.shape if is_tensor(leaf) else [leaf])]
    if not any(map(is_symbolic, given)):
        return function(*args, **kwargs)
    fixed = math.prod(size for size in given if type(size) is int and size)
    unused = (prime for prime in sympy.primerange(101, 2000) if fixed % prime)
    primes: dict[sympy.Basic, int] = {}

    def encoded(size: Size) -> int:
        coefficient, powers = _factors(size)
        primes.update({base: next(unused) for base, _ in powers if base not in primes})
        return coefficient * math.prod(primes[base] ** power for base, power in powers)

    def decoded(number: int) -> Size:
        size = 1
        for base, prime in primes.items():
            while number and number % prime == 0:
                number, size = number // prime, size * base
        return sympy.expand(number * size) if is_symbolic(size) else number  # as tracing writes it

    def encode(leaf: Any) -> Any:
        if isinstance(leaf, SymbolicTensor):
            return blank(list(map(encoded, leaf.shape)), leaf.dtype, memory_order(leaf))
        return encoded(leaf) if is_symbolic(leaf) else leaf

    def decode(leaf: Any) -> Any:
        if not torch.is_tensor(leaf):
            return leaf
        return blank(list(map(decoded, leaf.shape)), leaf.dtype, memory_order(leaf))

    args, kwargs = tree_map(encode, (args, kwargs))
    return tree_map(decode, function(*args, **kwargs))


@functools.lru_cache(maxsize=4096)
def _factors(size: Size) -> tuple[int, list[tuple[sympy.Basic, int]]]:
    coefficient, rest = sympy.factor(size).as_coeff_Mul()
    powers = [] if rest == 1 else [factor.as_base_exp() for factor in sympy.Mul.make_args(rest)]
    if coefficient < 0:  # as in `8 - s0`
        return 1, [(size, 1)]
    return int(coefficient), [(base, int(power)) for base, power in powers]
