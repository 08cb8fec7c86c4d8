"""The release's number, which pyproject.toml repeats."""

VERSION = "0.1.0"
