"""Norm classes of the sorts that model libraries have. A new process can import them."""

import torch
from torch import nn
from torch.nn import functional as F


class Scaled(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), 1e-3


class CastsBack(Scaled):
    """The weight's dtype has a say in the result's."""

    def forward(self, x):
        wide = x.float()
        unit = wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return self.weight * unit.to(x.dtype)


class OnePlus(Scaled):
    def unit(self, x):
        return x / torch.sqrt((x * x).mean(dim=-1, keepdim=True) + self.eps)

    def forward(self, x):
        return (self.unit(x.float()) * (1 + self.weight.float())).type_as(x)


class Unbiased(Scaled):
    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.var(-1, keepdim=True) + self.eps)


class Gated(Scaled):
    def forward(self, x, gate=None):
        if gate is not None:
            x = x * F.silu(gate)
        pairs = x.reshape(*x.shape[:-1], 2, -1)
        pairs = pairs * (pairs.pow(2).mean(-1, keepdim=True) + self.eps) ** -0.5
        return pairs.flatten(-2) * self.weight


class ChannelsFirst(nn.LayerNorm):
    def __init__(self, size):
        super().__init__(size)
        self.drop, self.act = nn.Dropout(0.0), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.act(self.drop(super().forward(x.movedim(1, -1)).movedim(-1, 1)))


class ByLength(Scaled):
    def forward(self, x):
        return F.normalize(x, dim=1) * self.weight[:, None] * self.weight.numel() ** 0.5


class OneGroup(nn.GroupNorm):
    def __init__(self, size):
        super().__init__(1, size)
