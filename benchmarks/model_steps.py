"""The models of the whole-model benchmark, with random weights, and what one step of each runs.

Each imports its own library, since a worker needs only one and they take seconds.
"""

import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Built = tuple[nn.Module, dict[str, Tensor]]
LAYOUTS = ("channels_last", "contiguous")


@dataclass(frozen=True)
class Model:
    """`build` takes `tiny`, which shrinks the model to a size that only shows that it runs."""

    build: Callable[[bool], Built]
    train: bool  # forward and backward, with no optimizer
    autocast: bool  # float32 weights under bfloat16 autocast; otherwise all is bfloat16
    gigabytes: int  # room to leave for its first compiled step
    target: float = 0.98  # the least speed, as a multiple of torch.compile's
    layouts: tuple[str, ...] = LAYOUTS


def _vae(tiny: bool) -> Any:
    from diffusers import AutoencoderKL

    widths = (32,) if tiny else (128, 256, 512, 512)
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=widths,
        layers_per_block=1 if tiny else 2,
    )


def _vae_decode(tiny: bool) -> Built:
    side = 8 if tiny else 128
    return _vae(tiny).decoder, {"sample": torch.randn(1, 4, side, side)}


def _vae_train(tiny: bool) -> Built:
    side = 8 if tiny else 256
    return _vae(tiny), {"sample": torch.randn(4, 3, side, side)}


def _sd_unet(tiny: bool) -> Built:
    """Stable Diffusion 1.5 on four 512×512 images with guidance."""
    from diffusers import UNet2DConditionModel

    small = {"block_out_channels": (32,) * 4, "layers_per_block": 1} if tiny else {}
    side = 8 if tiny else 64
    return UNet2DConditionModel(cross_attention_dim=768, **small), {
        "sample": torch.randn(8, 4, side, side),
        "timestep": torch.full((8,), 500),
        "encoder_hidden_states": torch.randn(8, 77, 768),
    }


def _unet_3d(tiny: bool) -> Built:
    """nnU-Net's configuration for patches of 128³."""
    from monai.networks.nets import DynUNet

    filters, side = ([4, 4, 4], 8) if tiny else ([32, 64, 128, 256, 320, 320], 128)
    strides = [1] + [2] * (len(filters) - 1)
    model = DynUNet(3, 4, 3, [3] * len(filters), strides, strides[1:], filters)
    return model, {"x": torch.randn(2, 4, side, side, side)}


def _resnet_50(tiny: bool) -> Built:
    from transformers import ResNetConfig, ResNetForImageClassification

    small = {"hidden_sizes": [16, 16], "depths": [1, 1]} if tiny else {}
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000, **small))
    return model, {"pixel_values": torch.randn((2, 3, 32, 32) if tiny else (128, 3, 224, 224))}


def _llama_block(tiny: bool) -> Built:
    """One layer of Llama 3 8B, and the final norm."""
    from transformers import LlamaConfig, LlamaModel

    width, hidden, tokens = (64, 64, 8) if tiny else (4096, 14336, 2048)
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_key_value_heads": 8}
    config = LlamaConfig(vocab_size=8, num_hidden_layers=1, use_cache=False, **sizes)
    return LlamaModel(config), {"inputs_embeds": torch.randn(4, tokens, width)}


class _Decode(nn.Module):
    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, z: Tensor) -> Tensor:
        return self.vae.decode(z, return_dict=False)[0]


def _wan_vae(tiny: bool) -> Built:
    """Wan 2.1's decoder on 13 frames of 480×832.

    Its upsamplers ask whether a cache entry is the marker "Rep" by `==`, also of tensors, and at
    that torch 2.11's Dynamo breaks the graph. Here they ask by `isinstance`, for every contender,
    so that the model is one graph on any torch. They run the same ops.
    """
    from diffusers.models.autoencoders import autoencoder_kl_wan as wan

    source = textwrap.dedent(inspect.getsource(wan.WanResample.forward))
    for comparison, test in (("==", "isinstance"), ("!=", "not isinstance")):
        old = f'feat_cache[idx] {comparison} "Rep"'
        source = source.replace(old, f"{test}(feat_cache[idx], str)")
    methods: dict[str, Any] = {}
    exec(source, vars(wan), methods)
    resample = type("WanResample", (wan.WanResample,), methods)

    vae = wan.AutoencoderKLWan(**({"base_dim": 8, "num_res_blocks": 1} if tiny else {}))
    for module in vae.modules():
        if isinstance(module, wan.WanResample):
            module.__class__ = resample
    return _Decode(vae), {"z": torch.randn((1, 16, 2, 2, 2) if tiny else (1, 16, 4, 60, 104))}


def _qwen3(tiny: bool) -> Built:
    """Two layers of Qwen3 0.6B."""
    from transformers import Qwen3Config, Qwen3Model

    width, tokens = (32, 8) if tiny else (1024, 2048)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "head_dim": width // 8}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    config = Qwen3Config(vocab_size=8, num_hidden_layers=2, use_cache=False, **sizes, **heads)
    return Qwen3Model(config), {"inputs_embeds": torch.randn(8, tokens, width)}


def _bert(tiny: bool) -> Built:
    """Two layers of BERT base, with its dropout."""
    from transformers import BertConfig, BertModel

    small = {"hidden_size": 24, "intermediate_size": 32} if tiny else {}
    model = BertModel(BertConfig(num_hidden_layers=2, **small), add_pooling_layer=False)
    return model, {"input_ids": torch.randint(30000, (2, 8) if tiny else (64, 512))}


def _flux(tiny: bool) -> Built:
    """One double block and two single ones, on a 1024×1024 image."""
    from diffusers import FluxTransformer2DModel

    heads, image, text = (1, 8, 4) if tiny else (24, 4096, 512)
    model = FluxTransformer2DModel(num_layers=1, num_single_layers=2, num_attention_heads=heads)
    return model, {
        "hidden_states": torch.randn(1, image, 64),
        "encoder_hidden_states": torch.randn(1, text, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.rand(1),
        "img_ids": torch.randint(64, (image, 3)).float(),
        "txt_ids": torch.zeros(text, 3),
    }


_AS_LOADED = LAYOUTS[1:]
MODELS = {
    "vae-decode": Model(_vae_decode, train=False, autocast=False, gigabytes=5, target=1.15),
    "vae-train": Model(_vae_train, train=True, autocast=True, gigabytes=12, target=1.15),
    "sd-unet": Model(_sd_unet, train=False, autocast=False, gigabytes=2),
    "unet-3d": Model(_unet_3d, train=True, autocast=True, gigabytes=9, target=1.15),
    "resnet-50": Model(_resnet_50, train=True, autocast=True, gigabytes=7),
    "llama-block": Model(_llama_block, train=True, autocast=False, gigabytes=4, layouts=_AS_LOADED),
    "wan-vae": Model(_wan_vae, False, False, gigabytes=10, target=1.3, layouts=_AS_LOADED),
    "qwen3": Model(_qwen3, True, False, gigabytes=4, target=1.0, layouts=_AS_LOADED),
    "bert": Model(_bert, True, False, gigabytes=6, target=1.0, layouts=_AS_LOADED),
    "flux": Model(_flux, False, False, gigabytes=3, target=1.0, layouts=_AS_LOADED),
}


def build(name: str, layout: str, device: str, tiny: bool) -> Built:
    spec = MODELS[name]
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = spec.build(tiny)
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if layout == LAYOUTS[0] else {}

    def prepared(x: Tensor) -> Tensor:
        dtype = torch.bfloat16 if x.is_floating_point() and not spec.autocast else x.dtype
        return x.to(dtype, memory_format=formats.get(x.ndim, torch.contiguous_format))

    return model.train(spec.train)._apply(prepared), {k: prepared(x) for k, x in inputs.items()}


def step(name: str, model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """Runs one step, and returns the output's mean square, which is the loss in training."""
    spec, device = MODELS[name], next(iter(inputs.values())).device.type
    with torch.set_grad_enabled(spec.train), torch.autocast(device, torch.bfloat16, spec.autocast):
        output = model(**inputs)
        loss = (output if isinstance(output, Tensor) else output[0]).float().square().mean()
    if spec.train:
        loss.backward()
        model.zero_grad()
    return loss.detach()
