"""Tables, from the JSON that the benchmarks write. The manual renders its figures with these.

`python benchmarks/report.py [FOLDER]` prints them again.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median

RESULTS = Path(__file__).resolve().parent / "results"
MIB = 2**20
NAMES = dict(
    cnn="Small CNN", resnet18="ResNet-18", mlp="Wide MLP", tabular="Tabular",
    ddp="Hand-written DDP", lightning="Lightning", stock="Stock fastai", stock_again="Stock, again",
    ours="Ours", ours_sync_bn="Ours, `sync_bn=True`",
)


def _select(samples, **wanted):
    return [sample for sample in samples if wanted.items() <= sample.items()]


def _values(samples, quantity, **wanted):
    return [sample[quantity] for sample in _select(samples, **wanted)]


def _distinct(samples, key):
    return list(dict.fromkeys(sample[key] for sample in samples))


@dataclass(frozen=True)
class Ratio:
    "`quantity` for the contender `top` over that for `bottom`, round by round. No `models` means all of them."

    group: str
    label: str
    scenario: str
    quantity: str
    top: str
    bottom: str
    models: tuple = ()
    top_quantity: str = ""  # if it is another

    def needs(self):
        return [(self.scenario, self.top), (self.scenario, self.bottom)]

    def rounds(self, results, model):
        samples = _select(results["samples"], scenario=self.scenario, model=model)
        tops = _values(samples, self.top_quantity or self.quantity, contender=self.top)
        return [top / bottom for top, bottom in zip(tops, _values(samples, self.quantity, contender=self.bottom))]


# A speed is the other's time over ours.
MEASURES = [
    Ratio("training", "Training speed against stock", "train", "step", "stock", "ours"),
    Ratio("training", "Training speed against hand-written DDP", "train", "step", "ddp", "ours"),
    Ratio("training", "Training speed against Lightning", "train", "step", "lightning", "ours"),
    Ratio("training", "Noise: stock's training against itself", "train", "step", "stock", "stock_again"),
    Ratio("accumulation", "Speed with accumulation over 4 batches against stock", "accumulate", "step", "stock", "ours",
          models=("mlp",)),
    Ratio("validation", "Validation speed against stock", "train", "validation", "stock", "ours"),
    Ratio("validation", "Validation speed against its forwards alone", "train", "validation", "ours", "ours",
          top_quantity="validation_forward"),
    Ratio("sync_bn", "Speed with `sync_bn=True` against `False`", "train", "step", "ours", "ours_sync_bn",
          models=("resnet18",)),
    Ratio("memory", "Peak memory of a rank against stock", "train", "memory", "ours", "stock"),
    Ratio("memory", "Peak memory with accumulation against stock", "accumulate", "memory", "ours", "stock",
          models=("mlp",)),
]


def to_json(results):
    "JSON with one sample to a line, so that it can be read and diffed."
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.6g}"))

    def text(value):
        if isinstance(value, list):
            return "[\n" + ",\n".join(f"  {json.dumps(item)}" for item in value) + "\n ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f' "{key}": {text(value)}' for key, value in rounded.items()) + "\n}\n"


def load(name, folder=RESULTS):
    return json.loads((Path(folder) / f"{name}.json").read_text())


def table(header, rows):
    rules = ["-" * min(32, max(8, *(len(str(cell)) for cell in column))) for column in zip(header, *rows)]  # widths
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, rules, *rows])


def spread(values, unit="", digits=2, scale=1):
    "The median, then the lowest and the highest."
    if not values:
        return ""
    low, middle, high = (f"{scale * f(values):,.{digits}f}" for f in (min, median, max))
    return f"{middle}{unit} ({low} to {high})" if len(values) > 1 else f"{middle}{unit}"


def command(results):
    return f"`{results['command']}` took {results['seconds'] / 60:.1f} minutes for {results['repeats']} rounds."


def hardware(results):
    machine = results["machine"]
    gpus = f"{len(machine['gpus'])} × {machine['gpus'][0]}" if machine["gpus"] else "no GPU"
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (f"{command(results)} The machine: "
            f"{machine['cores']} cores ({machine['processor']}), {machine['memory'] / 2**30:.0f} GiB, {gpus}, "
            f"{machine['system']}. Ranks: {machine['ranks']}; threads per rank: {machine['threads_per_rank']}; "
            f"rows per rank and batch: {machine['batch_per_rank']}. Versions: {versions}.")


def ratios_table(results):
    models = list(results["models"])
    rows = [[measure.label, *(spread(measure.rounds(results, model), "×") for model in models)] for measure in MEASURES]
    return table(["Measure", *map(NAMES.get, models)], [row for row in rows if any(row[1:])])


def _medians_table(results, quantities, contenders, scenario="train"):
    "A row for each contender and each of `quantities`, which are a name, a label, a scale and a number of digits."
    measured, rows = _select(results["samples"], scenario=scenario), []
    models = _distinct(measured, "model")
    for quantity, label, scale, digits in quantities:
        samples = [sample for sample in measured if sample.get(quantity)]
        for contender in contenders:
            cells = [_values(samples, quantity, model=model, contender=contender) for model in models]
            if any(cells):
                medians = [f"{scale * median(cell):,.{digits}f}" if cell else "" for cell in cells]
                rows.append([label, NAMES[contender], *medians])
    return table(["Median", "Contender", *map(NAMES.get, models)], rows)


def absolute_table(results):
    quantities = [("step", "Step, ms", 1e3, 1), ("validation", "Validation, ms", 1e3, 0),
                  ("validation_forward", "Its forwards, ms", 1e3, 0), ("memory", "Peak memory, MiB", 1 / MIB, 0)]
    return _medians_table(results, quantities, ("ddp", "lightning", "stock", "ours", "ours_sync_bn"))


def step_profile(results):
    quantities = [("forward", "Forward, ms", 1e3, 1), ("update", "Loss, backward and optimizer, ms", 1e3, 1),
                  ("rest", "Loading and the rest, ms", 1e3, 1)]
    return _medians_table(results, quantities, ("ddp", "stock", "ours"))


def workloads_table(results):
    rows = [[NAMES[model], f"{results['models'][model]['parameters']:,}", results["models"][model]["batchnorm_layers"],
             n["warmup"], n["steps"], n["turn"], n["valid_batches"]] for model, n in results["lengths"].items()]
    return table(["Model", "Parameters", "BatchNorm layers", "Warm-up steps", "Timed steps", "Steps in a turn",
                  "Validation batches per rank"], rows)


def speed_report(results):
    profiles = [] if results["machine"]["gpus"] else [step_profile(results)]
    return "\n\n".join([ratios_table(results), absolute_table(results), *profiles, hardware(results)])


CALLS = dict(
    fit="`fit(1)`: small CNN, 8,192 images",
    fit_sync_bn="The same, with our default `sync_bn=True`, which stock lacks on a CPU",
    accumulating="`fit(1)`, accumulating over 4 batches: wide MLP, 4,096 images",
    validate="`validate()` with three metrics: small CNN, 10,000 images",
    million_rows="From `fit` to the end of its first step: 1M rows",
    ten_million_rows="The same: 10M rows",
    small_tensors="`fit(1)` of 10 steps: 1,000 small `Linear` layers",
    predictions="`get_preds()` with 200 MiB of output",
)


def stopwatch_table(results):
    rows = []
    for call in _distinct(results["samples"], "call"):
        stock, ours = (_values(results["samples"], contender, call=call) for contender in ("stock", "ours"))
        best = [min(theirs) / min(mine) for theirs, mine in zip(stock, ours)]
        first = [theirs[0] / mine[0] for theirs, mine in zip(stock, ours)]
        seconds = (f"{median(map(min, pairs)):.2f}" for pairs in (stock, ours))
        rows.append([CALLS[call], *seconds, spread(best, "×"), spread(first, "×")])
    return table(["The better of two calls", "Stock, s", "Ours, s", "Speed against stock", "In the first call"], rows)


HELD_AS = dict(jpeg="JPEG files in a `DataBlock`", tensors="pairs of small tensors in a list")


def inference_table(results):
    rows, samples = [], results["samples"]
    for data, items in dict.fromkeys((sample["data"], sample["items"]) for sample in samples):
        (stock, ours), (stock_peak, our_peak) = (
            [_values(samples, measure, data=data, items=items, contender=name) for name in ("stock", "ours")]
            for measure in ("seconds", "memory")
        )
        speed = spread([theirs / mine for theirs, mine in zip(stock, ours)], "×")
        peaks = (f"{median(peak) / 2**20:,.0f}" for peak in (stock_peak, our_peak))
        rows.append([f"{items:,} {HELD_AS[data]}", f"{median(stock):.2f}", f"{median(ours):.2f}", speed, *peaks])
    return table(["`validate()` of", "Stock, s", "Ours, s", "Speed against stock", "Stock, MiB", "Ours, MiB"], rows)


def view_table(results):
    rows, samples = [], results["samples"]
    for case, variant in dict.fromkeys((sample["case"], sample["variant"]) for sample in samples):
        step, sent, run, loaded, peak = (
            median(_values(samples, measure, case=case, variant=variant))
            for measure in ("step", "bytes", "rows", "loaded", "memory")
        )
        name = case if variant == "default" else "The same in `per_rank`"
        rows.append([name, f"{step * 1e3:.1f}", f"{sent / 1e3:,.1f}", f"{run:g}", f"{loaded:g}", f"{peak / MIB:,.0f}"])
    return table(["Case", "Step, ms", "Sent, kB", "Rows run", "Items loaded", "Peak, MiB"], rows)


def host_seconds(results, contender):
    return median(_values(results["samples"], "step", contender=contender))


def host_table(results):
    rows = []
    for counts in results["counts"]:
        seconds = host_seconds(results, name := counts["contender"])
        rows.append([name, f"{seconds * 1e6:,.0f}", f"{counts['exchanges']:g}", f"{counts['operators']:g}"])
    return table(["A step of", "Microseconds", "Blocking exchanges", "Operator calls"], rows)


def blocks_table(results):
    samples = results["blocks"]
    sizes = _distinct(samples, "blocks")
    rows = [[option, *(f"{seconds:.2f}" for seconds in _values(samples, "seconds", option=option))]
            for option in _distinct(samples, "option")]
    return table(["Seconds of CPU for a fit of 3 steps", *(f"{n} small blocks" for n in sizes)], rows)


def _busiest(sample):
    return max(sample["calls"], key=lambda calls: sum(calls.values()))


def ranks_table(results):
    "The hand-written loop sends gradients and buffers alone, so what another sends beyond that is its own traffic."
    rows = []
    for sample in results["ranks"]:
        plain = mean(_select(results["ranks"], ranks=sample["ranks"], contender="ddp")[0]["bytes"])
        calls = ", ".join(f"{n:g} {name}" for name, n in _busiest(sample).items() if name != "recv") or "none"
        rows.append([sample["ranks"], NAMES[sample["contender"]], calls, f"{max(sample['bytes']):,.0f}",
                     f"{mean(sample['bytes']) - plain:+,.0f}" if sample["contender"] != "ddp" else "",
                     f"{max(sample['memory']) / MIB:.0f}"])
    return table(["Ranks", "Contender", "Calls a step, busiest rank", "Bytes sent a step, busiest rank",
                  "Bytes beyond hand-written DDP, mean rank", "Peak memory, MiB"], rows)


def delay_table(results):
    rows = []
    for delay in _distinct(results["delay"], "delay_ms"):
        samples = _select(results["delay"], delay_ms=delay)
        for quantity, label in (("step", "Step"), ("validation", "Validation")):
            known = [sample for sample in samples if quantity in sample]
            cells = [spread(_values(known, quantity, contender=contender), digits=0, scale=1e3)
                     for contender in ("ddp", "stock", "ours", "ours_sync_bn")]
            pairs = zip(*(_values(known, quantity, contender=contender) for contender in ("ddp", "ours")))
            speed = spread([theirs / ours for theirs, ours in pairs], "×")
            rows.append([delay, f"{1e3 * samples[0]['all_reduce']:.1f}", label, *cells, speed])
    return table(["Delay each way, ms", "Smallest all-reduce, ms", "Time, ms",
                  *map(NAMES.get, ("ddp", "stock", "ours", "ours_sync_bn")), "Our speed against DDP"], rows)


def scaling_report(results):
    tables = dict(ranks=ranks_table, delay=delay_table)
    return "\n\n".join([*(draw(results) for part, draw in tables.items() if part in results), hardware(results)])


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else RESULTS
    for name, render in dict(stopwatch=stopwatch_table, speed=speed_report, scaling=scaling_report).items():
        if (folder / f"{name}.json").exists():
            print(render(load(name, folder)), end="\n\n")
