"""Fixtures for the tests of the runtime."""

from tests.runtime.fake_driver import fake  # noqa: F401
