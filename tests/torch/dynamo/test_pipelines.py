"""The manual's recipe for a diffusers pipeline gives eager's images."""

import re
from pathlib import Path

import pytest
import torch

import normc.torch
from tests.support import randn
from tests.torch.twins import randomized

diffusers = pytest.importorskip("diffusers")
PAGE = Path(__file__).parents[3] / "docs" / "pytorch.md"


def pipeline(name, device):
    """With its embeddings of a prompt, which stand in for a text encoder."""
    torch.manual_seed(0)
    small = {"block_out_channels": [8], "layers_per_block": 1, "norm_num_groups": 2}
    vae = diffusers.AutoencoderKL(**small, sample_size=8, shift_factor=0.1)
    prompt = {"prompt_embeds": randn(1, 5, 8, device=device)}
    if name == "unet":
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        model = diffusers.UNet2DConditionModel(
            **small, **blocks, cross_attention_dim=8, attention_head_dim=2
        )
        scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
        pipe = diffusers.StableDiffusionPipeline(vae, None, None, model, scheduler, None, None)
    else:
        model = diffusers.FluxTransformer2DModel(
            in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=8,
            num_attention_heads=2, joint_attention_dim=8, pooled_projection_dim=8,
            axes_dims_rope=[2, 2, 4],
        )  # fmt: skip
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        pipe = diffusers.FluxPipeline(scheduler, vae, None, None, None, None, model)
        prompt["pooled_prompt_embeds"] = randn(1, 8, device=device)
    for part in (vae, model):
        randomized(part).eval()
    return pipe.to(device), prompt


def image(pipe, prompt):
    settings = {"height": 8, "width": 8, "num_inference_steps": 2, "guidance_scale": 1}
    return pipe(**prompt, **settings, generator=torch.manual_seed(1), output_type="pt").images


@pytest.mark.parametrize("name", ["unet", "transformer"])
def test_the_manuals_recipe_gives_eagers_image(name, device, graphs, tmp_path):
    pipe, prompt = pipeline(name, device)
    expected, names = image(pipe, prompt), {}
    exec(re.search(r"def speed_up.*?(?=```)", PAGE.read_text(encoding="utf-8"), re.S)[0], names)
    names["speed_up"](pipe)
    torch.testing.assert_close(image(pipe, prompt), expected, atol=1e-4, rtol=0)

    parts = getattr(pipe, name), pipe.vae.decoder
    norms = [m for part in parts for m in part.modules() if type(m).__name__.endswith("Norm")]
    assert [norm.reason for norm in normc.torch.report()] == [None] * len(norms)

    normc.torch.convert(pipe.vae)
    pipe.save_pretrained(tmp_path)
    absent = {key: None for key, part in pipe.components.items() if part is None}
    loaded = type(pipe).from_pretrained(tmp_path, **absent).to(device)
    torch.testing.assert_close(image(loaded, prompt), expected)
