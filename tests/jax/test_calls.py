"""What XLA's runtime does with a call, and what is refused."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import normc as nc
from normc.jax import ffi
from tests.jax.pairs import add_rms, assert_close, loss, normal, plain_add_rms, rows


def test_a_chain_of_calls_is_in_order_with_xlas_work_and_can_be_donated():
    def chain(layer):
        def run(x, residual, weight):
            for _ in range(4):
                x, residual = layer(jnp.cumsum(x, 0) / 512, jnp.roll(residual, 1, 0), weight)
            return x, residual

        step = jax.jit(run, donate_argnums=(0, 1))
        state = normal(2048, 1024), normal(2048, 1024, seed=1)
        for _ in range(4):
            state = step(*state, normal(1024, seed=2))
        return state

    assert_close(chain(add_rms), chain(plain_add_rms), 1e-4)


def test_threads_share_an_executable(platform):
    step, (x, residual, weight) = jax.jit(add_rms), rows()
    inputs = [jax.device_put(x + i, jax.devices(platform)[0]) for i in range(64)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: step(x, residual, weight), inputs))
    assert_close(results, [plain_add_rms(x, residual, weight) for x in inputs])


def test_equal_functions_lower_to_equal_text_and_others_do_not():
    def text(scale):
        function = nc.jit(lambda x: nc.rms_norm(x) * scale)
        return jax.jit(lambda x: function(x)).lower(normal(6, 64)).as_text()

    assert text(0.0) == text(0.0) != text(-0.0)


def test_lowering_a_call_again_keeps_no_more_launchers(monkeypatch):
    monkeypatch.setattr(ffi, "LAUNCHERS", {})
    for count in (6, 7, 6, 7, 6):
        jax.jit(nc.jit(lambda x: nc.rms_norm(x)))(normal(count, 64)).block_until_ready()
    assert len(ffi.LAUNCHERS) == 2


def test_shapes_and_traced_arrays_stand_for_real_ones():
    @nc.jit
    def step(x, residual):
        residual += x
        return nc.rms_norm(residual)

    x = normal(6, 64)
    shape, found = jax.ShapeDtypeStruct(x.shape, x.dtype), []
    jax.jit(lambda x: found.append(step.compiled(x, x)))(x)
    for form in (step.compiled(shape, shape), *found):
        assert form.explain() == step.compiled(x, x).explain()
        assert_close(form(x, x), step(x, x))
    with pytest.raises(nc.NormcError, match="x: got a traced, sharded or abstract JAX array"):
        step(shape, shape)
    with pytest.raises(nc.NormcError, match="residual: got ShapeDtypeStruct beside"):
        jax.jit(lambda x: step(x, shape))(x)


def test_a_call_that_was_lowered_elsewhere_is_an_error(monkeypatch):
    step = jax.jit(lambda *given: add_rms(*given)).lower(*rows()).compile()
    monkeypatch.setattr(ffi, "LAUNCHERS", {})
    with pytest.raises(Exception, match="lowered in another process"):
        jax.block_until_ready(step(*rows()))


SCRIPT = """
import os, signal, threading, jax
from tests.jax.pairs import add_rms, rows

def layers(x, residual, weight):
    return jax.lax.fori_loop(0, 5000, lambda _, state: add_rms(*state, weight), (x, residual))

step, arguments = jax.jit(layers), rows()
expected = step(*arguments)[0].tolist()
"""
INTERRUPTS = """
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
for _ in range(8):
    try:
        threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            assert step(*arguments)[0].tolist() == expected
    except BaseException as error:
        assert "KeyboardInterrupt" in repr(error), error
"""


@pytest.mark.parametrize("ending", [INTERRUPTS, "step(*arguments)"], ids=["ctrl-c", "unfinished"])
def test_the_process_ends_well(platform, ending):
    settings = {
        "JAX_PLATFORMS": platform.replace("gpu", "cuda"),
        "JAX_CPU_ENABLE_ASYNC_DISPATCH": str(ending != INTERRUPTS),
    }
    command, root = [sys.executable, "-c", SCRIPT + ending], Path(__file__).parents[2]
    subprocess.run(command, env=os.environ | settings, cwd=root, check=True, timeout=120)


def test_an_export_runs_but_has_no_gradient(platform, tmp_path):
    targets = ["cuda" if platform == "gpu" else "sm_90"]
    loaded = nc.load(nc.export(add_rms.compiled(*rows()), tmp_path / "norm", targets=targets))
    if platform == "gpu":
        assert_close(jax.jit(loaded)(*rows()), plain_add_rms(*rows()))
        assert_close(jax.vmap(loaded, (0, 0, None))(*rows(2)), plain_add_rms(*rows(2)))
    else:
        with pytest.raises(nc.NormcError, match="an export, which runs only on a GPU"):
            jax.jit(loaded)(*rows())
    with pytest.raises(nc.NormcError, match="has no backward"):
        jax.grad(loss(loaded))(*rows())


def test_the_usual_targets_follow_xla_and_others_must_fit(platform):
    other = {"cpu": "cuda", "gpu": "cpu"}[platform]
    assert_close(jax.jit(nc.jit(add_rms.function, target=other))(*rows()), plain_add_rms(*rows()))
    other = {"cpu": "sm_90", "gpu": "numpy"}[platform]
    with pytest.raises(nc.NormcError, match=f"target: got '{other}'"):
        jax.jit(nc.jit(add_rms.function, target=other))(*rows())


def compiled(build):
    graph = nc.Graph()
    build(graph, graph.input("x", (6, 64), "float32"))
    return nc.compile(graph)


def written(graph, x):
    x[...] = nc.rms_norm(x)


def scaled(graph, x):
    graph.output(x * graph.scalar("scale"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: compiled(written)(x), "x: the function writes it"),
        (lambda x: compiled(scaled)(x.astype("bfloat16"), 1.0), "x: got dtype bfloat16"),
        (lambda x: compiled(scaled)(x[1:], 1.0), r"x: got the shape \(5, 64\)"),
        (lambda x: compiled(scaled)(x, x[0]), r"scale: got a traced float32\[64\]"),
        (lambda x: compiled(scaled)([x], x[0, 0]), "x: got list"),
        (lambda x: compiled(scaled)(x, 1.0, out=np.zeros((6, 64), "float32")), "out: got it"),
        (lambda x: add_rms(x, x, np.ones(64)), "float64, .* jax_enable_x64"),
        (lambda x: nc.jit(lambda x, eps: nc.rms_norm(x, eps=eps))(x, -1.0), "eps: got -1.0"),
        (lambda x: nc.jit(nc.dropout)(x, 0.5, jax.random.key(0)), "seed.*key"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(nc.NormcError, match=message):
        jax.jit(call)(normal(6, 64))
