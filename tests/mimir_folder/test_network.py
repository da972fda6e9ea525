import datetime
import logging

import pytest
import torch
from safetensors.torch import load_file
from support import GOLDENS, ROOT, close, edit_weights, read_json, with_prefix
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModel

from triptych.mimir.modeling_mimir import (
    DECISION_TYPES,
    INPUTS,
    MASKS,
    Inputs,
    MimirConfig,
    MimirModel,
    bin_features,
    days_since_1970,
)

TINY = GOLDENS / "mimir" / "tiny"
CASES = sorted(path.stem for path in TINY.glob("*.safetensors") if path.stem != "model")


def case(name):
    tensors = load_file(TINY / f"{name}.safetensors")
    return with_prefix(tensors, "in."), with_prefix(tensors, "out.")


@pytest.fixture
def model():
    config = AutoConfig.from_pretrained(ROOT / "mimir", trust_remote_code=True, **read_json(TINY / "sizes.json"))
    model = AutoModel.from_config(config, trust_remote_code=True)
    model.load_state_dict(load_file(TINY / "model.safetensors"), strict=True)
    return model.eval()


@pytest.mark.parametrize("name", CASES)
def test_both_paths_match_the_goldens(model, name):
    inputs, expected = case(name)
    for output in (model(**inputs), model.forward_padded(Inputs(**inputs))):
        assert set(output) == set(expected)
        for key in expected:
            close(output[key], expected[key])


def test_release_names_and_shapes():
    with torch.device("meta"):
        model = MimirModel(MimirConfig.from_pretrained(ROOT / "mimir"))
    expected = dict(line.split("\t") for line in (GOLDENS / "mimir/release_tensors.tsv").read_text().splitlines())
    assert {name: "x".join(map(str, tensor.shape)) for name, tensor in model.state_dict().items()} == expected
    assert model.num_parameters() == 418_851_012


def test_positional_inputs_integer_masks_and_tuples(model):
    inputs, expected = case("one_of_each")
    output = model(*(inputs[name].long() if name in MASKS else inputs[name] for name in INPUTS), return_dict=False)
    order = ("utilities", "thresholds", "abstain", "ordinal_score", "histogram_logits", "evidence", "workspace")
    close(output, tuple(expected[name] for name in order))


def test_derived_fields_must_agree():
    assert MimirConfig(heads=8, encoder_width=1024, injection_layer=14).heads == 8
    for field, value in [("heads", 7), ("injection_layer", 3), ("trained_layers", 29), ("head_size", 60)]:
        with pytest.raises(ValueError, match=field):
            MimirConfig.from_pretrained(ROOT / "mimir", **{field: value})


@pytest.mark.slow
def test_an_absent_head_is_fresh_and_warned_of(model, tmp_path, caplog):
    model.save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if k.startswith("encoder.")})
    logging.getLogger("transformers").addHandler(caplog.handler)
    loaded = AutoModel.from_pretrained(tmp_path, trust_remote_code=True)
    logging.getLogger("transformers").removeHandler(caplog.handler)
    assert "untrained" in caplog.text
    close(loaded.encoder.state_dict(), model.encoder.state_dict(), 0)
    zero = (
        "attention.output.weight",
        "down.weight",
        "relation.weight",
        "support.weight",
        "contradict.weight",
        "values.output.weight",
        "bias",
    )
    for name, tensor in loaded.head.state_dict().items():
        assert tensor.isfinite().all() and tensor.any() != name.endswith(zero), name
        assert not name.endswith("norm.weight") or (tensor == 1).all()
    close(loaded.head.reasoner.slots @ loaded.head.reasoner.slots.T, torch.eye(3))
    assert all(tensor.isfinite().all() for tensor in loaded(**case("one_of_each")[0]).values())


def test_a_partly_absent_head_is_an_error(model, tmp_path):
    model.save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if k != "head.roles.weight"})
    with pytest.raises(ValueError, match=r"head\.roles\.weight"):
        AutoModel.from_pretrained(tmp_path, trust_remote_code=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_every_dtype_works_with_typed_values(model, tmp_path, dtype):
    inputs, expected = case("spellings")
    edges = model.head.typed_values.day_edges.clone()
    model.save_pretrained(tmp_path)
    for cast in (AutoModel.from_pretrained(tmp_path, trust_remote_code=True, dtype=dtype), model.to(dtype)):
        close(cast.head.typed_values.day_edges, edges, 0)
        close(cast(**inputs).utilities, expected["utilities"], 0.15)


@pytest.mark.parametrize("value", [-1, 10**6])
@pytest.mark.parametrize(
    "name",
    [
        "chunk_ids",
        "chunk_record",
        "question_length",
        "key_chunk",
        "key_position",
        "candidate_ids",
        "candidate_index",
        "decision_type",
        "typed_kind",
        "typed_chunk",
        "typed_position",
    ],
)
def test_a_bad_index_is_named(model, name, value):
    inputs, _ = case("one_of_each")
    inputs[name].view(-1)[0] = value
    with pytest.raises(ValueError, match=name):
        model(**inputs)


def test_no_candidate_rows_is_an_error(model):
    inputs, _ = case("choice")
    with pytest.raises(ValueError, match="candidate_ids"):
        model(
            **inputs | {name: inputs[name][:0] for name in ("candidate_ids", "candidate_mask", "candidate_text_mask")}
        )


@pytest.mark.slow
def test_export_generalises_to_other_shapes(model):
    inputs, _ = case("one_of_each")
    shapes = {name: dict.fromkeys(range(inputs[name].dim()), torch.export.Dim.AUTO) for name in INPUTS}
    exported = torch.export.export(model, (), {name: inputs[name] for name in INPUTS}, dynamic_shapes=shapes).module()
    other, expected = case("shared_options")
    other |= {name: inputs[name][:2] * 0 for name in INPUTS if name.startswith("typed_")}
    close(exported(**{name: other[name] for name in INPUTS}).utilities, model(**other).utilities)
    assert expected["utilities"].shape != case("one_of_each")[1]["utilities"].shape


@pytest.mark.slow
def test_padding_costs_the_encoder_nothing(model):
    inputs, _ = case("one_of_each")
    padded = inputs | {name: torch.nn.functional.pad(inputs[name], (0, 300)) for name in ("chunk_ids", "chunk_mask")}
    costs = []
    for batch in (inputs, padded):
        with FlopCounterMode(display=False) as counter:
            model(**batch)
        costs.append(counter.get_total_flops())
    assert costs[0] == costs[1]


def test_the_loss_is_each_types_negative_log_likelihood(model):
    inputs, out = case("one_of_each")
    present, u, a = inputs["candidate_present"], out["utilities"], out["abstain"]
    labels, expected = torch.zeros_like(present), []
    for row, kind in enumerate(DECISION_TYPES[index] for index in inputs["decision_type"]):
        own = u[:, row, present[row]]
        labels[row, 1] = kind not in ("continuous", "categorical")  # the categorical record is "none applies"
        if kind in ("binary", "categorical"):
            likelihood = torch.cat([own, a[:, row, None]], 1).softmax(1)[:, 1 if kind == "binary" else -1]
        elif kind == "multilabel":
            chance = (own - a[:, row, None]).sigmoid()
            likelihood = torch.where(labels[row, present[row]], chance, 1 - chance).prod(1)
        elif kind == "ranking":
            likelihood = own.softmax(1)[:, 1]
        elif kind == "ordinal":
            likelihood = (out["thresholds"][:, row, :2] - out["ordinal_score"][:, row, None]).sigmoid().diff()[:, 0]
        else:
            likelihood = out["histogram_logits"][:, row].softmax(1)[:, 3]
        expected.append(-likelihood.log())
    output = model(**inputs, option_labels=labels, value_labels=torch.full((len(present),), 0.5))
    assert output[0] is output.loss
    close(output.loss, torch.stack(expected).mean())
    output.loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    with pytest.raises(ValueError, match="value_labels"):
        model(**inputs, option_labels=labels)


def test_bfloat16_training_attends_like_float32(model):
    inputs, expected = case("one_of_each")
    with torch.autocast("cpu", torch.bfloat16):
        close(model(**inputs).abstain, expected["abstain"], 0.15)


def test_days_and_bins():
    dates = [datetime.date(1, 1, 1), datetime.date(1900, 3, 1), datetime.date(2000, 2, 29), datetime.date(9999, 12, 31)]
    days = days_since_1970(*torch.tensor([date.timetuple()[:3] for date in dates]).T)
    assert days.tolist() == [(date - datetime.date(1970, 1, 1)).days for date in dates]
    features = bin_features(torch.tensor([-2.0, 1.0, 5.0]), torch.tensor([0.0, 1.0, 1.0, 3.0]))
    assert features.tolist() == [[-2, 0, 0], [1, 1, 0], [1, 1, 2]]
