"""Our addition, the reader: a pretrained T5 that says how likely each of some answers is to follow a prompt.

It generates nothing. It may have a *judge*, a second model that gives a second opinion. Each one's tokenizer is stored
among its tensors, so that it goes wherever the weights go.
"""

import math
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import DebertaV2Config, DebertaV2ForSequenceClassification, T5Config
from transformers.models.t5.modeling_t5 import T5Stack

from .processing_mimir import batches_by_length
from .processing_requests import VERIFY_PREFIX

# ---- T5's passes ----
# T5's encoder and decoder, computed from transformers' layers in a way that suits scoring a few short answers.
#
# B is the number of prompts, L their length, A the number of the answers' tokens, H the heads, and D the model's width.
# The sum that runs through the blocks is kept in float32, since it grows very large.

T5Part = Any  # one of transformers' T5 modules. Its parts are reached by the names that a checkpoint gives them


def _normed(norm: T5Part, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=norm.variance_epsilon).to(norm.weight.dtype) * norm.weight


def _by_head(attention: T5Part, projected: Tensor) -> Tensor:
    return projected.unflatten(-1, (attention.n_heads, -1)).transpose(1, 2)


def _masked(scores: Tensor, allowed: Tensor) -> Tensor:
    return torch.where(allowed, scores, torch.finfo(scores.dtype).min)


def _position_bias(stack: T5Part, length: int) -> Tensor:
    """H x length x length. The first block holds it for all."""
    return stack.block[0].layer[0].SelfAttention.compute_bias(length, length)[0]


def _attend_to_self(layer: T5Part, x: Tensor, bias: Tensor) -> Tensor:
    attention, normed = layer.SelfAttention, _normed(layer.layer_norm, x)
    q, k, v = (_by_head(attention, project(normed)) for project in (attention.q, attention.k, attention.v))
    return x + attention.o(F.scaled_dot_product_attention(q, k, v, bias, scale=1.0).transpose(1, 2).flatten(2))


def _attend_to_prompt(layer: T5Part, x: Tensor, prompt: Tensor, is_real: Tensor) -> Tensor:
    """The weights for keys and values are applied on the answers' side, which has far fewer tokens than the prompt."""
    attention = layer.EncDecAttention
    to_keys, to_values = (own.weight.unflatten(0, (attention.n_heads, -1)) for own in (attention.k, attention.v))
    queries = _by_head(attention, attention.q(_normed(layer.layer_norm, x)))
    queries = torch.einsum("bhak,hkd->bhad", queries, to_keys)
    shares = _masked(queries.flatten(1, 2) @ prompt.mT, is_real[:, None]).softmax(-1)  # B x (H A) x L
    gathered = torch.einsum("bhad,hvd->bahv", (shares @ prompt).view(queries.shape), to_values)
    return x + attention.o(gathered.flatten(2))


def _feed_forward(layer: T5Part, x: Tensor) -> Tensor:
    added = layer.DenseReluDense(_normed(layer.layer_norm, x))
    largest = torch.finfo(added.dtype).max  # T5's values can overflow float16
    return x + added.clamp_(-largest, largest)


def encode(stack: T5Part, x: Tensor, is_real: Tensor) -> Tensor:
    """B x L x D, from the prompts' embeddings."""
    bias = _masked(_position_bias(stack, x.shape[1]), is_real[:, None, None]).contiguous()
    x = x.float()
    for block in stack.block:
        x = _feed_forward(block.layer[1], _attend_to_self(block.layer[0], x, bias))
    return _normed(stack.final_layer_norm, x)


def decode(stack: T5Part, x: Tensor, positions: Tensor, sees: Tensor, prompt: Tensor, is_real: Tensor) -> Tensor:
    """B x A x D. `positions` is each token's place in its own answer, and `sees`, B x A x A, what it attends to."""
    bias = _position_bias(stack, int(positions.max()) + 1)[:, positions[:, :, None], positions[:, None]]
    bias = _masked(bias.transpose(0, 1), sees[:, None]).contiguous()
    x = x.float()
    for block in stack.block:
        x = _attend_to_self(block.layer[0], x, bias)
        x = _feed_forward(block.layer[2], _attend_to_prompt(block.layer[1], x, prompt, is_real))
    return _normed(stack.final_layer_norm, x)


# ---- The reader ----

BATCH_TOKENS = 1024  # larger batches fall out of a CPU's caches
GPU_BATCH_TOKENS = 16_384
PADDING = -1
LEAST_LEGIBLE, LAST_LATIN = 0.6, "\u024f"  # a share of a text's letters, and the end of Unicode's main Latin blocks
LANGUAGE_SAMPLE, FEWEST_WORDS, LEAST_KNOWN = 1000, 5, 0.3  # English has about 0.9 of its letters in known words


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


class _TextModel(nn.Module):
    """A pretrained model that carries its tokenizer."""

    tokenizer_json: Tensor

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.settings = settings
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

    def _padded(self, rows: Sequence[Sequence[int]]) -> Tensor:
        padded = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=PADDING)
        return padded.to(self.tokenizer_json.device)

    def _batches(self, rows: Sequence[Sequence[int]]) -> Iterable[list[int]]:
        return batches_by_length(list(map(len, rows)), BATCH_TOKENS if self.tokenizer_json.is_cpu else GPU_BATCH_TOKENS)


class Judge(_TextModel):
    """A DeBERTa-v3 that was tuned to say whether a text entails a statement. It errs in other ways than T5 does."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.network = DebertaV2ForSequenceClassification(DebertaV2Config(**settings["network"]))

    def _logits(self, ids: Tensor) -> Tensor:
        """As the network's own pass, which copies all 512 distances for each text. Here only those that occur count."""
        embeddings, encoder = self.network.deberta.embeddings, self.network.deberta.encoder
        x, table = embeddings.LayerNorm(embeddings.word_embeddings(ids.clamp(min=0))), encoder.get_rel_embedding()
        heads = self.network.config.num_attention_heads
        rows = (encoder.get_rel_pos(x)[0] + len(table) // 2).clamp(0, len(table) - 1)  # L x L: each distance's row
        table, rows = table[None, rows.min() : rows.max() + 1], (rows - rows.min()).expand(len(x), heads, -1, -1)
        for layer in encoder.layer:
            own = layer.attention.self
            projected = (
                own.query_proj(x),
                own.key_proj(x),
                own.value_proj(x),
                own.query_proj(table),
                own.key_proj(table),
            )
            q, k, v, table_q, table_k = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in projected)
            by_query = torch.einsum("bhld,hpd->bhlp", q, table_k[0]).gather(-1, rows)
            by_key = torch.einsum("bhld,hpd->bhlp", k, table_q[0]).gather(-1, rows.mT).mT
            scale = (3 * q.shape[-1]) ** -0.5  # of a sum of three products
            bias = _masked((by_query + by_key) * scale, (ids != PADDING)[:, None, None])
            attended = F.scaled_dot_product_attention(q, k, v, bias, scale=scale).transpose(1, 2).flatten(2)
            x = layer.attention.output(attended, x)
            x = layer.output(layer.intermediate(x), x)
        return self.network.classifier(self.network.pooler(x)).float().cpu()

    def forward(self, pairs: Sequence[tuple[str, str]]) -> Tensor:
        """For each text and statement, the log odds that the first entails the second. On the CPU."""
        rows, odds = [encoding.ids for encoding in self.tokenizer.encode_batch(list(pairs))], torch.zeros(len(pairs))
        for batch in self._batches(rows):
            logits = self._logits(self._padded([rows[n] for n in batch]))
            is_entailed = torch.arange(logits.shape[1]) == self.settings["entailment"]
            odds[batch] = logits[:, is_entailed][:, 0] - logits[:, ~is_entailed].logsumexp(1)
        return odds


class Reader(_TextModel):
    """`settings` is `config.reader`, which configuration_mimir.py describes."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        network = settings["network"]
        self.embeddings = nn.Embedding(network["vocab_size"], network["d_model"])
        self.encoder, self.decoder = _stack(network, False), _stack(network, True)
        self.output = nn.Linear(network["d_model"], network["vocab_size"], bias=False)
        self.judge = Judge(settings["judge"]) if settings.get("judge") else None

    def legibility(self, text: str) -> float:
        """The share of the text's characters that the tokenizer knows. FLAN-T5's knows only the Latin script well."""
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        spans = (span for token, span in zip(encoding.ids, encoding.offsets) if token == self.settings["unknown_id"])
        return max(0.0, 1 - sum(end - start for start, end in spans) / max(1, len(text)))

    def knows(self, sign: str) -> bool:
        return self.settings["unknown_id"] not in self.tokenizer.encode(sign).ids

    def can_read(self, text: str) -> bool:
        """Not if it is in a script that the tokenizer lacks, nor in a language whose words it has to spell out."""
        if self.judge is None:  # the tests below suit an English pair of models, and an mT5 would fail them
            return self.legibility(text) >= LEAST_LEGIBLE
        letters = re.findall(r"[^\W\d_]", text)
        if sum(letter <= LAST_LATIN for letter in letters) < LEAST_LEGIBLE * len(letters):
            return False
        words = re.findall(r"(?<!\S)[^\W\dA-Z_]{2,}(?=[.,!?]*(?!\S))", text[:LANGUAGE_SAMPLE])  # no names or code
        known = [word for word in words if self.length(word) <= max(1, len(word) / 3)]
        return len(words) < FEWEST_WORDS or len("".join(known)) >= LEAST_KNOWN * len("".join(words))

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
        for batch in self._batches(texts):
            scores.update(zip(batch, self._score_batch([texts[n] for n in batch], [trees[n] for n in batch])))
        return [scores[index] for index in range(len(prompts))]


# ---- Prompts ----
# How each type of decision is put to the reader, and how much its answer counts.
#
# The wordings follow those that FLAN-T5 was tuned on. They and the constants were fitted on small public tasks, which
# Triptych's docs/measurements.md lists.

LONGEST_MESSAGE = 200  # characters. A yes or no about so short a text has a wording that does better there
EMPTY_CONTEXT = "N/A"
VERDICT_WORDS = ("yes", "no", "it is not possible to tell")  # in the order of processing_requests.VERDICTS


class Weighing(NamedTuple):
    """A logit is `reader` x (the answer's log-probability - `lean` x that with an empty context) + `bias`.

    The second term takes away the reader's liking for some answers, whatever the context.
    """

    reader: float
    lean: float
    bias: float = 0.0  # is added to a "yes"
    similarity: float = 0.0  # the share of SIMILARITY_SCALE by which the option's cosine with the context is added


SIMILARITY_SCALE = 48.0
NAMES = Weighing(0.35, 0.8, similarity=1.0)
SENTENCES = Weighing(0.6, 0.5, similarity=0.25)  # which of several sentences fits is seldom a matter of resemblance
LEVELS = Weighing(0.62, 0.5)
YES_NO = Weighing(0.75, 0.85, bias=-0.35)
YES_NO_OF_A_MESSAGE = Weighing(1.7, 0.45, bias=0.15)
VERDICTS = Weighing(0.6, 1.0)
EACH_ALONE = Weighing(1.2, 0.6, bias=1.0)


def weighing_of(kind: str, options: Sequence[str], each_alone: bool, characters: int) -> Weighing:
    """`characters` is the context's length."""
    if kind == "yes_no" and characters <= LONGEST_MESSAGE:
        return YES_NO_OF_A_MESSAGE
    if kind == "yes_no":  # a longer passage draws the reader towards yes, at least as far as that was measured
        return YES_NO._replace(bias=YES_NO.bias - 0.5 * math.log(min(characters, 1000) / 100))
    if kind in ("verify", "rate"):
        return VERDICTS if kind == "verify" else LEVELS
    if each_alone:
        return EACH_ALONE._replace(similarity=0.0 if kind == "multi_choice" else SENTENCES.similarity)
    return SENTENCES if all(option.endswith((".", "!", "?")) for option in options) else NAMES


def worded(kind: str, question: str, options: Sequence[str], each_alone: bool, characters: int, context: str) -> Prompt:
    """With `each_alone` there is one option, and the reader says no or yes to it.

    `characters` is the length of the real context, so that the empty one is put in the same words.
    """
    if kind == "yes_no" and characters <= LONGEST_MESSAGE:
        opening = "Read the message and answer the question."
        return Prompt(f"{opening}\n\nMessage: {context}\n\nQuestion: {question} Yes or no?", ("no", "yes"))
    if kind == "verify":
        yes, no, neither = VERDICT_WORDS
        asked = f"Hypothesis: {question.removeprefix(VERIFY_PREFIX)}\nDoes the premise entail the hypothesis?"
        return Prompt(f"Premise: {context}\n{asked}\nOPTIONS:\n- {yes}\n- {neither}\n- {no}", VERDICT_WORDS)
    if kind == "yes_no" or each_alone:
        about = f'\nIs "{options[0]}" a correct answer?' if each_alone else ""
        return Prompt(f"{context}\n\n{question}{about}\nOPTIONS:\n- yes\n- no", ("no", "yes"))
    listed = "".join(f"\n- {option}" for option in options)
    return Prompt(f"{context}\n\n{question}\nOPTIONS:{listed}", tuple(options))
