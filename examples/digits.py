"""Train a digit classifier on several processes, compare it with one process, export it, and predict from the export.

fastai-ddp run --nproc 2 examples/digits.py
"""

from fastai.vision.all import *
from sklearn.datasets import load_digits

from fastai_ddp_safe.all import *

digits = load_digits()


def image_of(i: int) -> PILImageBW:
    return PILImageBW.create((digits.images[i] * 15).astype(np.uint8))


def make_learner() -> Learner:
    set_seed(0)  # only so that the two learners below start alike
    block = DataBlock((ImageBlock(PILImageBW), CategoryBlock), get_x=image_of, get_y=lambda i: digits.target[i])
    dls = block.dataloaders(range(len(digits.images)), bs=64, num_workers=0, drop_last=False)
    # A smooth activation, since rounding can flip a ReLU and so part any two runs
    convolutions = ConvLayer(1, 16, act_cls=nn.SiLU), ConvLayer(16, 32, stride=2, act_cls=nn.SiLU)
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(32 * 4 * 4, 10))
    return Learner(dls, model, opt_func=SGD, metrics=accuracy)


@rank0_only
def compare_with_one_process(learn: Learner) -> None:
    alone = make_learner()
    with alone.no_bar(), alone.no_logging():
        alone.fit_one_cycle(5, 0.2)
    pairs = zip(learn.model.state_dict().values(), alone.model.state_dict().values())
    gap = max((ours.cpu() - theirs.cpu()).abs().max().item() for ours, theirs in pairs)
    print(f"Accuracy on {max(1, num_distrib())} processes: {learn.final_record[-1]:.4f}")
    print(f"Accuracy in one process: {alone.final_record[-1]:.4f}")
    print(f"Largest distance between their weights: {gap:.1e}")


@rank0_only
def predict_from_export(i: int) -> None:
    exported = load_learner("digits.pkl")
    with exported.no_bar():
        print(f"The export reads an image of a {digits.target[i]} as a {exported.predict(image_of(i))[0]}")


learn = make_learner()
with learn.safe_distrib_ctx(split_batches=True):
    learn.fit_one_cycle(5, 0.2)
learn.export("digits.pkl")

compare_with_one_process(learn)
predict_from_export(learn.dls.valid.items[0])
