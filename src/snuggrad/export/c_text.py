"""Names, messages and sizes as C. Nothing from a model reaches the C text by another way."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping

from snuggrad.core import index
from snuggrad.core.dtypes import DType, bool_, float32, float64
from snuggrad.core.index import Size, Var

MAX_NAME = 60


def identifier(prefix: str, text: str) -> str:
    """The prefix keeps it apart from keywords, macros and the C library."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return "_".join([prefix, *re.findall("[a-z0-9]+", plain.lower())])[:MAX_NAME].rstrip("_")


def distinct(names: Iterable[str]) -> list[str]:
    found: dict[str, None] = {}
    for name in names:
        own, number = name, 1
        while own in found:
            own = f"{name}_{(number := number + 1)}"
        found[own] = None
    return list(found)


def literal(text: str) -> str:
    """With no quote, backslash or trigraph of its own."""
    data = text.encode(errors="replace")
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda x: b"\\%03o" % x[0][0], data).decode()
    return '"' + escaped.replace("\\012", "\\n") + '"'


def type_of(dtype: DType) -> str:
    """16-bit floats are their bits."""
    others = {bool_: "bool", float32: "float", float64: "double"}
    return others.get(dtype) or ("uint16_t" if dtype.is_half else f"{dtype.name}_t")


def expression(size: Size, names: Mapping[Var, str]) -> str:
    def of_atom(atom: index.Atom) -> str:
        match atom:
            case Var():
                return names[atom]
            case index.Within():
                return f"({expression(atom.value, names)})"
        operands = ", ".join(expression(x, names) for x in atom.parts)
        return f"{type(atom).__name__.lower()}_of({operands})"

    terms = (
        " * ".join([*map(of_atom, atoms), *([str(factor)] if factor != 1 or not atoms else [])])
        for atoms, factor in index.terms_of(size)
    )
    return " + ".join(terms) or "0"
