"""Small stand-ins for the large models of fastai's applications, and a way to train them without rounding noise."""

import torch
from fastai.callback.core import Callback
from fastai.optimizer import SGD
from fastai.text.models import awd_lstm_clas_config, awd_lstm_lm_config
from fastai.torch_core import apply
from torch import nn

# No dropout. fastai's WeightDropout fails at a probability of exactly 0.
_SMALL = dict(emb_sz=6, n_hid=8, n_layers=2, output_p=0.0, hidden_p=0.0, input_p=0.0, embed_p=0.0, weight_p=1e-15)
LM_CONFIG, CLASSIFIER_CONFIG = awd_lstm_lm_config | _SMALL, awd_lstm_clas_config | _SMALL


def tiny_cnn(pretrained=False):
    "An architecture for `vision_learner` and `unet_learner`, with BatchNorm and in-place activations as in a ResNet."

    def stage(n_in, n_out):
        return nn.Sequential(nn.Conv2d(n_in, n_out, 3, 2, 1, bias=False), nn.BatchNorm2d(n_out), nn.ReLU(inplace=True))

    return nn.Sequential(stage(3, 4), stage(4, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))


class DoubleBatches(Callback):
    order = -5

    def before_batch(self):
        self.learn.xb, self.learn.yb = apply(lambda t: t.double() if t.is_floating_point() else t, (self.xb, self.yb))


def in_float64(learn):
    "Run `learn`'s model in float64 and train it by SGD, so that rounding does not grow into a real difference."
    learn.model.to(torch.float64)
    learn.opt_func, learn.opt = lambda params, lr: SGD(params, lr, mom=0.9), None
    return learn.add_cb(DoubleBatches())
