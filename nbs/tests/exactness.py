"""Learners whose `bs` is the global batch, and the verdict on them: exact, silent, and with the work shared."""

import math
import sys
import warnings
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

from fastai.vision.all import SGD, CrossEntropyLossFlat, DataLoaders, Learner, TfmdDL
from harness import is_oracle, is_thinned, job_sizes, n_ranks, same_as_one_process
from shared_jobs import announcements, each, fit
from small_learners import rows, toy_model
from torch import nn


def split_dls(train, valid, bs=8, shuffle=True, **options):
    "With 29 items, the last batch is ragged on 2 and on 3 ranks."
    train = TfmdDL(train, bs=bs, shuffle=shuffle, num_workers=0, **options)
    return DataLoaders(train, TfmdDL(valid, bs=bs, num_workers=0, **options), device="cpu")


def regression_items(n_train=29):
    return [[(x, x[:3].tanh()) for x, _ in rows(n, seed)] for seed, n in enumerate((n_train, 21), 1)]


def learner(dls=None, model=None, cls=Learner, **options):
    defaults = dict(loss_func=CrossEntropyLossFlat(), opt_func=partial(SGD, mom=0.9), lr=0.02)
    dls = split_dls(rows(29, 1), rows(21, 2)) if dls is None else dls
    return cls(dls, toy_model() if model is None else model, **defaults | options)


split_fit = partial(fit, split_batches=True)


def exact_and_silent(sizes=None, tol=1e-5, **cases):
    for size in sizes or job_sizes():
        said = announcements(same_as_one_process(each(**cases), [size], tol))
        assert not said, said


def warnings_of(case):
    "On a rank: the text of each `InexactWarning` that `case` causes, as if it were the first of the process."
    from fastai_ddp_safe.cluster import announcements

    announcements._said.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        case()
    return [str(warning.message) for warning in caught if warning.category is announcements.InexactWarning]


def exact_both_ways(**cases):
    "Each case as it is, and with no tensor so small that it is gathered at once."

    def on_slices(case):
        with nullcontext() if is_oracle() else patch("fastai_ddp_safe.parallel.view.SMALL", 0):
            return case()

    sliced = {f"{name}, on slices": partial(on_slices, case) for name, case in cases.items()}
    if is_thinned(cases):
        cases, sliced = dict(list(cases.items())[::2]), dict(list(sliced.items())[1::2])
    exact_and_silent(**cases, **sliced)


def _public(name, obj):
    return obj if is_oracle() else getattr(sys.modules["fastai_ddp_safe"], name)(obj)


per_rank, on_rank0 = partial(_public, "per_rank"), partial(_public, "rank0_only")


def counted_learner(layer=None, bs=8, dls=None, first=None, **options):
    "Its model is `first`, a counted layer, `layer` and a head. `rows_run(training)` has that layer's calls."
    inner, rows_run = nn.Linear(6, 8), {True: [], False: []}
    inner.register_forward_hook(per_rank(lambda _, args, __: rows_run[inner.training].append(len(args[0]))))
    layers = first or nn.Identity(), nn.Sequential(inner), layer or nn.Identity(), nn.Tanh(), nn.Linear(8, 3)
    learn = learner(dls or split_dls(rows(29, 1), rows(21, 2), bs=bs), nn.Sequential(*layers), **options)
    learn.model.rows_run = lambda training: rows_run[training]  # no attribute of a layer, which would be its state
    return learn


def shared_fit(learn, epochs=2, most=8, also=None, **options):
    "A fit in which no rank trains on more than its share of the `most` rows that a batch has. Nor does `also` run."
    result = split_fit(learn, epochs, **options)
    for calls in (learn.model.rows_run(True), *([also.rows_run(False)[:4]] if also else [])) if most else ():
        assert calls and (is_oracle() or max(calls) <= math.ceil(most / n_ranks())), calls
    return result
