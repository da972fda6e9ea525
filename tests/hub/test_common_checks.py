"""Those of transformers' checks for every model that apply to ours. Its wheel lacks them, so they are restated."""

import copy
import inspect

import pytest
import torch
from support import close, randomise
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoProcessor,
)

pytestmark = pytest.mark.slow
CLASSES = {
    "mimir": ("mimir", AutoModel),
    "dpr": ("dpr", AutoModel),
    "bytes": ("byte-mamba", AutoModelForCausalLM),
    "bytes for texts": ("byte-mamba", AutoModelForSequenceClassification),
    "bytes for tokens": ("byte-mamba", AutoModelForTokenClassification),
}
REQUESTS = [
    {"context": text, "decision": {"type": "rate", "question": "How late?", "levels": ["not", "a bit", "very"]}}
    for text in ("The parcel left on time.", "Lost for a week, so far.")
]


@pytest.fixture(scope="module", params=CLASSES)
def loaded(request, tiny):
    name, auto = CLASSES[request.param]
    ids = torch.randint(4, 260, (2, 24), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if name == "dpr":
        inputs = {"questions_input_ids": ids, "ctx_input_ids": ids.flip(1)[:, None]}
    elif name == "mimir":
        inputs = dict(AutoProcessor.from_pretrained(tiny[name], trust_remote_code=True)(REQUESTS))
    return randomise(auto.from_pretrained(tiny[name], trust_remote_code=True), 0.02), inputs


@pytest.fixture
def model(loaded):
    return copy.deepcopy(loaded[0])


@pytest.fixture
def inputs(loaded):
    return loaded[1]


def floats(output):
    values = output.values() if isinstance(output, dict) else output
    return [value for value in values if isinstance(value, torch.Tensor) and value.is_floating_point()]


def gradients(model, inputs):
    torch.manual_seed(0)
    model.zero_grad()
    sum(part.clamp(-50, 50).square().mean() for part in floats(model.train()(**inputs))).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


@torch.no_grad()
def test_every_way_to_save_and_load_gives_the_same_outputs(model, inputs, tmp_path):
    expected, kind = floats(model(**inputs)), type(model)
    model.save_pretrained(tmp_path, max_shard_size="200KB", variant="v2")
    again, info = kind.from_pretrained(tmp_path, variant="v2", output_loading_info=True)
    assert not any(info.values())
    for twin in (again, kind.from_pretrained(None, config=model.config, state_dict=model.state_dict())):
        close(floats(twin(**inputs)), expected, 1e-5)
    halved = kind.from_pretrained(tmp_path, variant="v2", dtype=torch.bfloat16)
    assert not any(part.isnan().any() for part in floats(halved(**inputs)))


def test_a_config_survives_json_and_takes_overrides(model, tmp_path):
    config, kind = model.config, type(model.config)
    config.save_pretrained(tmp_path)
    assert kind.from_json_file(tmp_path / "config.json").to_json_string() == config.to_json_string()
    changed, unused = kind.from_pretrained(tmp_path, num_labels=5, return_dict=False, no=1, return_unused_kwargs=True)
    assert (len(changed.id2label), changed.return_dict, unused) == (5, False, {"no": 1})


def test_a_model_is_built_on_the_meta_device_and_then_initialises_every_tensor(model):
    with torch.device("meta"):
        empty = type(model)(model.config)
    assert all(parameter.is_meta for parameter in empty.parameters())
    empty.to_empty(device="cpu")
    tensors = dict(empty.named_parameters()) | dict(empty.named_buffers())
    for part in (*empty.modules(), *tensors.values()):
        vars(part).pop("_is_hf_initialized", None)
    for tensor in floats(tensors):
        tensor.data.fill_(torch.nan)
    empty.initialize_weights()
    assert not [name for name, tensor in tensors.items() if tensor.isnan().any()]


@torch.no_grad()
def test_a_tuple_has_the_values_of_the_output_and_a_call_repeats(model, inputs):
    expected = floats(model(**inputs))
    close(floats(model(**inputs, return_dict=False)), expected, 0)
    model.config.return_dict = False
    output = model(**inputs)
    assert isinstance(output, tuple)
    close(floats(output), expected, 0)
    assert model.main_input_name == next(iter(inspect.signature(model.forward).parameters))


def test_hidden_states_are_part_of_the_graph(model, inputs):
    output = model(**inputs, output_hidden_states=True)
    first = next(states[0] for name, states in output.items() if name.endswith("hidden_states"))
    first.retain_grad()
    sum(part.clamp(-50, 50).square().sum() for part in floats(output)).backward()
    assert first.grad.abs().sum() > 0


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_can_be_switched_and_changes_no_gradient(model, inputs, reentrant):
    expected = gradients(model, inputs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert model.is_gradient_checkpointing
    close(gradients(model, inputs), expected)
    model.gradient_checkpointing_disable()
    assert not model.is_gradient_checkpointing


@torch.no_grad()
def test_embeddings_can_be_resized_and_replaced(model, inputs, tmp_path):
    size, expected = model.get_input_embeddings().num_embeddings, floats(model(**inputs))
    assert model.resize_token_embeddings(size + 8, mean_resizing=False).num_embeddings == size + 8
    model.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path)
    again.resize_token_embeddings(size)
    again.set_input_embeddings(copy.deepcopy(again.get_input_embeddings()))
    close(floats(again(**inputs)), expected, 1e-5)
