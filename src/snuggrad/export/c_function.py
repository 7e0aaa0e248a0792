"""Prints one function of an export as C: its declaration, its checks, and its script."""

from __future__ import annotations

from collections.abc import Iterator

from snuggrad.core.index import Size, Var, evaluate
from snuggrad.engine.control import Choose, Repeat, RepeatWhile, Script, clipped
from snuggrad.engine.program import Program
from snuggrad.export.bundle import Function, Port
from snuggrad.export.c_text import distinct, expression, identifier, literal, type_of
from snuggrad.export.layout import Layout
from snuggrad.planning.plan import Home, Place


class CBuffer:
    """A pointer that the caller passes."""

    def __init__(self, port: Port, role: str, name: str, owner: CFunction) -> None:
        self.port, self.role, self.name = port, role, name
        self.type = type_of(port.dtype)
        self.shape = ", ".join(map(owner.text, port.shape))
        self.nbytes = owner.text(port.nbytes)
        example = evaluate(port.nbytes, dict(owner.function.sizes))
        self.example_count = example // port.dtype.itemsize

    @property
    def declaration(self) -> str:
        return f"{'const ' if self.role == 'in' else ''}{self.type} *{self.name}"


class CFunction:
    def __init__(self, function: Function, layout: Layout) -> None:
        export = layout.bundle.name
        self.function, self.name, self._layout = function, f"{export}_{function.name}", layout
        symbols = [x for x, _ in function.sizes]
        names = distinct(identifier("n", x.text) for x in symbols)
        self.sizes: dict[Var, str] = dict(zip(symbols, names, strict=True))
        self._names = dict(self.sizes)
        ports = [(x, "inout" if function.writes(x) else "in") for x in function.arguments]
        ports += [(x, "out") for x in function.results]
        names = distinct(identifier(role, " ".join(map(str, x.route))) for x, role in ports)
        self.buffers = [CBuffer(*x, name, self) for x, name in zip(ports, names, strict=True)]
        self.parameters = [
            f"{export} *instance",
            *(x.declaration for x in self.buffers),
            *(f"int64_t {x}" for x in self.sizes.values()),
        ]

    def text(self, size: Size) -> str:
        return expression(size, self._names)

    def body(self) -> Iterator[str]:
        function = self.function
        for symbol, name in self.sizes.items():
            message = f"{name} must be from {symbol.low} to {symbol.high}."
            yield f"if ({name} < {symbol.low} || {name} > {symbol.high})"
            yield f"  return failure(SNUGGRAD_BAD_SIZE, {literal(message)});"
        for size, message in function.requirements:
            yield f"if ({self.text(size)} < 0)"
            yield f"  return failure(SNUGGRAD_BAD_SIZE, {literal(message)});"
        yield "const Buffer buffers[] = {"
        yield from (f"  {x}," for x in self._buffers())
        yield "  {NULL, 0, 0, END},"
        yield "};"
        yield "snuggrad_status status = begin(instance, buffers);"
        yield "if (status.code) return status;"
        yield "Instance *self = instance;"
        if function.program.state and self._layout.bundle.generation:
            yield "self->common.known = 0;"
        refusal = f"fail(self, SNUGGRAD_BAD_INDEX, {literal(function.bad_index)});"
        if test := function.index_test:
            yield from self._run(test, "test_")
            yield f"if ({self._is_set(test, Place(Home.OUTPUT, 0))}) {refusal}"
        if function.reports_faults:
            yield "clear(self, FAULT);"
        yield from self._run(function.program, "")
        if function.reports_faults:
            yield f"if (has_fault(self)) {refusal}"
        yield "return end(self, buffers);"

    def _buffers(self) -> Iterator[str]:
        """Kernels write a new result in place. One that is an input, or a repeat, is copied."""
        placed, written = self._layout.placed[id(self.function.program)], set[Place]()
        for x in self.buffers:
            access, place = x.role.upper(), x.port.place
            if x.role == "out" and (place.home is Home.INPUT or place in written):
                access = "COPY"
            written.add(place)
            yield f"{{(void *){x.name}, (size_t)({x.nbytes}), {placed.blocks[place]}, {access}}}"

    def _run(self, program: Program, prefix: str) -> Iterator[str]:
        placed = self._layout.placed[id(program)]
        symbols = (f"(uint64_t)({self.text(x)})" for x in program.symbols)
        if words := [*(f"{x:#x}u" for x in self.function.numbers), *symbols]:
            yield f"const uint64_t {prefix}words[] = {{{', '.join(words)}}};"
            yield f"put(self, PARAMETERS, {prefix}words, sizeof {prefix}words);"
        yield f"const int64_t {prefix}shifts[] = {{{', '.join(map(self.text, placed.shifts))}}};"
        yield f"bind_steps(self, {placed.first_step}, {len(program.steps)}, {prefix}shifts);"
        for number in range(program.copies):
            at, is_constant = placed.first_step + number, number in placed.constant_copies
            yield f"launch_once(self, {at});" if is_constant else f"launch(self, {at}, 1, 1);"
        script = clipped(program.script, range(program.copies, len(program.steps)))
        yield from self._script(program, script, 0)

    def _is_set(self, program: Program, flag: Place) -> str:
        return "is_set(self, {}, {})".format(*self._layout.placed[id(program)].locate(flag))

    def _script(self, program: Program, script: Script, depth: int) -> Iterator[str]:
        """What `engine.control.follow` does."""
        first = self._layout.placed[id(program)].first_step

        def inner(script: Script) -> Iterator[str]:
            return (f"  {line}" for line in self._script(program, script, depth + 1))

        for item in script:
            match item:
                case range():
                    yield f"launch(self, {first + item.start}, {len(item)}, 1);"
                case Repeat(count, _, _, (range() as steps,)):
                    yield f"launch(self, {first + steps.start}, {len(steps)}, {self.text(count)});"
                case Repeat(count, step, reverse, body):
                    name, stop = f"step{depth}", self.text(count)
                    self._names[step] = name
                    if reverse:
                        yield f"for (int64_t {name} = ({stop}) - 1; {name} >= 0; {name}--) {{"
                    else:
                        yield f"for (int64_t {name} = 0; {name} < {stop}; {name}++) {{"
                    yield from inner(body)
                    yield "}"
                case RepeatWhile(test, flag, body):
                    yield "for (;;) {"
                    yield from inner(test)
                    yield f"  if (!{self._is_set(program, flag)}) break;"
                    if self.function.reports_faults:  # which may have made the loop endless
                        yield "  if (has_fault(self)) break;"
                    yield from inner(body)
                    yield "}"
                case Choose(flag, (if_false, if_true)):
                    yield f"if ({self._is_set(program, flag)}) {{"
                    yield from inner(if_true)
                    yield "} else {"
                    yield from inner(if_false)
                    yield "}"
