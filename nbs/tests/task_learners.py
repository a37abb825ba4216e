"""Small learners for targets other than one class to a row."""

import numpy as np
import torch
from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    DataLoaders,
    Flatten,
    ImageBlock,
    IndexSplitter,
    PILImage,
    TfmdDL,
)
from harness import train_bs
from small_learners import rows, toy_learner
from torch import nn


def dls_of(train, valid, bs=4, shuffle=True):
    "Loaders for two lists of items; `bs` is per rank."
    train = TfmdDL(train, bs=train_bs(bs), shuffle=shuffle, num_workers=0)
    return DataLoaders(train, TfmdDL(valid, bs=bs, num_workers=0), device="cpu")


def relabelled(target, n_train=29, n_valid=21, **options):
    "The toy rows with `target(x, label)` for a target. The last batch, of 5 rows, is ragged on 2 and on 3 ranks."
    train, valid = ([(x, target(x, y)) for x, y in rows(n, seed)] for seed, n in enumerate((n_train, n_valid), 1))
    return dls_of(train, valid, **options)


def mask_learner(classes=3, **options):
    "Segments 5 by 5 images."
    images = torch.randn(50, classes, 5, 5, generator=torch.Generator().manual_seed(3))
    items = [(x, (x + x.roll(1, 2)).argmax(0)) for x in images]
    layers = nn.Conv2d(classes, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, classes, 1)
    return toy_learner(dls_of(items[:29], items[29:]), nn.Sequential(*layers), **options)


def picture(i):
    "Noise, brighter in the channel that `colour` names."
    pixels = np.random.default_rng(i).integers(0, 200, (8, 8, 3), dtype=np.uint8)
    pixels[..., i % 3] += 20
    return PILImage.create(pixels)


def colour(i):
    return ("red", "green", "blue")[i % 3]


def picture_learner(n_valid=21, batch_tfms=None, **options):
    "Classifies `picture`s through a `DataBlock`, so that it can decode, show and predict."
    block = DataBlock(
        (ImageBlock, CategoryBlock),
        get_x=picture,
        get_y=colour,
        splitter=IndexSplitter(range(n_valid)),
        batch_tfms=batch_tfms,
    )
    dls = block.dataloaders(list(range(n_valid + 36)), bs=train_bs(4), val_bs=4, num_workers=0, device="cpu")
    body = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.AdaptiveAvgPool2d(1), Flatten()
    return toy_learner(dls, nn.Sequential(*body, nn.Linear(4, 3)), **options)
