"""Real faults for one candidate of a search. Its workers import this."""

import dataclasses
import os
import time

from snuggrad.core.system import KILL_SIGNAL
from snuggrad.search import builders


def with_body(source, body):
    text = f"define void @{source.name}(ptr %buffers, i64 %group, ptr %scratch) {{\n{body}\n}}"
    return dataclasses.replace(source, text=text)


def with_ending(source, buffer, element):
    """A kernel that does its work, and then stores a stray value."""
    work = source.text.replace(f"define void @{source.name}(", "define void @work(")
    body = f"""call void @work(ptr %buffers, i64 %group, ptr %scratch)
        %slot = getelementptr ptr, ptr %buffers, i64 {buffer}
        %start = load ptr, ptr %slot
        %at = getelementptr float, ptr %start, i64 {element}
        store volatile float 7.0, ptr %at
        ret void"""
    return dataclasses.replace(source, text=f"{work}\n{with_body(source, body).text}")


def skipping_odd_sizes(source):
    work = source.text.replace(f"define void @{source.name}(", "define void @work(")
    body = """%slot = getelementptr ptr, ptr %buffers, i64 2
        %at = load ptr, ptr %slot
        %size = load i64, ptr %at
        %odd = trunc i64 %size to i1
        br i1 %odd, label %end, label %go
    go:
        call void @work(ptr %buffers, i64 %group, ptr %scratch)
        br label %end
    end:
        ret void"""
    return dataclasses.replace(source, text=f"{work}\n{with_body(source, body).text}")


def with_wild_store(source):
    if "define void" in source.text:
        return with_body(source, "store volatile i64 1, ptr inttoptr (i64 8 to ptr)\nret void")
    space = "__global" if "__kernel" in source.text else ""
    text = source.text.rstrip().removesuffix("}") + f"*(volatile {space} int*)(1L << 46) = 1;\n}}"
    return dataclasses.replace(source, text=text)


SIZE = 1 << 16
FAULTS = {
    "writes nothing": lambda source: with_body(source, "ret void"),
    "writes half": lambda source: dataclasses.replace(source, groups=source.groups // 2),
    "writes past the end": lambda source: with_ending(source, 1, SIZE + 3),
    "harms its input": lambda source: with_ending(source, 0, SIZE - 1),
    "crashes": with_wild_store,
    "hangs": lambda source: with_body(source, "br label %again\nagain:\nbr label %again"),
    "does not build": lambda source: with_body(source, "nonsense"),
    "crashes the compiler": lambda source: os.kill(os.getpid(), KILL_SIGNAL),
    "hangs the compiler": lambda source: time.sleep(1000),
}


def build_spoiled(fault, victim, kernel, config, target, seen):
    generate = builders.generate
    if config == victim:
        spoil = skipping_odd_sizes if fault == "skips odd sizes" else FAULTS[fault]
        builders.generate = lambda *arguments: spoil(generate(*arguments))
    try:
        return builders.build(kernel, config, target, seen)
    finally:
        builders.generate = generate
