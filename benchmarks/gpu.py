"""Times each model's training and inference on a GPU, beside its peer. It needs no data, and downloads nothing.

The weights and the texts are random, and a token is a byte. Training is a forward and a backward pass under bfloat16
autocast, without the optimiser. `--rehearse` runs tiny models on the CPU, which checks this script and nothing else.
"""

import argparse
import copy
import random
import string
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from common import record
from mimir_peer import save_for_peer
from mimir_speed import peer_contestant
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from timing import Timing, compared, race
from transformers import AutoModel, Mamba2Config, Mamba2ForCausalLM

from triptych.byte_lm import presets as byte_presets
from triptych.byte_lm.corpus import BOS
from triptych.byte_lm.sampling import generate_bytes
from triptych.byte_lm.settings import Sampling
from triptych.decisions import presets as mimir_presets
from triptych.decisions.presets import HEADS
from triptych.dpr.extra_precision import has_bfloat16
from triptych.hub.encoders import offline_tokenizer
from triptych.mimir.configuration_mimir import MimirConfig
from triptych.mimir.modeling_mimir import MimirModel
from triptych.mimir.pipeline_mimir import DecisionPipeline
from triptych.retrieval import presets as dpr_presets
from triptych.retrieval.contrastive import Batch, backpropagate

WARM_CALLS = 3
ROW_SECONDS = 45  # a row makes no further call after this long, which keeps the rows within ten minutes
FLAT_BASE = {"hidden_size": 768, "num_heads": 24, "num_hidden_layers": 26, "state_size": 64}  # about `base`'s size
FLAT_TINY = {"hidden_size": 64, "num_heads": 2, "num_hidden_layers": 2, "state_size": 16}
Figures = dict[str, Any]
Sides = dict[str, Callable[[], object]]


class Bench(NamedTuple):
    device: torch.device
    is_rehearsal: bool

    def size(self, real: int) -> int:
        return max(2, real // 16) if self.is_rehearsal else real

    def texts(self, count: int, shortest: int, longest: int) -> list[str]:
        """Their lengths are even on a log scale."""
        draw, lengths = random.Random(count), np.geomspace(shortest, longest, self.size(count)).round().astype(int)
        texts = ["".join(draw.choices(string.ascii_lowercase + "    ", k=length - 1)) + "." for length in lengths]
        return draw.sample(texts, len(texts))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=has_bfloat16(self.device))

    def _timed(self, work: Callable[[], object]) -> tuple[float, int]:
        """Seconds, and the peak of the GPU's memory in MB, which includes the weights of the row's other sides."""
        if on_gpu := self.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        work()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - started, torch.cuda.max_memory_allocated() // 2**20 if on_gpu else 0

    def compare(self, sides: Mapping[str, Callable[[], object]]) -> Figures:
        """The first side is the peer."""
        rounds: list[list[tuple[float, int]]] = []
        started = time.monotonic()
        while len(rounds) < 2 or (len(rounds) <= WARM_CALLS and time.monotonic() - started < ROW_SECONDS):
            rounds.append([self._timed(work) for work in sides.values()])
        timings: dict[str, Timing] = {
            name: {"cold_seconds": cold[0], "seconds": [seconds for seconds, _ in warm], "peak_mb": warm[-1][1]}
            for name, (cold, *warm) in zip(sides, zip(*rounds))
        }
        return compared(timings)


def _beside_mimir_decisions(python: str, pipeline: DecisionPipeline, calls: list[Any], ours: float) -> Figures:
    """`ours` is our seconds for the calls. The peer brings its results to the CPU, so it waits for the GPU itself."""
    with tempfile.TemporaryDirectory() as scratch:
        save_for_peer(pipeline.model, Path(scratch))
        peer = peer_contestant(python, Path(scratch), pipeline.layout, [calls[0], *calls], pipeline.device.type)
        seconds = sum(race({"peer": peer}, [calls[0], *calls])["peer"]["seconds"])
    return {"seconds": round(seconds, 4), "ours is times faster": round(seconds / ours, 2)}


def mimir(bench: Bench, peer_python: str | None) -> Figures:
    """The original cannot train. So the peer is the network as it computes: stock layers on padded rows, no cache."""
    tokenizer = offline_tokenizer()
    config = mimir_presets.build("tiny").model.config if bench.is_rehearsal else MimirConfig(**HEADS["release"])
    model = MimirModel(config).to(bench.device).eval()
    pipeline = DecisionPipeline(model, tokenizer, device=bench.device)
    narrow = DecisionPipeline(copy.deepcopy(model).set_precision("bfloat16"), tokenizer, device=bench.device)

    def requests(texts: list[str], options: int) -> list[dict[str, Any]]:
        decision = {"type": "choice", "question": "Which?", "options": [f"o{number}" for number in range(options)]}
        return [{"context": text, "decision": decision, "label": "o1"} for text in texts]

    def forward(batch: list[dict[str, Any]], is_padded: bool) -> Any:
        inputs = pipeline.layout(batch, with_labels=True).to(bench.device)
        return model(**inputs, output_hidden_states=is_padded)  # which takes the padded path

    def padded_answers(calls: list[Any]) -> None:
        with torch.inference_mode():
            for batch in calls:
                forward(batch, is_padded=True).utilities.cpu()

    def answers(answering: DecisionPipeline, calls: list[Any]) -> None:
        for batch in calls:
            answering(batch)

    def step(batch: list[dict[str, Any]], is_padded: bool) -> None:
        with bench.autocast():
            loss = forward(batch, is_padded).loss
        loss.backward()
        model.zero_grad()

    mixed, figures = requests(bench.texts(64, 20, 2000), 4), {}
    streams = {
        "a stream with 77 options": [[request] for request in requests(bench.texts(32, 8, 40), 77)],
        "mixed requests": [mixed[start : start + 8] for start in range(0, len(mixed), 8)],
    }
    for name, calls in streams.items():
        sides: Sides = {"padded float32": partial(padded_answers, calls)}
        sides |= {f"ours {one.model.precision}": partial(answers, one, calls) for one in (pipeline, narrow)}
        figures[name] = bench.compare(sides)
        if peer_python:
            ours = figures[name]["ours float32"]["seconds"]
            figures[name]["mimir-decisions"] = _beside_mimir_decisions(peer_python, pipeline, calls, ours)
    model.train()
    batch = requests(bench.texts(8, 20, 500), 4)
    figures["training"] = bench.compare({"padded": partial(step, batch, True), "ours": partial(step, batch, False)})
    return figures


def dpr(bench: Bench) -> Figures:
    """One tower of BERT-base's size, beside sentence-transformers with the same weights."""
    encoder = {} if bench.is_rehearsal else {"encoder": {"model_type": "bert"}}
    model, tokenizer, _ = dpr_presets.build("tiny", None, **encoder)
    with tempfile.TemporaryDirectory() as folder:
        stock = AutoModel.from_config(model.config.encoder)
        stock.load_state_dict(model.question_encoder.state_dict(), strict=False)  # it has a pooler too, which is unused
        stock.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        peer = SentenceTransformer(folder, device=str(bench.device))
    model.to(bench.device)
    passages, questions = bench.texts(1024, 30, 500), bench.texts(32, 10, 40)

    def peer_vectors() -> None:
        with bench.autocast():
            peer.encode(passages, batch_size=128)

    model.set_precision("auto" if bench.device.type == "cuda" else "float32")
    encoding: Sides = {
        "sentence-transformers": peer_vectors,
        "ours": partial(model.encode_passages, passages, tokenizer),
    }
    figures = {"passages": bench.compare(encoding)}

    count, peer_loss = len(questions), MultipleNegativesRankingLoss(peer.train())
    columns = [questions, passages[:count], passages[count : 2 * count]]  # the last are hard negatives

    def peer_step() -> None:
        features = [peer.preprocess(column) for column in columns]
        moved = [{key: v.to(bench.device) if torch.is_tensor(v) else v for key, v in one.items()} for one in features]
        with bench.autocast():
            loss = peer_loss(moved, None)
        loss.backward()
        peer.zero_grad()

    def step() -> None:
        asked, offered = (
            model.tokenize(questions, tokenizer, "question"),
            model.tokenize(passages[: 2 * count], tokenizer, "passage"),
        )
        batch = Batch(
            asked.rows, offered.rows, torch.arange(2 * count), torch.zeros(count, 2 * count, dtype=torch.bool)
        )
        backpropagate(model, batch, autocast=bench.autocast)
        model.zero_grad()

    model.train()
    return figures | {"training": bench.compare({"sentence-transformers": peer_step, "ours": step})}


def byte_model(bench: Bench) -> Figures:
    """`base`, with pools of six bytes, beside transformers' flat Mamba-2. Both use mamba-ssm if it is installed."""
    pools = {"min_pool": (6, 6, 4), "max_pool": (6, 6, 4)}
    model = byte_presets.build("tiny" if bench.is_rehearsal else "base", None, **pools).model.to(bench.device)
    sizes = FLAT_TINY if bench.is_rehearsal else FLAT_BASE
    flat = Mamba2ForCausalLM(Mamba2Config(vocab_size=260, n_groups=1, chunk_size=64, **sizes)).to(bench.device).eval()
    count, start = bench.size(128), torch.tensor([[BOS]], device=bench.device)
    sampling = Sampling(max_bytes=0, temperature=0, ignore_eos=True)
    writing: Sides = {
        "flat": partial(flat.generate, start, min_new_tokens=count, max_new_tokens=count, do_sample=False),
        "ours": lambda: list(islice(generate_bytes(model, b"", sampling), count)),
    }
    figures = {"parameters": {"flat": flat.num_parameters(), "ours": model.num_parameters()}}
    figures["writing"] = bench.compare(writing)
    ids = torch.randint(4, 260, (bench.size(4), bench.size(512)), device=bench.device)

    def step(network: Any) -> None:
        with bench.autocast():
            loss = network.train()(ids, labels=ids, use_cache=False).loss
        loss.backward()
        network.zero_grad()

    return figures | {"training": bench.compare({"flat": partial(step, flat), "ours": partial(step, model)})}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="the Python of an environment with mimir-decisions, to time that too")
    parser.add_argument("--rehearse", action="store_true", help="run tiny models on the CPU")
    given = parser.parse_args()
    if not given.rehearse and not torch.cuda.is_available():
        raise SystemExit("torch sees no CUDA GPU here; --rehearse checks the script without one")
    if given.rehearse and given.peer:
        raise SystemExit("mimir-decisions loads only the release size, so --peer does not go with --rehearse")
    bench = Bench(torch.device("cpu" if given.rehearse else "cuda"), given.rehearse)
    prefix, name = ("rehearsal", "no GPU") if given.rehearse else ("gpu", torch.cuda.get_device_name())
    parts: dict[str, Callable[[Bench], Figures]] = {"dpr": dpr, "byte": byte_model}
    parts["mimir"] = partial(mimir, peer_python=given.peer)
    for part, measure in parts.items():
        torch.manual_seed(0)
        record(f"{prefix}-{part}", {"device": name} | measure(bench))
