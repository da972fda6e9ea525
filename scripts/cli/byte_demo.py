"""The byte model's part of `triptych demo`."""

import sys
from pathlib import Path

from triptych.byte_lm.pools import find_pools
from triptych.byte_lm.sampling import generate_bytes
from triptych.byte_lm.scoring import load_model
from triptych.byte_lm.settings import Sampling
from triptych.byte_lm.training import train
from triptych.cli.byte_pools import for_terminal
from triptych.options import RunOptions

TITLE = "The byte model learns from the same pages"
PROMPT = b"When an exception is raised, the"


def demonstrate(folder: Path, pages: Path, run: RunOptions) -> None:
    print("The weights start random. A training this short gives words, but little sense.", flush=True)
    train(pages, folder, run=run)
    model = load_model(folder, device=run.device)
    text = PROMPT + b"".join(generate_bytes(model, PROMPT, Sampling(temperature=0.6, ignore_eos=True, seed=0)))
    print(f'\nIt continues "{PROMPT.decode()}", shown with its pools:\n')
    print(for_terminal(find_pools(model, text), colour=sys.stdout.isatty()))
