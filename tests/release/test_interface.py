"""What the user docs of 0.3.0 show keeps working. Anything that they do not show may change."""

import inspect
import re
from pkgutil import resolve_name

import pytest
from release.examples import ALL_TYPES, BYTE_MAMBA, DPR, MIMIR, command

from triptych.cli import main

pytestmark = pytest.mark.parametrize("release", ["0.3.0"])

FILES = "--encoding --delimiter --columns --decimal --date-order --first-year --sheet --quotes"
RUN = """--out --eval --epochs --max-steps --max-minutes --batch-size --learning-rate --seed --device
    --no-mixed-precision --gradient-checkpointing --checkpoint-minutes --overwrite"""
PLACE = "--device --precision --backend"
ASK = f"{FILES} {PLACE} --task --options --options-file --levels --text --question --type"
CORPUS = "--id-column --title-column --text-column --include --exclude --cut-rows --passage-characters"
CORPUS += " --no-ignore"
PAIRS = f"""{FILES} {CORPUS} --query-column --query-id-column --split --corpus --qrels --passage-column
    --negative-column --answer-column --label-column --min-score --positive-label"""
SEARCH = f"{PLACE} --json --hybrid --no-hybrid --keyword-weight --rerank --rerank-depth"
COMMANDS = {
    "demo": "--out --overwrite",
    "init": "--preset --encoder --weights --multilingual --reader --seed --overwrite",
    "check": "--trust-remote-code --revision",
    "push": "--private --public --revision --code-only --dry-run --message",
    "export": "--precision --overwrite",
    "ask": f"{FILES} {PLACE} --options --options-file --levels --type --text --model --json --out --overwrite",
    "search": f"{FILES} {SEARCH} --include --exclude --no-ignore --forget --where --path -k --model --multilingual",
    "logs": "--normal --save --model --json --all --html --overwrite",
    "serve": f"{PLACE} --host --port --queue --max-body",
    "mcp": PLACE,
    "mimir train": f"""{FILES} {RUN} --label --text --ignore --as-text --type --question --question-column --options
        --low --high --preset --quick --trained-layers --holdout --group --time --risk --coverage --tolerance
        --encoder --from --task --options-file --levels --keep --multilingual --reader --allow-forgetting""",
    "mimir calibrate": f"{FILES} {PLACE} --risk --coverage --tolerance --task --group --label --overwrite",
    "mimir decide": ASK,
    "mimir eval": f"{ASK} --json --plots --errors",
    "mimir suggest": f"{ASK} --count --out --random",
    "mimir import": "",
    "dpr train": f"""{PAIRS} {RUN} --negatives --towers --split-at --mutual --gradient-caching --encoder --from
        --temperature --holdout --multilingual""",
    "dpr adapt": f"{PAIRS} {RUN} --size --weight --questions",
    "dpr mine": f"{PAIRS} {PLACE} --out --negatives --min-rank --max-rank --margin --index",
    "dpr index": f"{FILES} {CORPUS} {PLACE} --out --kind --hybrid --no-hybrid --remove --sync --overwrite --json",
    "dpr search": f"{FILES} {SEARCH} --where --path --queries -k --probes --model",
    "dpr eval": f"{PAIRS} {SEARCH} --index --ignore-identical-ids --no-bm25 --run --compare",
    "dpr import": "--context --encoder --params",
    "byte-mamba train": f"{RUN} --preset --window --fsdp --from --optimizer",
    "byte-mamba generate": "--device --precision --max-bytes --temperature --ignore-eos --seed --raw",
    "byte-mamba score": """--device --precision --json --lines --top --rank-by --in-context --digits-alike --adapt
        --html""",
    "byte-mamba pools": "--device --precision --html",
}

# Each name in `triptych`, with the keyword arguments that the docs give it.
PYTHON_NAMES = {
    "UserError": "",
    "initialising.initialise": "",
    "check_round_trip.check": "",
    "push_to_hub.push": "",
    "exporting.export": "",
    "options.FileOptions": "encoding delimiter columns sheet quotes decimal date_order first_year",
    "options.RunOptions": "",
    "decisions.settings.TableTask": "",
    "decisions.settings.Recipe": "",
    "decisions.settings.Guarantee": "",
    "decisions.asking.ask": "options levels out",
    "decisions.training.train": "files",
    "decisions.calibration.calibrate": "files device precision backend",
    "decisions.serving.decide": "files device precision backend",
    "decisions.evaluation.evaluate": "files device precision backend errors",
    "decisions.suggesting.suggest": "files device precision backend count",
    "decisions.importing.import_release": "",
    "retrieval.settings.Sources": "",
    "retrieval.settings.Recipe": "",
    "retrieval.settings.Adapting": "",
    "retrieval.settings.Mining": "",
    "retrieval.settings.Indexing": "cut_rows",
    "retrieval.training.train": "files",
    "retrieval.adapting.adapt": "files",
    "retrieval.mining.mine": "files device precision backend distributed",
    "retrieval.indexing.build_index": "files device precision backend distributed",
    "retrieval.evaluation.evaluate": "files device precision backend",
    "retrieval.importing.import_checkpoint": "",
    "retrieval.searching.Index": "device precision backend rerank",
    "retrieval.searching.Index.search": "k hybrid where path",
    "retrieval.searching.Index.search_all": "k hybrid where path by_document",
    "retrieval.searching.Index.create": "",
    "retrieval.searching.Index.add": "",
    "retrieval.searching.Index.remove": "",
    "retrieval.folder_search.open_folder": "",
    "retrieval.folder_search.forget": "",
    "retrieval.langchain.TriptychRetriever": "index k hybrid where path",
    "byte_lm.settings.Recipe": "",
    "byte_lm.settings.Sampling": "max_bytes temperature seed",
    "byte_lm.settings.LineScoring": "top",
    "byte_lm.findings.examine": "normal model",
    "byte_lm.findings.learn": "normal save",
    "byte_lm.findings.watch": "log model",
    "byte_lm.training.train": "",
    "byte_lm.scoring.score": "device",
    "byte_lm.lines.score_lines": "device",
    "byte_lm.sampling.generate_bytes": "",
}

CONFIG_FIELDS = {
    "mimir.configuration_mimir.MimirConfig": """width head_size feedforward_hidden latents slots iterations
        serving_step trained_layers value_bins histogram_bins question_cap chunk_tokens crossing_tokens
        crossing_options match reader use_typed_values max_options max_levels max_context_tokens format_version""",
    "dpr.configuration_dpr.DPRConfig": """encoder ctx_encoder use_biencoder pooler_type pooler_activation
        projection_dim normalize truncate_dim similarity token_vector_size token_vector_weight mutual_information
        softmax_temperature question_prefix passage_prefix lower_case max_question_length max_passage_length
        title_format format_version""",
    "byte_mamba.configuration_byte_mamba.ByteMambaConfig": """hidden_size ngram_lengths ngram_rows ngram_size
        light_context head_size light_decoder byte_blocks decoder_layers level_sizes levels_used d_state headdim
        min_pool max_pool close_threshold close_rates midpoint_weight quota_window quota_limit quota_length
        controller_gain format_version""",
}


def missing(wanted, present):
    return [name for name in wanted.split() if name not in present]


def test_commands_keep_their_flags(release, capsys):
    for name, flags in COMMANDS.items():
        with pytest.raises(SystemExit, match="0"):
            main([*name.split(), "--help"])
        assert not missing(flags, re.findall(r"-[-\w]+", capsys.readouterr().out)), name


def test_python_names_keep_their_keywords(release):
    for name, keywords in PYTHON_NAMES.items():
        found = resolve_name(f"triptych.{name}")
        assert not keywords or not missing(keywords, inspect.signature(found).parameters), name


def test_configs_keep_their_fields(release):
    for name, fields in CONFIG_FIELDS.items():
        assert not missing(fields, dir(resolve_name(f"triptych.{name}")())), name


@pytest.mark.slow
def test_json_keeps_its_fields(scratch):
    """`test_stored_formats.py` compares the fields of `decide`, `index` and `score` too, and their values."""
    data, index = scratch / "data", [scratch / "indexes" / "exact", "--model", scratch / DPR]
    [figures] = command("mimir", "eval", scratch / MIMIR, data / "unseen.csv", "--json")
    assert not missing("option rows answered precision recall f1", figures["options"][0])
    assert not missing("label answer rows", figures["confusions"][0])

    requests = (data / "requests.jsonl").read_text().replace("Charged twice", "Charged again")
    (data / "new.jsonl").write_text(requests + requests.replace("12.5", "40"))
    tasks = command("mimir", "eval", scratch / ALL_TYPES, data / "new.jsonl", "--json")[0]["tasks"]
    for task, fields in {"multi_choice": "macro_f1 micro_f1", "rank": "mrr ndcg", "estimate": "mae rmse"}.items():
        assert not missing(fields, tasks[task])

    [suggestion] = command("mimir", "suggest", scratch / MIMIR, data / "requests.csv", "--count", 1)
    assert not missing("id line answer uncertainty out_of_scope row", suggestion)
    [[hit]] = command("dpr", "search", *index, "honey", "-k", 1, "--json")
    assert not missing("rank score id title text file line page document metadata", hit)
    [figures] = command("dpr", "eval", scratch / DPR, data / "pairs.jsonl", "--hybrid", "--json")
    assert not missing("nDCG@10 recall@10 recall@100 MRR MAP answer@1 vectors bm25", figures)
    [line] = command("byte-mamba", "score", scratch / BYTE_MAMBA, data / "prose.txt", "--lines", "--json")
    assert not missing("line text bytes bits bits_per_byte span oddness unscored_bytes", line)
    assert not missing("bits text start end", line["span"])
