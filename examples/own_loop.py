"""fdg's dataset, filter and modules in your own loop. Usage: python own_loop.py DATASET TARGET"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

from fdgcli import Aloft, ShardDataset, TailInteraction, TwoStepHighPass

name, target = sys.argv[1:]
sources = [domain for domain in ShardDataset(name).domain_names if domain != target]
dataset = ShardDataset(name, domains=sources, split="train")

torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(3, 32, 5, stride=2), nn.BatchNorm2d(32), nn.ReLU(), Aloft("e")),
    *(nn.Conv2d(32, 64, 5, stride=2), nn.BatchNorm2d(64), nn.ReLU(), TailInteraction(64)),
    *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(dataset.classes))),
)
optimizer, view = torch.optim.AdamW(model.parameters(), lr=3e-3), TwoStepHighPass()
for epoch in range(1, 6):
    losses = []
    for images, labels in DataLoader(dataset, batch_size=16, shuffle=True):
        loss = nn.functional.cross_entropy(model(torch.cat([images, view(images)]) / 255), labels.repeat(2))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"Epoch {epoch}: loss {sum(losses) / len(losses):.3f}")
