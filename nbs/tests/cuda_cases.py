"""The tests of CUDA and NCCL. They need the package's own requirements and nothing else, not even an install.

python nbs/tests/cuda_cases.py               on this machine's GPUs
python nbs/tests/cuda_cases.py --pretend 2   on the CPU, with two pretend GPUs
"""

import argparse
import gc
import multiprocessing
import os
import sys
import time
import traceback
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate import InitProcessGroupKwargs
from crashes import rerun
from fastai.vision.all import SGD, Callback, DataLoaders, GradientClip, Learner, TfmdDL, noop, set_seed
from fastcore.test import ExceptionExpected
from harness import *
from shared_jobs import announcements, each, fit
from small_learners import rows, toy_dls, toy_learner
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def gpus():
    return int(os.environ.get("PRETEND_GPUS") or torch.cuda.device_count())


def on_first_gpu():
    "The options of one NCCL rank, or of gloo ranks that share a GPU."
    return dict(device="cuda:0", kwargs_handlers=[InitProcessGroupKwargs(backend="gloo" if n_ranks() > 1 else "nccl")])


def on_nccl(fn, tol=1e-5):
    return same_as_one_process(fn, [min(gpus(), 3)], tol)


@case
def doctor():
    "The self-test, over NCCL on all GPUs, or with one GPU as one NCCL rank and as two gloo ranks that share it."

    def command():
        from fastai_ddp_safe.cli import main

        sys.exit(main(["doctor"]))

    (outcome,) = start_ranks(command, 0).wait(600)
    assert outcome.code == 0 and "NCCL rank" in outcome.output and "to_fp16" in outcome.output, outcome.output


@case
def hidden_gpus():
    "With the GPUs hidden, the doctor says that it tests none. If they cannot be used, it says how to mend that."

    def devices():
        from fastai_ddp_safe.diagnostics.doctor import _layouts, findings

        def finding():
            return next(found for found in findings() if found.what == "devices")

        assert "no CUDA or NCCL path is tested" in finding().detail and "CPU" in _layouts(0)[0][0]
        del os.environ["CUDA_VISIBLE_DEVICES"]
        with patch.object(torch.cuda, "is_available", lambda: False), patch.object(Path, "exists", lambda _: True):
            assert "Install a build of torch" in finding().fix

    run_ranks(
        devices, 0, env=dict(CUDA_VISIBLE_DEVICES="") | ({"PRETEND_GPUS": 0} if "PRETEND_GPUS" in os.environ else {})
    )


@case
def precisions():
    "float32, `to_fp16` and `to_bf16` against stock fastai on the GPU."

    def train(precision):
        learn = precision(toy_learner(toy_dls(54).to("cuda:0")))
        with context(learn, **on_first_gpu()):
            learn.fit(2)
            return trained(learn), learn.get_preds()

    half = partial(Learner.to_fp16, init_scale=256.0)
    for precision, dtype in ((noop, None), (half, torch.half), (Learner.to_bf16, torch.bfloat16)):
        same_as_one_process(partial(train, precision), (1, 2), 2 * torch.finfo(dtype).eps if dtype else 1e-5)


@case
def unusual_batchnorm():
    "A layer in half precision with more values than half can count, and one with a bias but no weight."

    def step(dtype, has_weight):
        x = torch.randn(4, 2, 200, 200, generator=torch.Generator().manual_seed(0)).to(dtype)
        layer = nn.BatchNorm2d(2).to("cuda:0", dtype)
        layer.weight = layer.weight if has_weight else None
        dls = DataLoaders(TfmdDL(list(zip(x, x + 1)), bs=4, num_workers=0), TfmdDL([], num_workers=0)).to("cuda:0")
        learn = toy_learner(dls, layer, loss_func=lambda p, y: (p.float() - y.float()).square().mean(), metrics=None)
        return fit(learn, 1, split_batches=True, **on_first_gpu())

    cases = each(half=partial(step, torch.half, True), no_weight=partial(step, torch.float32, False))
    same_as_one_process(cases, (2,), 2 * torch.finfo(torch.half).eps)


@case
def advice():
    "What is said of GPUs of two models on two machines, and the memory of a CPU rank where there is no /proc."

    def advise():
        from fastai_ddp_safe.cluster.placement import placement, warn_of_mixed_gpus
        from fastai_ddp_safe.diagnostics.report import RankFacts, diagnose
        from fastai_ddp_safe.loop.out_of_memory import usage
        from fastai_ddp_safe.loop.timer import peak_memory

        learn, kept = toy_learner(model=nn.Linear(6, 3).cuda()), torch.ones(1000, device="cuda:0")
        assert usage(learn).weights == 84 and usage(learn).activations >= kept.nbytes
        here = RankFacts("here", placement(torch.device("cuda", 0)).model, 0, 1, 9, 0)
        other = here._replace(host="other", device="an older model")
        assert "NCCL_SOCKET_IFNAME" in diagnose([here, other], 1)[1]
        assert "CUDA_VISIBLE_DEVICES" in diagnose([here, other._replace(computing=10, waiting=0)], 1)[1]
        warn_of_mixed_gpus([here.device, other.device])
        with patch.object(Path, "read_text", side_effect=OSError):
            assert peak_memory(torch.device("cpu")) > 2**26

    assert "rank 1 has an older model" in run_ranks(advise, 0)[0].output


@case
def loaders():
    "Pinned batches, of fastai's loaders and torch's, reach each rank's own GPU. The last has a slice of one row."

    def on_own_gpu(cb):
        assert cb.x.device == cb.learn.model[0].weight.device == torch.device("cuda", rank()), cb.x.device

    def train(kind, **options):
        make = partial(kind, pin_memory=True, **options)
        dls = DataLoaders(make(rows(51, 1), train_bs(4)), make(rows(21, 2), 4))
        if is_oracle():
            dls._device = torch.device("cuda", 0)  # the setter fails on torch's loaders
        return fit(toy_learner(dls, cbs=Callback(after_pred=on_own_gpu)))

    persistent = partial(train, torch.utils.data.DataLoader, num_workers=1, persistent_workers=True)
    on_nccl(each(fastai=partial(train, TfmdDL, num_workers=0), torch=persistent))


@case
def own_process_group():
    "A script that starts NCCL itself keeps its group, and the GPU that it chose."

    def train():
        chosen = torch.device("cuda", 0 if is_oracle() else n_ranks() - 1 - rank())
        torch.cuda.set_device(chosen)
        if not is_oracle():
            dist.init_process_group("nccl")
        group, learn = dist.group.WORLD, toy_learner(toy_dls(54).to("cuda"))
        result = fit(learn)
        assert learn.model[0].weight.device == chosen and dist.group.WORLD is group
        return result

    on_nccl(train)


@case
def cpu_beside_gpus():
    "`cpu=True` leaves the GPUs empty."

    def train():
        result = fit(toy_learner(), cpu=True)
        assert torch.cuda.memory_allocated() == 0
        return result

    same_as_one_process(train, [2])


@case
def random_streams():
    "On the GPU, the script draws the same noise on all ranks, and `per_rank` code its own."

    def draws():
        from fastai_ddp_safe.all import per_rank

        seen = []

        def note(cb):
            seen.append(float(torch.rand(1, device=cb.x.device)))

        cbs = [Callback(after_pred=note), per_rank(Callback(after_loss=note))]
        fit(toy_learner(toy_dls(48), cbs=cbs), 1, **on_first_gpu())
        return seen[0::2], seen[1], float(torch.rand(1, device="cuda:0"))

    first, second = (outcome.value for outcome in run_ranks(draws))
    assert first[0] == second[0] and first[1] != second[1] and first[2] == second[2], (first, second)


@case
def global_view():
    "Callbacks see the whole batch on the GPU: small and large tensors, kept ones, and copies on the host."

    def train():
        kept = []

        def centre(cb):
            cb.learn.xb = (cb.x - cb.x.mean(0),)

        def add_terms(cb):
            wide = cb.pred.repeat(1, 3000)
            cb.learn.loss_grad = cb.loss_grad + (cb.pred @ cb.pred.T).mean() / 10 + features[-1].square().mean()
            kept.append((cb.y, cb.pred.detach().cpu(), wide.argmax(0).sum().item()))

        features, model = [], nn.Sequential(nn.Linear(6, 9000), nn.Tanh(), nn.Linear(9000, 3))
        model[1].register_forward_hook(lambda _, __, output: features.append(output))
        cb = Callback(before_batch=centre, after_loss=add_terms)
        learn = toy_learner(toy_dls(22).to("cuda:0"), model, lr=1e-4, opt_func=SGD, cbs=cb)
        return fit(learn, 1, **on_first_gpu()), [(y.cpu(), pred, n) for y, pred, n in kept]

    same_as_one_process(train, (1, 2))


@case
def fresh_draws():
    "An unseeded script draws other noise on the GPU in each run, also under fastai's own `distrib_ctx`."

    def draws():
        from fastai_ddp_safe.loop.fresh_draws import drawing_apart

        seen, learn = [], toy_learner(toy_dls(48))
        noting = Callback(after_pred=lambda cb: seen.append(float(torch.rand(1, device="cuda:0"))))
        fit(learn, 1, noting, **on_first_gpu())
        with drawing_apart(learn):
            return seen[0], float(torch.rand(1, device="cuda:0"))

    first, again, seeded = (run_ranks(draws, env=dict(FASTAI_DDP_SEED=seed)) for seed in ("", "", "7"))
    assert first[0].value[0] != again[0].value[0] and seeded[0].value[1] != seeded[1].value[1]


@case
def large_tensor_in_a_checkpoint():
    "Its copy on the host has its values and its strides, as has that of a tensor that was there already."

    def staged():
        from fastai_ddp_safe.checkpoint.staging import Staging

        host = torch.randn(64, 64, 5, 5).contiguous(memory_format=torch.channels_last)
        copies = Staging().copy([host.to("cuda:0"), host])
        return [(copy.device.type, copy.stride() == host.stride(), torch.equal(copy, host)) for copy in copies]

    assert run_ranks(staged, 1)[0].value == [("cpu", True, True)] * 2


class FailedGpu(TorchDispatchMode):
    "As after a device-side assert, no operator works on a GPU."

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(isinstance(t, torch.Tensor) and t.is_cuda for t in tree_leaves((args, kwargs))):
            raise RuntimeError("device-side assert triggered")
        return op(*args, **(kwargs or {}))


@case
def checkpoint_around_validation():
    "A GPU that fails in validation loses no step."

    def runs():
        def change_one_value(cb):
            cb.opt.state[cb.model[0].weight]["grad_avg"].data[7, 3] += 1

        def script(folder, gpu_fails=False):
            def validate(cb):
                if gpu_fails:
                    failure.enter_context(FailedGpu())
                    raise RuntimeError("on purpose")

            model = nn.Sequential(nn.Linear(6, 30_000), nn.Tanh(), nn.Linear(30_000, 3))
            cb = Callback(after_train=change_one_value, before_validate=validate)
            learn = toy_learner(toy_dls(12), model, lr=1e-5, cbs=cb)
            with ExitStack() as failure, context(learn, checkpoint_dir=folder, device="cuda:0"):
                learn.fit(2)
            return trained(learn)

        whole = rerun(script, folder="whole")
        for broken, folder in [(dict(gpu_fails=True), "in validation"), (dict(breaks_at=4), "after it")]:
            first, second = rerun(script, folder=folder, **broken), rerun(script, folder=folder)
            assert first.error and len(first.steps) == 3 and first.steps + second.steps == whole.steps, (first, second)
            assert_close(second.value, whole.value, 0)

    run_ranks(runs, 0)


@case
def noise_of_a_second_run():
    "`recompute` draws the same dropout from the GPU's generator again, so it changes no bit."

    def train(**options):
        set_seed(0)
        blocks = [nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.Tanh()) for _ in range(2)]
        return fit(toy_learner(toy_dls(24), nn.Sequential(*blocks, nn.Linear(6, 3))), 1, **options)

    for outcome in run_ranks(lambda: (train(recompute=True), train()), min(gpus(), 3)):
        assert_close(*outcome.value, 0)


@case
def sharded_model():
    "The model comes from host memory and goes back there. Meanwhile a GPU holds its own rows, after a load too."

    def train():
        blocks = [nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(8)]
        learn = toy_learner(toy_dls(22, 3), nn.Sequential(nn.Linear(6, 64), *blocks, nn.Linear(64, 3)), opt_func=SGD)
        with context(learn.add_cb(GradientClip(0.1)), shard="model", **on_first_gpu()):
            learn.fit(1)
            learn.save("model")
            learn.load("model")
            assert learn.model[0].weight.data_ptr()  # cuDNN's recurrent layers compare addresses
            assert learn.model[0].weight.detach().data_ptr()
            held = sum(t.as_subclass(torch.Tensor).nbytes for t in learn.model.parameters() if t.is_cuda)
            assert is_oracle() or (
                held < 0.6 * sum(p.nbytes for p in learn.model.parameters()) and learn.verify_distrib()
            )
        assert all(p.is_cpu for p in learn.model.parameters())
        return trained(learn)

    same_as_one_process(train, [2])


@case
def sharded_model_on_the_cpu():
    "On the CPU, a weight's address takes another branch."

    def train():
        learn = toy_learner(toy_dls(8, 3), nn.Sequential(nn.Linear(6, 3)), opt_func=SGD)
        with context(learn, shard="model", device="cpu"):
            learn.fit(1)
            if not is_oracle():
                with ExceptionExpected(ValueError, "some rows only"):
                    learn.model[0].weight.data_ptr()
        return trained(learn)

    same_as_one_process(train, [2])


@case
def model_from_rank0():
    "A model that a `rank0_only` function builds on its GPU arrives on each rank's own."

    def build():
        from fastai_ddp_safe.all import rank0_only

        with context(toy_learner()):
            model, bias = rank0_only(lambda: (nn.Linear(2, 2).cuda(), nn.Parameter(torch.ones(2).cuda())))()
        assert model.weight.device == bias.device == torch.device("cuda", rank())

    run_ranks(build, min(gpus(), 3))


@case
def refusals():
    "More processes than GPUs, and a device or backend that cannot be used, are refused on every rank."

    def crowded():
        for message, options in {
            "does not exist": dict(device=gpus()),
            "the CPU or a CUDA device": dict(device="meta"),
            "contradicts": dict(device="cuda", cpu=True),
            "another `backend`": dict(kwargs_handlers=[InitProcessGroupKwargs(backend="mpi")]),
            "more processes than GPUs": {},
        }.items():
            with ExceptionExpected(ValueError, message):
                fit(toy_learner(), **options)

    run_ranks(crowded, gpus() + 1)


@case
def run_command():
    "`fastai-ddp run` starts one process for each GPU."

    def command():
        from fastai_ddp_safe.cli import main

        os.environ.pop("PYTHONPATH", None)  # so that the script starts at once
        # One write, since the ranks are unbuffered, and the pieces of two prints can mix
        Path("script.py").write_text("import os; os.write(1, b'ranks: ' + os.environb[b'WORLD_SIZE'])")
        return main(["run", "--no-quiet", "script.py"])

    (outcome,) = run_ranks(command, 0)
    assert outcome.value == 0 and outcome.output.count(f"ranks: {gpus()}") == gpus(), outcome.output


@case
def safe_launch_after_cuda():
    "The parent has used CUDA. It holds none of the model's memory there during the run, and gets the learner back."

    def launch():
        model = nn.Sequential(nn.Linear(6, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 3))
        learn = toy_learner(toy_dls(16).to("cuda:0"), model, lr=1e-5)
        learn.fit(1)
        with ExceptionExpected(ValueError, "more processes than GPUs"):
            learn.safe_launch(noop, gpus() + 1)
        before, during = torch.cuda.memory_allocated(), []

        class Output:
            "The parent relays what a worker prints, and so calls this while the worker runs."

            write = staticmethod(lambda text: during.append(torch.cuda.memory_allocated()))
            flush = staticmethod(noop)

        with redirect_stdout(Output):
            assert learn.safe_launch(lambda learn: learn.fit(1) or learn.model[0].weight.device.type, 1) == "cuda"
        assert before - max(during) >= 3 * model[1].weight.nbytes and model[0].weight.is_cuda
        learn.fit(1)

    run_ranks(launch, 0)


def is_pretend():
    return "PRETEND_GPUS" in os.environ


@case
def same_exchanges():
    "A fit makes as many votes and as many calls on the device group on a GPU as on a CPU."

    def exchanges():
        counts = []
        for options in (dict(device="cpu"), on_first_gpu()):
            learn = toy_learner(toy_dls(54), cbs=Callback(after_loss=lambda cb: cb.pred.std()))
            with context(learn, **options):
                before = (progress := learn.safe_distributed_trainer.loop.world.progress).position
                learn.fit(3)  # more than 17 steps, of which one times the GPU's exchanges
                counts.append((progress.position.votes - before.votes, progress.position.calls - before.calls))
        return counts

    for outcome in run_ranks(exchanges):
        assert outcome.value[0] == outcome.value[1], outcome.value


class Graphs(nn.Module):
    def __init__(self):
        super().__init__()
        self.node, self.head = nn.Linear(6, 4), nn.Linear(4, 3)

    def forward(self, nodes, edges, owner):
        h = self.node(nodes)
        h = h.index_add(0, edges[:, 1], h[edges[:, 0]].tanh())
        return self.head(h.new_zeros(int(owner.max()) + 1, 4).index_add(0, owner, h))


def as_graphs(items):
    "Each row becomes three nodes in a chain."
    nodes = torch.cat([torch.stack([x, x / 2, -x]) for x, _ in items])
    edges = torch.tensor([[3 * i + j, 3 * i + j + 1] for i in range(len(items)) for j in (0, 1)])
    return nodes, edges, torch.arange(len(nodes)) // 3, torch.stack([torch.as_tensor(y) for _, y in items])


def as_bags(items):
    words = torch.stack([x for x, _ in items]).abs().mul(3).long().flatten()
    return words, torch.arange(0, len(words), 6), torch.stack([torch.as_tensor(y) for _, y in items])


@case
def no_bad_index():
    "No check gives a kernel a bad index or range, in valid scripts that invite it."

    def train(model, collate=None, change=lambda y: y, **options):
        items = [[(x, change(y)) for x, y in rows(n, n)] for n in (24, 8)]
        make = partial(torch.utils.data.DataLoader, collate_fn=collate)
        dls = DataLoaders(make(items[0], train_bs(6)), make(items[1], 4))
        dls._device = torch.device("cuda", 0)
        learn = toy_learner(dls, model(), metrics=None, **options)
        return fit(learn, 1, checkpoint_dir=f"checkpoints {next(names)}", **on_first_gpu())

    def shuffled(cb):
        cb.learn.xb = cb.x, torch.arange(len(cb.x), device=cb.x.device).flip(0)

    class Mixes(nn.Linear):
        def forward(self, x, order=None):
            return super().forward(x if order is None else x + x[order])

    def mapped(cb):
        cb.learn.yb = (cb.y - 10,)

    def squashed(cb):
        cb.learn.pred = cb.pred.sigmoid()[:, 0]

    linear, names = partial(nn.Linear, 6, 3), iter(range(9))
    cases = each(
        graphs=partial(train, Graphs, as_graphs),
        bags=partial(train, partial(nn.EmbeddingBag, 20, 3), as_bags),
        rows=partial(train, partial(Mixes, 6, 3), cbs=Callback(before_batch=shuffled)),
        labels=partial(train, linear, change=lambda y: y + 10, cbs=Callback(before_batch=mapped)),
        sigmoid=partial(
            train, linear, change=lambda y: y.float() / 2, loss_func=nn.BCELoss(), cbs=Callback(after_pred=squashed)
        ),
    )
    same_as_one_process(cases, [2])


@case
def gradient_penalty():
    "The nodes that a backward makes are ordered among the forward's alike, though one rank has made many more."

    def train():
        def penalty(cb):
            if not cb.training:
                return
            x = cb.x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(cb.model(x).tanh().sum(), x, create_graph=True)
            cb.learn.loss_grad = cb.loss_grad + slope.square().mean()

        for _ in range(0 if rank() else 3000):
            torch.ones(1, requires_grad=True) * 2
        if rank():  # and the other has had its own backwards
            x = torch.ones(1, device="cuda:0", requires_grad=True)
            for _ in range(300):
                torch.autograd.grad(x * x, x, create_graph=True)
        return fit(toy_learner(toy_dls(24).to("cuda:0"), cbs=Callback(after_loss=penalty)), 1, **on_first_gpu())

    same_as_one_process(train, [2])


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x.view(-1, 3, 2))[0].flatten(1)


@case
def recurrent_dropout():
    "Under `micro_batch` and `recompute`, the second run of an LSTM has the masks of its first."

    def outputs(**options):
        class Noted(Recurrent):
            def forward(self, x):
                Noted.seen.append((y := super().forward(x)).detach().cpu())
                return y

        Noted.seen = []
        blocks = [nn.Sequential(Noted(2, 2, 2, batch_first=True, dropout=0.5), nn.Tanh()) for _ in range(2)]
        learn = toy_learner(toy_dls(16, bs=8), nn.Sequential(*blocks, nn.Linear(6, 3)))
        note = Callback(
            before_backward=lambda cb: marks.append(len(Noted.seen)),
            after_backward=lambda cb: marks.append(len(Noted.seen)),
        )
        marks = []
        fit(learn, 1, note, device="cuda:0", **options)
        again = Noted.seen[marks[-2] : marks[-1]]
        return [any(t.equal(first) for first in Noted.seen[marks[1] : marks[-2]]) for t in again]

    for repeats in run_ranks(lambda: [outputs(micro_batch=4), outputs(recompute=True)], 0)[0].value:
        assert repeats and all(repeats), repeats


@case
def rounding_and_dropout():
    "TF32 and the fused dropout mislead no check, and a layer may use `cudnn.flags`."

    def cudnn():
        return sys.modules["torch.backends.cudnn"]  # which cannot be pickled

    class Flagged(nn.Conv1d):
        def forward(self, x):
            Flagged.rows.add(len(x) * self.training)
            with cudnn().flags(enabled=True, allow_tf32=cudnn().allow_tf32):
                return super().forward(x[:, None]).flatten(1)

    def train(**options):
        Flagged.rows = set()
        blocks = [nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()) for _ in range(2)]
        learn = toy_learner(toy_dls(24, bs=6), nn.Sequential(Flagged(1, 1, 3), *blocks, nn.Linear(4, 3)))
        with context(learn, **on_first_gpu(), **options):
            learn.fit(1)
            assert max(Flagged.rows) <= 6, Flagged.rows
            assert (report := learn.verify_distrib()), report
        assert cudnn().allow_tf32

    run_ranks(lambda: [train(), train(micro_batch=2), train(shard="model")])


@case
def sums_in_any_order():
    "Class centres that every rank adds up from the whole batch differ by rounding alone, which is no drift."

    def train():
        def update(cb):
            if cb.training:
                cb.model.centres.data.index_add_(0, cb.y, cb.pred.detach() / 7)
                cb.model.totals.scatter_add_(0, cb.y, cb.pred.detach()[:, 0] / 7)

        learn = toy_learner(toy_dls(96, bs=16).to("cuda:0"), cbs=Callback(after_batch=update))
        learn.model.centres = nn.Parameter(torch.ones(3, 3), requires_grad=False)
        learn.model.register_buffer("totals", torch.ones(3))
        return fit(learn, 2, **on_first_gpu())

    assert not announcements(same_as_one_process(train, [2]))


@case
def late_exit():
    "A rank that is done waits for one that works on alone, and leaves no thread for Python to shut down beneath."

    def leave():
        from fastai_ddp_safe.comm import process_groups

        fit(toy_learner(toy_dls(8)), 1)
        time.sleep(0 if rank() else 2)
        with patch.object(process_groups, "GRACE", 0.5):
            process_groups._destroy_at_exit()
        assert not dist.is_initialized()

    run_ranks(leave, min(gpus(), 2))


@case
def room_for_libraries():
    '`micro_batch="auto"` leaves cuBLAS its workspace, with a batch that would just fit and with one that would not.'

    def train(size):
        if is_pretend():
            from pretend_gpus.quirks import Memory

            Memory.size, Memory.workspace = size, size // 25
            torch.cuda.empty_cache()
        model = nn.Sequential(nn.Linear(6, 200), *(nn.Tanh() for _ in range(12)), nn.Linear(200, 3))
        fit(toy_learner(toy_dls(64, 4, 32), model), 1, micro_batch="auto", device="cuda:0")
        assert torch.cuda.get_per_process_memory_fraction() == 1

    run_ranks(lambda: [train(size) for size in range(250_000, 500_000, 50_000)], 0)
    run_ranks(lambda: fit(toy_learner(toy_dls(8), nn.Linear(6, 3)), 1, micro_batch="auto", device="cpu"), 0)


@case
def workers_leave_cuda_alone():
    "No CUDA event is garbage when a worker is forked, and a spawned one does not start CUDA by its import."

    def garbage_events():
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        gc.set_debug(0)
        found.append(sum(isinstance(obj, torch.cuda.Event) for obj in gc.garbage))
        gc.garbage.clear()

    def train():
        gc.disable()
        os.register_at_fork(before=garbage_events)
        learn = toy_learner(DataLoaders(*(TfmdDL(rows(24, n), bs=4, num_workers=1) for n in (1, 2))))
        with context(learn, **on_first_gpu()):
            learn.fit(2), learn.fit(1)
        return found

    def as_a_spawned_worker():
        from fastai_ddp_safe.cluster.environment import prepare_process

        multiprocessing.current_process()._inheriting = True  # as while it imports the script
        os.environ.update(RANK="0", WORLD_SIZE="2")
        prepare_process()
        assert not torch.cuda.is_initialized()

    found = []
    assert all(set(outcome.value) == {0} for outcome in run_ranks(train))
    run_ranks(as_a_spawned_worker, 0)


def passes(name):
    start = time.monotonic()
    try:
        CASES[name]()
    except Exception:
        print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
        return False
    print(f"passed {name} ({time.monotonic() - start:.0f} s)", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="case", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--pretend", type=int, choices=range(1, 9), metavar="N", help="the number of pretend GPUs")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()!r}; choose from {', '.join(CASES)}")
    if options.pretend:
        os.environ.update(PRETEND_GPUS=str(options.pretend), CUDA_VISIBLE_DEVICES="")
    elif not torch.cuda.is_available():
        parser.error("torch sees no GPU. `--pretend 2` runs the same cases on the CPU.")
    sys.path.insert(0, str(ROOT))
    kind = "pretend" if options.pretend else torch.cuda.get_device_name()
    print(f"Python {sys.version.split()[0]}, torch {torch.__version__}, GPUs: {gpus()} ({kind})", flush=True)
    results = [passes(name) for name in options.cases or CASES]
    if gpus() == 1:
        print("With one GPU, NCCL ran on one rank alone: nothing travelled between GPUs.")
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
