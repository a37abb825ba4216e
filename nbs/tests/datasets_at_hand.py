"""Tiny data sets in the shapes that fastai's applications read, made without a download."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import load_breast_cancer, load_digits

SIDE = 16


def write_digits(path, n=61):
    "Write scikit-learn's first `n` digits 0 to 2 as `images/<name>/`, with `masks/`. Gives one row of labels for each."
    digits, records = load_digits(n_class=3), []
    for i, (pixels, digit) in enumerate(zip(digits.images[:n], digits.target)):
        name = ["zero", "one", "two"][digit]
        ink = np.kron(pixels * 15, np.ones((2, 2))).astype(np.uint8)
        image, mask = f"images/{name}/{name}_{i}.png", f"masks/{name}_{i}.png"
        for file, array in {image: ink, mask: ink // 81}.items():
            (path / file).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(path / file)
        y, x = (np.average(axis, weights=ink) for axis in np.indices(ink.shape))
        tags = name + " even" * int(digit % 2 == 0) + " heavy" * int(ink.mean() > 73)
        records.append(dict(image=image, name=name, tags=tags, ink=ink.mean() / 255, x=x, y=y, is_valid=i % 4 == 0))
    return pd.DataFrame(records)


def digit_folder(folder, n=60, size=32):
    "An image folder with a subfolder for each of three digits."
    digits = load_digits(n_class=3)
    for i, (image, label) in enumerate(zip(digits.images[:n], digits.target)):
        Path(folder, str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype(np.uint8)).resize((size, size)).save(Path(folder, str(label), f"{i}.png"))
    return Path(folder)


def tumours(n=131):
    "Rows of scikit-learn's breast cancer table, with a category column and some missing values."
    table = load_breast_cancer(as_frame=True).frame.sample(n, random_state=0).reset_index(drop=True)
    df = pd.DataFrame({name: table[f"mean {name}"] for name in ("radius", "texture", "area")})
    df["shape"] = pd.qcut(table["mean concavity"], 4, labels=list("abcd")).astype(str)
    df["diagnosis"] = table.target.map({0: "malignant", 1: "benign"})
    df.loc[::9, "texture"] = np.nan
    return df


def ratings(n=131):
    "Ratings in which many films appear once, so that the vocabulary depends on the split."
    rng = np.random.default_rng(0)
    user, film = rng.integers(12, size=n), rng.integers(60, size=n)
    return pd.DataFrame(dict(user=user, title=[f"film {i}" for i in film], rating=(user + film) % 5 + 1.0))


def reviews(n=45, lengths=range(9, 30)):
    "Texts with any of `lengths` words, whose adjectives give away the label."
    rng, records = np.random.default_rng(0), []
    common = "the film plot cast was is and very".split()
    for i in range(n):
        label, words = [("bad", "dull slow weak"), ("good", "fine warm sharp")][i % 2]
        text = " ".join(rng.choice(common + words.split() * 2, rng.choice(lengths)))
        records.append(dict(text=text, label=label, is_valid=i % 5 == 0))
    return pd.DataFrame(records)
