"""The workloads with their speed targets, and a sweep of other shapes from real models."""

import math
from dataclasses import dataclass

from benchmarks import jobs, neighbours, quantized
from benchmarks.jobs import Job, images, rows

MODES = ("forward", "train")
BF16, FP16, FP32 = "bfloat16", "float16", "float32"
LAST = "channels_last"


@dataclass(frozen=True)
class Target:
    """The most time allowed: a multiple of the copy floor, plus some microseconds."""

    multiple: float = 1.0
    extra_us: float = 0.0

    def limit_us(self, floor_us: float) -> float:
        return self.multiple * floor_us + self.extra_us


@dataclass(frozen=True)
class Workload:
    """A job and its targets. A mode without a target is not timed."""

    name: str
    job: Job
    forward: Target
    train: Target | None = None

    def target(self, mode: str) -> Target | None:
        return {"forward": self.forward, "train": self.train}[mode]


ROW = Target(1.10), Target(1.15)
HARD_ROW = Target(1.25), Target(1.40)
ONE_READ = Target(1.45), Target(1.60)
TWO_READS = Target(1.60), Target(1.70)
SMALL = Target(extra_us=3.5), Target(extra_us=10.0)
PEERS_ONLY = Target(math.inf)

_TARGETED = (
    ("ln-vit", jobs.layer_norm(rows((50432, 768), BF16)), ROW),
    ("ln-fp32", jobs.layer_norm(rows((8192, 4096), FP32)), ROW),
    ("rms-llama", jobs.rms_norm(rows((16384, 4096), BF16)), ROW),
    ("add-rms", jobs.add_rms_norm(rows((8192, 8192), BF16)), ROW),
    ("rms-qk", jobs.rms_norm(rows((524288, 128), BF16)), ROW),
    ("ln-odd", jobs.layer_norm(rows((8192, 5001), BF16)), HARD_ROW),
    ("rms-long", jobs.rms_norm(rows((1024, 131072), BF16)), HARD_ROW),
    ("rms-fp8", jobs.rms_norm_to_fp8(rows((16384, 7168), BF16)), HARD_ROW[:1]),
    ("adaln", jobs.adaptive_layer_norm(rows((4, 4096, 3072), BF16)), HARD_ROW),
    ("unet-batch", jobs.group_norm(images((32, 640, 32, 32), BF16, LAST), "silu"), ONE_READ),
    ("unet-nchw", jobs.group_norm(images((16, 320, 64, 64), FP16), "silu"), ONE_READ),
    ("in3d-ncdhw", jobs.instance_norm(images((2, 128, 32, 32, 32), FP16), "leaky_relu"), ONE_READ),
    ("bn-nchw", jobs.batch_norm(images((128, 1024, 14, 14), FP16), "relu"), ONE_READ),
    ("vae-nchw", jobs.group_norm(images((1, 256, 512, 512), BF16), "silu"), ONE_READ),
    ("vae-nhwc", jobs.group_norm(images((1, 128, 1024, 1024), BF16, LAST), "silu"), TWO_READS),
    (
        "in3d-ndhwc",
        jobs.instance_norm(images((2, 32, 128, 128, 128), FP16, LAST), "leaky_relu"),
        TWO_READS,
    ),
    ("bn-nhwc", jobs.batch_norm(images((128, 256, 56, 56), FP16, LAST), "relu"), TWO_READS),
    ("hidet-sd", jobs.normalize_last_three(rows((2, 32, 60, 16, 16), FP32)), SMALL[:1]),
    ("hidet-bert", jobs.layer_norm(rows((1, 128, 768), FP16)), SMALL[:1]),
    ("rms-decode", jobs.add_rms_norm(rows((32, 4096), BF16)), SMALL[:1]),
    ("gn20-nchw", jobs.group_norm(images((10, 128, 20, 20), FP32)), SMALL),
    ("gn20-nhwc", jobs.group_norm(images((10, 128, 20, 20), BF16, LAST), parameters=FP32), SMALL),
    ("gn50-nchw", jobs.group_norm(images((10, 128, 50, 50), BF16), parameters=FP32), SMALL),
    ("gn50-nhwc", jobs.group_norm(images((10, 128, 50, 50), FP32, LAST)), SMALL),
    ("unet-64", jobs.group_norm(images((2, 320, 64, 64), FP16, LAST), "silu"), SMALL),
    ("unet-16", jobs.group_norm(images((2, 1280, 16, 16), FP16, LAST), "silu"), SMALL),
)

MIXED = Target(1.85), Target(1.90)
_NEIGHBOURS = (
    ("qk-rope", neighbours.qk_rope(rows((16384, 5120), BF16), q_heads=32), HARD_ROW),
    ("joint-rope", neighbours.joint_rope(rows((2, 4096, 24, 128), BF16), 512), HARD_ROW),
    ("drop-add-ln", neighbours.dropout_add_layer_norm(rows((32768, 1024), BF16)), HARD_ROW),
    (
        "l2-video",
        neighbours.l2_video(images((1, 96, 4, 480, 832), BF16)),
        (Target(1.25), Target(1.70)),
    ),
    ("gated-rms", neighbours.gated_rms_norm(rows((8192, 8192), BF16), 1024), HARD_ROW),
    ("gate-modulate", neighbours.gate_modulate(rows((4, 4096, 3072), BF16)), HARD_ROW),
    (
        "cat-gn",
        neighbours.cat_group_norm(images((8, 640, 64, 64), BF16, LAST), 320),
        (Target(1.50), Target(1.70)),
    ),
    (
        "add-rms-block8",
        quantized.add_rms_norm(rows((8192, 7168), BF16), "fp8_block128"),
        HARD_ROW[:1],
    ),
    ("add-rms-mx8", quantized.add_rms_norm(rows((16384, 4096), BF16), "mxfp8"), HARD_ROW[:1]),
    ("add-rms-nvfp4", quantized.add_rms_norm(rows((16384, 4096), BF16), "nvfp4"), (Target(1.40),)),
    (
        "mixed-unet",
        jobs.turned(jobs.group_norm(images((32, 640, 32, 32), BF16, LAST), "silu")),
        MIXED,
    ),
    (
        "mixed-vae",
        jobs.turned(jobs.group_norm(images((1, 128, 1024, 1024), BF16, LAST), "silu")),
        MIXED,
    ),
)

_SWEPT = {
    "ln-swin": jobs.layer_norm(rows((64, 3136, 96), BF16)),
    "ln-pairs": jobs.layer_norm(rows((384, 384, 128), FP32)),
    "ln-siglip": jobs.layer_norm(rows((32, 729, 1152), BF16)),
    "ln-gpt2-xl": jobs.layer_norm(rows((8192, 1600), FP16)),
    "ln-gpt3": jobs.layer_norm(rows((4096, 12288), BF16)),
    "rms-head64": jobs.rms_norm(rows((262144, 64), BF16)),
    "rms-qwen": jobs.rms_norm(rows((8192, 3584), BF16)),
    "rms-405b": jobs.rms_norm(rows((2048, 16384), BF16)),
    "add-rms-gemma": jobs.add_rms_norm(rows((8192, 2304), BF16)),
    "add-rms-256": jobs.add_rms_norm(rows((256, 5120), FP16)),
    "adaln-dit": jobs.adaptive_layer_norm(rows((32, 256, 1152), BF16)),
    "lnc-convnext": jobs.channel_layer_norm(images((64, 96, 56, 56), BF16)),
    "lnc-convnext-7": jobs.channel_layer_norm(images((128, 768, 7, 7), BF16)),
    "lnc-sam": jobs.channel_layer_norm(images((1, 256, 64, 64), FP32)),
    "gn-sdxl-320": jobs.group_norm(images((2, 320, 128, 128), FP16, LAST), "silu"),
    "gn-sdxl-2560": jobs.group_norm(images((2, 2560, 32, 32), FP16, LAST), "silu"),
    "gn-sd-960": jobs.group_norm(images((8, 960, 64, 64), BF16, LAST), "silu"),
    "gn-sd-2560": jobs.group_norm(images((2, 2560, 8, 8), FP16), "silu"),
    "gn-portrait": jobs.group_norm(images((2, 1920, 38, 26), FP16, LAST), "silu"),
    "gn-vae-1080p": jobs.group_norm(images((1, 512, 135, 240), BF16, LAST), "silu"),
    "gn-vae-odd": jobs.group_norm(images((1, 256, 333, 517), BF16), "silu"),
    "gn-video": jobs.group_norm(images((1, 128, 17, 120, 180), BF16, LAST), "silu"),
    "gn-ddpm": jobs.group_norm(images((256, 128, 32, 32), BF16, LAST), "silu", groups=8),
    "gn-tasnet": jobs.group_norm(images((8, 512, 3999), FP32), groups=1),
    "gn-poolformer": jobs.group_norm(images((64, 64, 56, 56), BF16, LAST), groups=1),
    "gn-64-groups": jobs.group_norm(images((32, 512, 28, 28), FP16, LAST), "relu", groups=64),
    "gn-fcos": jobs.group_norm(images((2, 256, 100, 167), FP32), "relu"),
    "gn-turn": jobs.turned(jobs.group_norm(images((8, 512, 64, 64), BF16, LAST))),
    "gn-turn-odd": jobs.turned(jobs.group_norm(images((16, 320, 45, 37), FP16, LAST), "silu")),
    "gn-turn-back": jobs.turned(jobs.group_norm(images((16, 256, 56, 56), FP32), "silu")),
    "in-wav2vec": jobs.instance_norm(images((4, 512, 15999), FP16), "gelu"),
    "in-style": jobs.instance_norm(images((4, 64, 255, 255), FP32), "relu"),
    "in-rgb": jobs.instance_norm(images((8, 3, 513, 513), FP16, LAST), "relu"),
    "in3d-swin": jobs.instance_norm(images((1, 48, 96, 96, 96), FP16), "leaky_relu"),
    "in3d-middle": jobs.instance_norm(images((2, 64, 40, 56, 40), FP16, LAST), "leaky_relu"),
    "in3d-bottom": jobs.instance_norm(images((2, 320, 5, 7, 5), FP16, LAST), "leaky_relu"),
    "in3d-turn": jobs.turned(
        jobs.instance_norm(images((2, 32, 64, 64, 64), FP16, LAST), "leaky_relu")
    ),
    "bn-stem": jobs.running_batch_norm(images((64, 64, 112, 112), FP16, LAST), "relu"),
    "bn-7-nhwc": jobs.running_batch_norm(images((256, 2048, 7, 7), FP16, LAST), "relu"),
    "bn-7-nchw": jobs.running_batch_norm(images((256, 512, 7, 7), FP16), "relu"),
    "bn-efficient": jobs.running_batch_norm(images((64, 144, 75, 75), BF16, LAST), "silu"),
    "bn-inception": jobs.running_batch_norm(images((64, 96, 35, 35), FP32), "relu"),
    "bn-rgb": jobs.running_batch_norm(images((64, 3, 224, 224), FP32), "relu"),
    "bn-pointnet": jobs.running_batch_norm(images((32, 128, 2500), FP32), "relu"),
    "bn-mlp": jobs.running_batch_norm(images((256, 2048), FP32), "relu"),
    "bn-r3d": jobs.running_batch_norm(images((8, 64, 16, 56, 56), FP16, LAST), "relu"),
    "bn-frozen": jobs.running_batch_norm(
        images((2, 256, 200, 334), FP16, LAST), "relu", training=False
    ),
}

WORKLOADS = tuple(Workload(name, job, *targets) for name, job, targets in _TARGETED)
NEIGHBOURS = tuple(Workload(name, job, *targets) for name, job, targets in _NEIGHBOURS)
# The sweep looks for cliffs: a row behind a peer, or a large forward above twice the floor.
SWEEP = tuple(
    Workload(name, job, Target(2.0) if job.x.nbytes > 32e6 else PEERS_ONLY, PEERS_ONLY)
    for name, job in _SWEPT.items()
)
BY_NAME = {workload.name: workload for workload in WORKLOADS + NEIGHBOURS + SWEEP}
