"""FLOPs and seconds as sympy expressions. Each `Formula` prints, and can be called."""

from typing import Any

import sympy

outputs, inner = sympy.symbols("outputs inner", positive=True)
heads, queries, keys, width, visible = sympy.symbols("heads queries keys width visible")
flops, nbytes, ranks = sympy.symbols("flops nbytes ranks", nonnegative=True)
flop_rate, bandwidth, latency = sympy.symbols("flop_rate bandwidth latency", positive=True)


class Formula:
    def __init__(self, expression: sympy.Expr) -> None:
        self.expression = expression
        self._function = sympy.lambdify(
            sorted(expression.free_symbols, key=str), expression, "math"
        )

    def __call__(self, **values: Any) -> Any:
        """Returns a float, or an expression if the values are symbolic."""
        result = self._function(**values)
        return result if isinstance(result, sympy.Basic) else float(result)

    def __repr__(self) -> str:
        return str(self.expression)


# Matrix products and convolutions: each output sums `inner` products.
PRODUCT_FLOPS = Formula(2 * outputs * inner)

# Two products forward, and five backward with the scores recomputed. `visible` is 1/2 if causal.
ATTENTION_FLOPS = Formula(4 * heads * queries * keys * width * visible)
ATTENTION_BACKWARD_FLOPS = Formula(sympy.Rational(5, 2) * ATTENTION_FLOPS.expression)

# A roofline, after the launch.
KERNEL_SECONDS = Formula(latency + sympy.Max(flops / flop_rate, nbytes / bandwidth))

SEND_SECONDS = Formula(latency + nbytes / bandwidth)

# A ring passes on all but one rank's piece: once to gather or to scatter, twice to all-reduce.
_RING = (ranks - 1) / ranks * nbytes / bandwidth
GATHER_SECONDS = Formula(latency + _RING)
ALL_REDUCE_SECONDS = Formula(latency + 2 * _RING)
