"""The operator's program survives its text, and its other forms agree with the interpreter."""

import base64
import json
import zlib

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import normc as nc
import normc.torch as nt
from normc.api.calls import own_floats
from normc.api.tracing import structure
from normc.ir.ops import OPS
from normc.ir.quantization import FORMATS
from normc.ir.scale_layouts import NAMES
from normc.ir.structural import STRUCTURAL
from normc.torch import aten, library, private, writes
from normc.torch.stored import function_of, text_of
from tests.random_graphs import INDEXING, Case
from tests.support import as_tensor, randn
from tests.torch.programs import TARGET, TWINS

SEEDS = [*range(40), *range(INDEXING, INDEXING + 40)]


def decomposed(function, arguments):
    return writes.copying(lambda f, given: aten.run(f.program, given), function, arguments)


def drawn(seed):
    case = Case(seed, scale=0.1, mode=("forward", "vjp")[seed % 2])
    given = [x if isinstance(x, float) else as_tensor(np.array(x)) for x in case.arrays()]
    return case, nc.compile(case.graph, target="numpy"), given


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_survives_its_text(seed):
    function = drawn(seed)[1]
    ours, read = function.program, function_of(text_of(function), False).program
    assert (structure(read), own_floats(read)) == (structure(ours), own_floats(ours))
    assert [n.builtin for n in read.nodes] == [n.builtin for n in ours.nodes]


@pytest.mark.parametrize("seed", SEEDS)
def test_torchs_ops_and_meta_tensors_match_the_interpreter(seed):
    case, function, given = drawn(seed)
    program = function.program
    on_meta = function.call([x if isinstance(x, float) else x.to("meta") for x in given])
    expected = function.call([x if isinstance(x, float) else x.clone() for x in given])
    results = decomposed(function, given)
    for ours, fake, real in zip(results, on_meta, expected, strict=True):
        for y in (ours, fake):
            assert (y.shape, y.dtype) == (real.shape, real.dtype)
            wide = [axis for axis, size in enumerate(y.shape) if size > 1 and y.numel()]
            assert [*map(y.stride, wide)] == [*map(real.stride, wide)]
    written = [given[program.inputs.index(state)] for state, _ in program.updates]
    for y, ball in zip((*results, *written), case.bounds(), strict=True):
        assert not ball.excludes(y.double().numpy()).any(), str(case)


def test_every_op_has_a_decomposition():
    assert {*aten.ELEMENTWISE} == {name for name, op in OPS.items() if not op.definition}
    assert {*aten.STRUCTURAL, "cast", "bitcast"} == {*STRUCTURAL}


@pytest.mark.parametrize(("format", "layout"), zip(FORMATS, (*NAMES, "swizzled"), strict=True))
def test_torchs_ops_quantize_to_the_same_bytes(format, layout):
    x = randn(7, 256) * 2.0 ** torch.arange(-120, 120, 35)[:, None]
    x[0, :128], x[1, 0], x[2, 0] = 0, torch.nan, torch.inf
    function = nc.jit(lambda x: nc.quantize(x, format, scale_layout=layout), target="numpy")
    for ours, theirs in zip(decomposed(function.compiled(x), [x]), function(x), strict=True):
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        if ours.itemsize == 1:
            ours, theirs = ours.view(torch.uint8), theirs.view(torch.uint8)
        assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def test_options_travel_with_the_program():
    twin, schedule = TWINS["add"], nc.Schedule().threads(64)
    for given in (schedule, [schedule]):
        function = twin.jitted(target="emulator", schedule=given, batch_invariant=True)
        compiled = function.compiled(*twin.operands("cpu"))
        assert function_of(text_of(compiled), False).options == compiled.options


def test_the_text_needs_no_quoting():
    def body(x):
        return nc.rms_norm(x).named('"\n')

    body.__name__ = 'a:"é\\'
    text = text_of(nc.jit(body, target="numpy").compiled(randn(2, 3)))
    assert text.startswith("a____:1:") and repr(text) == f"'{text}'" and '"' not in text


def test_a_bad_program_is_refused_by_its_cause():
    x = randn(2, 3)
    name, version, data = text_of(nc.jit(nc.rms_norm, target="numpy").compiled(x)).split(":")
    fields = json.loads(zlib.decompress(base64.b64decode(data)))
    next(node for node in fields["program"]["nodes"] if node[0] == "scalar")[4] = "1; exit()"
    with_code = base64.b64encode(zlib.compress(json.dumps(fields).encode())).decode()
    for text, message in (
        (f"{name}:4:{data}", "upgrade normc"),
        ("", "version ''"),
        (f"{name}:{version}:{data[:40]}", "damaged"),
        (f"{name}:{version}:{with_code}", "damaged"),
    ):
        with pytest.raises(nc.NormcError, match=message):
            torch.ops.normc.call(text, [x], [1e-6])


def test_fake_tensors_are_checked_as_real_ones_are(device):
    twin = TWINS["layer"]
    x, weight, bias = twin.operands(device)
    function = twin.jitted().compiled(x, weight, bias)
    with FakeTensorMode() as mode:
        x, weight, bias = map(mode.from_tensor, (x, weight.requires_grad_(), bias))
        (gradient,) = torch.autograd.grad(function(x, weight, bias).sum(), weight)
        assert gradient.shape == (8,) and gradient.device == x.device
        with pytest.raises(nc.NormcError, match="b: got the shape"):
            function(x, weight, bias[1:])
        with pytest.raises(nc.NormcError, match="x: got dtype float32"):
            function(x.float(), weight, bias)
    assert function(x, weight, bias).fake_mode is mode


@pytest.mark.parametrize("operator", [library.EXPORTED, library.LAUNCH], ids=str)
def test_torchs_own_checks_of_an_operator_pass(operator, device):
    twin = TWINS["add"]
    given = [x.requires_grad_() for x in twin.operands(device)]
    text = text_of(twin.jitted().compiled(*given))
    assert set(torch.library.opcheck(operator, (text, given, [])).values()) == {"SUCCESS"}


def test_a_weight_that_is_still_on_the_meta_device_is_refused(device):
    with pytest.raises(RuntimeError, match="weight: got a tensor on meta"):
        nt.LayerNorm(8, device="meta", activation="relu")(randn(2, 8, device=device))


def test_a_wrapper_gets_torchs_ops(device):
    from torch.testing._internal.two_tensor import TwoTensor

    twin = TWINS["layer"]
    (a, *rest), (b, *_) = twin.operands(device), twin.operands(device, seed=1)
    y = twin.jitted()(TwoTensor(a, b), *rest)
    assert_close((y.a, y.b), (twin.plain(a, *rest), twin.plain(b, *rest)))


def test_many_outputs_beside_a_write_are_traced(device):
    def body(x):
        x += 1
        return [x * i for i in range(9)]

    function, x = nc.jit(body, target=TARGET), randn(3, device=device)
    graph, twin = torch.fx.experimental.proxy_tensor.make_fx(lambda x: function(x))(x + 1), x + 0
    assert_close((graph(x), x), (body(twin), twin))


def test_each_private_name_exists_or_is_named_in_an_error(monkeypatch):
    for name in private.PATHS:
        if torch.cuda.is_available() or "_cuda_" not in private.PATHS[name]:
            assert getattr(private, name) is not None
    monkeypatch.setitem(private.PATHS, "gone", "torch._C:_renamed")
    with pytest.raises(nc.NormcError, match=r"torch\._C\._renamed.*upgrade normc"):
        _ = private.gone
