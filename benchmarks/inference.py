"""Time `validate()` and take its memory beside stock fastai, on data as users hold it. On 2 CPU ranks.

The data is a `DataBlock` of JPEG files, or a list of small tensors, each at two sizes. Each sample is the first such
call of fresh processes, with three metrics. Writes inference.json and prints a markdown table.
"""

import argparse
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import baton
import numpy as np
import report
import torch
from contenders import context_of, learner_of
from fastai.vision.all import CategoryBlock, DataBlock, ImageBlock, IndexSplitter, Resize, get_image_files, parent_label
from jobs import describe_machine, launch_together
from PIL import Image
from probes import peak_memory
from sklearn.datasets import load_sample_images
from stopwatch import CONTENDERS, RANKS, meeting
from torch import nn
from workloads import BATCH, CLASSES

SIZES = dict(jpeg=(200, 2000), tensors=(10_000, 100_000))


def write_photos(folder, n):
    "Crops of 480 by 360 pixels from the two photographs that come with scikit-learn."
    photos, rng = load_sample_images().images, np.random.default_rng(0)
    for i in range(n):
        top, left = rng.integers(60), rng.integers(160)
        (path := folder / str(i % CLASSES) / f"{i:05d}.jpg").parent.mkdir(exist_ok=True)
        Image.fromarray(photos[i % 2][top : top + 360, left : left + 480]).save(path)


def on_photos(folder, n):
    files = sorted(get_image_files(folder), key=lambda path: path.name)[: n + BATCH]
    splitter = IndexSplitter(range(BATCH, len(files)))
    block = DataBlock((ImageBlock, CategoryBlock), get_y=parent_label, splitter=splitter, item_tfms=Resize(64))
    model = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 16 * 16, CLASSES))
    learn = learner_of(model, [], [])
    learn.dls = block.dataloaders(files, bs=BATCH // 4, num_workers=0, device="cpu")
    return learn


def on_tensors(folder, n):
    torch.manual_seed(0)
    rows = [(torch.randn(8), torch.tensor(i % CLASSES)) for i in range(n)]
    return learner_of(nn.Linear(8, CLASSES), rows[: RANKS * BATCH], rows)


def seconds_and_peak(data, n, folder, contender):
    if contender == "ours":
        import fastai_ddp_safe  # noqa: F401
    torch.manual_seed(0)
    learn = dict(jpeg=on_photos, tensors=on_tensors)[data](folder, n)
    with learn.no_bar(), learn.no_logging(), context_of(learn, contender), meeting():
        start = baton.now()
        learn.validate()
        return baton.now() - start, peak_memory(torch.device("cpu"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="rounds (default 5)")
    parser.add_argument("--out", type=Path, default=report.RESULTS, help="folder for the results")
    args, start = parser.parse_args(), time.monotonic()
    command = " ".join(["python benchmarks/inference.py", *sys.argv[1:]])
    results = dict(command=command, machine=describe_machine("cpu", RANKS), repeats=args.repeats, samples=[])
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder), max(SIZES["jpeg"]) + BATCH)
        for data, n in [(data, n) for data, sizes in SIZES.items() for n in sizes] * args.repeats:
            calls = [partial(seconds_and_peak, data, n, Path(folder), name) for name in CONTENDERS]
            for name, ranks in zip(CONTENDERS, launch_together(calls, RANKS)):
                seconds, memory = map(max, zip(*ranks))
                results["samples"].append(dict(data=data, items=n, contender=name, seconds=seconds, memory=memory))
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "inference.json").write_text(report.to_json(results | dict(seconds=time.monotonic() - start)))
    print(report.inference_table(json.loads((args.out / "inference.json").read_text())))


if __name__ == "__main__":
    main()
