"""The reader: a pretrained T5 that reads a prompt, and says how likely each of some answers is to follow it.

It generates nothing. Its tokenizer is stored among its tensors, so that it goes wherever the weights go.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import T5Config
from transformers.models.t5.modeling_t5 import T5Stack

from .batching import batches_by_length
from .t5_passes import decode, encode

BATCH_TOKENS = 1024  # larger batches fall out of a CPU's caches
GPU_BATCH_TOKENS = 16_384
PADDING = -1


class Prompt(NamedTuple):
    text: str
    answers: tuple[str, ...]


class _AnswerTree:
    """A prompt's answers, merged where they begin alike, so that the decoder reads a shared beginning once.

    A *node* is a token that the decoder reads. An answer's *path* is the start token, then all its own but the last.
    """

    def __init__(self, answers: list[list[int]], start: int) -> None:
        nodes: dict[tuple[int, ...], int] = {}  # numbered as they are met, so each comes after those that lead to it
        self.answers = answers
        self.paths = [[nodes.setdefault((start, *own[:n]), len(nodes)) for n in range(len(own))] for own in answers]
        self.tokens, self.positions = [node[-1] for node in nodes], [len(node) - 1 for node in nodes]

    def sees(self, width: int) -> Tensor:
        """width x width: a node attends to itself, and to those that lead to it."""
        on_one_path = torch.eye(width, dtype=torch.bool)
        for path in map(torch.tensor, self.paths):
            on_one_path[path[:, None], path] = True
        return on_one_path.tril()

    def totals(self, log_probs: Tensor) -> Tensor:
        """Each answer's log-probability, from that of every token after every node."""
        return torch.stack([log_probs[path, answer].sum() for path, answer in zip(self.paths, self.answers)]).cpu()


def _stack(fields: dict[str, Any], is_decoder: bool) -> T5Stack:
    config = T5Config(**fields | {"is_decoder": is_decoder, "use_cache": False, "dropout_rate": 0.0})
    if is_decoder:
        config.num_layers = config.num_decoder_layers
    if config.dense_act_fn == "gelu_new":
        config.dense_act_fn = "gelu_pytorch_tanh"  # the same function, in one step
    stack = T5Stack(config)
    del stack.embed_tokens  # the two stacks share the reader's own
    return stack


class Reader(nn.Module):
    """`settings` is `config.reader`, which configuration_mimir.py describes."""

    tokenizer_json: Tensor

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.settings, network = settings, settings["network"]
        self.embeddings = nn.Embedding(network["vocab_size"], network["d_model"])
        self.encoder, self.decoder = _stack(network, False), _stack(network, True)
        self.output = nn.Linear(network["d_model"], network["vocab_size"], bias=False)
        self.register_buffer("tokenizer_json", torch.zeros(settings["tokenizer_bytes"], dtype=torch.uint8))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_buffer(self.tokenizer_json.cpu().numpy().tobytes())
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # so that a text which spells `</s>` does not end the prompt
        return tokenizer

    def length(self, text: str) -> int:
        return len(self.tokenizer.encode(text, add_special_tokens=False))

    def cut(self, text: str, tokens: int) -> str:
        offsets = self.tokenizer.encode(text, add_special_tokens=False).offsets
        return text if len(offsets) <= tokens else text[: offsets[tokens - 1][1]]

    def legibility(self, text: str) -> float:
        """The share of the text's characters that the tokenizer knows. FLAN-T5's knows only the Latin script well."""
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        spans = (span for token, span in zip(encoding.ids, encoding.offsets) if token == self.settings["unknown_id"])
        return max(0.0, 1 - sum(end - start for start, end in spans) / max(1, len(text)))

    def _padded(self, rows: Sequence[Sequence[int]]) -> Tensor:
        padded = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=PADDING)
        return padded.to(self.tokenizer_json.device)

    def _score_batch(self, prompts: list[list[int]], trees: list[_AnswerTree]) -> list[Tensor]:
        ids = self._padded(prompts)
        is_real = ids != PADDING
        states = encode(self.encoder, self.embeddings(ids.clamp(min=0)), is_real)
        given = self._padded([tree.tokens for tree in trees])
        positions = self._padded([tree.positions for tree in trees]).clamp(min=0)
        sees = torch.stack([tree.sees(given.shape[1]) for tree in trees]).to(given.device)
        decoded = decode(self.decoder, self.embeddings(given.clamp(min=0)), positions, sees, states, is_real)
        log_probs = self.output(decoded[given != PADDING] * self.settings["output_scale"]).float().log_softmax(-1)
        return [tree.totals(own) for tree, own in zip(trees, log_probs.split([len(tree.tokens) for tree in trees]))]

    def forward(self, prompts: Sequence[Prompt]) -> list[Tensor]:
        """For each prompt, the log-probability of each of its answers, on the CPU."""
        texts = [encoding.ids for encoding in self.tokenizer.encode_batch([prompt.text for prompt in prompts])]
        start = self.settings["network"]["decoder_start_token_id"]
        trees = [_AnswerTree([self.tokenizer.encode(own).ids for own in prompt.answers], start) for prompt in prompts]
        scores: dict[int, Tensor] = {}
        budget = BATCH_TOKENS if self.tokenizer_json.is_cpu else GPU_BATCH_TOKENS
        for batch in batches_by_length(list(map(len, texts)), budget):
            scores.update(zip(batch, self._score_batch([texts[n] for n in batch], [trees[n] for n in batch])))
        return [scores[index] for index in range(len(prompts))]
