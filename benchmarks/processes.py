"""Child processes for GPU work, so that a kernel that faults or hangs costs only its own row.

They are forked, which saves importing torch again. So the parent must never start CUDA.
"""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from dataclasses import dataclass
from multiprocessing.connection import Connection

Call = Callable[[], object]
FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Lost:
    """Stands for the result of a call that never returned."""

    reason: str


def run_together(calls: Sequence[Call], workers: int, timeout: float) -> int:
    """Runs the calls for their side effects, and returns how many succeeded.

    It gives up once none has finished for `timeout` seconds. No worker outlives it.
    """
    with ProcessPoolExecutor(min(workers, len(calls)), FORK) as pool:
        futures = [pool.submit(call) for call in calls]
        pending = set(futures)
        while pending:
            done, pending = wait(pending, timeout, FIRST_COMPLETED)
            if not done:
                for worker in FORK.active_children():
                    worker.kill()
                break
    return sum(future.exception() is None for future in futures)


def run_in_turn(calls: Sequence[Call], usable: Callable[[], bool], timeout: float) -> Iterator:
    """Each call's result, or `Lost`. A child that is no longer `usable` is replaced."""
    finished = 0
    while finished < len(calls):
        receiver, sender = FORK.Pipe(duplex=False)
        child = FORK.Process(target=_serve, args=(calls[finished:], usable, sender))
        child.start()
        sender.close()
        try:
            while finished < len(calls):
                result = _receive(receiver, timeout)
                finished += 1
                yield result
                if isinstance(result, Lost) or _receive(receiver, timeout) is not True:
                    break
        finally:
            child.kill()
            child.join()
            receiver.close()


def _serve(calls: Sequence[Call], usable: Callable[[], bool], sender: Connection) -> None:
    for call in calls:
        # The result goes first, since finding the child unusable can kill it.
        sender.send(call())
        sender.send(going_on := usable())
        if not going_on:
            return


def _receive(receiver: Connection, timeout: float) -> object:
    if not receiver.poll(timeout):
        return Lost(f"no result after {timeout:g} s")
    try:
        return receiver.recv()
    except EOFError:
        return Lost("the process died")
