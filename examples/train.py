"""Train a small network with a norm that torch lacks. normc derives the backward kernels."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import normc as nc

WIDTH, STEPS = 64, 60


@nc.jit
def fused(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    """A gated norm that divides by the mean absolute value."""
    h = x * nc.silu(gate)
    return h / (nc.mean(nc.abs(h), -1, keepdims=True) + 1e-3) * weight


def eager(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    h = x * F.silu(gate)
    return h / (h.abs().mean(-1, keepdim=True) + 1e-3) * weight


class Network(nn.Module):
    def __init__(self, norm: Callable[..., Tensor]) -> None:
        super().__init__()
        self.norm = norm
        self.up, self.down = nn.Linear(8, 2 * WIDTH), nn.Linear(WIDTH, 1)
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.norm(*self.up(x).chunk(2, -1), self.weight))


def train(norm: Callable[..., Tensor], device: str) -> Tensor:
    """The loss at each step."""
    torch.manual_seed(0)
    network, x = Network(norm).to(device), torch.randn(256, 8).to(device)
    wanted = torch.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3]
    optimizer = torch.optim.SGD(network.parameters(), lr=0.02)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = F.mse_loss(network(x), wanted)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


device = "cuda" if torch.cuda.is_available() else "cpu"
ours, theirs = train(fused, device), train(eager, device)
for step in (*range(0, STEPS, 10), STEPS - 1):
    print(f"step {step:2}: normc {ours[step]:.5f}, eager {theirs[step]:.5f}")
torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
assert ours[-1] < ours[0] / 2
print(f"The loss follows eager's on {device}.")
