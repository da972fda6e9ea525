"""Each runtime gives the states of transformers' own layers."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import close, randomise
from transformers import AutoConfig, AutoModel

from triptych import UserError
from triptych.runtimes import encoder_graphs, packed_encoder
from triptych.runtimes.encoder_graphs import converted
from triptych.runtimes.packed_encoder import Row

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 1}
OWN_SIZES = {"distilbert": {"hidden_dim": 48}, "modernbert": {"local_attention": 8}}
LENGTHS = [1, 2, 5, 5, 13, 14, 15, 17, 60, 61, 64, 100]  # on either side of the window, and of where blocks begin


def encoder_of(design, **fields):
    sizes = SIZES | {"intermediate_size": 48} | OWN_SIZES.get(design, {}) | fields
    return randomise(AutoModel.from_config(AutoConfig.for_model(design, **sizes)).eval())


def rows_and_states(encoder):
    rows = [np.random.default_rng(length).integers(50, size=length) for length in LENGTHS]
    with torch.no_grad():
        return rows, [encoder(torch.tensor(row)[None]).last_hidden_state[0] for row in rows]


@pytest.mark.parametrize(
    ("design", "backend"),
    [(design, "onnx") for design in (*encoder_graphs.BERT_FAMILY, "modernbert")]
    + [(design, "openvino") for design in ("bert", "mpnet", "modernbert")],
)
def test_float32_is_exact(design, backend):
    encoder = encoder_of(design)
    rows, expected = rows_and_states(encoder)
    run = converted(encoder, backend, "float32")
    close(list(map(torch.from_numpy, run(list(map(Row, rows))))), expected)
    first, empty, middle = run([Row(rows[-1], slice(1)), Row([]), Row(rows[4], slice(3, 6))])
    close([torch.from_numpy(first), torch.from_numpy(middle)], [expected[-1][:1], expected[4][3:6]])
    assert empty.shape == (0, 32)


@pytest.mark.parametrize("activation", encoder_graphs.ACTIVATIONS)
def test_each_activation_is_exact_and_stays_above_its_floor(activation):
    encoder = encoder_of("bert", hidden_act=activation)
    rows, expected = rows_and_states(encoder)
    close(torch.from_numpy(converted(encoder, "onnx", "float32")([Row(rows[-1])])[0]), expected[-1], 2e-5)
    function = encoder.encoder.layer[0].intermediate.intermediate_act_fn
    assert function(torch.linspace(-9, 1, 9999)).min() > encoder_graphs.ACTIVATIONS[activation].floor


@pytest.mark.parametrize("backend", ["onnx", "openvino"])
@pytest.mark.parametrize("design", ["bert", "modernbert"])
def test_int8_is_near_and_a_row_does_not_depend_on_its_batch(design, backend, monkeypatch):
    monkeypatch.setattr(encoder_graphs.extra_precision, "SMALLEST_WEIGHT", 1024)
    monkeypatch.setattr(packed_encoder, "BATCH_TOKENS", 64)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)  # so that the batches run side by side
    encoder = encoder_of(design)
    rows, expected = rows_and_states(encoder)
    run = converted(encoder, backend, "int8")
    together = run(list(map(Row, rows)))
    error = np.linalg.norm(np.concatenate(together) - torch.cat(expected).numpy()) / torch.cat(expected).norm()
    assert 1e-4 < error < 0.04
    np.testing.assert_allclose(run([Row(rows[3])])[0], together[3], atol=1e-4)
    assert run.session.cache_info().currsize == 2  # for one stream, and for two


def test_refusals(monkeypatch):
    with pytest.raises(UserError, match=r"of the types bert, .* not albert"):
        converted(encoder_of("albert"), "onnx", "float32")
    with pytest.raises(UserError, match="this encoder has mish"):
        converted(encoder_of("bert", hidden_act="mish"), "onnx", "float32")
    monkeypatch.setattr(encoder_graphs, "LARGEST_GRAPH", 1000)
    with pytest.raises(UserError, match="under 2 GB"):
        converted(encoder_of("bert"), "onnx", "float32")


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.none() | st.integers(1, 9))
def test_each_token_attends_to_just_those_in_its_reach(lengths, window):
    groups = packed_encoder.attention_groups(np.array(lengths), window)
    row = np.arange(len(lengths)).repeat(lengths)
    allowed = np.broadcast_to(groups.bias[:, 0] == 0, (*groups.queries.shape, groups.keys.shape[1]))
    for token, (group, query) in enumerate(divmod(place, groups.queries.shape[1]) for place in groups.order):
        in_reach = (row == row[token]) & (np.abs(np.arange(len(row)) - token) <= (window or len(row)))
        assert groups.queries[group, query] == token
        assert groups.keys[group, allowed[group, query]].tolist() == np.flatnonzero(in_reach).tolist()
    assert len(groups.order) == len(row)
