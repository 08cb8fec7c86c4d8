"""The benchmark beside XLA times two spellings of the same job."""

import pytest


def test_both_sides_agree_to_bfloat16s_precision(capsys):
    pytest.importorskip("jax")
    from benchmarks import xla

    assert xla.main(["--smoke"]) == 0
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "[" in line]
    assert len(rows) == 4 and all(float(row[-2]) < 2**-7 for row in rows)
