"""Every command, as it is timed. `{out}` is a new path, and the rest are of the case."""

from typing import NamedTuple


class Command(NamedTuple):
    line: str
    on_backend: bool = False
    sized: bool = True  # whether it takes the case's data


TRAIN = "scfast train"
_KEYS = "--batch-key batch --labels-key cell_type --set n_latent={latent} --device cpu"
_APPLIED = "{run} {path} -o {out}.h5ad --device cpu"
PLAN = "batch_key = 'batch'\ndevice = 'cpu'\nepochs = 1\nseeds = 2\n[[grid]]\ndropout = [0.1]\n"
COMMANDS = {
    TRAIN: Command("train {path} -o {out} " + _KEYS, on_backend=True),
    "scfast embed": Command("embed " + _APPLIED, on_backend=True),
    "scfast predict": Command("predict --gene {gene} " + _APPLIED, on_backend=True),
    "scfast annotate": Command("annotate " + _APPLIED, on_backend=True),
    "scfast de --run": Command(
        "de {path} --run {run} --groupby cell_type -o {out}.csv --device cpu", on_backend=True
    ),
    "scfast de": Command("de {path} --groupby cell_type -o {out}.csv"),
    "scfast check-integration": Command("check-integration {run} {path} -o {out}.csv"),
    "scfast sweep": Command("sweep {path} --config {plan} -o {out}", on_backend=True),
    "scfast cluster": Command("cluster {run} -o {out}.h5ad --device cpu"),
    "scfast evaluate": Command("evaluate {run} --device cpu"),
    "scfast report": Command("report {run} -o {out}.html"),
    "scfast export": Command("export {run} -o {out}"),
    "scfast pack": Command("pack {path} -o {out}.h5 --batch-key batch"),
    "scfast simulate": Command(
        "simulate -o {out}.h5ad --cells {cells} --genes {genes} --depth {depth}"
    ),
    "scfast demo": Command("demo -o {out} --device cpu", on_backend=True, sized=False),
    "scfast doctor": Command("doctor", on_backend=True, sized=False),
    "scfast --help": Command("--help", sized=False),
}
