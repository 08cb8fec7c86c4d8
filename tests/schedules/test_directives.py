"""Each directive shows in the lead kernel's source and launch, or the schedule is refused."""

import dataclasses
import random
import re

import numpy as np
import pytest

import normc as nc
from normc.api import binding
from normc.compiler import cuda as compiler
from normc.compiler.problem import from_hints
from normc.errors import BadValue
from normc.ir.graph import finish
from normc.ir.sizes import evaluate
from normc.schedules.device import chip
from normc.schedules.schedule import choices, scheduled
from tests.schedules.plans import S

DEVICE = dataclasses.replace(chip("sm_90"), checks_spills=False)
VALUES = {
    "template": ["row", "column"],
    "threads": [32, 96, 128, 256, 1024],
    "rows": [1, 2, 8, 32, 40],
    "vectorize": [1, 2, 4, 8],
    "hold": ["registers", "shared", "memory"],
    "cluster": [1, 2, 5],
    "gang": [1, 4],
    "split": [1, 3, 100],
    "unroll": [1, 2, 3, 8, 16],
    "resident": [1, 2, 6],
    "persistent": [False, True],
    "lanes": [1, 8, 24, 64],
    "combine": [False, True],
    "hold:x": ["registers", "shared", "memory"],
}


def _turned(x, w):
    return nc.group_norm(x, 4, w).with_layout("contiguous")


GRAPHS = {
    "rows": (nc.layer_norm, (8192, 4096), "contiguous"),
    "ragged": (nc.rms_norm, (300, 1003), "contiguous"),
    "long": (nc.rms_norm, (4, 1 << 20), "contiguous"),
    "groups": (lambda x, w: nc.group_norm(x, 4, w), (8, 32, 48, 48), "contiguous"),
    "columns": (lambda x, w: nc.group_norm(x, 4, w), (8, 32, 48, 48), "channels_last"),
    "turned": (_turned, (8, 32, 48, 48), "channels_last"),
    "sum": (lambda x, w: nc.sum(x * w, 1), (512, 2048), "contiguous"),
    "map": (lambda x, w: nc.silu(x) * w, (512, 2048), "contiguous"),
}


def planner(name, symbolic=False, backward=False, batch_invariant=False):
    """A function from a schedule to its steps, and the sizes that they are planned for."""
    body, shape, layout = GRAPHS[name]
    dims = ("n", *shape[1:-1], "d") if symbolic else shape
    g = nc.Graph()
    g.output(body(g.input("x", dims, "float16", layout), g.input("w", dims[1:2], "float16")))
    program = finish(nc.vjp(g) if backward else g)
    values = binding.example_sizes(program, {"n": shape[0], "d": shape[-1]} if symbolic else {})
    problem = from_hints(program, values)

    def plan(schedule):
        request = (problem.layouts, problem.values, DEVICE, schedule, batch_invariant)
        return compiler.make_variant(program, *request).steps

    return plan, problem.values


def observed(step, values, later=()):
    """Each directive's value, read from the launch and the code. Comments play no part."""
    body = re.sub(
        r"//.*", "", step.code.source.partition('extern "C"')[2].partition("// Helpers")[0]
    )
    constants = {name: int(n) for name, n in re.findall(r"\b([A-Z]+) = (\d+)\b", body)}
    bounds = re.search(r"__launch_bounds__\((\d+), (\d+)\)", body)
    assert step.threads == constants.get("THREADS", step.threads) == int(bounds[1])
    (parts,) = re.findall(r"Index parts = (\w+)", body) or ["1"]
    cluster, gang = evaluate(step.cluster, values), evaluate(step.gang, values)
    loads, passes = body.count("x_data[i] = "), body.count("x_data[i][j]")
    return {
        "template": "column" if "ACROSS" in body else "row",
        "threads": step.threads,
        "rows": constants.get("ROWS")
        or step.threads // constants["LANES"],  # unused in one long row
        "vectorize": constants["VECTOR"],
        "unroll": constants["UNROLL"],
        "resident": int(bounds[2]),
        "cluster": cluster,
        "gang": gang,
        "split": 1 if cluster * gang > 1 else int(parts) if parts.isdecimal() else None,
        "persistent": "++iteration" in body,
        "lanes": constants["LANES"],
        "combine": any(other.role == "combine" for other in later[:1]),
        "hold": "shared" if "struct Held" in body else None,
        "rereads": loads > 1 and passes > 1 and "struct Held" not in body,
    }


def assert_binds(schedule, steps, values):
    """To the first of `steps`."""
    step, *later = steps
    seen, wanted = observed(step, values, later), dict(choices(schedule))
    if (place := wanted.pop("hold:x", None)) and step.role != "map":
        assert ("x_data[THREADS][VECTOR]" in step.code.source) == (place == "shared")
        wanted.pop("hold", None)
    if not wanted.get("combine"):  # one may follow to finish sums that are not partial
        seen["combine"] &= "workers" in step.code.source or seen["split"] != 1
    if step.role == "map":
        wanted = {k: wanted[k] for k in wanted.keys() - {"hold", "cluster", "split", "gang"}}
        wanted.pop("combine", None)
        wanted.pop("template", None)
    if wanted.get("template") == "persistent":
        assert "workers" in step.code.source
        wanted["template"] = "row"
    if wanted.get("hold", "shared") != "shared":
        assert wanted["hold"] == "memory" or not seen["rereads"]
        wanted["hold"] = None
    assert {name: seen[name] for name in wanted} == wanted


@pytest.mark.parametrize("seed", range(64))
def test_a_random_schedule_binds_or_is_offered_a_value_that_does(seed):
    rng = random.Random(seed)
    flags = [rng.random() < share for share in (0.4, 0.4, 0.2)]
    plan, values = planner(sorted(GRAPHS)[seed % len(GRAPHS)], *flags)
    names = rng.sample(sorted(VALUES), rng.randint(2, 5))
    schedule = scheduled(S, **{name: rng.choice(VALUES[name]) for name in names})
    try:
        steps = plan(schedule)
    except BadValue as error:
        if "can hold are []" in str(error):  # a map holds nothing
            return
        refusal = re.match(r"schedule: (.+) cannot work here: .+; (.+) would", str(error))
        given, offer = refusal.groups()
        assert given in repr(schedule)
        schedule = eval(offer if "Schedule" in offer else f"{schedule}.{offer}", vars(nc))
        steps = plan(schedule)
    assert_binds(schedule, steps, values)


@pytest.mark.parametrize("seed", range(16))
def test_a_random_schedule_for_a_later_kernel_binds_or_is_refused(seed):
    rng = random.Random(seed)
    plan, values = planner(rng.choice(["long", "columns"]), symbolic=rng.random() < 0.3)
    names = rng.sample(["threads", "rows", "vectorize", "unroll", "resident", "lanes"], 2)
    own, index = scheduled(S, **{n: rng.choice(VALUES[n]) for n in names}), rng.randint(1, 2)
    try:
        steps = plan(S.split(3).combine(True).kernel(index, own))
    except BadValue as error:
        assert re.search(rf"cannot work here: .+ would \(in kernel {index} of region 0", str(error))
    else:
        assert_binds(own, steps[index:], values)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", ["rows", "ragged", "long", "columns", "turned", "map"])
def test_a_printed_schedule_gives_its_kernel_again(name, backward):
    plan, values = planner(name, backward=backward)
    lead, *later = plan(S)
    assert_binds(lead.schedule, [lead, *later], values)
    assert plan(lead.schedule)[0].code == lead.code


def test_an_unroll_that_is_too_short_for_registers_holds_the_row_elsewhere():
    plan, values = planner("rows")
    schedule = S.threads(128).rows(1).unroll(2)
    assert_binds(schedule, plan(schedule), values)
    with pytest.raises(BadValue, match=r"cannot work here: the kernel needs unroll\(\d+\)"):
        plan(schedule.hold("registers").cluster(1))


def test_a_persistent_schedule_takes_an_empty_batch():
    g = nc.Graph()
    g.output(nc.sum(g.input("x", (0, 64), "float32"), 0))
    fn = nc.compile(g, target="emulator", schedule=S.hold("shared").persistent(True))
    assert fn(np.ones((0, 64), np.float32)).tolist() == [0] * 64


def test_a_later_kernel_keeps_whichever_of_threads_and_vectorize_is_legal():
    g = nc.Graph()
    g.output(nc.group_norm(g.input("x", (4, 12, 64, 64), "float16"), 3))
    fn = nc.compile(g, target="emulator", schedule=S.threads(96).vectorize(16).split(100))
    assert len(fn.kernels) > 1 and all("__launch_bounds__(96," in k.source for k in fn.kernels)
