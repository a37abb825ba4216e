"""An estimate, not a measurement: efficiency on GPU clusters, from the measured counts and assumed hardware."""

import math
from dataclasses import dataclass

from report import NAMES, table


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


def efficiency(cluster, compute, gradient_bytes, votes=0, batchnorm=0):
    "With the all-reduce wholly after the backward, and with as much of it as fits hidden behind the backward."
    all_reduce = 2 * (cluster.gpus - 1) / cluster.gpus * gradient_bytes / cluster.bandwidth
    waits = votes * math.ceil(math.log2(cluster.gpus)) * cluster.message + batchnorm * cluster.collective
    exposed = all_reduce, max(0, all_reduce - BACKWARD_SHARE * compute)
    return [compute / (compute + waits + seconds) for seconds in exposed]


def inputs(scaling):
    found = counts(scaling)
    rows = [[c.gpus, c.link, f"{c.bandwidth / 1e9:g}", f"{c.collective * 1e6:g}", f"{c.message * 1e6:g}"]
            for c in CLUSTERS]
    return (f"**Counted**, for a step of {NAMES[MODEL]}: {found['votes']:g} votes, "
            f"{found['batchnorm']:g} BatchNorm collectives, "
            f"and {found['gradients']:.2f} times its {found['gradient_bytes'] / 1e6:.1f} MB of gradients "
            f"(calls and bytes from the {NAMES[scaling['model']]} on 2 ranks, scaled by layers and parameters).\n\n"
            f"**Assumed**: the backward takes {BACKWARD_SHARE:.0%} of a step, and this hardware.\n\n"
            + table(["GPUs", "Link", "Bandwidth, GB/s", "Small NCCL collective, µs", "Round of a vote, µs"], rows))


def efficiency_table(scaling):
    found = counts(scaling)
    ours = dict(gradient_bytes=found["gradient_bytes"] * found["gradients"], votes=found["votes"])
    ours["batchnorm"] = 1  # the loss's sum
    columns = dict(ddp=dict(gradient_bytes=found["gradient_bytes"]), ours=ours,
                   ours_sync_bn=ours | dict(batchnorm=found["batchnorm"] + 1))
    rows = [[cluster.gpus, f"{compute * 1e3:g}",
             *("{:.0%} to {:.0%}".format(*efficiency(cluster, compute, **costs)) for costs in columns.values())]
            for cluster in CLUSTERS for compute in COMPUTE]
    return table(["GPUs", "Assumed step on one GPU, ms", *(f"{NAMES[name]} (estimate)" for name in columns)], rows)
