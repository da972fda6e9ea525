"""From requests to the network's 21 tensors, in the text layout that the weights were trained on."""

import copy
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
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
from .segments import Segment, segments_of
from .tasks import resolve_request

HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
CHARACTERS_PER_TOKEN_BOUND = 32  # a text with more characters than this for each allowed token is refused unread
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
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True
        self._cls, self._sep, self._pad = tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.pad_token_id
        self._line_feed = self._tokenize(["\n"])[0].ids
        if None in (self._cls, self._sep, self._pad) or len(self._line_feed) != 1:
            raise ValueError("MIMIR's tokenizer needs [CLS], [SEP] and [PAD], and one token for a line feed")
        self._asked = lru_cache(maxsize=256)(self._tokenize_decision)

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

    def __call__(self, requests: Any, *, with_labels: bool = False, return_tensors: str = "pt") -> BatchFeature:
        """One request or many. `with_labels` adds the tensors from which the model computes its loss."""
        requests = [requests] if isinstance(requests, str | Mapping) else list(requests)
        if not requests:
            raise RequestError("there are no requests")
        resolved = [resolve_request(request, self.config.tasks or {}) for request in requests]
        records = [self.record(request.context, request.decision) for request in resolved]
        tensors = self.collate(records)._asdict()
        if with_labels:
            if not all(isinstance(request, Mapping) and "label" in request for request in requests):
                raise RequestError('with_labels needs a "label" in every request')
            tensors |= collate_labels(records, [request["label"] for request in requests])
        return BatchFeature(tensors, tensor_type=return_tensors)

    def collate(self, records: Sequence[Record]) -> Inputs:
        return collate(records, self._cls, self._sep, self._pad)

    def record(self, context: object, decision: object) -> Record:
        """Lays one request out as token rows."""
        parsed, segments = parse_decision(decision), segments_of(context)
        prefix, cut, uncrossed = self._asked(parsed)
        question_length = len(prefix) - 2  # without [CLS] and [SEP]
        room = self.chunk_tokens - 3 - question_length  # a chunk has one [CLS] and two [SEP]
        if room < 1:
            raise RequestError(
                f"a question of {question_length} tokens leaves no room in chunk_tokens={self.chunk_tokens}"
            )
        encodings = self._tokenize_within([segment.text for segment in segments], "the context")
        ids = [encoding.ids for encoding in encodings]
        layout = fill_chunks([len(tokens) for tokens in ids], [segment.head for segment in segments], room)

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
        crossed_tokens = sum(len(row.tokens) + len(first) - len(prefix) for row in uncrossed)
        crossed = sum(map(len, chunks)) + crossed_tokens <= self.crossing_tokens
        rows = [Candidate(first + row.tokens[len(prefix) :], len(first)) for row in uncrossed] if crossed else uncrossed
        values = _place_values(segments, encodings, layout, len(prefix)) if self.config.use_typed_values else []
        return Record(parsed, segments, chunks, question_length, cut, key_segments, values, rows, crossed)

    def _tokenize(self, texts: list[str]) -> list[Encoding]:
        try:
            return self._backend.encode_batch(texts, add_special_tokens=False)
        except TypeError:
            raise RequestError("a text holds half of a surrogate pair, which is not a character") from None

    def _is_far_past(self, texts: list[str], limit: int) -> bool:
        """Counts in pieces, to stop early. The cuts add a few tokens, hence the margin."""
        characters = sum(map(len, texts))
        if characters <= limit:
            return False
        if characters > limit * CHARACTERS_PER_TOKEN_BOUND:
            return True
        pieces = (
            text[at : at + COUNTED_CHARACTERS] for text in texts for at in range(0, len(text), COUNTED_CHARACTERS)
        )
        return any(count > 1.1 * limit for count in accumulate(len(self._tokenize([piece])[0]) for piece in pieces))

    def _tokenize_within(self, texts: list[str], what: str) -> list[Encoding]:
        limit = self.config.max_context_tokens
        if not self._is_far_past(texts, limit):
            encodings = self._tokenize(texts)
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
        question, *options = self._tokenize_within(texts, "the question with its options")
        prefix = (self._cls, *question.ids[: self.question_cap], self._sep)
        rows = [Candidate((*prefix, *option.ids, self._sep), len(prefix)) for option in options]
        if any(len(row.tokens) > self.config.max_position_embeddings for row in rows):
            raise RequestError(
                f"an option is longer than the encoder's {self.config.max_position_embeddings} positions"
            )
        return prefix, max(0, len(question) - self.question_cap), rows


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
