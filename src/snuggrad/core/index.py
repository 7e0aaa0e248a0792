"""Symbolic integer expressions with bounds (range analysis): tensor sizes and indices.

An expression is a polynomial over atoms, kept in one canonical form, so that equal forms compare
equal and anything constant is a plain `int`. Division rounds down, as in Python.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

from snuggrad.core.forks import fork_safe_lock

Size: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"


class Expr:
    """An integer that is not known until a program runs, between `low` and `high` inclusive."""

    terms: Terms
    low: int
    high: int
    variables: frozenset[Var]

    def __add__(self, other: Size) -> Size:
        return _from_terms((*self.terms, *terms_of(other)))

    def __mul__(self, other: Size) -> Size:
        return _multiplied(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return divide(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return divide(other, self)[1]


class Sum(Expr):
    """Products of atoms, each with a coefficient. The empty product is the constant term."""

    def __init__(self, terms: Terms) -> None:
        self.terms, self._hash = terms, hash(terms)
        ranges = [term_range(*term) for term in terms]
        self.low, self.high = sum(low for low, _ in ranges), sum(high for _, high in ranges)
        self.variables = frozenset(v for atoms, _ in terms for a in atoms for v in a.variables)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sum) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Sum, (self.terms,)

    def __repr__(self) -> str:
        parts = [
            "*".join([*map(repr, atoms), *([str(factor)] if factor != 1 or not atoms else [])])
            for atoms, factor in self.terms
        ]
        return f"({' + '.join(parts)})".replace("+ -", "- ")


_A = TypeVar("_A", bound="Atom")
_atoms: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
_atoms_lock = fork_safe_lock()


class Atom(Expr):
    """A factor of a polynomial's terms. Atoms are interned, so they hash by identity."""

    parts: tuple[Any, ...]
    text: str
    top: Size  # a symbolic upper bound, whereas `high` is a constant

    @classmethod
    def of(cls: type[_A], *parts: Any) -> _A:
        with _atoms_lock:
            atom: _A | None = _atoms.get((cls, parts))
            if atom is None:
                atom = _atoms[cls, parts] = cls(*parts)
                atom.parts = parts
            return atom

    def _describe(self, text: str, least: int, top: Size, *operands: Size) -> None:
        self.text, self.low, self.top, self.high = text, least, top, high(top)
        self.variables = frozenset(v for operand in operands for v in variables(operand))
        self.terms = terms_of(least) if least == top else (((self,), 1),)

    def rebuilt(self, visit: Callable[[Size], Size]) -> Size:
        """The same operation on what `visit` makes of its operands."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).of, self.parts

    def __repr__(self) -> str:
        return self.text


class Var(Atom):
    """A position along an axis or a loop, or a symbol: a size that is fixed for a whole call."""

    def __init__(self, name: str, least: int, top: Size, is_symbol: bool) -> None:
        self._describe(name, least, top)
        self.name = "symbol" if is_symbol else name  # users name symbols, so only `text` has that
        self.is_symbol, self.variables = is_symbol, frozenset({self})

    @property
    def extent(self) -> Size:
        return self.top + 1


class Division(Atom):
    numerator: Size
    divisor: Size

    def as_unsigned(self) -> tuple[Size, Size, int]:
        """Operands that unsigned division can take, and by how much its quotient is too large."""
        lift = max(-(low(self.numerator) // max(low(self.divisor), 1)), 0)
        return self.numerator + lift * self.divisor, -minimum(-self.divisor, -1), lift


class Quotient(Division):
    def __init__(self, numerator: Size, divisor: Size) -> None:
        self.numerator, self.divisor = numerator, divisor
        divisors = max(low(divisor), 1), max(high(divisor), 1)
        corners = [n // d for n in (low(numerator), high(numerator)) for d in divisors]
        whole, rest = _split_multiples(_extreme(numerator, largest=True) + 1, divisor)
        top = whole - 1 if rest == 0 and high(whole) - 1 <= max(corners) else max(corners)
        self._describe(f"({numerator}//{divisor})", min(corners), top, numerator, divisor)

    def rebuilt(self, visit: Callable[[Size], Size]) -> Size:
        return divide(visit(self.numerator), visit(self.divisor))[0]


class Remainder(Division):
    def __init__(self, numerator: Size, divisor: Size) -> None:
        self.numerator, self.divisor = numerator, divisor
        # An empty axis divides like one of length one, so that its remainder is seen not to fit.
        top = -minimum(1 - (divisor if is_fixed(divisor) else high(divisor)), 0)
        self._describe(f"({numerator}%{divisor})", 0, top, numerator, divisor)

    def rebuilt(self, visit: Callable[[Size], Size]) -> Size:
        return divide(visit(self.numerator), visit(self.divisor))[1]


class Minimum(Atom):
    def __init__(self, left: Size, right: Size) -> None:
        self.left, self.right = left, right
        least, top = min(low(left), low(right)), min(high(left), high(right))
        self._describe(f"min({left}, {right})", least, top, left, right)

    def rebuilt(self, visit: Callable[[Size], Size]) -> Size:
        return minimum(visit(self.left), visit(self.right))


class Within(Atom):
    """`value`, assumed to lie in `range(extent)` wherever it is used."""

    def __init__(self, value: Size, extent: Size) -> None:
        self.value = value
        self._describe(f"within({value}, {extent})", 0, extent - 1, value)

    def rebuilt(self, visit: Callable[[Size], Size]) -> Size:
        return visit(self.value)


def symbol(name: str, least: int, most: int) -> Var:
    return Var.of(name, least, most, True)


def counter(name: str, extent: Size) -> Var:
    """A variable that runs over `range(extent)`."""
    return Var.of(name, 0, extent - 1, False)


def within(value: Size, extent: Size) -> Size:
    """Assume that `value` lies in `range(extent)`, until the next `substitute`."""
    if is_nonnegative(value) and is_nonnegative(extent - 1 - value):
        return value
    return Within.of(value, extent) + 0


def low(size: Size) -> int:
    return size if isinstance(size, int) else size.low


def high(size: Size) -> int:
    return size if isinstance(size, int) else size.high


def variables(size: Size) -> frozenset[Var]:
    return frozenset() if isinstance(size, int) else size.variables


def is_fixed(size: Size) -> bool:
    """Whether `size` stays the same for a whole call: it has no variable but symbols."""
    return all(var.is_symbol for var in variables(size))


def terms_of(size: Size) -> Terms:
    if isinstance(size, int):
        return (((), size),) if size else ()
    return size.terms


def term_range(atoms: Monomial, factor: int) -> tuple[int, int]:
    least = most = factor
    for atom in atoms:
        corners = least * atom.low, least * atom.high, most * atom.low, most * atom.high
        least, most = min(corners), max(corners)
    return least, most


def reach(size: Size) -> int:
    """A bound on the magnitude of every partial result in computing `size`."""
    total, inner = 0, [0]
    for atoms, factor in terms_of(size):
        total += max(map(abs, term_range(atoms, factor)))
        inner += [reach(x) for a in atoms if isinstance(a, Division) for x in a.as_unsigned()]
    return max(total, *inner)


def recombined(size: Size) -> Size:
    """`size` with `n // d * d + n % d` written as `n`."""
    for atoms, factor in terms_of(size):
        if len(atoms) == 1 and isinstance(rest := atoms[0], Remainder):
            whole = rest.numerator // rest.divisor * rest.divisor
            shorter = size + factor * (rest.numerator - whole - rest)
            if _divisions(shorter) < _divisions(size):
                return recombined(shorter)
    return size


def _divisions(size: Size) -> int:
    return sum(isinstance(atom, Division) for atoms, _ in terms_of(size) for atom in atoms)


def is_nonnegative(size: Size) -> bool:
    """True if that can be proven. False means only that it could not be."""
    return low(size) >= 0 or (high(size) >= 0 and low(_extreme(size, largest=False)) >= 0)


def minimum(a: Size, b: Size) -> Size:
    if is_nonnegative(b - a):
        return a
    return b if is_nonnegative(a - b) else Minimum.of(a, b) + 0


def ceil_divide(numerator: Size, divisor: Size) -> Size:
    return (numerator + divisor - 1) // divisor


def stride_along(size: Size, var: Var) -> Size | None:
    """How much `size` grows with each step of `var`, or None if not by a constant amount."""
    stride: Size = 0
    for atoms, factor in terms_of(size):
        varying = [atom for atom in atoms if var in atom.variables]
        if varying == [var]:
            stride += _from_terms(((tuple(a for a in atoms if a is not var), factor),))
        elif varying:
            return None
    return stride


def substitute(size: Size, values: Mapping[Var, Size]) -> Size:
    """Replace variables, drop the assumptions of `within`, and simplify again."""

    def visit(part: Size) -> Size:
        if isinstance(part, int):
            return part
        total: Size = 0
        for atoms, factor in part.terms:
            term: Size = factor
            for atom in atoms:
                term *= values.get(atom, atom) if isinstance(atom, Var) else atom.rebuilt(visit)
            total += term
        return total

    return visit(size)


def evaluate(size: Size, values: Mapping[Var, int]) -> int:
    """The value of `size`, given those of all its variables."""
    if isinstance(size, int):
        return size
    total = 0
    for atoms, term in size.terms:
        for atom in atoms:
            value = (
                values[atom]
                if isinstance(atom, Var)
                else atom.rebuilt(lambda x: evaluate(x, values))
            )
            term *= low(value)
        total += term
    return total


def divide(numerator: Size, divisor: Size) -> tuple[Size, Size]:
    """`divmod` for a positive divisor, with as little left to do at run time as bounds allow."""
    if isinstance(numerator, int) and isinstance(divisor, int):
        return divmod(numerator, divisor) if divisor else (0, 0)  # an empty axis has no positions
    return _divide(numerator, divisor)


@functools.lru_cache(maxsize=1 << 13)
def _divide(numerator: Size, divisor: Size) -> tuple[Size, Size]:
    if divisor == 0:
        return 0, 0
    whole, rest = _split_multiples(numerator, divisor)
    if is_nonnegative(rest) and is_nonnegative(divisor - 1 - rest):
        return whole, rest
    if isinstance(divisor, int) and (same := low(rest) // divisor) == high(rest) // divisor:
        return whole + same, rest - same * divisor
    # Low digits that cannot carry stay out of the division: (4a + b) // 8 is a // 2 for b < 4.
    for unit, units in _common_factors(rest, divisor):
        coarse, fine = _split_multiples(rest, unit)
        is_digit = high(fine) < unit if isinstance(unit, int) else is_nonnegative(unit - 1 - fine)
        if low(fine) >= 0 and is_digit:
            quotient, remainder = divide(coarse, units)
            return whole + quotient, remainder * unit + fine
    quotient, remainder = Quotient.of(rest, divisor), Remainder.of(rest, divisor)
    if isinstance(rest, Quotient):
        quotient = rest.numerator // (rest.divisor * divisor)
    if isinstance(rest, Remainder) and _split_multiples(rest.divisor, divisor)[1] == 0:
        remainder = rest.numerator % divisor
    return whole + quotient, remainder + 0


def _common_factors(size: Size, divisor: Size) -> Iterator[tuple[Size, Size]]:
    """Factors that `divisor` shares with a term of `size`, each with the other factor."""
    common = math.gcd(*(factor for _, factor in terms_of(divisor)))
    for unit in sorted({math.gcd(f, common) for _, f in terms_of(size)} - {1}, reverse=True):
        yield unit, divisor // unit
    for varying, stride in coefficients_of(size).items() if isinstance(divisor, Expr) else ():
        is_dynamic = varying and isinstance(stride, Expr) and stride.low >= 0
        if is_dynamic and (units := exact_quotient(divisor, stride)) and low(units) >= 0:
            yield stride, units


def _split_multiples(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Write `size` as `whole * divisor + rest`, moving whole terms only."""
    if isinstance(divisor, int):
        terms = terms_of(size)
        whole = _from_terms(tuple((a, f // divisor) for a, f in terms if not a or f % divisor == 0))
        return whole, size - whole * divisor
    whole = 0
    for varying, coefficient in coefficients_of(size).items():
        whole += (exact_quotient(coefficient, divisor) or 0) * _from_terms(((varying, 1),))
    return whole, size - whole * divisor


def coefficients_of(size: Size) -> dict[Monomial, Size]:
    """Terms that share their varying atoms have one polynomial of symbols as their coefficient."""
    coefficients: dict[Monomial, Size] = {}
    for atoms, factor in terms_of(size):
        varying = tuple(atom for atom in atoms if not is_fixed(atom))
        fixed = _from_terms(((tuple(atom for atom in atoms if is_fixed(atom)), factor),))
        coefficients[varying] = coefficients.get(varying, 0) + fixed
    return coefficients


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """Long division of polynomials, or None if something is left over."""
    if divisor == 0:
        return None
    leading_atoms, leading_factor = terms_of(divisor)[0]
    quotient: Size = 0
    while size != 0:
        atoms, factor = terms_of(size)[0]
        left = list(atoms)
        for atom in leading_atoms:
            if atom not in left:
                return None
            left.remove(atom)
        if factor % leading_factor:
            return None
        step = _from_terms(((tuple(left), factor // leading_factor),))
        quotient, size = quotient + step, size - step * divisor
    return quotient


def _extreme(size: Size, largest: bool) -> Size:
    """A bound on `size` in terms of symbols alone."""
    total: Size = 0
    for atoms, factor in terms_of(size):
        if any(atom.low < 0 for atom in atoms):
            total += term_range(atoms, factor)[largest]
            continue
        term: Size = factor
        for atom in atoms:
            term *= atom if is_fixed(atom) else atom.top if (factor > 0) == largest else atom.low
        total += term
    return total


@functools.lru_cache(maxsize=1 << 13)
def _multiplied(left: Expr, right: Size) -> Size:
    return _from_terms(
        tuple(
            (tuple(sorted(a + b, key=repr)) if a and b else a + b, x * y)
            for a, x in left.terms
            for b, y in terms_of(right)
        )
    )


@functools.lru_cache(maxsize=1 << 13)
def _from_terms(terms: Terms) -> Size:
    merged: dict[Monomial, int] = {}
    for atoms, factor in terms:
        merged[atoms] = merged.get(atoms, 0) + factor
    kept = [term for term in merged.items() if term[1]]
    match kept:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((atom,), 1)]:
            return atom
    # Highest degree first, which long division relies on.
    return Sum(tuple(sorted(kept, key=lambda term: (-len(term[0]), [a.text for a in term[0]]))))
