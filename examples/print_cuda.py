"""Print a layer norm's CUDA, which compiles alone.

python examples/print_cuda.py > norm.cu && nvcc -arch=sm_90 -c norm.cu
"""

import normc as nc

graph = nc.Graph()
x = graph.input("x", (8192, 1024), "bfloat16")
weight = graph.input("weight", (1024,), "bfloat16")
bias = graph.input("bias", (1024,), "bfloat16")
graph.output(nc.layer_norm(x, weight, bias).named("y"))

try:
    fn = nc.compile(graph, target="cuda")
except nc.NormcError:
    fn = nc.compile(graph, target="sm_90")  # a named chip needs no GPU and no driver

print(fn.source)
for kernel in fn.kernels:
    assert f".entry {kernel.name}" in kernel.ptx
    print(f"// {kernel.name}: {kernel.registers} registers, {kernel.spills} bytes of spills")
