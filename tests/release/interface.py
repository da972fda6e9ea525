"""Lists the public interface of whichever `triptych` is imported, and compares two such lists.

A list maps each owner (a function, a command, a config) to its members (parameters, flags, fields), and each member to
the facts about it that a caller may rely on, such as its position or its default.
"""

import argparse
import dataclasses
import inspect
import json
import shutil
from contextlib import closing
from importlib import import_module
from typing import get_type_hints

from release.observations import BYTE_MAMBA, DPR, MIMIR, REQUESTS, command

from triptych.cli import build_parser

FUNCTIONS = """
    initialising.initialise check_round_trip.check push_to_hub.push exporting.export
    decisions.training.train decisions.calibration.calibrate decisions.serving.decide decisions.evaluation.evaluate
    decisions.importing.import_release
    retrieval.training.train retrieval.mining.mine retrieval.indexing.build_index retrieval.evaluation.evaluate
    retrieval.importing.import_checkpoint retrieval.searching.Index retrieval.searching.Index.search
    retrieval.searching.Index.search_all retrieval.searching.Index.passages retrieval.searching.Index.close
    byte_lm.training.train byte_lm.scoring.score byte_lm.sampling.generate_bytes
"""
SETTINGS = """
    options.FileOptions options.RunOptions
    decisions.settings.TableTask decisions.settings.Recipe decisions.settings.Guarantee
    retrieval.settings.Sources retrieval.settings.Recipe retrieval.settings.Mining retrieval.settings.Indexing
    byte_lm.settings.Recipe byte_lm.settings.Sampling
"""
CONFIGS = {
    "mimir": "configuration_mimir.MimirConfig",
    "dpr": "configuration_dpr.DPRConfig",
    "byte_mamba": "configuration_byte_mamba.ByteMambaConfig",
}
KEYED_BY_DATA = ("probabilities",)  # its keys are the user's options, not fields
REQUIRED = "required"


def _find(dotted):
    parts = dotted.split(".")
    length = 2 if parts[0] in ("decisions", "retrieval", "byte_lm", *CONFIGS) else 1
    found = import_module(".".join(["triptych", *parts[:length]]))
    for name in parts[length:]:
        found = getattr(found, name)
    return found


def installed_class(package, auto_class):
    """The installed class that does the job of an Auto class, or of a pipeline's task, for this model."""
    config = _find(f"{package}.{CONFIGS[package]}")()
    pipelines = {task: entry["impl"] for task, entry in getattr(config, "custom_pipelines", {}).items()}
    return _find(f"{package}.{(config.auto_map | pipelines)[auto_class]}")


def _default(value):
    is_plain_settings = dataclasses.is_dataclass(value) and value == type(value)()
    return f"default {type(value).__name__}()" if is_plain_settings else f"default {value!r}"


def parameters_of(function):
    members = {}
    parameters = [item for item in inspect.signature(function).parameters.values() if item.name != "self"]
    for position, item in enumerate(parameters, 1):
        if item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD):
            members["*" if item.kind == item.VAR_POSITIONAL else "**"] = ["any others"]
            continue
        facts = [] if item.kind == item.KEYWORD_ONLY else [f"position {position}"]
        facts += [] if item.kind == item.POSITIONAL_ONLY else ["by name"]
        members[item.name] = [*facts, REQUIRED if item.default is item.empty else _default(item.default)]
    return members


def _attributes(kind):
    """Of a result. A named tuple can also be unpacked, so there the positions and the length count."""
    if dataclasses.is_dataclass(kind):
        return {item.name: [] for item in dataclasses.fields(kind)}
    return {name: [f"position {position} of {len(kind._fields)}"] for position, name in enumerate(kind._fields, 1)}


def python_interface():
    listed = {f"function {name}": parameters_of(_find(name)) for name in FUNCTIONS.split()}
    listed |= {f"settings {name}": parameters_of(_find(name)) for name in SETTINGS.split()}
    for name in ("check_round_trip.check", "push_to_hub.push"):
        listed[f"result of {name}"] = _attributes(get_type_hints(_find(name))["return"])
    for package, name in CONFIGS.items():
        config, model = _find(f"{package}.{name}"), installed_class(package, "AutoModel")
        ours = [base for base in config.__mro__ if base.__module__.startswith("triptych")]
        own = {field for base in ours for field in inspect.get_annotations(base)}
        listed[f"config {package}"] = {
            item.name: [_default(item.default)] for item in dataclasses.fields(config) if item.name in own
        }
        methods = ["forward", "set_precision", *(["encode_questions", "encode_passages"] if package == "dpr" else [])]
        listed[f"model {package}"] = {name: [] for name in (*methods, "precision") if hasattr(model, name)}
        listed |= {f"method {package} model.{name}": parameters_of(getattr(model, name)) for name in methods}
        output = get_type_hints(model.forward)["return"].__args__[0]
        listed[f"result of {package} model.forward"] = _attributes(output)
    listed["method mimir processor()"] = parameters_of(installed_class("mimir", "AutoProcessor").__call__)
    listed["method mimir pipeline()"] = parameters_of(installed_class("mimir", "decide").__call__)
    return listed


def command_interface(parser=None, name="triptych"):
    members, below, position = {}, {}, 0
    for action in (parser or build_parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, subparser in action.choices.items():
                below |= command_interface(subparser, f"{name} {word}")
        elif not isinstance(action, argparse._HelpAction):
            facts = [{0: "no value", None: "one value", "?": "one value", "+": "several values"}[action.nargs]]
            facts += [f"accepts {choice}" for choice in action.choices or ()]
            facts += [REQUIRED] if action.required else []
            facts += [_default(action.default)] if action.nargs != 0 and action.default is not None else []
            position += not action.option_strings
            members |= dict.fromkeys(action.option_strings or [f"argument {position}"], facts)
    return {f"command {name}": members} | below


def _field_paths(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _field_paths(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield path + key
            if key not in KEYED_BY_DATA:
                yield from _field_paths(item, f"{path}{key}.")


def _write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def _mimir_outputs(root):
    from triptych.decisions.calibration import calibrate
    from triptych.decisions.settings import Guarantee

    data, model = root / "data", shutil.copytree(root / MIMIR, root / "recalibrated")
    estimates = [REQUESTS[-1] | {"context": f"Order {number}", "label": number} for number in range(1, 41)]
    calibrations = calibrate(model, _write_lines(root / "estimates.jsonl", estimates), guarantee=Guarantee(risk=0.5))
    long_question = {"context": "Tea.", "decision": {"type": "yes_no", "question": "Is it so? " * 40}}
    requests = _write_lines(root / "odd.jsonl", [*REQUESTS, long_question, {"decision": "not one"}])
    return {
        "calibrate()": list(calibrations.values()),
        "mimir decide": [
            *command("mimir", "decide", model, requests, status=1),
            *command("mimir", "decide", root / MIMIR, data / "requests.csv"),
        ],
        "mimir eval": command("mimir", "eval", model, data / "labelled.jsonl", "--json"),
    }


def _dpr_outputs(root):
    from triptych.retrieval.mining import mine

    model, pairs, index, run = root / DPR, root / "data" / "pairs.jsonl", root / "new-index", root / "run.trec"
    outputs = {
        "dpr index": command("dpr", "index", model, root / "data" / "new-corpus.jsonl", "--out", index, "--json"),
        "dpr search QUERY": command("dpr", "search", index, "bees", "--json"),
        "dpr search --queries": command("dpr", "search", index, "--queries", pairs, "--json"),
        "mine()": mine(model, pairs, root / "mined.jsonl"),
        "dpr mine": [json.loads(line) for line in (root / "mined.jsonl").read_text(encoding="utf-8").splitlines()],
    }
    command("dpr", "eval", model, pairs, "--run", run, "--no-bm25")
    return outputs | {"dpr eval": command("dpr", "eval", model, pairs, "--compare", run, "--json")}


def output_interface(root):
    """Runs each command that writes JSON, on the fixtures unpacked in `root`."""
    from triptych.retrieval.searching import Index

    outputs = _mimir_outputs(root) | _dpr_outputs(root)
    outputs["byte-mamba score"] = command("byte-mamba", "score", root / BYTE_MAMBA, root / "data/prose.txt", "--json")
    listed = {f"output of {name}": {path: [] for path in _field_paths(value)} for name, value in outputs.items()}
    with closing(Index(root / "new-index")) as index:
        hit = index.search("bees")[0]
    return listed | {"result Hit": _attributes(type(hit)), "result Passage": _attributes(type(hit.passage))}


def as_text(listed):
    lines = ["# The release's public interface, as make_fixtures.py listed it. Today's may only add to it."]
    for owner, members in listed.items():
        lines += ["", owner]
        lines += [f"    {name}: {'; '.join(facts)}".removesuffix(": ") for name, facts in members.items()]
    return "\n".join(lines) + "\n"


def from_text(text):
    listed = {}
    for line in text.splitlines()[1:]:
        if line.startswith(" "):
            name, _, facts = line.strip().partition(": ")
            next(reversed(listed.values()))[name] = facts.split("; ") if facts else []
        elif line:
            listed[line] = {}
    return listed


def breaks(released, today):
    """What a program written against `released` would trip over. A new member is fine, unless it is required."""
    found = []
    for owner, members in released.items():
        if owner not in today:
            found.append(f"{owner} is gone")
            continue
        for name, facts in members.items():
            if name not in today[owner]:
                found.append(f"{owner}: {name} is gone")
            elif lost := [fact for fact in facts if fact not in (REQUIRED, *today[owner][name])]:
                found.append(f"{owner}: {name} has lost '{'; '.join(lost)}'")
        for name, facts in today[owner].items():
            if REQUIRED in facts and REQUIRED not in members.get(name, ()):
                found.append(f"{owner}: {name} is now required")
    return found
