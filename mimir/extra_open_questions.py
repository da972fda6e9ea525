"""Our addition, for a request that was never learned: similarity shortlists, the reader weighs, and the two add."""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, NotRequired, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from .extra_match import EVIDENCE_SCALE, NONE_APPLIES, context_vectors, level_thresholds
from .extra_reader import EMPTY_CONTEXT, NAMES, SIMILARITY_SCALE, Judge, Prompt, Reader, Weighing, weighing_of, worded
from .extra_wording import (
    Unanswerable,
    affirmation,
    catch_alls,
    computed,
    rating_ends,
    spelled_out,
    statement,
    with_speaker,
    without_negation,
)
from .modeling_mimir import ordinal_log_probs
from .pipeline_answers import Scores
from .processing_context import Segment
from .processing_mimir import MimirProcessor, Record, batches_by_length
from .processing_requests import MATCH_QUESTION, VERIFY_PREFIX, Decision

# ---- Excerpts ----
# Fits a context into the reader's window, by keeping the parts that bear most on the question.

PART_CHARACTERS = 300
_RUN = f".{{1,{PART_CHARACTERS}}}"
# The most text that ends a sentence or a line, or else a word, or else anywhere.
_PART = re.compile(rf"{_RUN}(?:\Z|(?<=[.!?])\s|(?<=[。！？\n]))|{_RUN}\s|{_RUN}", re.DOTALL)


class Part(NamedTuple):
    segment: int
    text: str


def parts_of(segments: Sequence[Segment], is_long: bool) -> list[Part]:
    """The segments as they are, or for a long context cut into runs of a few sentences."""
    return [
        Part(index, text.strip())
        for index, segment in enumerate(segments)
        for text in (_PART.findall(segment.text) if is_long else [segment.text])
        if text.strip()
    ]


def excerpt(
    segments: Sequence[Segment], parts: Sequence[Part], lengths: Sequence[int], ranked: Sequence[int], room: int
) -> str:
    """The best parts that fit in `room` tokens, in the context's order. A table's row brings its header.

    `lengths` are the parts' in tokens, and `ranked` has their indices, the most relevant first.
    """
    kept = set[int]()
    first_part = {part.segment: index for index, part in reversed(list(enumerate(parts)))}
    for index in ranked:
        head = segments[parts[index].segment].head
        needed = {index, *([] if head is None else [first_part[head]])} - kept
        if (tokens := sum(lengths[each] for each in needed)) <= room or not kept:
            kept, room = kept | needed, room - tokens
    return "\n".join(parts[index].text for index in sorted(kept))


# ---- Similarity ----
# The encoder's vectors of plain texts, by which a request that was never learned finds its likely options.

BATCH_TOKENS = 2048
TEXTS_AT_ONCE = 4096
CACHED_LISTS, CACHED_OPTIONS = 256, 200_000  # the second counts all lists together
# Up to here, options are classes, which MATCH_QUESTION helps to tell apart. It hurts in a larger catalogue.
MOST_CLASSES = 1000
_NO_OPTIONS = {"type": "estimate", "question": MATCH_QUESTION, "low": 0, "high": 1}

Texts = tuple[str, ...]
OptionStore = Callable[["TextVectors", Texts, bool], Tensor]  # as `TextVectors.encode`, but it may keep its results


class TextVectors:
    def __init__(self, model: PreTrainedModel, processor: MimirProcessor, store: OptionStore | None = None) -> None:
        self.model, self.processor, self.store = model, processor, store or TextVectors.encode
        self._lists: OrderedDict[tuple[Texts, bool], Tensor] = OrderedDict()

    def _record(self, text: str, as_classes: bool) -> Record:
        record = self.processor.record(text, _NO_OPTIONS)
        if as_classes:
            return record
        chunks = [(chunk[0], *chunk[record.question_length + 2 :]) for chunk in record.chunks]
        return replace(record, chunks=chunks, question_length=0)

    def encode(self, texts: Sequence[str], as_classes: bool) -> Tensor:
        """Texts x E: unit vectors, on the CPU. With `as_classes`, each text is read after MATCH_QUESTION."""
        vectors = torch.zeros(len(texts), self.model.config.hidden_size)
        for first in range(0, len(texts), TEXTS_AT_ONCE):
            records = [self._record(text, as_classes) for text in texts[first : first + TEXTS_AT_ONCE]]
            for batch in batches_by_length([record.own_tokens for record in records], BATCH_TOKENS):
                inputs = self.processor.collate([records[index] for index in batch]).to(self.model.device)
                vectors[first + torch.tensor(batch)] = context_vectors(self.model.encode(inputs), inputs)[0].cpu()
        return vectors

    def of_options(self, texts: Texts, as_classes: bool) -> Tensor:
        """As `encode`, but a list is kept for later requests."""
        if (vectors := self._lists.get((texts, as_classes))) is None:
            vectors = self._lists[texts, as_classes] = self.store(self, texts, as_classes)
            while len(self._lists) > 1 and (
                len(self._lists) > CACHED_LISTS or sum(map(len, self._lists.values())) > CACHED_OPTIONS
            ):
                self._lists.popitem(last=False)
        return vectors


# ---- Reading ----

WINDOW = 512  # tokens: the longest prompt that T5 was trained on
SHORTLIST = 10
MOST_READ = {"multi_choice": 64, "rate": 20}  # in place of SHORTLIST. Each of the first costs a pass over the context
LISTED_TOKENS = 200  # options that are longer than this together are read one at a time
UNREAD = -10.0  # the logit of a multi_choice's option that was not read
WRONG = -30.0  # that of an option which a comparison rules out
LONGEST_QUESTION = 256  # tokens. With the options, it leaves a little of the window for the context
GUESS = 1.3  # a probability of less than this many equal shares
UNKNOWN_LANGUAGE = "the reader does not know the language or script"
CACHED_PROMPTS = 4096
UNORDERED = ("choice", "multi_choice", "rank")
LISTS_OPTIONS = (*UNORDERED, "rate")

MOST_JUDGED, JUDGED_TOKENS = 3, 384
CLEAR_LEAD = 4.5  # no judge could overturn it
HOPELESS = -2.5  # below this logit, a multi_choice's option applies too seldom to be worth judging
# With a judge: how much the logits of T5 and similarity then count, how much its log odds do, and a bias for the
# options that it judged. They were fitted on the dev rows of the tasks in Triptych's docs/measurements.md.
JUDGED = {
    "yes_no": (0.41, 0.25, 0.0), "multi_choice": (0.35, 0.33, 0.3), "verify": (0.66, 0.26, 1.7),
    "rate": (0.3, 0.18, 0.0), "choice": (0.9, 0.24, 0.0), "rank": (0.9, 0.24, 0.0),
}  # fmt: skip
JUDGED_QUESTION = (0.6, 0.44, 1.3)  # for a question followed by "Yes.", of which it is less sure than of a statement
JUDGED_SCALE = (0.28, 0.47, -0.96)  # for a rating with no neutral level. Its bias grows towards the ends
NEUTRAL = re.compile(r"(?i)\b(?:neutral|neither|mixed)\b")
JUDGED_SIMILARITY = 0.7  # beside a judge, similarity has less to add
PARTLY_SEEN = 0.5  # scales the logits if the judge saw only a part of the context, since the rest may say otherwise
# A catch-all's lead over the best other option, from its lead before judging and from the judge's highest log odds.
CATCH_ALL_LEAD, CATCH_ALL_ODDS, CATCH_ALL_BIAS = 0.5, -0.24, 0.3


class Reading(NamedTuple):
    """What became of one record. K is the number of its options."""

    similarity: Tensor  # K: the logits that the options' cosines give
    read: Tensor  # K: those that the reader gives
    evidence: Tensor  # S, as the network's
    vector: Tensor  # E: the context's unit vector
    refusal: str | None = None  # why there is no answer


class Blend(TypedDict):
    """An option's logit is `own` x the task's own + `reader` x the reader's + its bias."""

    own: float
    reader: float
    biases: dict[str, float]  # by the option's text; empty if there are many options, or if they vary
    whole: NotRequired[bool]  # whether the reader's logit is the one with no labels, with its similarity and shortlist


def option_logits(network_type: str, output: Mapping[str, Tensor], present: Tensor) -> Tensor:
    """... x K: one number for each option, whose softmax is the answer's distribution. For multilabel, its sigmoid."""
    if network_type == "ordinal":
        return ordinal_log_probs(output["thresholds"], output["ordinal_score"], present)
    return output["utilities"] - (output["abstain"][..., None] if network_type == "multilabel" else 0)


def _as_scores(decision: Decision, logits: Tensor, none_odds: Tensor, reading: Reading) -> Scores:
    """`none_odds` is the logit of "none applies" against all options together."""
    zero = torch.tensor(0.0)
    abstain = zero if decision.type == "multi_choice" else logits.logsumexp(0) + none_odds
    thresholds = level_thresholds(logits, torch.ones_like(logits, dtype=torch.bool))
    return Scores(
        logits, thresholds, abstain, zero, zero[None], reading.evidence, reading.vector, refusal=reading.refusal
    )


def unlearned_scores(decision: Decision, reading: Reading) -> Scores:
    return _as_scores(decision, reading.similarity + reading.read, torch.tensor(NONE_APPLIES), reading)


def blended_scores(decision: Decision, own: Scores, reading: Reading, blend: Blend) -> Scores:
    biases = torch.tensor([blend["biases"].get(text, 0.0) for text in decision.texts])
    learned = option_logits(decision.network_type, own._asdict(), torch.ones_like(biases, dtype=torch.bool))
    read = reading.read + reading.similarity if blend.get("whole") else reading.read
    logits = blend["own"] * learned + blend["reader"] * read + biases
    scores = _as_scores(decision, logits, own.abstain - own.utilities.logsumexp(0), reading)
    return scores._replace(vector=own.vector, out_of_scope=own.out_of_scope)


@dataclass
class _Request:
    """A record on its way through `OpenQuestions.read`."""

    record: Record
    parts: list[Part]
    part_vectors: Tensor = field(init=False)
    similarity: Tensor = field(init=False)  # K, as in a Reading
    read: Tensor = field(init=False)
    refusal: str | None = None
    right: list[bool] | None = None  # K: which options are right, if that could be computed
    is_negated: bool = False  # the record then has the plain question
    is_readable: bool = True
    is_partly_seen: bool = False  # by the judge
    catch_alls: list[int] = field(default_factory=list)  # options such as "other"
    shortlist: list[int] = field(default_factory=list)  # the options that the reader weighs
    weighing: Weighing = NAMES
    each_alone: bool = False  # whether each of them has a prompt of its own
    legibility: float = 0.0
    asked: list[Prompt] = field(default_factory=list)
    asked_of_nothing: list[Prompt] = field(default_factory=list)  # the same, with an empty context

    @property
    def as_classes(self) -> bool:
        return len(self.record.candidates) <= MOST_CLASSES

    @property
    def text(self) -> str:
        return " ".join(part.text for part in self.parts)

    @property
    def vector(self) -> Tensor:
        lengths = torch.tensor([float(len(part.text)) for part in self.parts])
        return F.normalize(lengths @ self.part_vectors, dim=0)

    def apply_rules(self, reader: Reader) -> None:
        """Those of extra_wording.py. Raises Unanswerable where the reader could only guess."""
        decision, spell = self.record.decision, partial(spelled_out, is_known=reader.knows)
        if reader.length(decision.question) > LONGEST_QUESTION:
            raise Unanswerable(f"the question is longer than the {LONGEST_QUESTION} tokens that the reader reads")
        if decision.type == "yes_no":
            question, self.is_negated = without_negation(decision.question)
            decision = replace(decision, question=question)
        if self.as_classes:  # a catalogue's entries are names, and too many to look through for each row
            self.right, self.catch_alls = computed(decision, self.record.segments), catch_alls(decision)
            decision = replace(decision, texts=tuple(map(spell, decision.texts)))
        segments = [segment._replace(text=spell(segment.text)) for segment in self.record.segments]
        self.record = replace(
            self.record, decision=replace(decision, question=spell(decision.question)), segments=segments
        )
        texts = {"question": self.record.decision.question, "row": "\n".join(segment.text for segment in segments)}
        if decision.type in LISTS_OPTIONS:
            texts["options"] = " ".join(decision.texts[:SHORTLIST])
        unread = [name for name, text in texts.items() if not reader.can_read(text)]
        self.is_readable = not unread
        # Similarity can tell the nearest option in any language, but not whether one applies, or how much.
        if unread and self.right is None and (decision.type not in ("choice", "rank") or self.catch_alls):
            raise Unanswerable(f"{UNKNOWN_LANGUAGE} of the {unread[0]}")


def _best(scores: Tensor, texts: Sequence[str], count: int) -> list[int]:
    """The indices of the highest scores. Ties go by the options' texts, and never by their order."""
    least = scores.topk(min(count, len(scores))).values[-1]
    tied = {index: float(scores[index]) for index in (scores >= least).nonzero()[:, 0].tolist()}
    return sorted(tied, key=lambda index: (-tied[index], texts[index]))[:count]


class OpenQuestions:
    def __init__(self, model: PreTrainedModel, processor: MimirProcessor, store: OptionStore | None = None) -> None:
        self.model, self.vectors = model, TextVectors(model, processor, store)
        self._leanings: OrderedDict[Prompt, Tensor] = OrderedDict()  # the reader's answers with an empty context

    def _relevance(self, request: _Request, options: Sequence[int]) -> Tensor:
        """For each part, its highest cosine with the question, or with one of these options."""
        decision = request.record.decision
        wanted = self.vectors.of_options((decision.question.removeprefix(VERIFY_PREFIX),), request.as_classes)
        if decision.type in LISTS_OPTIONS:
            wanted = torch.cat([wanted, self.vectors.of_options(decision.texts, request.as_classes)[list(options)]])
        return (request.part_vectors @ wanted.T).amax(1)

    def _shown(
        self, reader: Reader | Judge, request: _Request, options: Sequence[int], room: int, with_opening: bool = False
    ) -> str:
        """The context, or as much of it as fits in `room` tokens."""
        lengths = [reader.length(part.text) for part in request.parts]
        if sum(lengths) <= room:
            return "\n".join(part.text for part in request.parts)
        ranked = self._relevance(request, options).argsort(descending=True, stable=True).tolist()
        ranked = [0, *ranked] if with_opening else ranked  # a title or a first sentence says most about a text's kind
        return reader.cut(excerpt(request.record.segments, request.parts, lengths, ranked, room), room)

    def _write_prompts(self, reader: Reader, request: _Request, preferences: Tensor) -> None:
        decision, kind = request.record.decision, request.record.decision.type
        best = _best(preferences, decision.texts, MOST_READ.get(kind, SHORTLIST))
        best = list(dict.fromkeys(best + request.catch_alls))
        # A rating's levels mean something only in their order. Any other order would sway the reader, so it is fixed.
        request.shortlist = sorted(best, key=decision.texts.__getitem__ if kind in UNORDERED else None)
        texts = {index: reader.cut(decision.texts[index], LISTED_TOKENS) for index in request.shortlist}
        is_long = kind in LISTS_OPTIONS and sum(map(reader.length, texts.values())) > LISTED_TOKENS
        request.each_alone = kind == "multi_choice" or is_long
        question, context = decision.question, request.text
        for group in [[index] for index in request.shortlist] if request.each_alone else [request.shortlist]:
            word = partial(worded, kind, question, [texts[index] for index in group], request.each_alone, len(context))
            of_nothing = word(EMPTY_CONTEXT)
            request.asked.append(word(self._shown(reader, request, group, WINDOW - reader.length(of_nothing.text))))
            request.asked_of_nothing.append(of_nothing)
        request.weighing = weighing_of(kind, list(texts.values()), request.each_alone, len(context))
        listed = "" if request.each_alone else " ".join(texts.values())
        request.legibility = min(map(reader.legibility, (context, question, listed)))

    def _leanings_of(self, wanted: Sequence[Prompt]) -> dict[Prompt, Tensor]:
        new = [prompt for prompt in dict.fromkeys(wanted) if prompt not in self._leanings]
        self._leanings.update(zip(new, self.model.read(new)))
        found = {prompt: self._leanings[prompt] for prompt in wanted}
        while len(self._leanings) > CACHED_PROMPTS:
            self._leanings.popitem(last=False)
        return found

    @staticmethod
    def _logits(request: _Request, answers: Sequence[Tensor], leanings: Sequence[Tensor]) -> Tensor:
        """K. An option that was not shown counts as the worst of those that were."""
        weighing, decision = request.weighing, request.record.decision
        scores = torch.stack(list(answers)) - weighing.lean * torch.stack(list(leanings))
        if request.each_alone or decision.type == "yes_no":
            yes = request.legibility * (weighing.reader * (scores[:, 1] - scores[:, 0]) + weighing.bias)
            shown = F.pad(yes, (1, 0)) if decision.type == "yes_no" else yes
        else:
            shown = request.legibility * weighing.reader * (scores[0] - scores.max())
        logits = torch.full((len(decision.texts),), UNREAD if decision.type == "multi_choice" else float(shown.min()))
        return logits.index_put((torch.tensor(request.shortlist),), shown)

    def _evidence(self, request: _Request, best: int) -> Tensor:
        """Each segment's share of the parts' relevance, spread evenly over its keys."""
        record, keys = request.record, torch.tensor(request.record.key_segments)
        shares = torch.zeros(len(record.segments) + 1)
        if len(record.segments) == 1:
            shares[0] = 1
        elif record.segments:
            by_part = (EVIDENCE_SCALE * self._relevance(request, [best])).softmax(0)
            shares.index_add_(0, torch.tensor([part.segment for part in request.parts]), by_part)
        return (shares / keys.bincount(minlength=len(shares)).clamp(min=1))[keys]

    def _statements(self, request: _Request) -> dict[int, str]:
        """What the judge is asked, by option. It makes a pass over the context for each, so it gets only a few."""
        decision, logits = request.record.decision, request.similarity + request.read
        kind, texts = decision.type, decision.texts
        if kind == "verify":
            return {0: decision.question.removeprefix(VERIFY_PREFIX)}
        if kind == "yes_no":
            return {1: affirmation(decision.question) or f"{decision.question} Yes."}
        if kind == "rate":
            ends = zip((0, len(texts) - 1), rating_ends(decision.question, texts))
            return {index: statement(decision.question, end) for index, end in ends}
        if kind == "multi_choice":
            chosen = [index for index in request.shortlist if logits[index] > HOPELESS]
        else:
            real = [index for index in request.shortlist if index not in request.catch_alls and not request.each_alone]
            chosen = sorted(real, key=lambda index: (-logits[index], texts[index]))[:MOST_JUDGED]
            if not request.catch_alls:  # without one, only a close race needs a judge
                close = [index for index in chosen if logits[index] > logits.max() - CLEAR_LEAD]
                chosen = close if len(close) > 1 else []
        stands_alone = kind == "multi_choice" or bool(request.catch_alls)
        return {n: statement(decision.question, texts[n], stands_alone) for n in chosen}

    def _premise(self, judge: Judge, request: _Request, statements: Mapping[int, str]) -> str:
        """What the judge is shown of the context. Its passes share one window, unless each has to stand alone."""
        room = JUDGED_TOKENS // (MOST_JUDGED if request.record.decision.type == "multi_choice" else len(statements))
        shown = self._shown(judge, request, list(statements), room, with_opening=True)
        request.is_partly_seen = len(shown) < len(request.text)
        return with_speaker(request.record.decision.question, shown)

    @staticmethod
    def _weigh_in(request: _Request, odds: Mapping[int, float]) -> None:
        """Adds the judge's log odds of some options to the request's logits."""
        decision, count = request.record.decision, len(request.read)
        kind, (share, weight, bias) = decision.type, JUDGED[decision.type]
        first, judged = JUDGED_SIMILARITY * request.similarity + request.read, torch.zeros(count)
        judged[list(odds)] = torch.tensor(list(odds.values()))
        biased = torch.isin(torch.arange(count), torch.tensor(list(odds))).float()
        if kind == "yes_no" and not affirmation(decision.question):
            share, weight, bias = JUDGED_QUESTION
        elif kind == "rate" and NEUTRAL.search(" ".join(decision.texts)):
            # Each end speaks for its half, so the neutral level wins where neither is entailed.
            judged[: count // 2], judged[count - count // 2 :] = odds[0], odds[count - 1]
        elif kind == "rate":  # on a scale such as urgency, texts seldom entail an end, but one is still the likelier
            (share, weight, bias), places = JUDGED_SCALE, torch.linspace(-1, 1, count)
            judged, biased = (odds[count - 1] - odds[0]) / 2 * places, places.square()
        elif kind in UNORDERED:
            judged[biased == 0] = UNREAD if kind == "multi_choice" else min(odds.values())
        logits = share * first + weight * request.legibility * judged + bias * biased
        for index in request.catch_alls:
            lead = CATCH_ALL_LEAD * (first[index] - first[list(odds)].max()) + CATCH_ALL_ODDS * max(odds.values())
            logits[index] = logits[list(odds)].max() + lead + CATCH_ALL_BIAS
        request.read = logits * (PARTLY_SEEN if request.is_partly_seen else 1) - request.similarity

    def _judge(self, judge: Judge, requests: Sequence[_Request]) -> None:
        asked = [(request, said) for request in requests if (said := self._statements(request))]
        pairs = []
        for request, said in asked:
            for group in [{n: text} for n, text in said.items()] if request.each_alone else [said]:
                premise = self._premise(judge, request, group)
                pairs += [(premise, judge.cut(text, LISTED_TOKENS)) for text in group.values()]
        odds = iter(self.model.judge(pairs).tolist())
        for request, said in asked:
            self._weigh_in(request, {index: next(odds) for index in said})

    def _request(self, record: Record, is_learned: bool) -> _Request:
        reader, request = self.model.reader, _Request(record, [])
        # A task that was learned before format 4 was fitted to, and calibrated on, a reading without these rules.
        if reader is not None and (not is_learned or "judge" in reader.settings):
            try:
                request.apply_rules(reader)
            except Unanswerable as reason:
                request.refusal = str(reason)
        elif reader is not None:
            question = reader.cut(record.decision.question, min(self.model.config.question_cap, LISTED_TOKENS))
            request.record = replace(record, decision=replace(record.decision, question=question))
        segments = request.record.segments
        # Only a context that leaves less than half of the window free may have to be cut.
        is_long = reader is not None and sum(reader.length(segment.text) for segment in segments) > WINDOW // 2
        request.parts = parts_of(segments, is_long) or [Part(0, EMPTY_CONTEXT)]
        return request

    def read(self, records: Sequence[Record], preferences: Sequence[Tensor | None]) -> list[Reading]:
        """`preferences` are a learned task's own scores of the options. They make its shortlist in place of cosines."""
        reader = self.model.reader
        requests = [self._request(record, given is not None) for record, given in zip(records, preferences)]
        for as_classes in (True, False):
            alike = [request for request in requests if request.as_classes == as_classes]
            vectors = self.vectors.encode([part.text for request in alike for part in request.parts], as_classes)
            for request, own in zip(alike, vectors.split([len(request.parts) for request in alike])):
                request.part_vectors = own
        for request, given in zip(requests, preferences):
            decision = request.record.decision
            cosines = torch.zeros(len(decision.texts))
            request.read = torch.zeros_like(cosines) if request.right is None else WRONG * ~torch.tensor(request.right)
            if request.refusal is None and request.right is None:
                if decision.type in LISTS_OPTIONS:
                    cosines = self.vectors.of_options(decision.texts, request.as_classes) @ request.vector
                if reader is not None:
                    self._write_prompts(reader, request, cosines if given is None else given)
            # What the reader cannot make out is left to similarity, which a multilingual encoder has for any script.
            share = 1 - (1 - request.weighing.similarity) * request.legibility
            share = 0.0 if decision.type == "multi_choice" else share
            request.similarity = share * SIMILARITY_SCALE * (cosines - cosines.max())

        if asking := [request for request in requests if request.asked]:
            answers = iter(self.model.read([prompt for request in asking for prompt in request.asked]))
            leanings = self._leanings_of([prompt for request in asking for prompt in request.asked_of_nothing])
            for request in asking:
                own = [next(answers) for _ in request.asked]
                request.read = self._logits(request, own, [leanings[prompt] for prompt in request.asked_of_nothing])
            if reader.judge is not None:
                self._judge(reader.judge, [request for request in asking if request.is_readable])
        return [self._reading(request) for request in requests]

    def _reading(self, request: _Request) -> Reading:
        read = request.read.flip(0) if request.is_negated else request.read
        if request.record.decision.type == "multi_choice" and request.right is not None:
            read = read - WRONG / 2  # each logit stands alone there
        elif request.record.decision.type == "multi_choice" and request.catch_alls:
            read[request.catch_alls] = -read.index_fill(0, torch.tensor(request.catch_alls), UNREAD).max()
        if (
            not request.is_readable
            and request.asked
            and (request.similarity + read).softmax(0).max() < GUESS / len(read)
        ):
            request.refusal = f"{UNKNOWN_LANGUAGE}, and no option is clearly the most similar"
        evidence = self._evidence(request, int((request.similarity + read).argmax()))
        return Reading(request.similarity, read, evidence, request.vector, request.refusal)

    def score(
        self, records: Sequence[Record], learned: Sequence[Scores | None], blends: Sequence[Blend | None]
    ) -> list[Scores]:
        """A record has the network's own scores and a blend if its task was learned, and otherwise neither."""
        shortlists = (own if blend and not blend.get("whole") else None for own, blend in zip(learned, blends))
        readings = self.read(records, [None if own is None else own.utilities for own in shortlists])
        return [
            blended_scores(record.decision, own, reading, blend)
            if own and blend
            else unlearned_scores(record.decision, reading)._replace(is_unlearned=self.model.reader is None)
            for record, own, blend, reading in zip(records, learned, blends, readings)
        ]
