"""An estimate, not a measurement: efficiency on GPU clusters, from the measured counts and assumed hardware."""

import math
from dataclasses import dataclass

from report import NAMES, host_seconds, table


@dataclass(frozen=True)
class Cluster:
    gpus: int
    link: str
    bandwidth: float  # bytes a second, for each GPU in a ring
    collective: float  # seconds for a small NCCL collective
    message: float  # seconds for one round of a vote, over gloo


CLUSTERS = [
    Cluster(8, "One node, NVLink", 100e9, 40e-6, 100e-6),
    Cluster(64, "8 nodes, 100 Gb/s", 12.5e9, 150e-6, 200e-6),
]
COMPUTE = (0.025, 0.1, 0.4)  # seconds a step on one GPU
BACKWARD_SHARE = 2 / 3
MODEL = "resnet18"


def counts(scaling):
    "Read from the 2-rank samples, where each small exchange is a single send."
    two = {sample["contender"]: sample for sample in scaling["ranks"] if sample["ranks"] == 2}
    votes, with_sync = (two[contender]["calls"][0]["send"] for contender in ("ours", "ours_sync_bn"))
    measured, wanted = scaling["models"][scaling["model"]], scaling["models"][MODEL]
    return dict(
        votes=votes - 1,  # one exchange is the loss's sum, which a GPU leaves to NCCL
        batchnorm=(with_sync - votes) / measured["batchnorm_layers"] * wanted["batchnorm_layers"],
        gradients=max(two["ours"]["bytes"]) / measured["gradient_bytes"],
        gradient_bytes=wanted["gradient_bytes"],
    )


def efficiency(cluster, compute, gradient_bytes, host, votes=0, batchnorm=0):
    "With nothing hidden behind the GPU's work, and with as much of the all-reduce and the host's time as fits."
    all_reduce = 2 * (cluster.gpus - 1) / cluster.gpus * gradient_bytes / cluster.bandwidth
    waits = votes * math.ceil(math.log2(cluster.gpus)) * cluster.message + batchnorm * cluster.collective
    hidden = max(compute + max(0, all_reduce - BACKWARD_SHARE * compute), host)
    return [compute / (seconds + waits) for seconds in (compute + all_reduce + host, hidden)]


def host_times(host, scaling):
    "Seconds of a step on the host, beyond the hand-written loop's. The measured model has one BatchNorm layer."
    ddp, ours, synced = (host_seconds(host, name) for name in ("Hand-written DDP", "Ours", "Ours, `sync_bn=True`"))
    layers = scaling["models"][MODEL]["batchnorm_layers"]
    return dict(ddp=0, ours=ours - ddp, ours_sync_bn=ours - ddp + layers * (synced - ours))


def inputs(scaling, host):
    found, times = counts(scaling), host_times(host, scaling)
    rows = [[c.gpus, c.link, f"{c.bandwidth / 1e9:g}", f"{c.collective * 1e6:g}", f"{c.message * 1e6:g}"]
            for c in CLUSTERS]
    return (f"**Counted**, for a step of {NAMES[MODEL]}: {found['votes']:g} votes, "
            f"{found['batchnorm']:g} BatchNorm collectives, "
            f"and {found['gradients']:.2f} times its {found['gradient_bytes'] / 1e6:.1f} MB of gradients "
            f"(calls and bytes from the {NAMES[scaling['model']]} on 2 ranks, scaled by layers and parameters). "
            f"On the host, fastai and this package add {times['ours'] * 1e3:.0f} ms to a hand-written step, or "
            f"{times['ours_sync_bn'] * 1e3:.0f} ms with `sync_bn`.\n\n"
            f"**Assumed**: the backward takes {BACKWARD_SHARE:.0%} of a step, and this hardware.\n\n"
            + table(["GPUs", "Link", "Bandwidth, GB/s", "Small NCCL collective, µs", "Round of a vote, µs"], rows))


def efficiency_table(scaling, host):
    found, times = counts(scaling), host_times(host, scaling)
    ours = dict(gradient_bytes=found["gradient_bytes"] * found["gradients"], votes=found["votes"])
    ours["batchnorm"] = 1  # the loss's sum
    columns = dict(ddp=dict(gradient_bytes=found["gradient_bytes"]), ours=ours,
                   ours_sync_bn=ours | dict(batchnorm=found["batchnorm"] + 1))
    rows = [[cluster.gpus, f"{compute * 1e3:g}",
             *("{:.0%} to {:.0%}".format(*efficiency(cluster, compute, host=times[name], **costs))
               for name, costs in columns.items())]
            for cluster in CLUSTERS for compute in COMPUTE]
    return table(["GPUs", "Assumed step on one GPU, ms", *(f"{NAMES[name]} (estimate)" for name in columns)], rows)
