"""The Python types of the functions' arguments. The ops check their values.

Dynamo guards each global that a traced call reads, and evaluates those guards on every run. So the
usual type is tested first, and an option that is None reads nothing.
"""

from numbers import Integral, Real
from typing import Any

from torch import SymBool, SymFloat, SymInt
from torch.fx import Proxy


def expect(name: str, value: object, kind: Any, description: str) -> None:
    # A proxy of torch.fx.symbolic_trace may stand for anything.
    if not isinstance(value, kind) and not isinstance(value, Proxy):
        raise TypeError(f"{name} must be {description}, not {type(value)}")


def expect_optional(name: str, value: object, kind: Any, description: str) -> None:
    if value is not None:
        expect(name, value, kind, f"{description} or None")


def expect_bool(name: str, value: object) -> None:
    if value is not True and value is not False:
        expect(name, value, SymBool, "a bool")


def expect_integer(name: str, value: object, description: str = "an int") -> None:
    if value is True or value is False:
        raise TypeError(f"{name} must be {description}, not bool")
    if not isinstance(value, int):
        expect(name, value, (SymInt, Integral), description)
    if isinstance(value, (int, Integral)):
        _expect_64_bits(name, value)


def _expect_64_bits(name: str, value: Any) -> None:
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} is {value}, which does not fit in a signed 64-bit integer")


def as_number(name: str, value: Any, description: str = "a real number") -> Any:
    """The ops do not take NumPy's numbers, which Dynamo presents as arrays with no dims."""
    if isinstance(value, float):
        return value
    if isinstance(value, int):
        _expect_64_bits(name, value)
        return value
    if isinstance(value, Real) or (type(value).__name__ == "ndarray" and value.ndim == 0):
        return float(value)
    expect(name, value, (SymFloat, SymInt), description)
    return value
