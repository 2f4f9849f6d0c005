"""`--service-time` as arithmetic over a trace's columns.

Python's parser reads the text, but Python never runs it: only the nodes below are evaluated, and
only on floats, so no step can take long.
"""

import ast
import math
import operator
import warnings
from collections.abc import Callable, Mapping

from miniserve.exceptions import ConfigError

_MAX_LENGTH = 500
_OPERATORS: dict[type[ast.AST], Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., float]] = {"min": min, "max": max}
_ADVICE = "Use numbers, column names, + - * / **, parentheses, min and max."

_Evaluate = Callable[[Mapping[str, float]], float]


class Formula:
    def __init__(self, text: str) -> None:
        self.columns: list[str] = []
        """The names that it uses, as they are written."""
        if len(text) > _MAX_LENGTH:
            raise ConfigError(f"--service-time is longer than {_MAX_LENGTH} characters.")
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(text.strip(), mode="eval")
            self._evaluate = self._compile(tree.body)
        except (SyntaxError, ValueError, OverflowError, RecursionError):
            raise ConfigError(f"--service-time {text!r} is not arithmetic. {_ADVICE}") from None

    def seconds(self, values: Mapping[str, float]) -> float:
        """NaN if it has no value, as after a division by zero."""
        try:
            return self._evaluate(values)
        except (ArithmeticError, ValueError):
            return math.nan

    def _compile(self, node: ast.expr) -> _Evaluate:
        match node:
            case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
                number = float(value)
                return lambda values: number
            case ast.Name(id=name):
                if name not in self.columns:
                    self.columns.append(name)
                return operator.itemgetter(name)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self._apply(_OPERATORS[type(op)], [left, right])
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return self._apply(_OPERATORS[type(op)], [operand])
            case ast.Call(ast.Name(id=name), [_, _, *_] as arguments, []) if name in _FUNCTIONS:
                return self._apply(_FUNCTIONS[name], arguments)
        raise SyntaxError

    def _apply(self, function: Callable[..., float], nodes: list[ast.expr]) -> _Evaluate:
        operands = [self._compile(node) for node in nodes]
        return lambda values: function(*[operand(values) for operand in operands])


def parse_service_time(text: str) -> float | Formula:
    """A number of seconds if the text uses no column."""
    formula = Formula(text)
    if formula.columns:
        return formula
    return formula.seconds({})
