"""Eager models against the same models after `convert`, where host time matters most."""

import argparse
import copy
import functools
import gc
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

import normc.torch as nt

CHAIN, BATCH = 50, 16


@dataclass(frozen=True)
class Case:
    name: str
    model: nn.Module
    step: Callable[[nn.Module], object]
    unit: str
    scale: float  # from a step's seconds to the unit
    target: float  # the most time, as a multiple of eager's


@dataclass(frozen=True)
class Figure:
    name: str
    eager: float
    converted: float
    unit: str
    ratio: float  # the median over the rounds, which is steadier than the ratio of the medians
    target: float

    def __str__(self) -> str:
        times = f"eager {self.eager:7.2f}  converted {self.converted:7.2f} {self.unit}"
        verdict = "met" if self.ratio <= self.target else "MISSED"
        return f"{self.name:36}{times}  ratio {self.ratio:.3f}  target {self.target:.2f} {verdict}"


def chains(device: str) -> Iterator[Case]:
    """Norms so small that the GPU never holds the host up. Times are for one norm."""
    for name, norm, shape in (
        ("layer norm", nn.LayerNorm(64), (16, 64)),
        ("batch norm", nn.BatchNorm2d(16), (4, 16, 4, 4)),
    ):
        x, dy = (torch.randn(shape, device=device) for _ in range(2))
        x.requires_grad_()
        for mode, step in (("forward", _infer), ("train", _train)):
            model = nn.Sequential(*(copy.deepcopy(norm) for _ in range(CHAIN))).to(device)
            run = functools.partial(step, x=x, dy=dy)
            yield Case(f"{name}, {mode}", model.train(mode == "train"), run, "us", 1e6 / CHAIN, 1.2)


def _infer(model: nn.Module, x: Tensor, dy: Tensor) -> None:
    with torch.no_grad():
        model(x)


def _train(model: nn.Module, x: Tensor, dy: Tensor) -> None:
    model(x).backward(dy)
    model.zero_grad()
    x.grad = None


def models(device: str, tiny: bool) -> Iterator[Case]:
    """Forward and backward under bfloat16 autocast, with no optimizer."""
    from transformers import ResNetConfig, ViTConfig
    from transformers import ResNetForImageClassification as ResNet
    from transformers import ViTForImageClassification as ViT

    side = 32 if tiny else 224
    resnet = {"hidden_sizes": [16, 16], "depths": [1, 1]} if tiny else {}
    width, layers = (24, 1) if tiny else (384, 12)
    vit = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    vit |= {"num_attention_heads": 6, "image_size": side}
    for name, cls, config, layout in (
        ("ResNet-50", ResNet, ResNetConfig(num_labels=1000, **resnet), torch.channels_last),
        ("ViT-S", ViT, ViTConfig(num_labels=1000, **vit), torch.contiguous_format),
    ):
        with torch.device(device):
            model, x = cls(config), torch.randn(2 if tiny else BATCH, 3, side, side)
        step = functools.partial(_classify, x=x.contiguous(memory_format=layout))
        # A tie is the aim, and 2% is the noise of a run.
        yield Case(f"{name}, train", model.to(memory_format=layout).train(), step, "ms", 1e3, 1.02)


def _classify(model: nn.Module, x: Tensor) -> None:
    with torch.autocast(x.device.type, torch.bfloat16):
        loss = model(pixel_values=x).logits.float().square().mean()
    loss.backward()
    model.zero_grad()


def measure(case: Case, rounds: int, wait: Callable[[], None]) -> Figure:
    """The two take turns, and turns at going first, so that a noisy spell hits both alike."""
    pair = (case.model, nt.convert(copy.deepcopy(case.model)))
    for model in pair * 3:
        case.step(model)
    times: tuple[list[float], list[float]] = ([], [])
    gc.collect()
    for turn in range(rounds):
        for which in (turn % 2, 1 - turn % 2):
            wait()
            start = time.perf_counter()
            case.step(pair[which])
            wait()
            times[which].append((time.perf_counter() - start) * case.scale)
    eager, converted = map(statistics.median, times)
    ratio = statistics.median(ours / theirs for theirs, ours in zip(*times, strict=True))
    return Figure(case.name, eager, converted, case.unit, ratio, case.target)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.eager", description=__doc__)
    parser.add_argument("--only", choices=("chains", "models"))
    parser.add_argument("--rounds", type=int, default=50, help="steps of each version")
    parser.add_argument("--smoke", action="store_true", help="on the CPU, with tiny models")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here")
    options = parser.parse_args(argv)
    if not options.smoke and not torch.cuda.is_available():
        parser.error("found no GPU; --smoke runs on the CPU")
    device = "cpu" if options.smoke else "cuda"
    wait = (lambda: None) if options.smoke else torch.cuda.synchronize
    machine = {
        "device": "CPU" if options.smoke else torch.cuda.get_device_name(),
        "torch": str(torch.__version__),
    }
    print(machine, flush=True)
    torch.manual_seed(0)
    sections = {"chains": chains(device), "models": models(device, options.smoke)}
    figures = []
    for name in [options.only] if options.only else sections:
        for case in sections[name]:
            figure = measure(case, options.rounds, wait)
            print(figure, flush=True)
            figures.append(asdict(figure))
            if options.json:
                options.json.parent.mkdir(parents=True, exist_ok=True)
                text = json.dumps({**machine, "figures": figures}, indent=1)
                options.json.write_text(text + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
