"""The example of docs/schedules.md: one RMS norm under three schedules, timed if there is a GPU.

With --cuda it prints each one's source too.
"""

import sys

import numpy as np

import normc as nc

ROWS, WIDTH = 1024, 131072

default = nc.Schedule()
reread = default.hold("memory").cluster(1).split(1)
split = reread.split(8)


def rms_norm(rows: int) -> nc.Graph:
    graph = nc.Graph()
    x = graph.input("x", (rows, WIDTH), "float16")
    graph.output(nc.rms_norm(x, graph.input("weight", (WIDTH,), "float16")))
    return graph


random = np.random.default_rng(0)
arrays = [random.standard_normal(shape).astype(np.float16) for shape in ((2, WIDTH), WIDTH)]
interpreter = nc.compile(rms_norm(2), target="numpy")
has_gpu = nc.compile(rms_norm(2)).target == "cuda"

times = []
for name, schedule in {"default": default, "reread": reread, "split": split}.items():
    fn = nc.compile(rms_norm(ROWS), target="cuda" if has_gpu else "sm_90", schedule=schedule)
    explained = fn.explain(measure=has_gpu)
    print(f"== {name}: {schedule}\n{explained}\n")
    times.append(f"{name:8}{explained.splitlines()[-1]}")
    if "--cuda" in sys.argv:
        print(fn.source)
    # The emulator runs the same kind of source without a GPU, but is too slow for all the rows.
    small = nc.compile(rms_norm(2), target="cuda" if has_gpu else "emulator", schedule=schedule)
    np.testing.assert_allclose(small(*arrays), interpreter(*arrays), rtol=2e-3, atol=1e-5)
print("All three agree with the interpreter.\n")
print("\n".join(times) if has_gpu else "Timing them needs a GPU.")
