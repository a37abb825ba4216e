"""Checkpoint as you train, and go on from there by running the same command again.

torchrun --standalone --nproc-per-node 2 examples/resume.py --crash   # dies in the second fit
torchrun --standalone --nproc-per-node 2 examples/resume.py           # goes on from the last checkpoint
"""

import argparse
import hashlib
import os
import signal

from fastai.vision.all import *
from sklearn.datasets import load_digits

from fastai_ddp_safe.all import *

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--checkpoint-dir", default="checkpoints")
parser.add_argument("--crash", action="store_true", help="kill the job in mid-epoch, to try the resume out")
args = parser.parse_args()


class Crash(Callback):
    def before_batch(self):
        if self.training and (self.epoch, self.iter) == (1, 12):
            os.kill(os.getpid(), signal.SIGKILL)


digits = load_digits()
rows = list(zip(tensor(digits.data).float() / 16, tensor(digits.target)))
train, valid = RandomSplitter(seed=0)(rows)  # a run with another split is refused
dls = DataLoaders.from_dsets(L(rows)[train], L(rows)[valid], bs=32, num_workers=0)
model = nn.Sequential(LinBnDrop(64, 64, act=nn.ReLU(), lin_first=True), LinBnDrop(64, 10, bn=False, p=0.2))
learn = Learner(dls, model, loss_func=CrossEntropyLossFlat(), metrics=accuracy, cbs=Crash() if args.crash else None)

with learn.safe_distrib_ctx(checkpoint_dir=args.checkpoint_dir, checkpoint_every=5), learn.no_bar():
    learn.fit(1, 1e-3)
    learn.fit_one_cycle(3, 1e-2)

if rank_distrib() == 0:
    weights = b"".join(t.cpu().numpy().tobytes() for t in learn.model.state_dict().values())
    print("weights:", hashlib.sha256(weights).hexdigest()[:16])
