"""The system's C++ compiler is found, and what it builds can be loaded."""

import pytest

from normc.errors import BackendError
from normc.runtime import hostcc

SOURCE = 'extern "C" int answer() { return ANSWER; }'


def test_flags_are_part_of_the_key():
    libraries = [hostcc.load(hostcc.build(SOURCE, [f"-DANSWER={n}"])) for n in (1, 2)]
    assert [library.answer() for library in libraries] == [1, 2]


def test_compile_error_carries_the_log():
    with pytest.raises(BackendError, match="ANSWER"):
        hostcc.build(SOURCE, [])


def test_cxx_may_hold_options(monkeypatch):
    plain = hostcc.identity()
    monkeypatch.setenv("CXX", f"{hostcc.compiler()[0]} -DANSWER=3")
    assert hostcc.identity() != plain
    assert hostcc.load(hostcc.build(SOURCE, ["-O1"])).answer() == 3


def test_no_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert hostcc.compiler() is None
    with pytest.raises(BackendError, match="Install g"):
        hostcc.build(SOURCE, [])


def test_what_is_not_a_library_is_refused():
    with pytest.raises(BackendError, match="could not load"):
        hostcc.load(b"not a library")


def test_one_command_that_builds_differently_on_two_machines(monkeypatch, tmp_path):
    """As `CXX="g++ -march=native"` does."""
    (wrapper := tmp_path / "c++").write_text(
        f'#!/bin/sh\nexec {hostcc.compiler()[0]} -DANSWER=$MACHINE "$@"'
    )
    wrapper.chmod(0o700)
    monkeypatch.setenv("CXX", str(wrapper))
    for machine in (4, 5):
        monkeypatch.setenv("MACHINE", str(machine))
        hostcc._macros.cache_clear()
        assert hostcc.load(hostcc.build(SOURCE, [])).answer() == machine


def test_a_relative_compiler_is_still_found_from_another_folder(monkeypatch, tmp_path):
    (tmp_path / "own-c++").write_text(f'#!/bin/sh\nexec {hostcc.compiler()[0]} "$@"')
    (tmp_path / "own-c++").chmod(0o700)
    monkeypatch.setenv("CXX", "./own-c++")
    for folder, answer in ((tmp_path, 6), (tmp_path.parent, 7)):
        monkeypatch.chdir(folder)
        assert hostcc.load(hostcc.build(SOURCE, [f"-DANSWER={answer}"])).answer() == answer
