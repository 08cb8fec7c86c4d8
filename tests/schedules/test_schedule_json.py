"""A schedule is a value that prints as its code and saves as versioned JSON."""

import json
import pickle
from pathlib import Path

import pytest
from hypothesis import given, strategies

import normc as nc
from normc.errors import BadType, BadValue
from normc.schedules.schedule import _DIRECTIVES, _values, scheduled
from normc.schedules.text import laid_out, parse

SAVED = (Path(__file__).parents[1] / "aot" / "fixtures" / "schedule_1.json").read_text()
FULL = nc.Schedule().template("column").threads(256).rows(80).vectorize(8).hold("shared")
FULL = FULL.cluster(4).gang(1).split(1).unroll(2).resident(3)
CHOICES = {name: strategies.sampled_from(_values(name)) for name in _DIRECTIVES}


NAMES = strategies.text(min_size=1, max_size=4)


@strategies.composite
def schedules(draw, depth=2):
    schedule = scheduled(nc.Schedule(), **draw(strategies.fixed_dictionaries({}, optional=CHOICES)))
    for name in draw(strategies.lists(NAMES, max_size=2)):
        schedule = schedule.hold(draw(CHOICES["hold"]), name)
    for index in draw(strategies.lists(strategies.integers(0, 11), max_size=depth)):
        schedule = schedule.cut(draw(NAMES)).kernel(index, draw(schedules(0)))
    if depth and draw(strategies.booleans()):
        inner = schedules(depth - 1)
        schedule = schedule.backward(draw(inner | strategies.lists(inner, max_size=1)))
    return schedule


@given(schedules())
def test_it_survives_json_printing_and_pickling(schedule):
    assert nc.Schedule.from_json(schedule.to_json()) == schedule
    assert eval(repr(schedule), {"Schedule": nc.Schedule}) == schedule
    assert parse(repr(schedule)) == parse(laid_out(schedule)) == schedule
    assert hash(pickle.loads(pickle.dumps(schedule))) == hash(schedule)


def test_it_is_immutable_and_the_last_directive_wins():
    base = nc.Schedule().threads(64)
    assert base.rows(2).threads(128) == nc.Schedule().threads(128).rows(2)
    assert repr(base) == "Schedule().threads(64)"
    with pytest.raises(AttributeError):
        base.threads = 128


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Schedule().threads(", "in line"),
        ("Schedule().threads(print(1))", r"got print\(1\), expected Schedule"),
        ("Schedule().to_json()", "expected Schedule"),
        ("Schedule().rows(1, 2)", "rows: too many"),
        ("Schedule().threads(48)", "a multiple of 32"),
        ("[Schedule(), 1]", "expected a normc.Schedule or a list"),
    ],
)
def test_code_that_is_no_schedule_is_named_and_not_run(text, message):
    with pytest.raises(nc.NormcError, match=message):
        parse(text)


def test_format_1_keeps_its_meaning():
    assert nc.Schedule.from_json(SAVED) == FULL and FULL.to_json() == SAVED.strip()


@pytest.mark.parametrize(
    ("schedule", "text"),
    [
        (nc.Schedule(), '{"version": 1}'),
        (nc.Schedule().template("row"), '{"version": 1, "template": "row"}'),
        (nc.Schedule().persistent(True), '{"version": 1, "persistent": true}'),
        (nc.Schedule().template("persistent"), '{"version": 2, "template": "persistent"}'),
        (nc.Schedule().combine(False), '{"version": 3, "combine": false}'),
        (nc.Schedule().hold("shared", "x"), '{"version": 3, "operands": {"x": "shared"}}'),
        (nc.Schedule().cut("h"), '{"version": 3, "cut": ["h"]}'),
        (
            nc.Schedule().kernel(1, nc.Schedule().rows(2)).backward([nc.Schedule()]),
            '{"version": 3, "kernels": {"1": {"rows": 2}}, "backward": [{}]}',
        ),
    ],
)
def test_it_is_written_in_the_lowest_version_that_holds_it(schedule, text):
    assert schedule.to_json() == text and nc.Schedule.from_json(text) == schedule


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_is_read_as_editors_save_it(encoding):
    text = json.dumps(json.loads(SAVED), indent="\t", sort_keys=True).replace("\n", "\r\n")
    assert nc.Schedule.from_json(text.encode(encoding)) == FULL
    assert nc.Schedule.from_json("\ufeff" + text) == FULL


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ({"version": 1}, BadType, "got dict, expected text"),
        ("", BadValue, "line 1"),
        (b"\xff\xff\xff", BadValue, "schedule JSON"),
        ("[]", BadValue, '"version": None'),
        ('{"threads": 64}', BadValue, '"version": None, expected 1 to 3'),
        ('{"version": 4, "tiles": 4}', BadValue, "upgrade normc"),
        ('{"version": 1, "thread": 64}', BadValue, "'thread', expected one of template, threads"),
        ('{"version": 1, "rows": 1, "rows": 2}', BadValue, "twice"),
        ('{"version": 1, "threads": 48}', BadValue, "a multiple of 32 from 32 to 1024"),
        ('{"version": 1, "threads": "64"}', BadType, r"threads\('64'\)"),
        ('{"version": 1, "rows": true}', BadType, r"rows\(True\): expected an int"),
        ('{"version": 1, "hold": "l2"}', BadValue, "one of 'registers', 'shared', 'memory'"),
        ('{"version": 3, "operands": {"x": "l2"}}', BadValue, r"hold\('l2'\): expected one of"),
        ('{"version": 3, "cut": "h"}', BadType, "expected an array"),
        ('{"version": 3, "cut": [1]}', BadType, "cut: got the name 1"),
        ('{"version": 3, "kernels": {"-1": {}}}', BadType, "kernel: got the index '-1'"),
        ('{"version": 3, "kernels": {"0": {"cut": ["h"]}}}', BadValue, "expected no cut"),
        ('{"version": 3, "backward": null}', BadType, "got None for a schedule"),
    ],
)
def test_bad_json_is_named(text, error, message):
    with pytest.raises(error, match=message):
        nc.Schedule.from_json(text)
