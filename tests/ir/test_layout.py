"""An output takes the memory order of the largest input that it depends on."""

import pytest
import torch

import normc as nc
from tests.ir.expressions import run
from tests.support import channels_last, randn

DENSE = randn(2, 4, 3, 5)
LAST = channels_last(DENSE)
PLAIN, CHANNELS_LAST = (60, 15, 5, 1), (60, 1, 20, 4)


@pytest.mark.parametrize(
    ("function", "inputs", "strides"),
    [
        (lambda a, b: b + a, (LAST, DENSE), CHANNELS_LAST),
        (lambda a, b: b + a, (DENSE, LAST), PLAIN),
        (lambda w, x: w * x, (DENSE[:1], LAST), CHANNELS_LAST),
        (lambda unused, x: -x, (DENSE, LAST), CHANNELS_LAST),
        (lambda x: nc.group_norm(x, 2), (LAST,), CHANNELS_LAST),
        (lambda x: nc.group_norm(x, 4), (LAST,), CHANNELS_LAST),
        (lambda x: nc.group_norm(x, 1), (LAST,), CHANNELS_LAST),
        (lambda x: nc.mean(x, 1, True) - x, (LAST,), CHANNELS_LAST),
        (lambda x: nc.layer_norm(x.permute(0, 2, 3, 1)), (DENSE,), (60, 5, 1, 15)),
        (lambda x: -x.reshape(2, 4, 15), (LAST,), (60, 1, 4)),
        (lambda x: -x[:, :2], (LAST,), (30, 1, 10, 2)),
        (lambda x: -x, (LAST[:, :, ::2],), (40, 1, 20, 4)),
        (lambda x: -x, (DENSE[:, :1].expand(2, 4, 3, 5),), PLAIN),
        (lambda x: x.with_layout("contiguous"), (LAST,), PLAIN),
        (lambda x: x.with_layout("channels_last"), (DENSE,), CHANNELS_LAST),
    ],
)
def test_output_strides(function, inputs, strides):
    assert run(function, *inputs).stride() == strides


@pytest.mark.parametrize("shape", [(1, 4, 3, 5), (2, 1, 3, 5), (2, 4, 1, 1), (2, 4, 1, 5)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_sizes_of_one_do_not_change_the_layout(shape, layout):
    x = randn(*shape).contiguous(memory_format=layout)
    assert run(lambda x: nc.group_norm(x, 1), x).is_contiguous(memory_format=layout)
