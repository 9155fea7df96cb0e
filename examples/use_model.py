"""Classifies one image with a trained run. Usage: python use_model.py RUN IMAGE"""

import sys

import torch
from PIL import Image
from torchvision.transforms import v2

from fdgcli import load_model

model = load_model(sys.argv[1])
preprocess = v2.Compose(
    [
        v2.Resize((model.image_size, model.image_size)),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    ]
)
with torch.no_grad():
    probabilities = model(preprocess(Image.open(sys.argv[2]).convert("RGB"))[None]).softmax(dim=1)[0]
print(model.classes[probabilities.argmax()], f"{probabilities.max():.4f}")
