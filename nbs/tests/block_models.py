"""Small float64 learners whose models are stacks of blocks, for the options that save memory."""

import torch
from harness import assert_close, context, run_oracle, run_ranks, trained
from precision import in_float64
from small_learners import toy_dls, toy_learner
from torch import nn


class Block(nn.Module):
    def __init__(self, width=8, norm=nn.LayerNorm, dropout=0.0):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(width, width, bias=False), norm(width), nn.Tanh(), nn.Dropout(dropout))

    def forward(self, x):
        return x + self.inner(x)


def stack(*middle, depth=2, width=8, **options):
    blocks = [Block(width, **options) for _ in range(depth)]
    return nn.Sequential(nn.Linear(6, width), *blocks, *middle, nn.Linear(width, 3)).double()


class Exportable(list):
    def new_empty(self):
        return []


def learner(model=None, n_train=29, bs=5, **options):
    "On 2 and 3 ranks the last batch is ragged, and its slices differ in size."
    options = dict(loss_func=nn.CrossEntropyLoss(), metrics=None) | options
    dls = toy_dls(n_train, 13, bs, torch.float64)
    for dl in dls.loaders:
        dl.dataset = Exportable(dl.dataset)
    return in_float64(toy_learner(dls, stack() if model is None else model, **options))


def same_under_plain_python(fn, tol):
    "With no launcher, `fn` returns what it does under stock fastai. Gives the outcomes."
    outcomes = run_ranks(fn, 0, env=dict(FASTAI_DDP_SEED=0))
    assert_close(outcomes[0].value, run_oracle(fn, 1), tol)
    return outcomes


def fit_and_predict(learn, epochs=1, **options):
    with context(learn, **options):
        learn.fit(epochs)
        return trained(learn), learn.get_preds()[0]


def rows_seen(layer):
    "A list that gets the rows of each call of `layer`. It is no hook, which would be announced."
    seen = []

    class Counted(type(layer)):
        def forward(self, x):
            seen.append(len(x))
            return super().forward(x)

    layer.__class__ = Counted
    return seen


def refusal(make_learner, **options):
    "The message with which a fit is refused, before any weight has changed."
    learn = make_learner()
    before = [p.detach().clone() for p in learn.model.parameters()]
    try:
        with learn.safe_distrib_ctx(**options):
            learn.fit(1)
    except (ValueError, RuntimeError) as error:
        assert all(map(torch.equal, before, learn.model.parameters()))
        return str(error)
    raise AssertionError(f"{options} was not refused")


def language_model(dropout=0.0):
    "A transformers model with tied weights, and rows of tokens of which different numbers have labels."
    from transformers import GPT2Config, GPT2LMHeadModel

    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    tokens = dict(vocab_size=11, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(GPT2Config(n_positions=6, n_embd=8, n_layer=2, n_head=2, **tokens, **rates))
    ids = torch.randint(11, (23, 6))
    labels = ids.masked_fill(torch.arange(6) > torch.arange(23)[:, None] % 6, -100)
    labels[4:8] = -100
    return model, list(zip(ids, labels, labels))


class OwnLoss(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids, labels):
        return self.inner(input_ids=ids, labels=labels)
