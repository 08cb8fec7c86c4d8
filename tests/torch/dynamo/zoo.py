"""Small random-weight models from their own libraries: each gives a model and its inputs."""

import pytest
import torch

from tests.support import randn


def _tokens():
    return {"input_ids": torch.randint(64, (2, 12))}


def vae():
    model = pytest.importorskip("diffusers").AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=(16, 16),
        norm_num_groups=4,
    )
    return model, {"sample": randn(2, 3, 16, 16)}


def unet():
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(16, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    inputs = {"sample": randn(2, 4, 8, 8), "encoder_hidden_states": randn(2, 5, 16, seed=1)}
    return model, {**inputs, "timestep": torch.tensor([3, 7])}


def dit():
    model = pytest.importorskip("diffusers.models.attention").BasicTransformerBlock(
        32, 2, 16, norm_type="ada_norm_zero", num_embeds_ada_norm=10, norm_elementwise_affine=False
    )
    model.norm1.emb.class_embedder.dropout_prob = 0
    labels = {"timestep": torch.tensor([3, 7]), "class_labels": torch.tensor([1, 2])}
    return model, {"hidden_states": randn(2, 12, 32), **labels}


def dynunet():
    model = pytest.importorskip("monai.networks.nets").DynUNet(
        3, 1, 2, [3, 3, 3], [1, 2, 2], [2, 2], filters=[8, 8, 16], res_block=True
    )
    return model, {"x": randn(2, 1, 16, 16, 16)}


def _transformer(name, **config):
    library = pytest.importorskip("transformers")
    return getattr(library, f"{name}Model")(getattr(library, f"{name}Config")(**config))


_TEXT = dict(
    vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2
)


def llama():
    return _transformer("Llama", **_TEXT, use_cache=False), _tokens()


def gemma():
    config = dict(_TEXT, num_key_value_heads=2, head_dim=16, use_cache=False)
    return _transformer("Gemma2", **config), _tokens()


def bert():
    config = dict(_TEXT, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    return _transformer("Bert", **config), _tokens()


def convnext():
    config = dict(num_stages=2, hidden_sizes=[16, 24], depths=[1, 1], layer_scale_init_value=0.5)
    return _transformer("ConvNext", **config), {"pixel_values": randn(2, 3, 32, 32)}


def resnet():
    config = dict(embedding_size=16, hidden_sizes=[32, 32], depths=[2, 1])
    return _transformer("ResNet", **config), {"pixel_values": randn(4, 3, 32, 32)}


# Slow and quick ones alternate, since xdist gives neighbours to one worker.
MODELS = {f.__name__: f for f in (vae, dit, unet, bert, dynunet, llama, resnet, gemma, convnext)}
