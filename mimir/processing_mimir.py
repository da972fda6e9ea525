"""From requests to the network's 21 tensors, in the text layout that the weights were trained on."""

import copy
import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from itertools import tee
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from tokenizers import Encoding
from torch import Tensor
from transformers import AutoTokenizer, BatchFeature, PreTrainedTokenizerBase
from transformers.utils import PushToHubMixin, logging

from .configuration_mimir import DECISION_TYPES, LAYOUT_FIELDS, MimirConfig, require_filled
from .modeling_mimir import DATE, NUMBER, Inputs
from .pipeline_tasks import Tasks
from .processing_context import RequestError, Segment, Value, read_segments
from .processing_requests import Decision, many_requests, parse_decision, resolve_request, series_as_row

# Every file is named here, and none is run by it. transformers copies the files that an entry file names, and after a
# download was interrupted, it looks no further than those.
if TYPE_CHECKING:
    from .extra_match import MatchPath  # noqa: F401
    from .extra_open_questions import OpenQuestions  # noqa: F401
    from .extra_precision import FastLinear  # noqa: F401
    from .extra_reader import Prompt, Reader  # noqa: F401
    from .extra_wording import Unanswerable  # noqa: F401
    from .pipeline_answers import Result  # noqa: F401
    from .pipeline_mimir import DecisionPipeline  # noqa: F401

HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
CHARACTERS_PER_TOKEN_BOUND = 32  # a text with more characters than this for each allowed token is refused unread
OPTIONS_A_LIMIT = 8192  # each so many options may together be as long as a context
COUNTED_CHARACTERS = 2**16  # a long text's tokens are counted in pieces of this size

logger = logging.get_logger("transformers.mimir")

# ---- Records ----
# One request as token rows, which is a record, and many records as the network's tensors.
#
# A candidate row is a prefix, an option and [SEP]. A record is *crossed* when that prefix is its whole first chunk, so
# that the encoder reads each option together with the context. That costs one pass over the context for each option.
# Otherwise the prefix is only `[CLS] question [SEP]`, so all records with that question can share the row, and only the
# head brings context and option together.

Tokens = tuple[int, ...]


class Piece(NamedTuple):
    """The part of a segment that lies in one chunk: its tokens from `start` up to `end`."""

    segment: int
    start: int
    end: int


class Candidate(NamedTuple):
    tokens: Tokens  # prefix, option, [SEP]
    text_start: int  # the position of the option's first token


class PlacedValue(NamedTuple):
    """A number or date, and the token that carries its vector."""

    value: Value
    chunk: int
    position: int


@dataclass
class Record:
    decision: Decision
    segments: list[Segment]
    chunks: list[Tokens]
    question_length: int  # in tokens, after the cut
    question_tokens_cut: int  # how many lay beyond question_cap
    key_segments: list[int]  # the segment of each key; len(segments) for [CLS] and separators
    values: list[PlacedValue]
    candidates: Sequence[Candidate]
    crossed: bool

    @property
    def is_blank(self) -> bool:
        """Whether the context has no text, and no field with a value."""
        return all(segment.is_null for segment in self.segments)

    @property
    def own_tokens(self) -> int:
        """How many tokens the encoder reads for this record alone. Uncrossed candidate rows are shared."""
        crossed = sum(len(candidate.tokens) for candidate in self.candidates) if self.crossed else 0
        return sum(map(len, self.chunks)) + crossed


def fill_chunks(lengths: Sequence[int], heads: Sequence[int | None], room: int) -> list[list[Piece]]:
    """Deals segments of these token `lengths` into chunks, greedily and in order.

    A chunk's pieces, with one separator token between neighbours, take at most `room` tokens. `heads` gives each table
    row the index of its table's head, which is repeated in every chunk where it fits together with the row.
    """
    chunks: list[list[Piece]] = [[]]
    free = room + 1  # every piece pays for a separator, which the first one doesn't need
    in_chunk: set[int] = set()

    def make_room(needed: int) -> None:
        nonlocal free
        if needed + 1 > free and chunks[-1]:
            chunks.append([])
            in_chunk.clear()
            free = room + 1

    def add(segment: int, start: int, end: int) -> None:
        nonlocal free
        make_room(end - start)
        chunks[-1].append(Piece(segment, start, end))
        in_chunk.add(segment)
        free -= end - start + 1

    for segment, (length, head) in enumerate(zip(lengths, heads)):
        if head is not None:
            together = lengths[head] + 1 + length
            joins_its_head = head in in_chunk and length + 1 <= free
            if together <= room and not joins_its_head:
                make_room(together)
                add(head, 0, lengths[head])
        for start in range(0, length, room):
            add(segment, start, min(start + room, length))
    return chunks


def _padded(rows: Sequence[Sequence[int]], fill: int = 0) -> tuple[Tensor, Tensor]:
    """The rows, at least one column wide, and their mask."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(max(1, lengths.max())) < lengths[:, None]
    values = np.full(mask.shape, fill, dtype=np.int64)
    values[mask] = [value for row in rows for value in row]
    return torch.from_numpy(values), torch.from_numpy(mask)


def distinct_candidates(records: Sequence[Record]) -> dict[Candidate, int]:
    """Each candidate row of a batch, numbered in order of first use."""
    rows = dict.fromkeys(candidate for record in records for candidate in record.candidates)
    return {row: index for index, row in enumerate(rows)}


def typed_columns(values: Sequence[Value]) -> tuple[Tensor, ...]:
    """Kind, number, year, month, day and second of each value."""
    numbers = [np.nan if isinstance(value, datetime) else value for value in values]
    integers = [
        (DATE, value.year, value.month, value.day, value.hour * 3600 + value.minute * 60 + value.second)
        if isinstance(value, datetime)
        else (NUMBER, 0, 0, 0, 0)
        for value in values
    ]
    kind, *calendar = torch.tensor(integers, dtype=torch.long).view(-1, 5).T.contiguous()
    return kind, torch.tensor(numbers, dtype=torch.float64).float(), *calendar


def collate(records: Sequence[Record], cls_id: int, sep_id: int, pad_id: int) -> Inputs:
    chunks: list[Tokens] = []
    chunk_record, question_length, key_chunk, key_position = [], [], [], []
    values: list[PlacedValue] = []
    for index, record in enumerate(records):
        # The keys of a chunk are [CLS] and the context's tokens, but neither the question nor a [SEP].
        positions = [[0, *range(record.question_length + 2, len(chunk) - 1)] for chunk in record.chunks]
        key_position.append([position for row in positions for position in row])
        key_chunk.append([len(chunks) + number for number, row in enumerate(positions) for _ in row])
        values += [value._replace(chunk=len(chunks) + value.chunk) for value in record.values]
        chunks += record.chunks
        chunk_record += [index] * len(record.chunks)
        question_length += [record.question_length] * len(record.chunks)

    # The network needs at least one candidate row, even in a batch of estimates, which have no options.
    rows = distinct_candidates(records) or {Candidate((cls_id, sep_id), 1): 0}
    candidate_ids, candidate_mask = _padded([row.tokens for row in rows], pad_id)
    position = torch.arange(candidate_ids.shape[1])
    text_start = torch.tensor([row.text_start for row in rows])[:, None]
    text_end = candidate_mask.sum(1, keepdim=True) - 1  # before the last [SEP]
    candidate_index, candidate_present = _padded([[rows[row] for row in record.candidates] for record in records])
    chunk_ids, chunk_mask = _padded(chunks, pad_id)
    key_chunks, key_mask = _padded(key_chunk)
    kind, number, year, month, day, second = typed_columns([placed.value for placed in values])
    return Inputs(
        chunk_ids=chunk_ids,
        chunk_mask=chunk_mask,
        chunk_record=torch.tensor(chunk_record),
        question_length=torch.tensor(question_length),
        key_chunk=key_chunks,
        key_position=_padded(key_position)[0],
        key_mask=key_mask,
        candidate_ids=candidate_ids,
        candidate_mask=candidate_mask,
        candidate_text_mask=(position >= text_start) & (position < text_end),
        candidate_index=candidate_index,
        candidate_present=candidate_present,
        decision_type=torch.tensor([DECISION_TYPES.index(record.decision.network_type) for record in records]),
        typed_kind=kind,
        typed_number=number,
        typed_year=year,
        typed_month=month,
        typed_day=day,
        typed_second=second,
        typed_chunk=torch.tensor([placed.chunk for placed in values], dtype=torch.long),
        typed_position=torch.tensor([placed.position for placed in values], dtype=torch.long),
    )


def collate_labels(records: Sequence[Record], labels: Sequence[object]) -> dict[str, Tensor]:
    """The label tensors that `MimirModel.forward` takes."""
    options = torch.zeros(len(records), max(1, *(len(record.candidates) for record in records)), dtype=torch.bool)
    values = torch.full((len(records),), torch.nan)
    for index, (record, label) in enumerate(zip(records, labels)):
        if record.decision.type == "estimate":
            values[index] = record.decision.label_position(label)
        else:
            options[index, record.decision.label_indices(label)] = True
    return {"option_labels": options, "value_labels": values}


LEAST_FILL = 0.8  # a row that is shorter than this share of its batch's width would be mostly padding


def batches_by_length(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """The rows' indices, longest row first, in batches of one row or of at most `budget` tokens once padded."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        width = lengths[batches[-1][0]] if batches else 0
        padded = width * (len(batches[-1]) + 1) if batches else budget + 1
        # A much shorter row starts a new batch too, unless this one is still small.
        if padded > budget or (lengths[index] < LEAST_FILL * width and padded > budget / 4):
            batches.append([])
        batches[-1].append(index)
    return batches


# ---- The processor ----


class MimirProcessor(PushToHubMixin):
    """Takes its limits and its text layout from the model's config, and its tasks too, unless it is given others."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: MimirConfig, tasks: Tasks | None = None) -> None:
        self.tokenizer, self.config, self._tasks = tokenizer, config, tasks
        # A private copy: text that spells [SEP] stays text, and no other caller can switch truncation on.
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer)
        self._set_up()
        self._cls, self._sep, self._pad = tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.pad_token_id
        self._line_feed = self._tokenize(["\n"])[0].ids
        if None in (self._cls, self._sep, self._pad) or len(self._line_feed) != 1:
            raise ValueError("MIMIR's tokenizer needs [CLS], [SEP] and [PAD], and one token for a line feed")

    @property
    def tasks(self) -> Tasks:
        return (self.config.tasks or {}) if self._tasks is None else self._tasks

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
        require_filled(name_or_path)
        hub = {name: kwargs[name] for name in HUB_KEYWORDS if name in kwargs}
        layout = {name: kwargs[name] for name in LAYOUT_FIELDS if name in kwargs}
        config = MimirConfig.from_pretrained(name_or_path, **hub, **layout)
        tokenizer = AutoTokenizer.from_pretrained(name_or_path, config=config, trust_remote_code=False, **hub)
        return cls(tokenizer, config)

    def save_pretrained(self, directory: str | PathLike[str], **_: Any) -> None:
        """Saves the tokenizer. The layout and this code are saved with the model."""
        self.tokenizer.save_pretrained(directory)

    def __call__(self, requests: object, *, with_labels: bool = False, return_tensors: str = "pt") -> BatchFeature:
        """One request or many. `with_labels` adds the tensors from which the model computes its loss."""
        requests = series_as_row(requests, self.tasks)
        many = many_requests(requests)
        given = [requests] if many is None else list(many)
        if not given:
            raise RequestError("there are no requests")
        records = [self.prepare(request)[0] for request in given]
        tensors = self.collate(records)._asdict()
        if with_labels:
            labels = [request["label"] for request in given if isinstance(request, Mapping) and "label" in request]
            if len(labels) < len(given):
                raise RequestError('with_labels needs a "label" in every request')
            tensors |= collate_labels(records, labels)
        return BatchFeature(tensors, tensor_type=return_tensors)

    def prepare(self, request: object, default_task: str | None = None) -> tuple[Record, str | None]:
        """A request's record, and the saved task that it falls under."""
        context, decision, task, unread = resolve_request(request, self.tasks, default_task)
        for key in unread:
            logger.warning_once(f"The key or column {key!r} is no part of the request, so the model does not read it.")
        return self.record(context, decision, task), task

    def collate(self, records: Sequence[Record]) -> Inputs:
        return collate(records, self._cls, self._sep, self._pad)

    def record(self, context: object, decision: object, task: str | None = None) -> Record:
        """Lays one request out as token rows. `task` is the saved task that it falls under."""
        parsed, config = parse_decision(decision), self.config
        if task in self.tasks and (tag := self.tasks[task].get("tag")):
            parsed = replace(parsed, question=f"{tag}: {parsed.question}")
        prefix, cut, uncrossed = self._asked(parsed)
        question_length = len(prefix) - 2  # without [CLS] and [SEP]
        room = config.chunk_tokens - 3 - question_length  # a chunk has one [CLS] and two [SEP]
        if room < 1:
            raise RequestError(
                f"a question of {question_length} tokens leaves no room in chunk_tokens={config.chunk_tokens}"
            )
        if _has_longer_list(context, limit := config.max_context_tokens):
            raise RequestError(f"the context has more items than max_context_tokens ({limit:,} tokens)")
        to_tokenize, to_keep = tee(read_segments(context))  # nothing past the limit is ever read
        encodings = self._tokenize_within((segment.text for segment in to_tokenize), "the context", limit)
        segments = list(to_keep)
        ids = [encoding.ids for encoding in encodings]
        layout = fill_chunks([len(tokens) for tokens in ids], [segment.head for segment in segments], room)
        is_pair = len(segments) == 2 and all(segment.source.startswith("passages") for segment in segments)
        if config.match and is_pair and all(0 < len(tokens) <= room for tokens in ids):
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
        is_few = config.crossing_options is None or len(uncrossed) <= config.crossing_options
        crossed_tokens = (len(row.tokens) + len(first) - len(prefix) for row in uncrossed)
        # The match path compares a context with each option by itself, so it crosses nothing.
        crossed = not config.match and is_few and sum(map(len, chunks)) + sum(crossed_tokens) <= config.crossing_tokens
        rows = [Candidate(first + row.tokens[len(prefix) :], len(first)) for row in uncrossed] if crossed else uncrossed
        values = _place_values(segments, encodings, layout, len(prefix)) if config.use_typed_values else []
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
        prefix = (self._cls, *question.ids[: self.config.question_cap], self._sep)
        rows = [Candidate((*prefix, *option.ids, self._sep), len(prefix)) for option in options]
        if any(len(row.tokens) > self.config.max_position_embeddings for row in rows):
            raise RequestError(
                f"an option is longer than the encoder's {self.config.max_position_embeddings} positions"
            )
        return prefix, max(0, len(question) - self.config.question_cap), rows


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
