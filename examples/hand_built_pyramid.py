"""A pyramid built by hand, as Panoptic FCN builds its own: P2 to P7, with P6 and P7 from P5."""

import torch
from detectron2.modeling import ResNet
from detectron2.modeling.backbone.resnet import BasicStem
from torch import nn

import sunet

STAGES = ["res2", "res3", "res4", "res5"]


class TopBlock(nn.Module):
    num_levels = 2
    in_feature = "p5"

    def __init__(self, channels):
        super().__init__()
        self.p6 = nn.Conv2d(channels, channels, 3, stride=2, padding=1)
        self.p7 = nn.Conv2d(channels, channels, 3, stride=2, padding=1)

    def forward(self, p5):
        p6 = self.p6(p5)
        return [p6, self.p7(p6.relu())]


def build_pyramid():
    resnet = ResNet(BasicStem(), ResNet.make_default_stages(50), out_features=STAGES)
    # Where the host says `FPN(...)`, with the same arguments:
    return sunet.ConvectionalNetwork(
        bottom_up=sunet.add_context_blocks(resnet),
        in_features=STAGES,
        out_channels=256,
        top_block=TopBlock(256),
    )


if __name__ == "__main__":
    for name, level in build_pyramid()(torch.rand(1, 3, 128, 256)).items():
        print(name, tuple(level.shape))
