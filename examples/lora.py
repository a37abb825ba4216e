"""Fine-tune distilgpt2 with LoRA on the lines of a text file, and save the adapter.

fastai-ddp run examples/lora.py lines.txt adapter
"""

import argparse

from fastai.text.all import *
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from fastai_ddp_safe.all import *

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="one example on each line")
parser.add_argument("out", type=Path, help="the folder for the adapter")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--bs", type=int, default=16)
parser.add_argument("--shard", choices=["optimizer", "model"])
args = parser.parse_args()

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
pad = DataCollatorForLanguageModeling(tokenizer, mlm=False)
base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
lm = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True))


def collate(items):
    batch = dict(pad(items))
    return batch, batch["labels"]


class WithOwnLoss(Module):
    def __init__(self, lm):
        self.lm = lm

    def forward(self, batch):
        return self.lm(**batch, use_cache=False)


class Sample(Callback):
    def after_epoch(self):
        prompt = tokenizer("Simple is", return_tensors="pt").to(lm.device)
        tokens = lm.generate(**prompt, max_new_tokens=8, do_sample=True, top_k=5, pad_token_id=tokenizer.eos_token_id)
        print(repr(tokenizer.decode(tokens[0])))


@rank0_only  # every process runs the script, but the files are to be written once
class SaveAdapter(Callback):
    def after_epoch(self):
        lm.save_pretrained(args.out / f"epoch-{self.epoch}")


items = [tokenizer(line, truncation=True) for line in args.text.read_text(encoding="utf-8").splitlines() if line]
train, valid = (L(items)[rows] for rows in RandomSplitter(seed=0)(items))
dls = DataLoaders.from_dsets(train, valid, bs=args.bs, create_batch=collate, num_workers=0)
learn = Learner(dls, WithOwnLoss(lm), loss_func=lambda output, _: output.loss, cbs=[Sample(), SaveAdapter()])

with learn.safe_distrib_ctx(split_batches=True, shard=args.shard):
    learn.fit_one_cycle(args.epochs, 2e-3)
    rank0_only(lm.save_pretrained)(args.out)
