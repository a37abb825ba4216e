"""Fine-tune a pretrained ResNet-18 on a part of Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017).

    fastai-ddp run --nproc 2 examples/fashion_resnet.py
    python examples/fashion_resnet.py                      # one process, for comparison

It needs timm, and the data set's files, which Debian has as `dataset-fashion-mnist`.
"""

import argparse
import gzip

from fastai.vision.all import *

from fastai_ddp_safe.all import *

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
parser.add_argument("--images", type=int, default=5000, help="how many to use; a fifth are for validation")
args = parser.parse_args()


def read(name: str, header: int) -> np.ndarray:
    if not (args.data / name).is_file():
        parser.error(f"{args.data / name} is missing. Install dataset-fashion-mnist, or pass --data.")
    return np.frombuffer(gzip.decompress((args.data / name).read_bytes()), np.uint8, offset=header)


images, labels = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28), read("train-labels-idx1-ubyte.gz", 8)
set_seed(0)  # so that one process has the same split
block = DataBlock((ImageBlock, CategoryBlock), get_x=ItemGetter(0), get_y=ItemGetter(1), item_tfms=Resize(64))
items = [(np.stack([image] * 3, -1), int(label)) for image, label in zip(images[: args.images], labels)]
learn = vision_learner(block.dataloaders(items, bs=64, num_workers=0), "resnet18.a1_in1k", metrics=accuracy)

with learn.safe_distrib_ctx(split_batches=True):
    learn.fine_tune(2, 1e-2)

rank0_only(print)(f"Accuracy with {max(1, num_distrib())} process(es): {learn.final_record[-1]:.3f}")
