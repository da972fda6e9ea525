"""From requests to the network's 21 tensors, in the text layout that the weights were trained on."""

import copy
import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import tee
from os import PathLike
from typing import Any

from tokenizers import Encoding
from transformers import AutoTokenizer, BatchFeature, PreTrainedTokenizerBase
from transformers.utils import PushToHubMixin

from .configuration_mimir import LAYOUT_FIELDS, MimirConfig
from .decisions import Decision, parse_decision
from .errors import RequestError
from .inputs import Inputs
from .records import Candidate, Piece, PlacedValue, Record, Tokens, collate, collate_labels, fill_chunks
from .resolving import many_requests, resolve_request, series_as_row
from .segments import Segment, read_segments

HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
CHARACTERS_PER_TOKEN_BOUND = 32  # a text with more characters than this for each allowed token is refused unread
OPTIONS_A_LIMIT = 8192  # each so many options may together be as long as a context
COUNTED_CHARACTERS = 2**16  # a long text's tokens are counted in pieces of this size


class MimirProcessor(PushToHubMixin):
    """Takes its limits and text layout from the model's config. Keywords named as in LAYOUT_FIELDS override that."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: MimirConfig, **layout: int) -> None:
        self.tokenizer, self.config = tokenizer, config
        self.question_cap: int = layout.pop("question_cap", config.question_cap)
        self.chunk_tokens: int = layout.pop("chunk_tokens", config.chunk_tokens)
        self.crossing_tokens: int = layout.pop("crossing_tokens", config.crossing_tokens)
        if layout:
            raise TypeError(f"unknown layout fields: {', '.join(layout)}")
        # A private copy: text that spells [SEP] stays text, and no other caller can switch truncation on.
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer)
        self._set_up()
        self._cls, self._sep, self._pad = tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.pad_token_id
        self._line_feed = self._tokenize(["\n"])[0].ids
        if None in (self._cls, self._sep, self._pad) or len(self._line_feed) != 1:
            raise ValueError("MIMIR's tokenizer needs [CLS], [SEP] and [PAD], and one token for a line feed")

    def _set_up(self) -> None:
        """What pickling loses: the cache, and the tokenizer's `encode_special_tokens`."""
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True
        self._asked = lru_cache(maxsize=256)(self._tokenize_decision)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_asked"}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        self._set_up()

    @classmethod
    def register_for_auto_class(cls, auto_class: str = "AutoProcessor") -> None:
        """AutoProcessor calls this. There is nothing to record: the model's config names this class."""

    @classmethod
    def from_pretrained(cls, name_or_path: str | PathLike[str], **kwargs: Any) -> "MimirProcessor":
        hub = {name: kwargs[name] for name in HUB_KEYWORDS if name in kwargs}
        config = MimirConfig.from_pretrained(name_or_path, **hub)
        tokenizer = AutoTokenizer.from_pretrained(name_or_path, config=config, trust_remote_code=False, **hub)
        return cls(tokenizer, config, **{name: kwargs[name] for name in LAYOUT_FIELDS if name in kwargs})

    def save_pretrained(self, directory: str | PathLike[str], **_: Any) -> None:
        """Saves the tokenizer. The layout and this code are saved with the model."""
        self.tokenizer.save_pretrained(directory)

    def __call__(self, requests: object, *, with_labels: bool = False, return_tensors: str = "pt") -> BatchFeature:
        """One request or many. `with_labels` adds the tensors from which the model computes its loss."""
        requests = series_as_row(requests, self.config.tasks or {})
        many = many_requests(requests)
        given = [requests] if many is None else list(many)
        if not given:
            raise RequestError("there are no requests")
        records = []
        for request in given:
            resolved = resolve_request(request, self.config.tasks or {})
            resolved.warn_of_unread()
            records.append(self.record(resolved.context, resolved.decision, resolved.task))
        tensors = self.collate(records)._asdict()
        if with_labels:
            labels = [request["label"] for request in given if isinstance(request, Mapping) and "label" in request]
            if len(labels) < len(given):
                raise RequestError('with_labels needs a "label" in every request')
            tensors |= collate_labels(records, labels)
        return BatchFeature(tensors, tensor_type=return_tensors)

    def collate(self, records: Sequence[Record]) -> Inputs:
        return collate(records, self._cls, self._sep, self._pad)

    def record(self, context: object, decision: object, task: str | None = None) -> Record:
        """Lays one request out as token rows. `task` is the saved task that it falls under."""
        parsed = parse_decision(decision)
        if tag := (self.config.tasks or {}).get(task or "", {}).get("tag"):
            parsed = replace(parsed, question=f"{tag}: {parsed.question}")
        prefix, cut, uncrossed = self._asked(parsed)
        question_length = len(prefix) - 2  # without [CLS] and [SEP]
        room = self.chunk_tokens - 3 - question_length  # a chunk has one [CLS] and two [SEP]
        if room < 1:
            raise RequestError(
                f"a question of {question_length} tokens leaves no room in chunk_tokens={self.chunk_tokens}"
            )
        if _has_longer_list(context, limit := self.config.max_context_tokens):
            raise RequestError(f"the context has more items than max_context_tokens ({limit:,} tokens)")
        to_tokenize, to_keep = tee(read_segments(context))  # nothing past the limit is ever read
        encodings = self._tokenize_within((segment.text for segment in to_tokenize), "the context", limit)
        segments = list(to_keep)
        ids = [encoding.ids for encoding in encodings]
        layout = fill_chunks([len(tokens) for tokens in ids], [segment.head for segment in segments], room)
        is_pair = len(segments) == 2 and all(segment.source.startswith("passages") for segment in segments)
        if self.config.match and is_pair and all(0 < len(tokens) <= room for tokens in ids):
            # The match path compares two texts by their vectors, so each gets a chunk of its own.
            layout = [[Piece(index, 0, len(tokens))] for index, tokens in enumerate(ids)]

        chunks, key_segments = [], []
        for pieces in layout:
            tokens = list(prefix)
            for piece in pieces:
                tokens += ids[piece.segment][piece.start : piece.end] + self._line_feed
                # The key before each piece is [CLS] or a line feed, and belongs to no segment.
                key_segments += [len(segments)] + [piece.segment] * (piece.end - piece.start)
            # [SEP] replaces the last line feed. With no context, the question's own [SEP] ends the chunk.
            chunks.append((*tokens[:-1], self._sep))
            key_segments += [] if pieces else [len(segments)]

        # Crossing puts the whole first chunk before each option, in place of the question alone.
        first = chunks[0]
        is_few = self.config.crossing_options is None or len(uncrossed) <= self.config.crossing_options
        crossed_tokens = (len(row.tokens) + len(first) - len(prefix) for row in uncrossed)
        # The match path compares a context with each option by itself, so it crosses nothing.
        crossed = (
            not self.config.match and is_few and sum(map(len, chunks)) + sum(crossed_tokens) <= self.crossing_tokens
        )
        rows = [Candidate(first + row.tokens[len(prefix) :], len(first)) for row in uncrossed] if crossed else uncrossed
        values = _place_values(segments, encodings, layout, len(prefix)) if self.config.use_typed_values else []
        return Record(parsed, segments, chunks, question_length, cut, key_segments, values, rows, crossed)

    def _tokenize(self, texts: list[str]) -> list[Encoding]:
        try:
            return self._backend.encode_batch(texts, add_special_tokens=False)
        except TypeError:
            raise RequestError("a text holds half of a surrogate pair, which is not a character") from None

    def _is_far_past(self, texts: Iterable[str], limit: int) -> bool:
        """Counts tokens in pieces, and stops as soon as it knows. Cutting adds a few tokens, hence the margin."""
        characters = tokens = waiting_characters = 0
        waiting: list[str] = []
        for text in texts:
            characters += len(text)
            if characters > limit * CHARACTERS_PER_TOKEN_BOUND:
                return True
            for start in range(0, len(text), COUNTED_CHARACTERS):
                waiting.append(text[start : start + COUNTED_CHARACTERS])
                waiting_characters += len(waiting[-1])
                if characters > limit and waiting_characters >= COUNTED_CHARACTERS:
                    tokens += sum(map(len, self._tokenize(waiting)))
                    waiting, waiting_characters = [], 0
                    if tokens > 1.1 * limit:
                        return True
        return False

    def _tokenize_within(self, texts: Iterable[str], what: str, limit: int) -> list[Encoding]:
        to_count, to_tokenize = tee(texts)
        if not self._is_far_past(to_count, limit):
            encodings = self._tokenize(list(to_tokenize))
            if sum(map(len, encodings)) <= limit:
                return encodings
        raise RequestError(f"{what} is longer than max_context_tokens ({limit:,} tokens)")

    def _tokenize_decision(self, decision: Decision) -> tuple[Tokens, int, list[Candidate]]:
        """`[CLS] question [SEP]`, the number of question tokens cut, and the uncrossed candidate rows."""
        limit_field, limit = "max_options", self.config.max_options
        if decision.type == "rate":
            limit_field, limit = "max_levels", self.config.max_levels
        if len(decision.texts) > limit:
            raise RequestError(f"{len(decision.texts):,} options are more than {limit_field} ({limit:,})")
        texts = [decision.question, *decision.texts]
        tokens = self.config.max_context_tokens * math.ceil(len(texts) / OPTIONS_A_LIMIT)
        question, *options = self._tokenize_within(texts, "the question with its options", tokens)
        prefix = (self._cls, *question.ids[: self.question_cap], self._sep)
        rows = [Candidate((*prefix, *option.ids, self._sep), len(prefix)) for option in options]
        if any(len(row.tokens) > self.config.max_position_embeddings for row in rows):
            raise RequestError(
                f"an option is longer than the encoder's {self.config.max_position_embeddings} positions"
            )
        return prefix, max(0, len(question) - self.question_cap), rows


def _has_longer_list(value: object, limit: int, depth: int = 3) -> bool:
    """An item takes at least a token, so such a context needs no reading. `depth` reaches down to a table's rows."""
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return len(value) > limit or (depth > 0 and any(_has_longer_list(item, limit, depth - 1) for item in items))


def _place_values(
    segments: list[Segment], encodings: list[Encoding], layout: list[list[Piece]], first_position: int
) -> list[PlacedValue]:
    """Puts each value on the first token that overlaps its characters.

    That token is in one chunk only: the only segments that several chunks repeat are table heads, which hold no values.
    """
    places: dict[int, list[tuple[int, int]]] = {}  # segment -> (chunk, position) of each token
    for chunk, pieces in enumerate(layout):
        position = first_position
        for segment, start, end in pieces:
            if segments[segment].spans:
                places.setdefault(segment, []).extend((chunk, position + step) for step in range(end - start))
            position += end - start + 1
    values = []
    for segment, tokens in places.items():
        starts, ends = zip(*encodings[segment].offsets)
        for span in segments[segment].spans:
            token = bisect_right(ends, span.start)
            if token < len(ends) and starts[token] < span.end:
                values.append(PlacedValue(span.value, *tokens[token]))
    return values
