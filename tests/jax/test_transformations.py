"""Each of JAX's transformations gives what it gives for the same function in JAX's own ops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import normc as nc
from tests.jax.pairs import (
    add_rms,
    assert_close,
    group_silu,
    images,
    loss,
    normal,
    plain_add_rms,
    plain_group_silu,
    rows,
)

ALL = (0, 1, 2)


def assert_alike(transform, *arguments):
    assert_close(transform(add_rms)(*arguments), jax.jit(transform(plain_add_rms))(*arguments))


def test_jit_makes_one_custom_call():
    assert_alike(jax.jit, *rows())
    assert jax.jit(add_rms).lower(*rows()).as_text().count("custom_call @normc") == 1


@pytest.mark.parametrize("outer", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_grad(outer):
    assert_alike(lambda f: outer(jax.value_and_grad(loss(f), ALL)), *rows())


@pytest.mark.parametrize("needed", [(0,), (2,)])
@pytest.mark.parametrize("output", [0, 1])
def test_grad_of_one_output_by_one_input(needed, output):
    assert_alike(lambda f: jax.grad(loss(lambda *given: f(*given)[output]), needed), *rows())


@pytest.mark.parametrize("shape", [(2, 5, 7, 16), (1, 256, 256, 16)])
def test_group_norm_trains(shape):
    """The large one needs a workspace, and its second call may replay a CUDA graph."""
    ours, theirs = (
        jax.jit(jax.grad(lambda *given, f=f: (f(*given) ** 2).sum(), ALL))
        for f in (group_silu, plain_group_silu)
    )
    x, weight, bias = images(*shape)
    for shift in range(3):
        given = x + shift * x**2, weight, bias
        assert_close(ours(*given), theirs(*given), 1e-4)


def test_backward_keeps_one_full_size_array():
    _, pull = jax.vjp(add_rms, *rows())
    assert [x.shape for x in jax.tree.leaves(pull)].count((6, 64)) == 1


def test_forward_mode():
    tangents = tuple(jnp.cos(x) for x in rows())
    assert_alike(lambda f: lambda *given: jax.jvp(f, given, tangents), *rows())


def test_a_mapped_forward_derivative_can_be_transposed():
    def transposed(f):
        derivative = jax.vmap(jax.linearize(f, *rows())[1], (0, 0, None))
        return lambda *given: jax.linear_transpose(derivative, *given)(given[:2])

    assert_alike(transposed, *rows(2))


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_second_derivatives(outer, inner):
    arguments = normal(2, 4), normal(2, 4, seed=1), normal(4, seed=2)
    assert_alike(lambda f: jax.jit(outer(inner(loss(f)))), *arguments)


@pytest.mark.parametrize("axes", [(0, 0, None), (1, None, None), (None, None, 0)])
def test_vmap_and_gradients_inside_and_outside_it(axes):
    pairs = zip(rows(), axes, strict=True)
    arguments = [x if i is None else jnp.stack([x, x * x, 1 - x], i) for x, i in pairs]
    assert_alike(lambda f: jax.vmap(f, axes), *arguments)
    assert_alike(lambda f: jax.jit(jax.vmap(jax.grad(loss(f), ALL), axes)), *arguments)
    assert_alike(lambda f: jax.jit(jax.grad(loss(jax.vmap(f, axes)), ALL)), *arguments)
    assert "while" not in jax.jit(jax.vmap(add_rms, axes)).lower(*arguments).as_text()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_scan(wrap):
    def stacked(layer):
        def run(x, residual, weights):
            return jax.lax.scan(wrap(lambda c, w: (layer(*c, w), None)), (x, residual), weights)[0]

        return jax.jit(jax.value_and_grad(loss(run), ALL))

    assert_alike(stacked, *rows()[:2], normal(3, 64))


@pytest.mark.parametrize("checked", [True, False])
def test_shard_map_sums_the_gradient_of_a_shared_weight(platform, checked):
    mesh = jax.sharding.Mesh(jax.devices(platform)[:2], ("rows",))
    specs = {"in_specs": (P("rows"), P("rows"), P()), "out_specs": P("rows")}
    sharded = jax.shard_map(add_rms, mesh=mesh, check_vma=checked, **specs)
    expected = jax.value_and_grad(loss(plain_add_rms), ALL)(*rows())
    assert_close(jax.jit(jax.value_and_grad(loss(sharded), ALL))(*rows()), expected)
    assert_close(sharded(*rows()), plain_add_rms(*rows()))


def test_outside_shard_map_automatic_axes_are_gathered_and_explicit_ones_refused(platform):
    def placed(kind):
        mesh = jax.sharding.Mesh(jax.devices(platform)[:2], ("rows",), axis_types=(kind,))
        specs = (P("rows"), P("rows"), P())
        return jax.device_put(rows(), tuple(jax.NamedSharding(mesh, spec) for spec in specs))

    given = placed(jax.sharding.AxisType.Auto)
    assert_close(add_rms(*given), plain_add_rms(*rows()))
    assert_alike(lambda f: jax.jit(jax.grad(loss(f), ALL)), *given)
    if len(jax.devices(platform)) > 1:
        with pytest.raises(nc.NormcError, match=r"x: .* call add_rms inside jax.shard_map"):
            add_rms(*placed(jax.sharding.AxisType.Explicit))


def test_a_compiled_graph_takes_floats_that_are_fixed_or_traced():
    graph = nc.Graph()
    x, eps, scale = (
        graph.input("x", ("n", 64), "float32"),
        graph.scalar("eps"),
        graph.scalar("scale"),
    )
    graph.output(nc.rms_norm(x, eps=eps) * scale)
    function = nc.compile(graph)

    def plain(x, eps, scale):
        return plain_add_rms(x, 0, scale, eps)[0]

    x = normal(6, 64)
    assert_close(jax.jit(lambda x: function(x, scale=3.0, eps=0.5))(x), plain(x, 0.5, 3.0))
    ours, theirs = (jax.jit(jax.value_and_grad(loss(f), (0, 2))) for f in (function, plain))
    assert_close(ours(x, 0.5, 3.0), theirs(x, 0.5, 3.0))
    with pytest.raises(nc.NormcError, match="eps: got a float that JAX differentiates"):
        jax.grad(loss(function), 1)(x, 0.5, 3.0)
    ours, theirs = (jax.vmap(f, (None, None, 0)) for f in (function, plain))
    assert_close(ours(x, 0.5, x[0]), theirs(x, 0.5, x[0]))


def test_a_float_is_still_one_after_jax_has_traced_it():
    function = nc.jit(lambda x, seed, p, scale: nc.dropout(x * scale, p, seed))
    arguments = normal(6, 64, dtype="bfloat16"), jnp.int32(3), 0.25, 2.0
    assert_close(jax.jit(function)(*arguments), function(*arguments), 0)


def test_dropouts_backward_uses_the_same_mask():
    function, x = nc.jit(lambda x, seed: nc.dropout(x, 0.5, seed)), normal(6, 64)
    seed = jax.random.randint(jax.random.key(0), (), 0, 2**31 - 1)
    y, pull = jax.vjp(lambda x: jax.jit(function)(x, seed), x)
    assert 100 < (y == 0).sum() < 284
    assert_close(pull(x)[0], y, 0)


def by_halves(x):
    halves = (nc.moments(part, -1) for part in (x[:, :24], x[:, 24:]))
    return nc.layer_norm(x, eps=1e-5, moments=nc.merge_moments(*halves))


@pytest.mark.parametrize("body", [by_halves, lambda x: nc.layer_norm(x.double(), eps=1e-5).float()])
def test_float64_inside_a_function_has_gradients_though_jax_lacks_it(body):
    def slope(function):
        return jax.grad(lambda x: jnp.sin(function(x)).sum())

    x, ours, theirs = normal(6, 64), nc.jit(body), lambda x: jax.nn.standardize(x, epsilon=1e-5)
    assert_close(slope(ours)(x), slope(theirs)(x))
    assert_close(slope(slope(ours))(x), slope(slope(theirs))(x))


def test_a_custom_gradient_need_not_be_linear_but_for_forward_mode():
    clipped = nc.custom_gradient(lambda g, y, x: nc.clip(g, -1, 1))(lambda x: x * 1)
    function, x = nc.jit(lambda x: clipped(x)), normal(6, 64)
    assert_close(jax.vjp(function, x)[1](3 * x)[0], jnp.clip(3 * x, -1, 1))
    with pytest.raises(nc.NormcError, match="not linear"):
        jax.jvp(function, (x,), (x,))


@pytest.mark.parametrize(
    ("format", "layout"), [("mxfp4", "row_major"), ("fp8_block128", "column_major_padded")]
)
def test_quantized_results_are_those_of_a_plain_call(format, layout):
    function = nc.jit(lambda x: nc.quantize(nc.rms_norm(x), format, scale_layout=layout))
    x = normal(2, 6, 256, dtype="bfloat16")
    expected = [function(each) for each in x]
    assert_close(jax.jit(function)(x[0]), expected[0], 0)
    assert_close(jax.vmap(function)(x), jax.tree.map(lambda *y: jnp.stack(y), *expected))


def test_constants_and_numpy_arrays_go_with_traced_ones():
    x, residual, weight = rows()
    expected = plain_add_rms(x, residual, weight)
    assert_close(jax.jit(lambda x: add_rms(x, residual, np.asarray(weight)))(x), expected)
    assert_close(jax.jit(lambda: add_rms(x, residual, weight))(), expected)


def test_an_empty_batch():
    x = jnp.zeros((0, 64))
    assert_alike(lambda f: jax.jit(jax.value_and_grad(loss(f), ALL)), x, x, normal(64))
