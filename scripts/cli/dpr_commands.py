"""The `triptych dpr` commands. Each imports its work inside its handler, so that `--help` does not wait for torch."""

import sys
import textwrap
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from triptych.cli.flags import Commands, add_command, add_device_and_precision, read_options
from triptych.cli.terminal import one_line, print_figures, print_json, printable
from triptych.errors import UserError
from triptych.options import FileOptions, RunOptions
from triptych.retrieval.settings import Indexing, Mining, QueryColumns, Recipe, Sources

if TYPE_CHECKING:
    from triptych.retrieval.searching import Hit

SUMMARY = "train the retriever, index documents and search them"
EXCERPT_CHARACTERS = 300


def _train(arguments: Namespace) -> None:
    from triptych.retrieval.training import train

    figures = train(
        arguments.data,
        arguments.out,
        encoder=arguments.encoder,
        start=arguments.start,
        eval_data=arguments.eval_data,
        sources=read_options(arguments, Sources),
        recipe=read_options(arguments, Recipe),
        run=read_options(arguments, RunOptions),
        files=read_options(arguments, FileOptions),
    )
    print_figures(figures)


def _mine(arguments: Namespace) -> None:
    from triptych.retrieval.mining import mine

    counts = mine(
        arguments.model,
        arguments.data,
        arguments.out,
        index=arguments.index,
        precision=arguments.precision,
        device=arguments.device,
        overwrite=arguments.overwrite,
        mining=read_options(arguments, Mining),
        sources=read_options(arguments, Sources),
        files=read_options(arguments, FileOptions),
    )
    print_figures(counts)


def _index(arguments: Namespace) -> None:
    from triptych.retrieval.indexing import build_index

    change = build_index(
        arguments.model,
        arguments.corpus,
        arguments.out,
        precision=arguments.precision,
        device=arguments.device,
        indexing=read_options(arguments, Indexing),
        files=read_options(arguments, FileOptions),
    )
    print_figures(change, arguments.json)


def print_hits(hits: Sequence["Hit"]) -> None:
    for rank, (score, passage) in enumerate(hits, 1):
        where = f"{passage.file}:{passage.line}" if passage.file else passage.id
        print(f"{rank:2}. {score:.3f}  {one_line(where)}  {one_line(passage.title)}")
        excerpt = one_line(passage.text[:EXCERPT_CHARACTERS]) + "…" * (len(passage.text) > EXCERPT_CHARACTERS)
        print(textwrap.indent(textwrap.fill(excerpt, 100), "    "))


def _search(arguments: Namespace) -> None:
    if (arguments.query is None) == (arguments.queries is None):
        raise UserError("give either a QUERY or --queries FILE")
    if arguments.query is not None and not arguments.query.strip():
        raise UserError("the QUERY is empty")
    from triptych.retrieval.data.questions import read_questions
    from triptych.retrieval.data.trec import run_lines
    from triptych.retrieval.searching import Index

    questions = []
    if arguments.queries is not None:
        named = Sources(query_column=arguments.query_column, query_id_column=arguments.query_id_column)
        questions = read_questions(arguments.queries, read_options(arguments, FileOptions), "nothing", named).questions
    texts = [question.text for question in questions] or [arguments.query]
    with Index(arguments.index, arguments.model, precision=arguments.precision, device=arguments.device) as index:
        for number, hits in enumerate(index.search_all(texts, arguments.k, arguments.probes)):
            listed = [{"rank": rank, "score": hit.score} | hit.passage._asdict() for rank, hit in enumerate(hits, 1)]
            if arguments.json:
                print_json({"id": questions[number].id, "hits": listed} if questions else listed)
            elif questions:
                scores = {hit.passage.id: hit.score for hit in hits}
                sys.stdout.writelines(map(printable, run_lines(questions[number].id, scores)))
            else:
                print_hits(hits)


def _evaluate(arguments: Namespace) -> None:
    from triptych.retrieval.evaluation import evaluate

    figures = evaluate(
        arguments.model,
        arguments.data,
        index=arguments.index,
        precision=arguments.precision,
        device=arguments.device,
        ignore_identical_ids=arguments.ignore_identical_ids,
        bm25=arguments.bm25,
        run_file=arguments.run_file,
        compare=arguments.compare,
        sources=read_options(arguments, Sources),
        files=read_options(arguments, FileOptions),
    )
    print_figures(figures, arguments.json)


def _import(arguments: Namespace) -> None:
    from triptych.retrieval.importing import import_checkpoint

    folder = import_checkpoint(
        arguments.source,
        arguments.out,
        context=arguments.context,
        encoder=arguments.encoder,
        params=arguments.params,
        overwrite=arguments.overwrite,
    )
    print(f"Wrote {one_line(folder)}")


def add_commands(commands: Commands) -> None:
    summary = "train on questions and their passages"
    train = add_command(commands, "train", summary, _train, Sources, Recipe, RunOptions, FileOptions)
    train.add_argument("data", metavar="DATA", help="a BEIR folder, DPR or SQuAD JSON, JSON Lines, or a table of pairs")
    train.add_argument("--out", required=True, metavar="DIR", help="the folder for the trained model")
    start = train.add_mutually_exclusive_group()
    start.add_argument("--encoder", metavar="ID", help="a pretrained encoder (default: all-MiniLM-L6-v2)")
    start.add_argument("--from", dest="start", metavar="DIR", help="a DPR model to go on training")
    train.add_argument("--eval", dest="eval_data", metavar="DATA", help="questions to measure the result on")

    mine = add_command(commands, "mine", "find hard negatives to train on", _mine, Mining, Sources, FileOptions)
    index = add_command(commands, "index", "make or update an index of a corpus", _index, Indexing, FileOptions)
    search = add_command(commands, "search", "find the best passages in an index", _search, QueryColumns, FileOptions)
    evaluate = add_command(commands, "eval", "measure a model beside BM25", _evaluate, Sources, FileOptions)
    for parser in (mine, index, evaluate):
        parser.add_argument("model", metavar="DIR", help="a DPR model: a folder, or a repo id")
    for parser in (mine, evaluate):
        parser.add_argument("data", metavar="DATA", help="questions, in any format that `train` reads")
        parser.add_argument("--index", metavar="INDEX", help="an index to search, in place of embedding the corpus")
    for parser in (index, search, evaluate):
        parser.add_argument("--json", action="store_true", help="print JSON")
    for parser in (mine, index, search, evaluate):
        add_device_and_precision(parser, "the index's, or float32")
    mine.add_argument("--out", required=True, metavar="FILE", help="JSON Lines that `train` reads")
    mine.add_argument("--overwrite", action="store_true", help="replace that file")
    index.add_argument("corpus", nargs="?", metavar="CORPUS", help="a BEIR folder, JSON Lines, a table, or text files")
    index.add_argument("--out", required=True, metavar="INDEX", help="the folder of the index")
    search.add_argument("index", metavar="INDEX")
    search.add_argument("query", nargs="?", metavar="QUERY")
    search.add_argument("--queries", metavar="FILE", help="search for each of these, and print a TREC run")
    search.add_argument("-k", type=int, default=10, metavar="N", help="passages for each query (default: 10)")
    search.add_argument("--probes", type=int, metavar="N", help="how many of an approximate index's lists to read")
    search.add_argument("--model", metavar="DIR", help="where the index's model is now, if it has moved")
    evaluate.add_argument("--ignore-identical-ids", action="store_true", help="drop a hit that has its query's id")
    evaluate.add_argument(
        "--no-bm25", dest="bm25", action="store_false", help="leave out BM25, which holds the corpus in memory"
    )
    evaluate.add_argument("--run", dest="run_file", metavar="FILE", help="save the model's TREC run")
    evaluate.add_argument("--compare", metavar="FILE", help="measure another system's TREC run too")

    importer = add_command(commands, "import", "convert a transformers, Facebook or Cerebras checkpoint", _import)
    importer.add_argument("source", metavar="SOURCE", help="a torch file, or transformers' question encoder")
    importer.add_argument("out", metavar="OUT")
    importer.add_argument("--context", metavar="DIR", help="transformers' context encoder")
    importer.add_argument(
        "--encoder", metavar="ID", help="the BERT that it was trained from (default: bert-base-uncased)"
    )
    importer.add_argument("--params", metavar="FILE", help="a Cerebras run's YAML")
    importer.add_argument("--overwrite", action="store_true", help="replace a folder that import did not make")
