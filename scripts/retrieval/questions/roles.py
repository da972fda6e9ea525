"""What each column of a file of questions is for."""

import re

from triptych.retrieval.documents.tables.columns import DOCUMENT_IDS, PLAIN_IDS, ColumnRoles, name_key
from triptych.retrieval.settings import Sources

# The roles, as the log calls them.
QUESTION, ID, ANSWERS, LABEL, TITLE = "question", "id", "answers", "label", "title"
POSITIVES, NEGATIVES, EASY_NEGATIVES = "positives", "hard negatives", "random negatives"
PASSAGES = "passages"  # these are positives too, unless a label says otherwise

QUERY_IDS = ("qid", "query_id", "question_id", "queryid", "questionid", "q_id", "topic_id")
GRADES = ("relevance", "grade", "rel")  # as in TREC's judgements, a whole number that is relevant above 0
LABELS = (
    "label", "labels", *GRADES, "relevant", "is_relevant", "is_positive", "is_selected", "is_duplicate", "is_match",
    "match", "gold_label", "score", "scores", "relevance_score", "similarity", "similarity_score",
)  # fmt: skip
# In a file of two texts a row, the first is the question and the second its passage.
TWINS = {
    "sentence1": "sentence2", "sentence_1": "sentence_2", "sentence_a": "sentence_b", "question1": "question2",
    "question_1": "question_2", "text1": "text2", "text_1": "text_2", "text_a": "text_b", "premise": "hypothesis",
}  # fmt: skip
QUESTIONS = ("query", "question", "anchor", "query_text", "question_text", "queries", "questions", *TWINS, "text")
PASSAGE_NAMES = (
    "passage", "document", "context", "text", "passages", "documents", "contexts", "doc", "docs", "passage_text",
    *TWINS.values(),
)  # fmt: skip
_ENDING = r"s?(_(passage|document|doc|context|ctx|text)s?)?(_?\d+)?"  # as in negatives, negative_passages or neg_2
POSITIVE_NAME = re.compile(f"pos(itive)?{_ENDING}")
NEGATIVE_NAME = re.compile(f"(hard_?)?neg(ative)?{_ENDING}")
# These are given no role unasked, but a row that has one of them is a header, and no question.
OTHER_HEADINGS = ("answer", "answers", "title", "prompt", "response", "input", "output", "source", "target", "body")


def is_known_name(name: str) -> bool:
    key = name_key(name)
    known = (*QUESTIONS, *PASSAGE_NAMES, *PLAIN_IDS, *QUERY_IDS, *DOCUMENT_IDS, *LABELS, *OTHER_HEADINGS)
    return key in known or bool(POSITIVE_NAME.fullmatch(key) or NEGATIVE_NAME.fullmatch(key))


def give_roles(columns: ColumnRoles, named: Sources) -> None:
    """The flags come first, and the known names settle the rest."""
    columns.give_named(QUESTION, named.query_column, "--query-column")
    columns.give_named(ID, named.query_id_column, "--query-id-column")
    columns.give_named(ANSWERS, named.answer_column, "--answer-column")
    columns.give_named(LABEL, named.label_column, "--label-column")
    columns.give_named(PASSAGES, named.passage_column, "--passage-column")
    columns.give_named(NEGATIVES, named.negative_column, "--negative-column")

    columns.require(QUESTION, QUESTIONS, "--query-column")
    columns.give_first(EASY_NEGATIVES, ["negative_ctxs"])
    if NEGATIVES not in columns.roles:
        columns.give(NEGATIVES, columns.free(NEGATIVE_NAME))
    if PASSAGES not in columns.roles:
        columns.give(POSITIVES, columns.free(POSITIVE_NAME))
        columns.give_first(PASSAGES, () if columns.all_for(POSITIVES) else PASSAGE_NAMES)
    columns.give_first(ANSWERS, ["answers"])
    columns.give_first(ID, [*PLAIN_IDS, *QUERY_IDS])
    if not (columns.all_for(POSITIVES) or columns.all_for(PASSAGES)):
        columns.give_first(ID, ["docid"])  # beside a passage, this would be the passage's id
        columns.take_back(LABEL)
        return
    if not columns.all_for(NEGATIVES):  # beside negatives, a score is a teacher's margin and not a label
        columns.give_first(LABEL, LABELS)
    if named.title_column:  # the flag may be meant for the corpus alone, so the column need not be here
        columns.give_first(TITLE, [named.title_column, name_key(named.title_column)])
