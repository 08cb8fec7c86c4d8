"""Build a graph, compile it and call it: layer norm and GELU, for any number of rows."""

import numpy as np

import normc as nc

graph = nc.Graph()
x = graph.input("x", ("rows", 768), "float32")
weight = graph.input("weight", (768,), "float32")
bias = graph.input("bias", (768,), "float32")
graph.output(nc.gelu(nc.layer_norm(x, weight, bias)))

fn = nc.compile(graph, sizes={"rows": 100})  # for the GPU if there is one, else the CPU
print(fn.explain())

random = np.random.default_rng(0)
arrays = {
    "x": random.standard_normal((100, 768), np.float32),
    "weight": random.standard_normal(768, np.float32),
    "bias": random.standard_normal(768, np.float32),
}
interpreter = nc.compile(graph, target="numpy")
np.testing.assert_allclose(fn(**arrays), interpreter(**arrays), rtol=1e-5, atol=1e-5)
print(f"The target {fn.target} agrees with the interpreter.")
