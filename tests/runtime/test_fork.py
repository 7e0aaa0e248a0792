"""A forked child works or raises, whatever other threads were doing."""

from helpers import needs_fork, run_python

pytestmark = needs_fork

PRELUDE = """
    import os, signal, sys, threading, time, numpy as np, snuggrad as sg

    def in_child(work):
        if (pid := os.fork()) == 0:
            signal.alarm(30)
            try:
                print(work(), flush=True)
            except sg.SnuggradError as error:
                print(error, flush=True)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
"""


def test_a_fork_while_another_thread_compiles_captures_and_steps(device):
    code = """
    sg.set_defaults(device=sys.argv[1])
    a, b = (sg.asarray([0.0], requires_grad=True) for _ in range(2))
    optimizer, done = sg.optim.SGD([a, b], lr=1), threading.Event()
    total = sg.jit(lambda x: (x + sg.random.uniform(x.shape) // 1).sum())

    def work(size=1):
        while not done.is_set():
            total(sg.ones(size := size % 20 + 1)).item()
            (a + b).sum().backward()
            optimizer.step()

    def child():
        optimizer.step()
        return total(sg.ones(77)).item(), a.item() == b.item()

    (thread := threading.Thread(target=work)).start()
    for n in range(4):
        time.sleep(0.07 * n)
        in_child(child)
    done.set()
    thread.join()
    """
    lines = run_python(PRELUDE + code, device).stdout.splitlines()
    expected = "(77.0, True)" if device in ("cpu", "reference") else "after a fork"
    assert len(lines) == 4 and all(expected in line for line in lines)


def test_locks_that_another_thread_never_lets_go():
    code = """
    from snuggrad.core import index
    from snuggrad.frontend.base.transaction import atomic
    from snuggrad.frontend.jit.trace import Trace
    from snuggrad.runtime import registry
    registry.FORK_PATIENCE = 0.2
    double, x = sg.jit(lambda x: x * 2), sg.ones(1, device="cpu")
    locks = [double._lock, double._traces._lock, index._atoms_lock, sg.random._lock]
    locks.append(getattr(Trace.has_effects, "lock", threading.Lock()))

    def stuck(enter):
        ready = threading.Event()
        wait = lambda: (ready.set(), time.sleep(99))
        threading.Thread(target=enter, args=[wait], daemon=True).start()
        ready.wait()

    stuck(lambda wait: ([lock.acquire() for lock in locks], wait()))
    in_child(lambda: double(x + sg.random.uniform(1) // 1).item())
    stuck(lambda wait: atomic(lambda: (x.__iadd__(1), wait()))())
    in_child(lambda: double(x).item())
    os._exit(0)
    """
    works, raises = run_python(PRELUDE + code).stdout.splitlines()
    assert works == "2.0" and "another thread was using it" in raises


def test_workers_draw_their_own_numbers_unless_seeded():
    code = """
    sg.set_defaults(device="reference")
    draw = sg.jit(lambda: sg.random.randint(0, 2**62))
    draw()
    for is_seeded in (False, True):
        if is_seeded:
            sg.random.seed(1)
        for _ in range(3):
            in_child(lambda: draw().item())
        print(draw().item(), flush=True)
    """
    numbers = run_python(PRELUDE + code).stdout.split()
    assert (len(set(numbers[:4])), len(set(numbers[4:]))) == (4, 1)
