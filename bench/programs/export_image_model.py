"""`python export_image_model.py PATH` saves ResNet-50, so that no peer needs transformers."""

import sys

import torch
from transformers import ResNetForImageClassification


class Scores(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.resnet = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")

    def forward(self, pixels):
        return self.resnet(pixels).logits


example = torch.zeros(1, 3, 224, 224)
torch.export.save(torch.export.export(Scores().eval(), (example,)), sys.argv[1])
