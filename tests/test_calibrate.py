"""The tool that refits the planner's machine model."""

import pytest

from benchmarks import calibrate
from normc.assembly import regions
from normc.schedules.choice import Chooser
from normc.schedules.device import chip
from normc.schedules.facts import Facts
from normc.schedules.machine import Machine, duration


def test_the_fit_moves_towards_the_machine_that_was_timed():
    slow_clusters, records = Machine()._replace(cluster=4.0), []
    for label, program, problem in calibrate.problems("gn50-nhwc"):
        _, (task,) = regions(program, problem.layouts, Facts({}), reorder=True)
        for option in Chooser(Facts({}), chip("sm_90"), False).ranked(task, {})[:200]:
            profile = option.estimate.profile(option.geometry)
            us = duration(profile, slow_clusters) + calibrate.LAUNCH_US
            records.append({"problem": label, "us": us, "profile": profile._asdict()})
    machine, before, after = calibrate.fit(records, steps=12)
    assert machine.cluster > 1.5 * Machine().cluster and after < before


@pytest.mark.gpu
def test_timings_are_collected_forward_and_backward(tmp_path, capsys):
    calibrate.main(["collect", str(tmp_path / "t.jsonl"), "--only", "gn20-nchw", "--count", "3"])
    calibrate.main(["fit", str(tmp_path / "t.jsonl")])
    assert "gn20-nchw backward" in (tmp_path / "t.jsonl").read_text()
    assert "Mean regret" in capsys.readouterr().out
