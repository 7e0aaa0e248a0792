"""Moves the operands and results of matmuls from a plan's arenas into OpenCL images (textures).

Each image is one more arena. It holds one value at a time, and is reused for later values of the
same shape. Where there is room, the copy of a constant input has an image to itself, so that it can
be kept from call to call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from snuggrad.core.dtypes import float32
from snuggrad.core.image import IN_IMAGES, Image, image_for
from snuggrad.core.index import high
from snuggrad.core.target import Target
from snuggrad.fusion.kernel import Call, Contraction, Map, Opaque
from snuggrad.generators.opencl_images import image_config
from snuggrad.graph.node import Node
from snuggrad.planning.check import check_plan
from snuggrad.planning.lifetime import Lifetime, lower_bound
from snuggrad.planning.pack import pack_arenas
from snuggrad.planning.plan import Home, MemoryPlan, Place, Storage

MAX_PER_KERNEL = 8  # every device can write this many images in a kernel, and read more


def with_images(
    plan: MemoryPlan, state: Collection[int], target: Target, room: float
) -> MemoryPlan:
    """The plan with images, or unchanged if they are switched off or do not fit in `room`."""
    if not target.image_channel_bytes or not (images := _chosen(plan, target)):
        return plan
    constants = {x for call in plan.calls if _copies_inputs(call, plan, state) for x in call.writes}
    moved = (_moved(plan, images, kept, state, target) for kept in (constants, set[Node]()))
    return next((x for x in moved if x.arena_bytes <= room), plan)


def with_copies_first(plan: MemoryPlan, state: Collection[int]) -> tuple[MemoryPlan, int]:
    """Starts with the calls that fill images which can be kept, and says how many they are."""
    writers = Counter(plan.places[x] for call in plan.calls for x in call.writes)
    copies, others = list[Call](), list[Call]()
    for call in plan.calls:
        is_kept = (
            len(call.kernel.images) == len(call.writes)
            and _copies_inputs(call, plan, state)
            and all(writers[plan.places[x]] == 1 for x in call.writes)
        )
        (copies if is_kept else others).append(call)
    return replace(plan, calls=(*copies, *others)), len(copies)


def _copies_inputs(call: Call, plan: MemoryPlan, state: Collection[int]) -> bool:
    """Whether it is elementwise work on nothing but inputs that the program does not change."""
    kernel, places = call.kernel, [plan.places[x] for x in call.reads]
    return (
        isinstance(kernel.anchor, Map)
        and not (kernel.symbols or kernel.lookups or call.base)
        and bool(places)
        and all(x.home is Home.INPUT and x.at not in state for x in places)
    )


def _moved(
    plan: MemoryPlan,
    images: Mapping[Node, Image],
    kept: Collection[Node],
    state: Collection[int],
    target: Target,
) -> MemoryPlan:
    buffers = [x for x in plan.storages if not images.keys() >= set(x.values)]
    spots = pack_arenas([x.lifetime for x in buffers], target.max_buffer_bytes)
    storages = [
        Storage(
            x.lifetime, Place(Home.ARENA, at, arena), (*(v for v in x.values if v not in images),)
        )
        for x, (arena, at) in zip(buffers, spots, strict=True)
    ]
    storages += _in_images(plan, images, kept, target, len({arena for arena, _ in spots}))
    arenas = [0] * len({x.place.arena for x in storages})
    for x in storages:
        arenas[x.place.arena] = max(arenas[x.place.arena], x.place.at + x.lifetime.size)
    moved = replace(
        plan,
        calls=tuple(_using(call, images) for call in plan.calls),
        places={**plan.places, **{node: x.place for x in storages for node in x.values}},
        storages=tuple(storages),
        arenas=tuple(arenas),
        lower_bound_bytes=lower_bound([x.lifetime for x in storages]),
    )
    # The check counts float32 bytes, and a float16 image holds twice its own size of those.
    scale = float32.itemsize // target.image_channel_bytes
    check_plan(replace(moved, arenas=tuple(scale * nbytes for nbytes in arenas)), state)
    return moved


def _chosen(plan: MemoryPlan, target: Target) -> dict[Node, Image]:
    wanted, barred = set[Node](), set[Node]()
    for call in plan.calls:
        anchor, operands = call.kernel.anchor, (*call.reads, *call.writes)
        if isinstance(anchor, Contraction):
            factors = call.kernel.loads(anchor.left, anchor.right)
            wanted.update((call.reads[load.operand] for load in factors), call.writes)
        if isinstance(anchor, Opaque):
            barred.update(operands)
        if call.base:  # a kernel cannot both read and write an image
            barred.update((call.base, *call.writes))
    wanted -= barred
    images: dict[Node, Image] = {}
    for call in plan.calls:
        for node in [x for x in call.writes if x in wanted][:MAX_PER_KERNEL]:
            if node.dtype in IN_IMAGES and node.shape and plan.places[node].home is Home.ARENA:
                image = image_for(high(node.size), high(node.shape[-1]), target, node.dtype)
                if image and image_config(_using(call, images | {node: image}).kernel, target):
                    images[node] = image
    return images


def _using(call: Call, images: Mapping[Node, Image]) -> Call:
    kernel, nodes = call.kernel, (*call.reads, *call.writes)
    operands = (
        replace(x, image=images.get(n)) for x, n in zip(kernel.operands, nodes, strict=True)
    )
    in_place = (pair for pair in kernel.in_place if not any(nodes[n] in images for n in pair))
    return replace(call, kernel=replace(kernel, operands=(*operands,), in_place=(*in_place,)))


def _in_images(
    plan: MemoryPlan,
    images: Mapping[Node, Image],
    kept: Collection[Node],
    target: Target,
    first_arena: int,
) -> list[Storage]:
    steps = list(enumerate(plan.calls))
    born = {node: step for step, call in steps for node in call.writes}
    ends = {node: step + 1 for step, call in steps for node in (*call.reads, *call.writes)}
    born, ends = born | dict.fromkeys(kept, 0), ends | dict.fromkeys(kept, len(steps))
    latest_values: list[Node] = []  # the latest value in each image
    storages = []
    for node, image in images.items():  # in the order in which they are written
        free = (
            n for n, x in enumerate(latest_values) if images[x] == image and ends[x] <= born[node]
        )
        number = next(free, len(latest_values))
        latest_values[number : number + 1] = [node]
        lifetime = Lifetime(born[node], ends[node], image.nbytes(target))
        storages.append(Storage(lifetime, Place(Home.ARENA, 0, first_arena + number), (node,)))
    return storages
