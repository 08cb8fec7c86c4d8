"""A fork while another thread traces or compiles leaves both processes able to go on."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

# A thread stops at the first call of the function `PLACE`, and the main thread then forks.
SCRIPT = """
import os, signal, sys, threading
import numpy as np
import normc as nc

PLACE, stopped, forked = sys.argv[1], threading.Event(), threading.Event()

def stop(frame, event, argument):
    where = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
    in_property = frame.f_back and frame.f_back.f_code.co_name == "__get__"
    planning = in_property and where.startswith("normc.schedules.")
    if event == "call" and (where == PLACE or (PLACE == "a cached property" and planning)):
        sys.setprofile(None)
        stopped.set()
        forked.wait(0.5)  # a fork may also wait for this thread

@nc.jit
def body(x):
    import colorsys  # as a dependency imports what it needs on first use
    return nc.sum(x * 2, -1)

def work():
    return body(np.ones((2, 8), "float32")).tolist() == [16, 16]

results = []
thread = threading.Thread(target=lambda: (sys.setprofile(stop), results.append(work())))
thread.start()
assert stopped.wait(60)
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(0 if work() else 1)
forked.set()
thread.join()
assert (os.waitpid(child, 0)[1], results) == (0, [True])
"""


@pytest.mark.parametrize(
    "place",
    [
        "__main__.body",
        "normc.cpu.compiler.<module>",
        "colorsys.<module>",
        "a cached property",
        "subprocess.communicate",
    ],
)
def test_a_fork_while_another_thread_is_in(place, tmp_path):
    environment = {**os.environ, "NORMC_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", SCRIPT, place], cwd=ROOT, env=environment, check=True)


def test_every_lock_is_one_that_a_child_can_take():
    sources = [path for path in (ROOT / "normc").rglob("*.py") if path.name != "forking.py"]
    assert not [path.name for path in sources if "Lock()" in path.read_text(encoding="utf-8")]
