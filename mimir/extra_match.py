"""Our addition, the match path: a linear model on the encoder's vectors, whose scores are added to the head's.

A context's *vector* is the encoder's state at [CLS], at unit length. An option that the path has not learned is scored
by the similarity of its own vector to the context's, which needs no training. One that it has learned has a row of
weights, which read the context's *features*: its vector, and its numbers and dates as *columns*.

What is learned lies in three tables, of T tasks, N options and F columns. A request's rows in them are found by keys.
Row 0 of the first two stands for whatever is not found. The tables are fitted, not trained by gradient, so they are
buffers, and only MatchPath's own methods write to them. Gradients do pass through them to the encoder. The
modelling file explains the other letters.

A *table model* is for rows with no running text. Its encoder is a small stand-in that nothing reads. Its columns also
hold categories, and two more tables hold boosted trees, whose scores are added to those of the weights.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_mimir import DECISION_TYPES, MimirConfig
from .modeling_mimir import (
    DATE,
    IMPOSSIBLE,
    DecisionHead,
    Encoded,
    Inputs,
    MimirModelOutput,
    Rows,
    add_rows,
    days_since_1970,
    masked_mean,
)

# ---- Keys ----
# Recognises questions, options and fields by their tokens, so that the match path can find what it learned of each.
#
# A *key* is a hash of a run of tokens. It is computed from the network's own 21 inputs, so an exported graph needs no
# others. Keys are stored with the weights: changing any number here would make every saved model forget its tasks.

PRIME = 2**31 - 1
VARIANTS = 8  # a hash is a multiple of this, which leaves room to add a decision type or a part of a date
PERIODS = (365.25, 7.0, 1.0)  # in days: a date also gives its place in the year, the week and the day
LARGEST_NUMBER = 1e30


def _key(ids: Tensor, place: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
    """`place` counts a run's tokens from 1, and `total` sums over each run."""
    first = (ids * 1_103_515_245 + place * 214_013_011 + 12_345) % PRIME
    second = (first * first + ids) % PRIME
    third = (second * second + place) % PRIME
    return (total(second) % PRIME * 2**28 + total(third) % 2**28) * VARIANTS


def text_keys(ids: Tensor, mask: Tensor) -> Tensor:
    """One key for each row, of the tokens that the mask marks, wherever in the row they start. No token gives 0."""
    return _key(ids, mask.long().cumsum(1), lambda values: (values * mask).sum(1))


def _positions(ids: Tensor) -> Tensor:
    return torch.arange(ids.shape[1], device=ids.device)


def _last_token(ids: Tensor, mask: Tensor) -> Tensor:
    """Rows x 1: the id that ends each row, which is [SEP]."""
    return ids.gather(1, (mask.long().sum(1, keepdim=True) - 1).clamp(min=0))


def task_keys(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """R each: the key of a record's type with its question, and of its type with any question."""
    position = _positions(inputs.chunk_ids)
    questions = text_keys(inputs.chunk_ids, (position >= 1) & (position <= inputs.question_length[:, None]))
    kind = inputs.decision_type.clamp(min=1)  # a choice between two is the same task as one among more
    return questions[inputs.key_chunk[:, 0]] + kind, -kind


def option_keys(inputs: Inputs) -> Tensor:
    """U: the key of each candidate row's option, which is what follows the row's first [SEP]."""
    ids, mask = inputs.candidate_ids, inputs.candidate_mask
    is_separator = ids == _last_token(ids, mask)
    return text_keys(ids, mask & ~is_separator & (is_separator.long().cumsum(1) > 0))


def typed_columns(inputs: Inputs, line_feed: int) -> tuple[Tensor, Tensor]:
    """V x 7 each: the keys and values of the columns that each typed value fills. An unused place has the key 0.

    A value is known by the tokens before it on its line, such as `weight:`. A number fills one column. A date fills
    one with its day, and six with the sines and cosines of PERIODS.
    """
    ids = F.embedding(inputs.typed_chunk, inputs.chunk_ids)
    position = _positions(ids)
    before = position < inputs.typed_position[:, None]
    breaks = before & ((ids == line_feed) | (position == inputs.question_length[inputs.typed_chunk][:, None] + 1))
    breaks_so_far = breaks.long().cumsum(1)
    names = text_keys(ids, before & ~breaks & (breaks_so_far == breaks_so_far[:, -1:]))[:, None]

    days = days_since_1970(inputs.typed_year, inputs.typed_month, inputs.typed_day).float()
    time_of_day = inputs.typed_second.float() / 86_400
    turns = torch.stack([(days % period + time_of_day) / period for period in PERIODS], dim=1)
    is_date = (inputs.typed_kind == DATE)[:, None]
    number = inputs.typed_number.float().nan_to_num(0.0, 0.0, 0.0).clamp(-LARGEST_NUMBER, LARGEST_NUMBER)
    plain = torch.where(is_date, (days + time_of_day)[:, None], number[:, None])
    values = torch.cat([plain, (2 * math.pi * turns).sin(), (2 * math.pi * turns).cos()], dim=1)
    part = torch.arange(values.shape[1], device=values.device)
    return (names + part + is_date.long()) * ((names != 0) & (is_date | (part == 0))), values


def line_keys(inputs: Inputs, line_feed: int) -> tuple[Tensor, Tensor]:
    """C x L each: the number of each token's line in its chunk, and by that number the lines' keys, or 0."""
    ids, mask = inputs.chunk_ids, inputs.chunk_mask
    is_break = (ids == line_feed) | (ids == _last_token(ids, mask))
    line, nothing = (is_break & mask).long().cumsum(1), torch.zeros_like(ids)
    lengths = nothing.scatter_add(1, line, torch.ones_like(ids))  # each line begins with its break
    place = _positions(ids) - (lengths.cumsum(1) - lengths).gather(1, line)
    return line, _key(ids, place, lambda values: nothing.scatter_add(1, line, values * (mask & ~is_break)))


# ---- The match path ----

WAVES = 512  # features that are cosines of a few columns each; sums of them make curves and interactions
COLUMNS_IN_A_WAVE = 3
FEWEST_VALUES = 5  # that a stored mean of a column is taken over
LARGEST_DEVIATION = 6.0  # a column is held within this many standard deviations of its mean
NAME_SCALE = 25.0  # turns the cosines of an unlearned task into logits
NONE_APPLIES = -10.0  # the score of that answer, until rows show that it occurs
NEAR_THE_BEST = 0.7  # an unlearned multi_choice picks the options with this share of the best one's score
EVIDENCE_SCALE = 20.0
TREE_DEPTH = 6
CENTRING_STEPS = 4
# Scope is judged with this share of the task's centre removed. With none removed, distances say little about what sets
# the classes apart. With all of it, they no longer say how far a context is from the task as a whole.
SCOPE_CENTRING = 0.75


class Found(NamedTuple):
    """Rows of the tables, or 0."""

    tasks: Tensor  # R
    options: Tensor  # R x K


class MatchScores(NamedTuple):
    utilities: Tensor  # R x K
    abstain: Tensor  # R
    ordinal_score: Tensor  # R
    histogram_logits: Tensor  # R x bins
    evidence: Tensor  # R x S: how far each token points towards the best option, as shares
    vector: Tensor  # R x E
    scope_margin: Tensor  # R: below 0 for a context unlike the task's rows; exactly 0 if the task has no summaries


class TaskWeights(NamedTuple):
    """What is fitted for one task."""

    options: Tensor  # (1 + its options) x features; the first row stands for options that are not in the table
    task: Tensor  # features
    scale: Tensor


def context_vectors(encoded: Encoded, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """Each record's vector, R x E. Then R each: the cosine between its two chunks, and whether it has just two."""
    first = F.normalize(F.embedding(encoded.chunk_start, encoded.states).float(), dim=-1)
    lengths = inputs.chunk_mask.float().sum(1, keepdim=True)
    by_chunk = torch.cat([first * lengths, first, torch.ones_like(lengths)], dim=1)
    totals = add_rows(
        by_chunk.new_zeros(inputs.decision_type.shape[0], by_chunk.shape[1]), inputs.chunk_record, by_chunk
    )
    weighted, plain, chunks = totals.split([first.shape[1], first.shape[1], 1], dim=1)
    # For unit vectors, |a + b|² = 2 + 2 cos.
    return F.normalize(weighted, dim=-1), plain.square().sum(1) / 2 - 1, chunks[:, 0] == 2


def centred_names(vector: Tensor, options: Rows) -> tuple[Tensor, Tensor]:
    """The options' unit vectors, R x K x E, and their cosines with the context, R x K.

    All of an encoder's vectors share one large direction. The mean of the options stands in for it, and is removed.
    """
    names = F.normalize(options.vectors.float(), dim=-1)
    centre = masked_mean(names, options.mask)[:, None]
    names = F.normalize(names - centre, dim=-1) * options.mask[..., None]  # padding would be amplified rounding
    return names, (names * F.normalize(vector[:, None] - centre, dim=-1)).sum(-1)


def scope_directions(vectors: Tensor, centre: Tensor) -> Tensor:
    """Unit vectors, between which the distances for "out of scope" are measured."""
    return F.normalize(vectors - SCOPE_CENTRING * centre, dim=-1)


def level_thresholds(utilities: Tensor, present: Tensor) -> Tensor:
    """... x (K - 1): the cuts at which a rating with the score 0 has the softmax of `utilities` as its distribution."""
    chances = utilities.masked_fill(~present, IMPOSSIBLE).softmax(-1) + 1e-6
    below, above = chances.cumsum(-1), chances.flip(-1).cumsum(-1).flip(-1)
    return (below.log() - above.roll(-1, -1).log())[..., :-1]


class MatchPath(nn.Module):
    task_keys: Tensor  # T
    task_centres: Tensor  # T x E: the mean vector of the task's rows
    task_gains: Tensor  # T x 3: how much the vector, the waves and the columns count among the features
    task_weights: Tensor  # T x features: for "none applies", a rating's shift, or an estimate's place in its range
    task_scales: Tensor  # T: multiplies the cosine of an unlearned option, or is 1 / an estimate's standard deviation
    option_keys: Tensor  # N
    option_tasks: Tensor  # N
    option_names: Tensor  # N x E: the encoder's vector for the option, which need not be encoded again
    option_weights: Tensor  # N x features
    option_counts: Tensor  # N: how many rows the next three summarise
    option_means: Tensor  # N x E: their mean vector
    option_columns: Tensor  # N x F: their mean columns
    option_radii: Tensor  # N: a context within this distance of the mean is in scope; 0 if that is not known
    column_keys: Tensor  # F; column 0 is the cosine between a pair of texts
    column_means: Tensor  # F
    column_scales: Tensor  # F: 1 / the standard deviation
    column_frequencies: Tensor  # F x WAVES
    # Only a table model has the rest.
    tree_rows: Tensor  # trees x 2: its task, and its first node
    node_rows: Tensor  # nodes x 3: a column, the next node up to the cut, and that above it. A leaf leads to itself
    node_cuts: Tensor  # nodes
    node_scores: Tensor  # nodes x N: what it adds to each option, and at 0 to the score of `task_weights`

    def __init__(self, config: MimirConfig) -> None:
        super().__init__()
        self.config = config
        for name, table in self._empty_tables().items():
            self.register_buffer(name, table)

    @property
    def sizes(self) -> dict[str, int]:
        return self.config.match or {}

    @property
    def has_trees(self) -> bool:
        return "trees" in self.sizes

    def _empty_tables(self) -> dict[str, Tensor]:
        """The tables at the config's sizes, with nothing learned."""
        tasks, options, columns = (self.sizes[name] for name in ("tasks", "options", "columns"))
        width = self.config.hidden_size
        features = width + WAVES + 1 + columns
        shapes = {
            "task_keys": (tasks,),
            "task_centres": (tasks, width),
            "task_gains": (tasks, 3),
            "task_weights": (tasks, features),
            "task_scales": (tasks,),
            "option_keys": (options,),
            "option_tasks": (options,),
            "option_names": (options, width),
            "option_weights": (options, features),
            "option_counts": (options,),
            "option_means": (options, width),
            "option_columns": (options, columns),
            "option_radii": (options,),
            "column_keys": (columns,),
            "column_means": (columns,),
            "column_scales": (columns,),
            "column_frequencies": (columns, WAVES),
        }
        if self.has_trees:
            trees, nodes = self.sizes["trees"], self.sizes["nodes"]
            shapes |= {"tree_rows": (trees, 2), "node_rows": (nodes, 3), "node_cuts": (nodes,)}
            shapes["node_scores"] = (nodes, options)
        return {
            name: torch.zeros(shape, dtype=torch.long if name.endswith(("keys", "tasks", "rows")) else torch.float32)
            for name, shape in shapes.items()
        }

    def _extend(self, table: str, rows: int) -> Tensor:
        """Adds empty rows to one of the tables in `sizes`, and returns their numbers."""
        before = self.sizes[table]
        self.config.match = self.sizes | {table: before + rows}
        for name, grown in self._empty_tables().items():
            old = getattr(self, name)
            grown[tuple(map(slice, old.shape))] = old
            setattr(self, name, grown.to(old.device))
        return torch.arange(before, before + rows, device=self.task_keys.device)

    def options_of(self, task: int) -> Tensor:
        return (self.option_tasks == task).nonzero()[:, 0]

    def has_learned(self, task: int) -> bool:
        return bool(self.task_gains[task].any())

    def add_task(self, key: Tensor) -> int:
        row = self._extend("tasks", 1)
        self.task_keys[row] = key
        return int(row)

    def add_options(self, task: int, keys: Tensor, names: Tensor, renames: bool) -> None:
        """Adds those that the task lacks. With `renames`, the others get these `names` too."""
        is_new = ~torch.isin(keys, self.option_keys[self.options_of(task)])
        rows = self._extend("options", int(is_new.sum()))
        self.option_keys[rows], self.option_tasks[rows], self.option_names[rows] = keys[is_new], task, names[is_new]
        if renames:
            given, row = ((keys[:, None] == self.option_keys) & (self.option_tasks == task)).nonzero().T
            self.option_names[row] = names[given]

    def add_columns(self, values: Mapping[int, Tensor]) -> None:
        """`values` has the training values of each new column, by its key."""
        rows = self._extend("columns", len(values))
        self.column_keys[rows] = self.column_keys.new_tensor(list(values))
        self.start_columns(rows, list(values.values()))

    def add_categories(self, keys: Tensor) -> None:
        """Each new key's column is 1 in a record that has such a line, and else 0."""
        keys = keys[~torch.isin(keys, self.column_keys)].unique()
        rows = self._extend("columns", len(keys))
        self.column_keys[rows], self.column_scales[rows] = keys, 1.0

    def add_trees(self, task: int, roots: Tensor, links: Tensor, cuts: Tensor, scores: Tensor) -> None:
        """The arguments are new rows of the tables of those names, but count the nodes from 0."""
        trees, nodes = self._extend("trees", len(roots)), self._extend("nodes", len(cuts))
        self.tree_rows[trees] = F.pad(nodes[roots, None], (1, 0), value=task)
        self.node_rows[nodes] = torch.cat([links[:, :1], nodes[links[:, 1:]]], dim=1)
        self.node_cuts[nodes], self.node_scores[nodes] = cuts, scores

    def start_columns(self, rows: Tensor, values: Sequence[Tensor]) -> None:
        """Standardises the columns by these values, and has each wave read a few of them, at a random frequency."""
        for row, seen in zip(rows, values):
            self.column_means[row], self.column_scales[row] = seen.mean(), 1 / seen.std().clamp(min=1e-12)
        random, shape = torch.Generator().manual_seed(len(self.column_keys)), (len(rows), WAVES)
        is_read = torch.rand(shape, generator=random).argsort(0) < COLUMNS_IN_A_WAVE
        pace = (0.5 * torch.randn(WAVES, generator=random)).exp() / COLUMNS_IN_A_WAVE**0.5
        frequencies = torch.randn(shape, generator=random) * is_read * pace
        self.column_frequencies[rows] = frequencies.to(self.column_frequencies.device)

    def store_fit(self, task: int, centre: Tensor, gains: Sequence[float], weights: TaskWeights) -> None:
        self.task_centres[task], self.task_gains[task] = centre, self.task_gains.new_tensor(gains)
        self.task_weights[task], self.task_scales[task] = weights.task, weights.scale
        self.option_weights[self.options_of(task)] = weights.options[1:]

    def shorten_weights(self, task: int, length: float) -> None:
        """Scales the task's options down to this mean length, which changes none of their rankings."""
        options = self.options_of(task)
        self.option_weights[options] *= (length / self.option_weights[options].norm(dim=1).mean()).clamp(max=1)

    def add_to_summaries(self, task: int, members: Tensor, vectors: Tensor, columns: Tensor) -> None:
        """Merges rows into their options' counts and means. `members` is rows x the task's options."""
        options = self.options_of(task)
        before = self.option_counts[options][:, None]
        counts = before + members.sum(0)[:, None]
        for means, values in ((self.option_means, vectors), (self.option_columns, columns)):
            means[options] = (means[options] * before + members.T @ values) / counts.clamp(min=1)
        self.option_counts[options] = counts[:, 0]
        # The tables are published, and the mean of a few rows' numbers would give those numbers away.
        self.option_columns[options] *= members.T @ (columns != 0).float() + before >= FEWEST_VALUES

    def set_radii(self, options: Tensor, radius: float) -> None:
        self.option_radii[options] = radius

    def forget_summaries(self) -> None:
        """For when the encoder has changed, and the means no longer say where its vectors lie."""
        for table in (self.option_counts, self.option_means, self.option_columns, self.option_radii):
            table.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The tables follow the device but not the dtype: centring takes small differences of large numbers.
        before = dict(self.named_buffers())
        super()._apply(fn, recurse)
        for name, table in before.items():
            if (moved := getattr(self, name)).dtype != table.dtype:
                setattr(self, name, table.to(moved.device))
        return self

    def find(self, inputs: Inputs) -> Found:
        """Several tasks may have one key. A record gets the one that has most of its options.

        A task that has options, but none of the record's, is another task. Only whole numbers are used here, since a
        product of floats may be rounded to 8 bits.
        """
        device, keys = self.task_keys.device, option_keys(inputs)
        task_rows, option_rows = (torch.arange(t.shape[0], device=device) for t in (self.task_keys, self.option_keys))
        same_text = (keys[:, None] == self.option_keys) * option_rows  # U x N
        # U x T. A task has each text at most once, so the sum is that text's row.
        by_task = same_text.new_zeros(keys.shape[0], task_rows.shape[0])
        by_task = by_task.scatter_add(1, self.option_tasks.expand_as(same_text), same_text)
        rows = F.embedding(inputs.candidate_index, by_task) * inputs.candidate_present[..., None]  # R x K x T
        shared = (rows > 0).long().sum(1)
        fits = (shared > 0) | ~(self.option_tasks[:, None] == task_rows).any(0)
        asked, any_question = (key[:, None] == self.task_keys for key in task_keys(inputs))
        merit = fits * (asked | any_question) * (1 + shared + asked.long() * (1 + rows.shape[1]))
        tasks = merit.argmax(1)
        return Found(tasks, (rows * (tasks[:, None, None] == task_rows)).sum(-1))

    def with_learned_names(self, options: Rows, found: Found) -> Rows:
        stored = F.embedding(found.options, self.option_names).to(options.vectors.dtype)
        return Rows(torch.where(found.options[..., None] > 0, stored, options.vectors), options.mask)

    def standardised(self, values: Tensor, is_given: Tensor) -> Tensor:
        """... x F. A missing value counts as its column's mean."""
        deviations = ((values - self.column_means) * self.column_scales).clamp(-LARGEST_DEVIATION, LARGEST_DEVIATION)
        return torch.where(is_given, deviations, 0.0)

    def raw_columns(self, inputs: Inputs, pair_cosine: Tensor, is_pair: Tensor) -> tuple[Tensor, Tensor]:
        """R x F each: a record's value in each column, and whether it has one."""
        keys, values = typed_columns(inputs, self.sizes["line_feed"])
        fills = ((keys[..., None] == self.column_keys) & (keys[..., None] != 0)).float()  # V x 7 x F
        by_value = torch.cat([(fills * values[..., None]).sum(1), fills.sum(1)], dim=1)
        totals = by_value.new_zeros(is_pair.shape[0], by_value.shape[1])
        sums, counts = add_rows(totals, inputs.chunk_record[inputs.typed_chunk], by_value).chunk(2, dim=1)
        if self.has_trees:
            is_line = (line_keys(inputs, self.sizes["line_feed"])[1][..., None] == self.column_keys).any(1)
            lines = add_rows(torch.zeros_like(sums), inputs.chunk_record, is_line.float())
            sums, counts = sums + lines, counts + lines
        is_first = torch.arange(sums.shape[1], device=sums.device) == 0
        means = torch.where(is_first, pair_cosine[:, None], sums / counts.clamp(min=1))
        return means, torch.where(is_first, is_pair[:, None].float(), counts) > 0

    def features(self, vector: Tensor, columns: Tensor, centre: Tensor, gains: Tensor) -> Tensor:
        """R x features: the centred vector, the waves, a constant 1 for the bias, and the columns."""
        phases = torch.arange(WAVES, device=vector.device).float()  # in radians, whole numbers fill the circle evenly
        waves = (columns @ self.column_frequencies + phases).cos() * (2 / WAVES) ** 0.5
        parts = [
            F.normalize(vector - centre, dim=-1) * gains[..., :1],
            waves * gains[..., 1:2],
            torch.ones_like(vector[:, :1]),
            columns * gains[..., 2:],
        ]
        return torch.cat(parts, dim=1)

    def tree_scores(self, columns: Tensor, tasks: Tensor) -> tuple[Tensor, Tensor]:
        """R x N: the sum of the task's trees. And R x F: how far each column moved the scores on the way."""
        node = self.tree_rows[:, 1] * (tasks[:, None] == self.tree_rows[:, 0])  # node 0 is a leaf that adds nothing
        sizes, moved = self.node_scores.abs().sum(1), torch.zeros_like(columns)
        for _ in range(TREE_DEPTH):
            column, below, above = F.embedding(node, self.node_rows).unbind(-1)
            before, node = node, torch.where(columns.gather(1, column) > self.node_cuts[node], above, below)
            moved = moved.scatter_add(1, column, (sizes[node] - sizes[before]).abs())
        return F.embedding(node, self.node_scores).sum(1), moved

    def _table_evidence(self, inputs: Inputs, effects: Tensor) -> Tensor:
        """R x S: each line of the context gets the `effects` of the columns that it fills, which are R x F."""
        line, keys = line_keys(inputs, self.sizes["line_feed"])
        effects, typed = effects[inputs.chunk_record], typed_columns(inputs, self.sizes["line_feed"])[0]
        of_values = ((typed[..., None] == self.column_keys).any(1) * effects[inputs.typed_chunk]).sum(1)
        by_line = ((keys[..., None] == self.column_keys) * effects[:, None]).sum(-1).flatten()
        line = line + torch.arange(line.shape[0], device=line.device)[:, None] * line.shape[1]
        by_line = add_rows(by_line[:, None], line[inputs.typed_chunk, inputs.typed_position], of_values[:, None])
        is_first = line.roll(1, 1) != line.roll(2, 1)  # the token after a break stands for its line
        by_token = (F.embedding(line, by_line)[..., 0] * is_first)[inputs.key_chunk, inputs.key_position]
        return F.normalize(by_token * inputs.key_mask, p=1, dim=1)

    def _scope_margin(self, vector: Tensor, tasks: Tensor) -> Tensor:
        means = scope_directions(self.option_means, self.task_centres[self.option_tasks])
        squares = 2 - 2 * scope_directions(vector, self.task_centres[tasks]) @ means.T
        counted = (tasks[:, None] == self.option_tasks) & (self.option_radii > 0)
        margins = (self.option_radii - squares.clamp(min=0).sqrt()).masked_fill(~counted, IMPOSSIBLE).amax(1)
        return torch.where(counted.any(1), margins, 0.0)

    def _evidence(self, tokens: Rows, names: Tensor, utilities: Tensor, found: Found, present: Tensor) -> Tensor:
        best = utilities.masked_fill(~present, IMPOSSIBLE).argmax(1, keepdim=True)
        row = found.options.gather(1, best)
        learned = F.embedding(row, self.option_weights[:, : names.shape[2]])
        named = names.gather(1, best[..., None].expand(-1, -1, names.shape[2]))
        direction = F.normalize(torch.where(row[..., None] > 0, learned, named), dim=-1)
        cosines = (F.normalize(tokens.vectors.float(), dim=-1) * direction).sum(-1)
        return (EVIDENCE_SCALE * cosines).masked_fill(~tokens.mask, IMPOSSIBLE).softmax(-1)

    def _bell(self, mean: Tensor, scale: Tensor) -> Tensor:
        """R x bins: the logits of a normal distribution over an estimate's range, which runs from 0 to 1.

        The range cuts off a tail, and that would push a mean near one end inwards. Newton's method moves the peak
        outwards until the mean is the wanted one. That is kept a little way from the ends, so that some spread remains.
        """
        bins = self.config.histogram_bins
        centres = (torch.arange(bins, device=mean.device).float() + 0.5) / bins

        def around(peak: Tensor) -> Tensor:
            return -0.5 * ((centres - peak) * scale).square()

        if not self.config.centred_estimates:
            return around(mean)
        margin = (0.5 / bins + 0.2 / scale).clamp(max=0.25)
        peak = mean = torch.minimum(torch.maximum(mean, margin), 1 - margin)
        for _ in range(CENTRING_STEPS):
            shares = around(peak).softmax(1)
            now = (shares * centres).sum(1, keepdim=True)
            slope = (shares * ((centres - now) * scale).square()).sum(1, keepdim=True)
            peak = peak + (mean - now) / slope.clamp(min=0.01)
        return around(peak)

    def forward(self, encoded: Encoded, inputs: Inputs, tokens: Rows, options: Rows, found: Found) -> MatchScores:
        tasks, is_learned = found.tasks, found.tasks > 0
        vector, pair_cosine, is_pair = context_vectors(encoded, inputs)
        columns = self.standardised(*self.raw_columns(inputs, pair_cosine, is_pair))
        features = self.features(vector, columns, self.task_centres[tasks], self.task_gains[tasks])
        scale = torch.where(is_learned, self.task_scales[tasks], NAME_SCALE)[:, None]

        names, cosines = centred_names(vector, options)
        learned, score = features @ self.option_weights.T, (features * self.task_weights[tasks]).sum(1)
        if self.has_trees:
            boosts, moved = self.tree_scores(columns, tasks)
            learned, score, cosines = learned + boosts, score + boosts[:, 0], 0 * cosines
        utilities = torch.where(found.options > 0, learned.gather(1, found.options), scale * cosines)

        is_multilabel = inputs.decision_type == DECISION_TYPES.index("multilabel")
        best = utilities.masked_fill(~options.mask, 0.0).amax(1)
        abstain = torch.where(is_learned, score, torch.where(is_multilabel, NEAR_THE_BEST * best, NONE_APPLIES))

        is_estimate = is_learned & (inputs.decision_type == DECISION_TYPES.index("continuous"))
        histogram = self._bell(score[:, None], torch.where(is_estimate[:, None], scale, 1.0)) * is_estimate[:, None]

        if self.has_trees:
            weights = F.embedding(found.options, self.option_weights).abs().sum(1) + self.task_weights[tasks].abs()
            evidence = self._table_evidence(inputs, moved + (features.abs() * weights)[:, -columns.shape[1] :])
        else:
            evidence = self._evidence(tokens, names, utilities, found, options.mask)
        return MatchScores(utilities, abstain, score, histogram, evidence, vector, self._scope_margin(vector, tasks))

    def with_head(
        self, head: DecisionHead | None, encoded: Encoded, inputs: Inputs, rows: tuple[Rows, Rows, Rows], steps: int
    ) -> MimirModelOutput:
        """The path's scores at each step, plus the head's if one is given."""
        tokens, question, options = rows
        found = self.find(inputs)
        options = self.with_learned_names(options, found)
        with torch.autocast(found.tasks.device.type, enabled=False):
            matched = self(encoded, inputs, tokens, options, found)
        *scores, evidence = (part.expand(steps, *part.shape) for part in matched[:5])
        if head is not None:
            utilities, _, *others, attention, workspace = head(tokens, question, options, inputs.decision_type, steps)
            scores = [ours + heads for ours, heads in zip(scores, (utilities, *others))]
            evidence = torch.where(head.readout.is_silent(), evidence, attention)
        else:
            workspace = matched.vector.new_zeros(len(matched.vector), self.config.width)
        utilities, abstain, ordinal_score, histogram_logits = scores
        return MimirModelOutput(
            utilities=utilities,
            thresholds=level_thresholds(utilities, options.mask),
            abstain=abstain,
            ordinal_score=ordinal_score,
            histogram_logits=histogram_logits,
            evidence=evidence,
            workspace=workspace,
            match_vector=matched.vector,
            scope_margin=matched.scope_margin,
        )

    def without_learned_options(self, inputs: Inputs) -> Inputs:
        """Makes `encode` skip the candidate rows whose vectors the match path has stored."""
        needed = torch.zeros_like(inputs.candidate_text_mask[:, :1])
        needed[inputs.candidate_index[inputs.candidate_present & (self.find(inputs).options == 0)]] = True
        return inputs._replace(candidate_text_mask=inputs.candidate_text_mask & needed)
