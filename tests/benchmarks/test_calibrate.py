"""The tools that time the planner's candidates, and fit its model to those timings."""

import gzip
import json
from itertools import islice

import numpy as np
import pytest

from benchmarks import calibrate, kernel_timings
from benchmarks.random_jobs import draw
from normc.compiler.targets import TARGETS
from normc.schedules.machine import FITTED, duration
from tests.tools.test_tuner import card, fake, untuned  # noqa: F401

SMALL = next(
    seed
    for seed, case in enumerate(map(draw, range(1000)))
    if case.kind == "rms" and case.backward and case.shape[0] < 200
)


@pytest.fixture(scope="module")
def recorded():
    """The first jobs of each file, also of those that the model was not fitted to."""
    lines = []
    for file in sorted(calibrate.FOLDER.rglob("*.jsonl.gz")):
        with gzip.open(file, "rt") as text:
            lines += map(json.loads, islice(text, 20))
    return lines, [group for line in lines for group in calibrate.groups(line)]


def test_the_planner_still_offers_the_kernels_that_were_timed(recorded):
    lines, groups = recorded
    timed = sum(len(group["timings"]) for line in lines for group in line["groups"])
    assert sum(len(group.times) for group in groups) > 0.9 * timed > 200


def test_the_model_picks_nearly_the_fastest_of_the_recorded_kernels(recorded):
    fit = calibrate.Fit(recorded[1])
    assert np.expm1(fit.regrets(fit.estimates(FITTED))).mean() < 0.05


def test_the_fit_finds_the_machine_that_was_timed(recorded):
    slow = FITTED._replace(cluster_barrier=3 * FITTED.cluster_barrier)
    made_up = [g._replace(times=[duration(p, slow) for p in g.profiles]) for g in recorded[1]]
    found = calibrate.Fit(made_up).machine(steps=15)
    assert found.cluster_barrier == pytest.approx(slow.cluster_barrier, rel=0.15)


def test_a_job_is_timed_kernel_by_kernel(card):  # noqa: F811
    device = TARGETS["cuda"].toolchain.limits(0)
    plans = kernel_timings.plans(SMALL, device, tuned=2, drawn=3)
    for built in (plans.default, plans.symbolic, *(b for g in plans.groups for b in g.built)):
        card.driver.params |= {code.name: "" for code in built.variant.codes}
    line = json.loads(json.dumps(kernel_timings.timed(plans)))
    assert "0 of 1 over 10%" in kernel_timings.summary([line])
    assert line["tuned"] <= line["planned"] == line["groups"][0]["timings"][0][-1]
    first, *later = calibrate.groups(line)
    assert len(first.times) == 5 and first.first and not any(group.first for group in later)
