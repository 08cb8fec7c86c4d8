"""The tool that refits the planner's machine model."""

import pytest

from benchmarks import calibrate
from normc.compiler.assembly import regions
from normc.schedules.choice import Chooser
from normc.schedules.device import chip
from normc.schedules.machine import PERSISTENT, USUAL, duration
from normc.schedules.shape_env import ShapeEnv


def timed(name, machine, persistent):
    """Made-up timings, in which one of the two sets of constants is `machine`."""
    records = []
    for label, program, problem in calibrate.problems(name):
        _, (task,) = regions(program, problem.layouts, ShapeEnv({}), reorder=True)
        for option in Chooser(ShapeEnv({}), chip("sm_90"), False).ranked(task, {})[:200]:
            profile = option.estimate.profile(option.geometry)
            us = duration(profile, machine if profile.persistent == persistent else None)
            record = {"us": us + calibrate.LAUNCH_US, "profile": profile._asdict()}
            records.append({"problem": label, **record})
    return records


def test_the_fit_moves_towards_the_machine_that_was_timed():
    records = timed("gn50-nhwc", USUAL._replace(cluster=4.0), persistent=False)
    machine, before, after = calibrate.fit(records, steps=12)
    assert machine.cluster > 1.5 * USUAL.cluster and after < before


def test_a_persistent_kernels_timings_move_only_its_own_constants():
    records = timed("rms-qwen", PERSISTENT._replace(held_shared=0.3), persistent=True)
    machine, before, after = calibrate.fit(records, steps=12, persistent=True)
    assert machine.held_shared > PERSISTENT.held_shared and after < before
    assert calibrate.fit(records, steps=12)[0].held_shared == pytest.approx(
        USUAL.held_shared, rel=0.02
    )


@pytest.mark.gpu
def test_timings_are_collected_forward_and_backward(tmp_path, capsys):
    calibrate.main(["collect", str(tmp_path / "t.jsonl"), "--only", "gn20-nchw", "--count", "3"])
    calibrate.main(["fit", str(tmp_path / "t.jsonl")])
    assert "gn20-nchw backward" in (tmp_path / "t.jsonl").read_text()
    assert "Mean regret" in capsys.readouterr().out
