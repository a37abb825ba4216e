"""Run several cases in one job, and read what the job announced."""

from fastai.torch_core import set_seed
from harness import context, trained


def each(**cases):
    "One function that runs every case from the same seed, so that they share the cost of starting the ranks."

    def run():
        results = {}
        for name, case in cases.items():
            print(f"case: {name}")
            set_seed(0)
            results[name] = case()
        return results

    return run


def fit(learn, epochs=2, cbs=None, **options):
    "What a fit inside the context leaves behind."
    with context(learn, **options):
        learn.fit(epochs, cbs=cbs)
    return trained(learn)


def announcements(outcomes, word=""):
    "The package's warnings that hold `word`, from all ranks."
    lines = [line for outcome in outcomes for line in outcome.output.splitlines()]
    return [line for line in lines if "Warning: fastai_ddp_safe" in line and word in line]
