"""Cross-validate a pretrained image classifier, and write out-of-fold predictions and a submission.

fastai-ddp run examples/k_folds.py DATA RUN

DATA has train.csv, with the columns `image` and `label`, and the folders train/ and test/. If the job is preempted,
run the same command again.
"""

import argparse

from fastai.vision.all import *
from sklearn.model_selection import StratifiedKFold

from fastai_ddp_safe.all import *

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data", type=Path)
parser.add_argument("run", type=Path, help="the folder for all that this run writes")
parser.add_argument("--folds", type=int, default=5)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--bs", type=int, default=64)
args = parser.parse_args()


class WeightAverage(Callback):
    "Keeps a moving average of the weights, which is what is validated, and what the fit ends with."

    def __init__(self, decay=0.8):
        self.decay = decay

    def before_fit(self):
        self.average = {name: p.detach().clone() for name, p in self.model.named_parameters()}

    def after_step(self):
        for name, p in self.model.named_parameters():
            self.average[name].lerp_(p.detach(), 1 - self.decay)

    def swap(self):
        for name, p in self.model.named_parameters():
            p.data, self.average[name] = self.average[name], p.data

    before_validate = after_validate = after_fit = swap


def fold_learner(table, valid_rows):
    block = DataBlock(
        (ImageBlock, CategoryBlock),
        get_x=ColReader("image", pref=args.data / "train"),
        get_y=ColReader("label"),
        splitter=IndexSplitter(valid_rows),
        item_tfms=Resize(args.size, "squish"),
        batch_tfms=aug_transforms(do_flip=False),
    )
    dls = block.dataloaders(table, bs=args.bs)
    return vision_learner(dls, "resnet18.a1_in1k", metrics=accuracy, path=args.run)


@rank0_only  # every process runs the script, but a file of your own is to be written once
def write_table(table, name):
    table.to_csv(args.run / name, index=False)


args.run.mkdir(parents=True, exist_ok=True)
table = pd.read_csv(args.data / "train.csv")
test_images = get_image_files(args.data / "test").sorted()
folds = StratifiedKFold(args.folds, shuffle=True, random_state=0).split(table, table.label)
test_predictions = []

for fold, (_, valid_rows) in enumerate(folds):
    print(f"Fold {fold}")
    set_seed(fold)
    learn = fold_learner(table, valid_rows)
    learn.unfreeze()
    with learn.safe_distrib_ctx(split_batches=True, checkpoint_dir=args.run / "checkpoints"):
        learn.fit_one_cycle(args.epochs, 3e-3, cbs=[MixUp(), WeightAverage(), EarlyStoppingCallback(patience=2)])
        probabilities, _ = learn.tta(n=2)
        test_predictions.append(learn.tta(dl=learn.dls.test_dl(test_images), n=2)[0])
    learn.export(f"fold-{fold}.pkl")
    table.loc[valid_rows, "prediction"] = learn.dls.vocab[probabilities.argmax(1)]
    table.loc[valid_rows, "confidence"] = probabilities.amax(1).tolist()

labels = learn.dls.vocab[torch.stack(test_predictions).mean(0).argmax(1)]
write_table(table, "out_of_fold.csv")
write_table(pd.DataFrame(dict(image=test_images.attrgot("name"), label=labels)), "submission.csv")
print(f"Out-of-fold accuracy: {(table.prediction == table.label).mean():.3f}")
