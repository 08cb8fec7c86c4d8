"""cuDNN's layer and RMS norm over the last axis, through the graphs of `nvidia-cudnn-frontend`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Build = Callable[..., Sequence[Any]]


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _Norm.apply(1e-5, x, weight, bias)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return _Norm.apply(1e-6, x, weight)


class _Norm(torch.autograd.Function):
    """With a bias it is a layer norm. Each array is given to cuDNN as (rows, width, 1, 1)."""

    @staticmethod
    def forward(ctx: Any, eps: float, x: Tensor, *parameters: Tensor) -> Tensor:
        training, y = any(ctx.needs_input_grad), torch.empty_like(x)
        count = len(parameters) * training  # the mean if there is one, and the inverse deviation
        statistics = [x.new_empty((*x.shape[:-1], 1), dtype=torch.float32) for _ in range(count)]
        build = _forward_for_training if training else _forward
        _run(build, [x, *parameters, torch.full((1,), eps)], [y, *statistics])
        ctx.save_for_backward(x, parameters[0], *statistics)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *statistics = ctx.saved_tensors
        gradients = [torch.empty_like(x), *(torch.empty_like(weight) for _ in statistics)]
        _run(_backward, [dy, x, weight, *statistics], gradients)
        return None, *gradients


def _forward(graph: Any, x: Any, weight: Any, *rest: Any, phase: str = "INFERENCE") -> Any:
    import cudnn

    given = {"input": x, "scale": weight, "epsilon": rest[-1]}
    given["norm_forward_phase"] = getattr(cudnn.norm_forward_phase, phase)
    return graph.layernorm(bias=rest[0], **given) if rest[1:] else graph.rmsnorm(**given)


_forward_for_training = functools.partial(_forward, phase="TRAINING")


def _backward(graph: Any, dy: Any, x: Any, weight: Any, *statistics: Any) -> Any:
    given = {"grad": dy, "input": x, "scale": weight, "inv_variance": statistics[-1]}
    if statistics[1:]:
        return graph.layernorm_backward(mean=statistics[0], **given)
    return graph.rmsnorm_backward(has_dbias=False, **given)


def _run(build: Build, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    import cudnn

    types = tuple((x.numel() // x.shape[-1], x.shape[-1], x.dtype, x.is_cuda) for x in inputs)
    graph, tensors = _graph(build, types, tuple(y.dtype for y in outputs))
    workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device="cuda")
    cudnn.set_stream(handle=_handle(), stream=torch.cuda.current_stream().cuda_stream)
    graph.execute(dict(zip(tensors, [*inputs, *outputs], strict=True)), workspace, _handle())


@functools.cache
def _handle() -> Any:
    import cudnn

    return cudnn.create_handle()


@functools.cache
def _graph(build: Build, inputs: Sequence[Any], outputs: Sequence[torch.dtype]) -> Any:
    import cudnn

    wide = cudnn.data_type.FLOAT
    graph = cudnn.pygraph(intermediate_data_type=wide, compute_data_type=wide, handle=_handle())
    given = [
        graph.tensor([rows, width, 1, 1], [width, 1, width, width], dtype, is_pass_by_value=not gpu)
        for rows, width, dtype, gpu in inputs
    ]
    results = build(graph, *given)[: len(outputs)]
    for result, dtype in zip(results, outputs, strict=True):
        result.set_output(True).set_data_type(dtype)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    return graph, [*given, *results]
