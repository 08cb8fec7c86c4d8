"""Compile a fused norm, show what fused and its CUDA, run it, and check the result."""

import numpy as np

import normc as nc

ROWS, WIDTH = 2048, 4096

graph = nc.Graph()
x = graph.input("x", (ROWS, WIDTH), "float16")
residual = graph.input("residual", (ROWS, WIDTH), "float16")
weight = graph.input("weight", (WIDTH,), "float32")
graph.output(nc.silu(nc.rms_norm((x + residual).named("h"), weight)).named("y"))
print(f"== The graph: silu(rms_norm(x + residual, weight))\n{graph}\n")

fn = nc.compile(graph)
# A named chip builds without a GPU, so there is CUDA to show on any machine that has NVRTC.
shown = fn
if fn.target != "cuda":
    try:
        shown = nc.compile(graph, target="sm_90")
    except nc.NormcError as error:
        print(f"No CUDA to show: {error}\n")
if "__global__" in shown.source:
    kernel = shown.source[shown.source.index('extern "C"') :].partition("// Helpers")[0]
    print(f"== The CUDA, without its helper functions\n{kernel}")
print(f"== What fused, for the target {shown.target}\n{shown.explain()}\n")

random = np.random.default_rng(0)
a, b = random.standard_normal((2, ROWS, WIDTH), np.float32).astype(np.float16)
w = random.uniform(0.5, 1.5, WIDTH).astype(np.float32)
y = fn(a, b, w)

h = a.astype(np.float64) + b
normed = h / np.sqrt(np.mean(h * h, -1, keepdims=True) + 1e-6) * w
np.testing.assert_allclose(y, normed / (1 + np.exp(-normed)), rtol=1e-3, atol=1e-5)
place = "the GPU" if fn.target == "cuda" else "the CPU, since there is no usable GPU"
print(f"== Ran on {place}. The result matches float64 NumPy.")
