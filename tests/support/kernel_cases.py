"""A small program for each kind of kernel."""

import snuggrad as sg
from snuggrad.cli.self_test import block_scaled_product, draw_case, packed_vector_product
from snuggrad.core.operators import Op
from snuggrad.frontend.base.handle import node_of, wrap
from snuggrad.graph import build
from snuggrad.nn import functional as F


def scatter(x, ids, rows):
    x = x + 1
    x[ids] = rows
    return x


CASES = {
    "map": (lambda x, y: x.T * 2 + y[:, :1], [(37, 45), (45, 37)]),
    "softmax": (F.softmax, [(21, 301)]),
    "columns": (lambda x: x.sum(0), [(75, 333)]),
    "windows": (lambda x, w: F.conv2d(x, w, padding=1, groups=3), [(2, 3, 11, 37), (3, 1, 3, 3)]),
    "matmul": (lambda a, b, c: (a @ b + c).tanh(), [(2, 45, 150), (2, 150, 67), (67,)]),
    "half matmul": (lambda a, b, c: (a @ b + c).tanh(), [(2, 200, 152), (2, 152, 264), (200, 264)]),
    "half matmul turned": (lambda a, b: a.T @ b.T, [(328, 136), (75, 328)]),
    "half skinny matmul": (lambda a, b, c: a @ b.T + c, [(21, 2120), (331, 2120), (21, 331)]),
    "half attention": (F.scaled_dot_product_attention, [(1, 2, 200, 64), *[(1, 2, 328, 64)] * 2]),
    "half packed vector": (packed_vector_product, [(1, 4160), *[(37, 130, 1)] * 2]),
    "block-scaled matmul": (block_scaled_product, [(29, 5, 1), (80, 5, 1)]),
    "scan": (lambda x: wrap(build.scan(Op.ADD, node_of(x), 1)), [(5, 33, 9)]),
    "sort": (lambda x: wrap(build.argsort(node_of(x), 1)).astype(sg.int32), [(5, 23)]),
    "draw": (draw_case, [(5, 333), (5, 5)]),
    "matmul turned": (lambda a, b: a.T @ b.T, [(130, 36), (52, 130)]),
}
