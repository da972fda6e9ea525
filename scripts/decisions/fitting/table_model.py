"""A new model for a table that has no running text, and how to tell such a table."""

import logging
from collections import Counter

from tokenizers.normalizers import Lowercase

from triptych.decisions.data.identifiers import identifies_rows
from triptych.decisions.data.table_columns import TableColumns
from triptych.decisions.presets import HEADS, NO_READER
from triptych.decisions.settings import Recipe, TableTask
from triptych.files.column_values import is_missing
from triptych.files.tables import column_key
from triptych.hub.cards import Provenance
from triptych.hub.checkpoints import Checkpoint
from triptych.hub.encoders import offline_tokenizer
from triptych.mimir.configuration_mimir import MimirConfig
from triptych.mimir.extra_match import FEWEST_VALUES
from triptych.mimir.modeling_mimir import MimirModel

STAND_IN_ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
WORDS_OF_A_SENTENCE = 6
UNSPACED_SCRIPTS = "\u0e00"  # from Thai on, a script may have no spaces between its words

logger = logging.getLogger(__name__)


def _role(table: TableColumns, name: str) -> str:
    cells, kind = [cell for cell in table.cells(name) if cell and not is_missing(cell)], table.kind(name)
    if len(cells) < FEWEST_VALUES or name == "id" or identifies_rows(name, kind, cells):
        return "unread"
    words = sum(len(cell) / 2 if max(cell) >= UNSPACED_SCRIPTS else len(cell.split()) for cell in cells) / len(cells)
    repeated = sum(count for count in Counter(cells).values() if count >= FEWEST_VALUES)
    if kind != "text" or (repeated >= len(cells) / 2 and words < WORDS_OF_A_SENTENCE):
        return "column"
    return "text" if words >= 1.5 else "unread"


def table_model(table: TableColumns, spec: TableTask, recipe: Recipe) -> Checkpoint[MimirModel] | None:
    """None if a column or a flag needs the encoder, or if no column could be learned without it."""
    of_encoder = recipe.preset, recipe.multilingual, recipe.trained_layers, spec.text, spec.question_column
    if any(of_encoder) or recipe.reader not in (None, NO_READER) or not recipe.typed_values:
        return None
    taken = {column_key(name or "") for name in (spec.label, recipe.group, *spec.ignore)}
    names = [name for name in table.names if name not in taken]
    roles = {_role(table, name): name for name in names}
    if "text" in roles and "column" in roles:
        logger.info("The column %r needs the encoder. If it does not matter, --ignore is far quicker.", roles["text"])
    if "text" in roles or "column" not in roles:
        return None
    tokenizer = offline_tokenizer()
    tokenizer.backend_tokenizer.normalizer = Lowercase()
    tokenizer.add_tokens([f"{name}: " for name in names])  # the rest of a line takes a token for each byte
    cls, sep, (line_feed,) = tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer("\n").input_ids[1:-1]
    tokens = {"cls_token_id": cls, "bos_token_id": cls, "sep_token_id": sep, "eos_token_id": sep}
    config = MimirConfig(
        **HEADS["tiny"] | STAND_IN_ENCODER | tokens | {"trained_layers": 1, "histogram_bins": 64},
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        match=dict.fromkeys(("tasks", "options", "columns", "trees", "nodes"), 1) | {"line_feed": line_feed},
    )
    return Checkpoint(MimirModel(config).eval(), tokenizer, Provenance(""))
