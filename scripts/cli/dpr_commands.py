"""The `triptych dpr` commands. Each imports its work inside its handler, so that `--help` does not wait for torch."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from functools import partial

from triptych.cli.flags import Commands, add_command, add_placement, run_function
from triptych.cli.terminal import one_line, print_figures
from triptych.options import PRESETS, ConfigOptions, FileOptions, RunOptions
from triptych.retrieval.settings import RERANK_DEPTH, Adapting, Indexing, Mining, QueryColumns, Recipe, Sources

SUMMARY = "train the retriever, index documents and search them"


def _run(function: str, arguments: Namespace, **given: object) -> None:
    """Calls a function of `triptych.retrieval`, and prints its figures. Under torchrun, the first process does that."""
    figures = run_function(f"retrieval.{function}", arguments, **given)
    from triptych.trainer.batch_order import rank  # only now, so that a wrong flag does not wait for torch

    as_json = getattr(arguments, "json", False)
    if "left_out" in figures and not as_json:  # the log has named those files
        figures["left_out"] = len(figures["left_out"])
    if rank() == 0:
        print_figures(figures, as_json)


_train, _evaluate = partial(_run, "training:train"), partial(_run, "evaluation:evaluate")
_mine, _index = (partial(_run, function, distributed=True) for function in ("mining:mine", "indexing:build_index"))


def _adapt(arguments: Namespace) -> None:
    _run("adapting:adapt", arguments, corpus=arguments.corpus_to_learn)  # `--corpus` has the name `corpus`


def _search(arguments: Namespace) -> None:
    run_function("cli.dpr_search:search_index", arguments, flags=arguments)


def _import(arguments: Namespace) -> None:
    print(f"Wrote {one_line(run_function('retrieval.importing:import_checkpoint', arguments))}")


def add_optional_argument(parser: ArgumentParser, name: str, description: str) -> None:
    """With `nargs="?"`, Python 3.11 would refuse it after a flag, as in `search INDEX --hybrid QUERY`."""
    parser.add_argument(name, metavar=f"[{name.upper()}]", help=description).required = False


def add_pooler(parser: ArgumentParser) -> None:
    as_field, description = "pooler_type={}".format, "DPR's cls, mean or ffn_pooler (default: the encoder's own)"
    parser.add_argument("--pooler", dest="set", action="append", type=as_field, metavar="NAME", help=description)


def add_ranking(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--hybrid",
        action=BooleanOptionalAction,
        help="use keywords and vectors together (default: as the index has it, or both)",
    )
    parser.add_argument(
        "--keyword-weight",
        type=float,
        metavar="SHARE",
        help="a fixed share of a hybrid score for the keywords (default: as the index has it, or by the question)",
    )
    parser.add_argument("--rerank", metavar="MODEL", help="a cross-encoder that orders the best hits")
    parser.add_argument(
        "--rerank-depth", type=int, default=RERANK_DEPTH, metavar="N", help="how many it orders (default: %(default)s)"
    )


def add_filters(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--where", action="append", metavar="KEY=VALUE", help="only passages with this metadata; may be repeated"
    )
    parser.add_argument("--path", action="append", metavar="GLOB", help="only files that match; may be repeated")
    parser.add_argument("-k", type=int, default=10, metavar="N", help="passages for each query (default: 10)")


def add_commands(commands: Commands) -> None:
    summary = "train on questions and their passages"
    train = add_command(commands, "train", summary, _train, Sources, Recipe, ConfigOptions, RunOptions, FileOptions)
    train.add_argument("data", metavar="DATA", help="a BEIR folder, DPR or SQuAD JSON, JSON Lines, or a table of pairs")
    train.add_argument("--out", required=True, metavar="DIR", help="the folder for the trained model")
    train.add_argument("--preset", choices=PRESETS, help="tiny and release have random weights (default: small)")
    add_pooler(train)
    start = train.add_mutually_exclusive_group()
    start.add_argument("--encoder", metavar="ID", help="an encoder (default: granite-embedding-small-english-r2)")
    start.add_argument("--multilingual", action="store_true", help="start from an encoder for many languages")
    start.add_argument("--from", dest="start", metavar="DIR", help="a DPR model to go on training")

    summary = "fit a retriever to documents, with no questions"
    adapt = add_command(commands, "adapt", summary, _adapt, Adapting, Sources, RunOptions, FileOptions)
    adapt.add_argument("model", metavar="DIR", help="a DPR model: a folder, or a repo id")
    adapt.add_argument("corpus_to_learn", metavar="CORPUS", help="what `index` reads, or an index that DIR made")
    adapt.add_argument("--out", required=True, metavar="OUT", help="the folder for the adapted model")
    for parser in (train, adapt):
        parser.add_argument("--eval", dest="eval_data", metavar="DATA", help="questions to measure the result on")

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
        add_placement(parser, "the index's, or int8 on a CPU", "the index's, or the fastest here")
    for parser in (search, evaluate):
        add_ranking(parser)
    mine.add_argument("--out", required=True, metavar="FILE", help="JSON Lines that `train` reads")
    mine.add_argument("--overwrite", action="store_true", help="replace that file")
    add_optional_argument(index, "corpus", "a folder of documents, one file, or a BEIR folder")
    index.add_argument("--out", required=True, metavar="INDEX", help="the folder of the index")
    search.add_argument("index", metavar="INDEX")
    add_optional_argument(search, "query", "if left out, each line of standard input is one")
    add_filters(search)
    search.set_defaults(chooses_bars=True)
    search.add_argument("--queries", metavar="FILE", help="search for each of these, and print a TREC run")
    search.add_argument("--probes", type=int, metavar="N", help="how many of an approximate index's lists to read")
    search.add_argument("--model", metavar="DIR", help="where the index's model is now, if it has moved")
    evaluate.add_argument("--ignore-identical-ids", action="store_true", help="drop a hit that has its query's id")
    evaluate.add_argument(
        "--no-bm25", dest="bm25", action="store_false", help="leave out BM25, which holds the corpus in memory"
    )
    evaluate.add_argument("--run", dest="run_file", metavar="FILE", help="save the model's TREC run")
    evaluate.add_argument("--overwrite", action="store_true", help="replace the file of --run")
    evaluate.add_argument("--compare", metavar="FILE", help="measure another system's TREC run too")

    importer = add_command(commands, "import", "convert a transformers, Facebook or Cerebras checkpoint", _import)
    importer.add_argument("source", metavar="SOURCE", help="a torch file, or transformers' question encoder")
    importer.add_argument("out", metavar="OUT")
    importer.add_argument("--context", metavar="DIR", help="transformers' context encoder")
    importer.add_argument("--encoder", metavar="ID", help="the BERT that it started from (default: bert-base-uncased)")
    importer.add_argument("--params", metavar="FILE", help="a Cerebras run's YAML")
    importer.add_argument("--overwrite", action="store_true", help="replace the model that OUT holds")
