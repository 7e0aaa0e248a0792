"""The printer and verifier for kernels."""

from __future__ import annotations

from snuggrad.core.errors import VerificationError
from snuggrad.core.index import variables
from snuggrad.core.operators import result_dtype
from snuggrad.fusion import kernel as ir
from snuggrad.fusion.kernel import Kernel


def kernel_name(kernel: Kernel) -> str:
    """The anchor and its largest extents, such as `rows_12x1024`."""
    if isinstance(kernel.anchor, ir.UserSource):
        return kernel.anchor.user.name
    if isinstance(kernel.anchor, ir.OnHost):
        return ("wait for " if kernel.anchor.is_wait else "") + kernel.anchor.step.name
    if isinstance(kernel.anchor, ir.Nested):
        return str(kernel.anchor.region)
    extents = [str(axis.high + 1) for axis in kernel.axes if axis.high] or ["1"]
    return f"{type(kernel.anchor).__name__.lower()}_{'x'.join(extents)}"


def format_kernel(kernel: Kernel) -> str:
    if isinstance(kernel.anchor, ir.UserSource):
        return repr(kernel.anchor.user)
    axes = ", ".join(f"{axis} < {axis.extent}" for axis in kernel.axes)
    lines = [f"{type(kernel.anchor).__name__.lower()}({axes})"]
    lines += [
        f"  %{n}: {v.dtype} = {_format_value(v, kernel)}" for n, v in enumerate(kernel.values)
    ]
    lines += [f"  ${s.operand}[{s.offset}] = %{s.value}" for s in kernel.stores]
    return "\n".join(lines)


def _format_value(value: ir.Value, kernel: Kernel) -> str:
    def when(conditions: ir.Conditions) -> str:
        return "".join(f" if {condition} >= 0" for condition in conditions)

    match value, kernel.anchor:
        case ir.Literal(dtype, bits), _:
            return str(dtype.decode(bits))
        case ir.Position(_, index), _:
            return str(index)
        case ir.Holds(_, conditions), _:
            return f"true{when(conditions)}"
        case ir.Load(_, operand, offset, valid), _:
            return f"${operand}[{offset}]{when(valid)}"
        case ir.Lookup(_, var, argument, valid), _:
            return f"let {var} = %{argument} < {var.extent}{when(valid)}"
        case ir.Reduction(_, op, argument), _:
            return f"{op} %{argument} over column"
        case ir.Product(), ir.Contraction(left=left, right=right):
            return f"add %{left} * %{right} over depth"
        case ir.Product(), ir.Draw(score=score, peak=peak, value=settings):
            return f"draw from %{score} with peaks %{peak} and settings %{settings}"
        case ir.Product(_, part), ir.Attention(scale=scale, diagonal=diagonal, operands=operands):
            named = " ".join(f"{name}=%{ref}" for name, ref in operands)
            return f"{part} of attention {named} scale={scale} diagonal={diagonal}"
    name = value.op.value if isinstance(value, ir.Apply) else type(value).__name__.lower()
    return " ".join([name, *(f"%{argument}" for argument in ir.arguments_of(value))])


def verify_kernel(kernel: Kernel) -> None:
    def require(condition: bool, complaint: str) -> None:
        if not condition:
            raise VerificationError(f"{complaint}:\n{format_kernel(kernel)}")

    known = {*kernel.axes, *kernel.symbols, *kernel.lookups}
    require(all(variables(index) <= known for index in kernel.indices()), "An index is unbound")
    for ref, value in enumerate(kernel.values):
        require(all(source < ref for source in kernel.sources[ref]), "A value is used too early")
        match value:
            case ir.Load(dtype, operand):
                require(kernel.operands[operand].dtype is dtype, "A load has the wrong dtype")
            case ir.Apply(dtype, op, arguments):
                operand_dtype = kernel.values[arguments[-1]].dtype
                require(result_dtype(op, operand_dtype) is dtype, "A result has the wrong dtype")
            case ir.Reduction():
                require(isinstance(kernel.anchor, ir.Rows), "A reduction has no rows")
            case ir.Product():
                require(
                    isinstance(kernel.anchor, ir.Contraction | ir.Draw | ir.Attention),
                    "A product has no anchor",
                )
    require(bool(kernel.stores), "Nothing is stored")
    for store in kernel.stores:
        stored = kernel.values[store.value].dtype
        require(kernel.operands[store.operand].dtype is stored, "A store has the wrong dtype")
