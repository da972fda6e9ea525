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

BATCH_TOKENS = 1024  # larger batches fall out of a CPU's caches
GPU_BATCH_TOKENS = 16_384
PADDING = -1


class Prompt(NamedTuple):
    text: str
    answers: tuple[str, ...]


def _stack(fields: dict[str, Any], is_decoder: bool) -> T5Stack:
    config = T5Config(**fields | {"is_decoder": is_decoder, "use_cache": False, "dropout_rate": 0.0})
    if is_decoder:
        config.num_layers = config.num_decoder_layers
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

    def _score_batch(self, prompts: list[list[int]], answers: list[list[list[int]]]) -> Tensor:
        """Prompts x the most answers. A prompt's answers lie end to end in one row, and each attends only to itself.

        T5 knows only the distance between two tokens, so an answer is scored as if it stood alone. The decoder's keys
        and values of the prompt are then computed once, and not for each answer.
        """
        ids, start = self._padded(prompts), self.settings["network"]["decoder_start_token_id"]
        is_real = ids != PADDING
        states = self.encoder(inputs_embeds=self.embeddings(ids.clamp(min=0)), attention_mask=is_real)[0]
        given = self._padded([[token for answer in row for token in (start, *answer[:-1])] for row in answers])
        wanted = self._padded([[token for answer in row for token in answer] for row in answers])
        owner = self._padded([[index for index, answer in enumerate(row) for _ in answer] for row in answers])
        allowed = (owner[:, :, None] == owner[:, None]).tril()
        decoded = self.decoder(
            inputs_embeds=self.embeddings(given.clamp(min=0)),
            attention_mask=torch.where(allowed, 0.0, torch.finfo(states.dtype).min).to(states.dtype)[:, None],
            encoder_hidden_states=states,
            encoder_attention_mask=is_real,
        )[0]
        is_token = owner != PADDING
        log_probs = self.output(decoded[is_token] * self.settings["output_scale"]).float().log_softmax(-1)
        totals = log_probs.new_zeros(len(answers), max(map(len, answers)))
        places = is_token.nonzero()[:, 0], owner[is_token]
        return totals.index_put(places, log_probs.gather(1, wanted[is_token][:, None])[:, 0], accumulate=True)

    def forward(self, prompts: Sequence[Prompt]) -> list[Tensor]:
        """For each prompt, the log-probability of each of its answers, on the CPU."""
        texts = [encoding.ids for encoding in self.tokenizer.encode_batch([prompt.text for prompt in prompts])]
        answers = [[self.tokenizer.encode(answer).ids for answer in prompt.answers] for prompt in prompts]
        scores: dict[int, Tensor] = {}
        budget = BATCH_TOKENS if self.tokenizer_json.is_cpu else GPU_BATCH_TOKENS
        for batch in batches_by_length(list(map(len, texts)), budget):
            totals = self._score_batch([texts[index] for index in batch], [answers[index] for index in batch]).cpu()
            scores.update((index, row[: len(answers[index])]) for index, row in zip(batch, totals))
        return [scores[index] for index in range(len(prompts))]
