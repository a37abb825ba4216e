"""Peak memory of consistency losses on several views: one joint backward pass against `ExtraLosses`.

    python benchmarks/extra_losses_memory.py [--views 2] [--nproc 2]

Each form trains a ResNet-18 for one step, in a job of its own. The figure is how far rank 0's peak rose: resident
memory on the CPU (Linux), allocated memory on a GPU.
"""

import argparse
import os
import resource
import subprocess
import sys

FORMS = ("joint", "extra")


def peak_mib(device):
    import torch

    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def train(args):
    import torch
    import torch.nn.functional as F
    from fastai.vision.all import SGD, Callback, CrossEntropyLossFlat, DataLoaders, Learner, TfmdDL, resnet18

    from fastai_ddp_safe.all import ExtraLosses

    def consistency(learn):
        for _ in range(args.views):
            view = learn.x + 0.1 * torch.randn_like(learn.x)
            yield F.mse_loss(learn.model(view), learn.pred.detach())

    def add_to_loss(cb):
        cb.learn.loss_grad = cb.loss_grad + sum(consistency(cb.learn))

    items = [(torch.randn(3, args.size, args.size), torch.tensor(i % 10)) for i in range(args.bs * args.nproc)]
    dls = DataLoaders(TfmdDL(items, bs=args.bs, num_workers=0), TfmdDL([], bs=args.bs, num_workers=0))
    cbs = dict(joint=Callback(after_loss=add_to_loss), extra=ExtraLosses(consistency))[args.form]
    learn = Learner(dls, resnet18(num_classes=10), CrossEntropyLossFlat(), SGD, cbs=cbs)
    with learn.safe_distrib_ctx(), learn.no_bar(), learn.no_logging():
        device = next(learn.model.parameters()).device
        before = peak_mib(device)
        learn.fit(1)
    if os.environ["RANK"] == "0":
        print(f"{args.form:>5}: {peak_mib(device) - before:.0f} MiB on {device.type}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in dict(views=2, nproc=2, bs=16, size=128).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--form", choices=FORMS, help="train this form alone, under a launcher")
    args = parser.parse_args()
    if args.form:
        return train(args)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    # Have glibc hand freed tensors back at once, so that resident memory follows the live ones
    env = os.environ | dict(MALLOC_MMAP_THRESHOLD_="65536", OMP_NUM_THREADS="1")
    for form in FORMS:
        script = [__file__, *sys.argv[1:], f"--form={form}"]
        subprocess.run([*launch, f"--nproc-per-node={args.nproc}", *script], env=env, check=True)


if __name__ == "__main__":
    main()
