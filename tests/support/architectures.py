"""Small instances of public architectures, with seeded random weights and no download."""

import timm
import torch
import torchvision.models as tv
import transformers as hf
from torch import nn

from pool import randomized
from workloads import First, encoder, ids, vision

ARCHITECTURES = {}


def torchvision_model(name, side=64, **options):
    ARCHITECTURES[f"torchvision/{name}"] = lambda: vision(tv.get_model(name, **options), 2, side)


def timm_model(name, side=64, **options):
    ARCHITECTURES[f"timm/{name}"] = lambda: vision(timm.create_model(name, **options), 2, side)


def transformers_model(name, build):
    ARCHITECTURES[f"transformers/{name}"] = build


def build(name):
    """Returns the module, in eval mode, and a tuple of its inputs."""
    torch.manual_seed(0)
    module, inputs = ARCHITECTURES[name]()
    return randomized(module).eval(), inputs


for _name in [
    "resnet18",
    "squeezenet1_1",
    "shufflenet_v2_x0_5",
    "mobilenet_v2",
    "mnasnet0_5",
    "efficientnet_b0",
    "regnet_y_400mf",
    "densenet121",
]:
    torchvision_model(_name)
torchvision_model("googlenet", aux_logits=False, init_weights=False)
torchvision_model("lraspp_mobilenet_v3_large", weights_backbone=None)
torchvision_model("deeplabv3_mobilenet_v3_large", weights_backbone=None)
ARCHITECTURES["torchvision/vit"] = lambda: vision(tv.VisionTransformer(32, 8, 2, 4, 32, 64), 2, 32)
ARCHITECTURES["torchvision/swin_v2"] = lambda: vision(
    tv.SwinTransformer(
        [4, 4],
        16,
        [2, 2],
        [2, 4],
        [4, 4],
        block=tv.swin_transformer.SwinTransformerBlockV2,
        downsample_layer=tv.swin_transformer.PatchMergingV2,
    ),
    2,
    40,
)
ARCHITECTURES["torchvision/r2plus1d"] = lambda: (
    tv.video.r2plus1d_18(),
    (torch.randn(1, 3, 4, 32, 32),),
)

timm_model("convnextv2_atto")
timm_model("ghostnet_050")
timm_model("mobilevit_xxs")
timm_model("tf_efficientnet_lite0", side=65)
timm_model("resnest14d")
timm_model("eca_nfnet_l0")
timm_model("poolformer_s12")
timm_model("pvt_v2_b0")
timm_model("edgenext_xx_small")
timm_model("efficientvit_b0")
timm_model("levit_128s", img_size=64)
timm_model("xcit_nano_12_p16_224", img_size=64, depth=2)
timm_model("mixer_s32_224", img_size=64)
timm_model("eva02_tiny_patch14_224", side=56, img_size=56, depth=2)
timm_model("beit_base_patch16_224", img_size=64, depth=2, embed_dim=48)
timm_model("maxvit_pico_rw_256", img_size=64)
timm_model("coat_lite_tiny", img_size=64)

SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
}
TEXT = {**SMALL, "vocab_size": 1000, "pad_token_id": 0}
SEQ2SEQ = {
    "vocab_size": 1000,
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "pad_token_id": 0,
}


def base(kind, **options):
    return hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **options))


def text_encoder(kind, **options):
    transformers_model(kind, lambda: encoder(base(kind, **{**TEXT, **options}), 2, 16))


def causal_decoder(kind, **options):
    def make():
        config = hf.AutoConfig.for_model(kind, **{**TEXT, **options})
        model = hf.AutoModelForCausalLM.from_config(config)
        return First(model, ["input_ids"], use_cache=False), (ids(2, 11),)

    transformers_model(kind, make)


def other(kind, inputs, fixed=None, **options):
    def make():
        examples = inputs()
        return First(base(kind, **options), list(examples), **fixed or {}), tuple(examples.values())

    transformers_model(kind, make)


def image(side):
    return lambda: {"pixel_values": torch.randn(2, 3, side, side)}


text_encoder("roberta")
text_encoder("albert", embedding_size=16)
text_encoder("distilbert", hidden_dim=64)
text_encoder("mpnet")
text_encoder("deberta-v2", relative_attention=True, position_buckets=8, pos_att_type=["c2p", "p2c"])
text_encoder("modernbert", local_attention=8)
text_encoder("convbert", embedding_size=32)
causal_decoder("qwen3", num_key_value_heads=2, head_dim=8)
causal_decoder("gemma2", num_key_value_heads=2, head_dim=8, sliding_window=4)
causal_decoder("mixtral", num_key_value_heads=2, num_local_experts=4)
causal_decoder("phi")
causal_decoder("gpt_neox")
causal_decoder("gptj", rotary_dim=4)
causal_decoder("opt", ffn_dim=64, word_embed_proj_dim=32)
causal_decoder("bloom")
causal_decoder("falcon")
other(
    "bart",
    lambda: {"input_ids": ids(2, 9), "decoder_input_ids": ids(2, 5)},
    {"use_cache": False},
    **SEQ2SEQ,
)
other(
    "wav2vec2",
    lambda: {"input_values": torch.randn(2, 800)},
    conv_dim=(16, 16),
    conv_stride=(5, 2),
    conv_kernel=(10, 3),
    num_conv_pos_embeddings=16,
    num_conv_pos_embedding_groups=4,
    **SMALL,
)
other("dinov2", image(42), image_size=28, **SMALL)
other("clip_vision_model", image(32), image_size=32, patch_size=8, **SMALL)
other("swin", image(40), image_size=40, embed_dim=16, depths=[2, 2], num_heads=[2, 4], window_size=4)
other("segformer", image(64))


class UNet(nn.Module):
    """Transposed convolution, instance and group norm, and the less common activations."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.ReflectionPad2d(1), nn.Conv2d(3, 8, 3, 2), nn.InstanceNorm2d(8), nn.PReLU(8)
        )
        self.up = nn.Sequential(nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.GroupNorm(2, 4), nn.Mish())
        self.head = nn.Sequential(nn.Conv2d(7, 8, 3, padding="same"), nn.ELU(), nn.PixelShuffle(2))

    def forward(self, x):
        return self.head(torch.cat([x, self.up(self.down(x))], 1))


ARCHITECTURES["torch/unet"] = lambda: (UNet(), (torch.randn(2, 3, 16, 16),))
