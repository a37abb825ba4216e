"""What it costs to show the script the whole batch: time, bytes sent, rows run and peak memory. On 2 CPU ranks.

Each case is a fit with some code of the user's, beside the same code in `per_rank`, or beside a fit without it.
Writes global_view.json and prints a markdown table.
"""

import argparse
import json
import sys
import time
from functools import partial
from pathlib import Path

import report
import torch
import torch.nn.functional as F
from fastai.vision.all import (
    SGD,
    Callback,
    CollectDataCallback,
    CrossEntropyLossFlat,
    DataLoaders,
    Learner,
    MixUp,
    TensorBBox,
    TensorMultiCategory,
    TfmdDL,
    bb_pad,
    noop,
)
from jobs import describe_machine, launch_together
from probes import Clock, after_each_batch, peak_memory, wire
from torch import nn
from workloads import BATCH, CLASSES, build_model

RANKS, WARMUP, STEPS, TURN = 2, 3, 12, 2
ROWS = RANKS * BATCH * (WARMUP + STEPS)
WORDS, TOKENS = 8000, 32


class Counted(nn.Module):
    "Passes its input on. It counts the rows in the class, where no check of a module looks."

    rows = 0

    def forward(self, x):
        Counted.rows += len(x)
        return x


class Items:
    "Makes each item when it is asked for, and counts them."

    loaded = 0

    def __init__(self, make, n=ROWS):
        self.make, self.n = make, n

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        Items.loaded += 1
        return self.make(i)


def image(i):
    return torch.full((1, 28, 28), i % 7 / 7), torch.tensor(i % CLASSES)


def learner(model, make=image, loss=None, cbs=None, loader=None, **options):
    train, valid = (TfmdDL(Items(make), bs=BATCH, num_workers=0, **loader or {}) for _ in range(2))
    return Learner(DataLoaders(train, valid), model, loss or CrossEntropyLossFlat(), SGD, 1e-4, cbs=cbs, **options)


def classifier(name="cnn"):
    return nn.Sequential(Counted(), build_model(name))


class Average(Callback):
    "An average of the weights."

    def before_fit(self):
        self.means = [p.detach().clone() for p in self.model.parameters()]

    def after_batch(self):
        for mean, p in zip(self.means, self.model.parameters()):
            mean.lerp_(p.detach(), 0.01)


class NextWords(Callback):
    "Shifts the logits, and logs how many of their `argmax` are right."

    def after_pred(self):
        self.learn.pred, self.learn.yb = self.pred[:, :-1], (self.y[:, 1:],)
        self.right = float((self.pred.argmax(-1) == self.y).float().mean())


def language_model(wrap):
    def text(i):
        return ((torch.arange(TOKENS) * i) % WORDS,) * 2

    model = nn.Sequential(Counted(), nn.Embedding(WORDS, 32), nn.Linear(32, WORDS))
    return learner(model, text, cbs=wrap(NextWords()))


class Distil(Callback):
    def before_fit(self):
        self.teacher = classifier().eval().requires_grad_(False)

    def after_loss(self):
        self.learn.loss_grad = self.loss_grad + F.mse_loss(self.pred, self.teacher(self.x))


class Perceptual(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(Counted(), nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3))
        self.requires_grad_(False)

    def forward(self, pred, y):
        return F.l1_loss(self.features(pred), self.features(y))


def detector(_):
    def with_boxes(i):
        n = 1 + i % 5
        return image(i)[0], TensorBBox(torch.tensor([[-0.5, -0.5, 0.5, 0.5]] * n)), TensorMultiCategory([1] * n)

    def loss(pred, boxes, labels):
        return ((pred[:, None, :4] - boxes.as_subclass(torch.Tensor)).abs() * (labels > 0)[..., None]).mean()

    learn = learner(classifier(), with_boxes, loss, loader=dict(before_batch=bb_pad))
    learn.dls.n_inp = 1
    return learn


# For each case: the learner, given what wraps the user's code, and whether `per_rank` is a variant
CASES = {
    "No code of the user's": (lambda _: learner(classifier()), False),
    "An average of the weights": (lambda _: learner(classifier(), cbs=Average()), False),
    "Logits shifted, and their `argmax` logged": (language_model, True),
    "A teacher": (lambda wrap: learner(build_model("cnn"), cbs=wrap(Distil())), True),
    "A perceptual loss": (
        lambda wrap: learner(nn.Conv2d(1, 1, 3, padding=1), lambda i: (image(i)[0],) * 2, wrap(Perceptual())),
        True,
    ),
    "Validation beside `CollectDataCallback`": (lambda _: learner(classifier(), cbs=CollectDataCallback()), False),
    "`MixUp` on ResNet-18": (lambda wrap: learner(classifier("resnet18"), cbs=wrap(MixUp())), True),
    "Padded boxes": (detector, False),
}


def measure(case, variant):
    import fastai_ddp_safe

    torch.manual_seed(0)
    learn = CASES[case][0](fastai_ddp_safe.per_rank if variant == "per_rank" else noop)
    clock, marks = Clock(torch.device("cpu"), WARMUP, STEPS, TURN, [wire]), []

    def note():
        clock.step_done()
        marks.append((Counted.rows, Items.loaded))

    after_each_batch(learn, note)
    with learn.safe_distrib_ctx(sync_bn=False), learn.no_bar(), learn.no_logging():
        if case.startswith("Validation"):
            learn.collect_data.before_fit()
            learn.validate(dl=learn.dls.valid.new(bs=RANKS * BATCH))
        else:
            learn.dls.loaders[1] = learn.dls.valid.new(Items(image, 0))
            learn.fit(1)
    rows, loaded = ((last - first) / STEPS for first, last in zip(marks[WARMUP - 1], marks[-1]))
    step = clock.between("first", "last") / STEPS
    return dict(step=step, rows=rows, loaded=loaded, memory=peak_memory(clock.device), **clock.found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="rounds (default 3)")
    parser.add_argument("--out", type=Path, default=report.RESULTS, help="folder for the results")
    args, start = parser.parse_args(), time.monotonic()
    command = " ".join(["python benchmarks/global_view.py", *sys.argv[1:]])
    results = dict(command=command, machine=describe_machine("cpu", RANKS), repeats=args.repeats, samples=[])
    for case, (_, has_variant) in [*CASES.items()] * args.repeats:
        variants = ["default", "per_rank"] if has_variant else ["default"]
        for variant, ranks in zip(variants, launch_together([partial(measure, case, v) for v in variants], RANKS)):
            largest = {name: max(rank[name] for rank in ranks) for name in ranks[0]}
            results["samples"].append(dict(case=case, variant=variant) | largest)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "global_view.json").write_text(report.to_json(results | dict(seconds=time.monotonic() - start)))
    print(report.view_table(json.loads((args.out / "global_view.json").read_text())))


if __name__ == "__main__":
    main()
