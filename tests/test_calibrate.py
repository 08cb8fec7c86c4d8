"""The tool that refits the planner's machine model."""

import pytest

from benchmarks import calibrate
from normc.assembly import regions
from normc.schedules.choice import Chooser
from normc.schedules.device import chip
from normc.schedules.facts import Facts
from normc.schedules.machine import SWEEPING, USUAL, duration


@pytest.mark.parametrize(
    ("name", "machine", "constant"),
    [("gn50-nhwc", USUAL, "cluster"), ("rms-qwen", SWEEPING, "tail")],
    ids=["usual", "sweeping"],
)
def test_the_fit_moves_towards_the_machine_that_was_timed(name, machine, constant):
    present, sweeping, records = getattr(machine, constant), machine is SWEEPING, []
    slower = machine._replace(**{constant: 4 * present})
    for label, program, problem in calibrate.problems(name):
        _, (task,) = regions(program, problem.layouts, Facts({}), reorder=True)
        for option in Chooser(Facts({}), chip("sm_90"), False).ranked(task, {})[:200]:
            profile = option.estimate.profile(option.geometry)
            us = duration(profile, slower if profile.sweeping == sweeping else None)
            record = {"us": us + calibrate.LAUNCH_US, "profile": profile._asdict()}
            records.append({"problem": label, **record})
    fitted, before, after = calibrate.fit(records, steps=12, sweeping=sweeping)
    assert getattr(fitted, constant) > 1.5 * present and after < before


@pytest.mark.gpu
def test_timings_are_collected_forward_and_backward(tmp_path, capsys):
    calibrate.main(["collect", str(tmp_path / "t.jsonl"), "--only", "gn20-nchw", "--count", "3"])
    calibrate.main(["fit", str(tmp_path / "t.jsonl")])
    assert "gn20-nchw backward" in (tmp_path / "t.jsonl").read_text()
    assert "Mean regret" in capsys.readouterr().out
