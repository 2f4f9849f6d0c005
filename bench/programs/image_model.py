"""The image model, the same for every server. As a program, it is the plain loop."""

import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from plain_loop import report_rates

SIZE = 224
# Those of the ImageNet data, on which the model was trained.
MEAN = torch.tensor([0.485, 0.456, 0.406])
DEVIATION = torch.tensor([0.229, 0.224, 0.225])


class ImageModel:
    def __init__(self):
        self._scores = torch.export.load(os.environ["BENCH_IMAGE_MODEL"]).module()
        # One image at a time, on every core, whichever threads the server calls from.
        self._thread = ThreadPoolExecutor(1)

    def submit(self, jpeg):
        """A future of the index of the image's class."""
        return self._thread.submit(self.classify, jpeg)

    @torch.inference_mode()
    def classify(self, jpeg):
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        image = Image.open(io.BytesIO(jpeg)).convert("RGB").resize((SIZE, SIZE))
        pixels = (torch.from_numpy(np.array(image)) / 255 - MEAN) / DEVIATION
        return int(self._scores(pixels.permute(2, 0, 1)[None].contiguous()).argmax())


def loop(path):
    model = ImageModel()
    jpeg = Path(path).read_bytes()
    report_rates(lambda: [model.submit(jpeg).result()])


if __name__ == "__main__":
    loop(sys.argv[1])
