"""Times us and each peer in turn, on the same weights, inputs and threads. Linux only, for the peak memory."""

import json
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import byte_speed
import mimir_speed
import torch
from common import arguments, record
from timing import Timing, apart, compared, time_calls

from triptych.byte_mamba.blocks import Mamba2
from triptych.byte_mamba.configuration_byte_mamba import ByteMambaConfig
from triptych.decisions.building import SMALL_ENCODER as GRANITE
from triptych.dpr.precision import has_bfloat16
from triptych.retrieval.building import SMALL_ENCODER as MINILM
from triptych.retrieval.building import build

PRECISIONS = ["float32", *["bfloat16"] * has_bfloat16(torch.device("cpu")), "int8"]
PASSAGES = {MINILM: 128, GRANITE: 64}
REPEATS = 3
MIXER_POSITIONS = 2048
MIXER_SIZES: dict[str, Any] = {"hidden_size": 768, "headdim": 64, "d_state": 64}


def _time_encoding(encoder: str, precision: str | None, calls: list[list[str]]) -> Timing:
    if precision is None:
        from sentence_transformers import SentenceTransformer

        return time_calls(SentenceTransformer(encoder, model_kwargs={"dtype": "float32"}).encode, calls)
    model, tokenizer, _ = build("small", encoder)
    return time_calls(partial(model.set_precision(precision).encode_passages, tokenizer=tokenizer), calls)


def encoding(encoder: str, data: Path) -> dict[str, Any]:
    with (data / "scifact/corpus.jsonl").open() as file:
        texts = ("{title} {text}".format(**json.loads(line)) for line in file)
        calls = [list(islice(texts, size)) for size in (4, *[PASSAGES[encoder]] * REPEATS)]
    contestants = {"sentence-transformers float32": None} | {f"ours {name}": name for name in PRECISIONS}
    return compared({name: apart(_time_encoding, encoder, how, calls) for name, how in contestants.items()})


def _time_mixer(ours: bool) -> Timing:
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    torch.manual_seed(0)
    config = ByteMambaConfig(**MIXER_SIZES)
    mixer: Any = Mamba2(config)
    mixer.init_own_parameters()
    if not ours:
        sizes = {"num_heads": mixer.heads, "head_dim": config.headdim, "state_size": config.d_state, "n_groups": 1}
        weights, mixer = mixer.state_dict(), Mamba2Mixer(Mamba2Config(hidden_size=config.hidden_size, **sizes), 0)
        mixer.load_state_dict(weights)
    x = torch.randn(1, MIXER_POSITIONS, config.hidden_size, requires_grad=True)
    return time_calls(lambda _: (mixer(x)[0] if ours else mixer(x)).square().sum().backward(), range(1 + REPEATS))


def mixer(_: Path) -> dict[str, Any]:
    return compared({"transformers float32": apart(_time_mixer, False), "ours float32": apart(_time_mixer, True)})


if __name__ == "__main__":
    ours_alone: dict[str, Callable[[Path], dict[str, Any]]] = {
        "dpr-minilm": partial(encoding, MINILM),
        "dpr-granite": partial(encoding, GRANITE),
        "mixer": mixer,
        "byte-decoding": partial(byte_speed.decoding, precisions=PRECISIONS),
        "byte-scoring": byte_speed.scoring,
    }
    with_peer = {f"mimir-{part}": part for part in ("77", "4", "mixed", "padded")}
    given = arguments(__doc__, [*with_peer, *ours_alone], peer="the Python of an environment with mimir-decisions")
    if given.peer is None and with_peer.keys() & set(given.only):
        raise SystemExit("MIMIR's rows need --peer")
    for name in given.only:
        if name in with_peer:
            record(f"speed-{name}", mimir_speed.run(with_peer[name], given.data, given.peer, PRECISIONS))
        else:
            record(f"speed-{name}", ours_alone[name](given.data))
