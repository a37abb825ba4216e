"""A user's script, for each launcher to start. Each rank writes what it got to `rank-R.pt`."""

from precision import mixed_precision_on_cpu
from fastai.vision.all import *
from harness import context, is_oracle, trained
from small_learners import SpareHead, rows, toy_learner

if not is_oracle():
    from fastai_ddp_safe.all import *

set_seed(0)
mixed_precision_on_cpu()
dls = DataLoaders(TfmdDL(rows(53, 1), 8, True, 0), TfmdDL(rows(21, 2), 8, num_workers=0), device="cpu")
learn = toy_learner(dls, SpareHead(), splitter=SpareHead.split).to_fp16(init_scale=256.0)
with context(learn, split_batches=True, cpu=True):
    learn.freeze()
    learn.fit_one_cycle(1, 0.05, wd=0.5)
    learn.unfreeze()
    learn.fit_one_cycle(1, 0.05, wd=0.5)

result = dict(trained=trained(learn), arguments=sys.argv[1:], ranks=max(1, num_distrib()))
torch.save(result, f"rank-{rank_distrib()}.pt")
