import byte_reference
import pytest
import torch
from support import ROOT, close, given, st
from transformers import AutoConfig, AutoModel, Mamba2Config
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

from triptych.byte_mamba import modeling_byte_mamba
from triptych.byte_mamba.generation_byte_mamba import ByteMambaCache, map_tensors
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaConfig, CloseRule, Scored, chunked, pooling_losses, step


def text(rows=2, length=130):
    return torch.randint(4, 260, (rows, length), generator=torch.Generator().manual_seed(1))


@pytest.mark.slow
def test_release_counts():
    with torch.device("meta"):
        model = AutoModel.from_config(
            AutoConfig.from_pretrained(ROOT / "byte_mamba", trust_remote_code=True), trust_remote_code=True
        )
    second, third = (sum(p.numel() for p in level.parameters()) for level in model.levels[1:])
    total = model.num_parameters()
    assert (total - second - third, second, third, total) == (411_954_571, 831_559_202, 1_235_306_802, 2_478_820_575)
    assert len(model.state_dict()) == 980


@pytest.mark.parametrize("length", [1, 7, 8, 45])
def test_the_mixer_equals_transformers(model, length):
    ours = model.levels[0].blocks[0].mixer.float()
    config = Mamba2Config(
        hidden_size=16, num_heads=4, head_dim=8, state_size=4, n_groups=1, chunk_size=16, num_hidden_layers=1
    )
    theirs = Mamba2Mixer(config, 0)
    theirs.load_state_dict(ours.state_dict(), strict=True)
    x = torch.randn(2, length, 16, requires_grad=True)
    outputs = ours(x)[0], theirs(x)
    close(*outputs, 1e-5)
    names = [name for name, _ in ours.named_parameters()]
    inputs = ([x, *map(mixer.get_parameter, names)] for mixer in (ours, theirs))
    close(*(torch.autograd.grad(y.square().sum(), given) for y, given in zip(outputs, inputs)), 1e-3)


@pytest.mark.slow
@torch.no_grad()
def test_forward_equals_the_plain_description(model):
    ids = text()
    output = model(ids)
    assert output.closes.sum((0, 1)).min() >= 4
    for row in range(2):
        logits, closes = byte_reference.run(model, ids[row])
        assert torch.equal(output.closes[row], closes)
        close(output.logits[row], logits, 1e-9)
    model.config.controller_gain = 0.0
    assert not torch.equal(model(ids).closes, output.closes)


@pytest.mark.slow
@pytest.mark.parametrize("pieces", [1, 17, [64, 1, 2, 63]])
@torch.no_grad()
def test_cached_pieces_equal_one_pass(each_design, pieces):
    model = each_design
    ids, cache = text(), ByteMambaCache()
    whole, parts = model(ids), [model(part, cache=cache) for part in ids.split(pieces, 1)]
    assert torch.equal(torch.cat([part.closes for part in parts], 1), whole.closes)
    close(torch.cat([part.logits for part in parts], 1), whole.logits, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("piece_bytes", [1024, 16])
@torch.no_grad()
def test_padding_on_either_side_changes_nothing(each_design, monkeypatch, piece_bytes):
    model = each_design
    ids, mask = text(3), torch.ones(3, 130, dtype=torch.bool)
    mask[0, :70] = mask[1, 40:] = False
    alone = [model(row[keep][None]) for row, keep in zip(ids, mask)]
    monkeypatch.setattr(modeling_byte_mamba, "PIECE_BYTES", piece_bytes)
    cache = ByteMambaCache()
    parts = [model(ids[:, part], mask[:, part], cache=cache) for part in (slice(50), slice(50, None))]
    logits, closes = (torch.cat([part[key] for part in parts], 1) for key in ("logits", "closes"))
    assert not closes[~mask].any()
    for row, expected in enumerate(alone):
        assert torch.equal(closes[row, mask[row]], expected.closes[0])
        close(logits[row, mask[row]], expected.logits[0], 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_changing_a_byte_changes_no_earlier_logit(each_design, training):
    model = each_design
    ids = text(1)
    before = model.train(training)(ids).logits
    for t in (1, 30, 64, 129):
        changed = ids.clone()
        changed[0, t] = 3
        after = model(changed).logits
        close(after[:, :t], before[:, :t], 1e-10)
        assert not torch.allclose(after[:, t], before[:, t])


@pytest.mark.slow
def test_pools_can_be_passed_in(model):
    ids = text()
    own = model(ids)
    model.config.controller_gain = 0.0
    close(model(ids, closes=own.closes).logits, own.logits, 1e-10)
    with pytest.raises(ValueError, match="max_pool"):
        model(ids, closes=own.closes & (torch.arange(130) > 50)[:, None])


@pytest.mark.slow
def test_restart_forgets_only_its_rows(each_design):
    model = each_design
    ids, cache = text(), ByteMambaCache()
    model(ids[:, :60], cache=cache)
    cache.detach()
    logits = model(ids[:, 60:], cache=cache, restart=torch.tensor([True, False])).logits
    close(logits[0], model(ids[:1, 60:]).logits[0], 1e-9)
    close(logits[1], model(ids[1:]).logits[0, 60:], 1e-9)


@pytest.mark.slow
@given(st.integers(0, 2), st.floats(-4, 12), st.integers(0, 2**31))
def test_pool_limits_and_the_quota_hold_at_release_settings(level, eagerness, seed):
    config, length = ByteMambaConfig(), 30_000
    rule = CloseRule(config, level)
    logits = eagerness + 2 * torch.randn(1, length, generator=torch.Generator().manual_seed(seed))
    closes = rule.decide(
        logits, torch.tensor([length]), torch.tensor([0]), torch.zeros(1, rule.history_length, dtype=torch.bool)
    )
    lengths = closes[0].nonzero()[:, 0].diff(prepend=torch.tensor([-1]))
    assert config.min_pool[level] <= lengths.min() and lengths.max() <= config.max_pool[level]
    assert length - lengths.sum() < config.max_pool[level]
    if level == 0:
        short = torch.cat([torch.zeros(6000), (lengths < 6).cumsum(0)])
        assert (short[6000:] - short[:-6000]).max() <= 3000


def test_the_pooling_losses_never_reach_the_content_path(model):
    ids = text()
    output = model.train()(ids, labels=ids)
    close(output.loss, output.lm_loss + output.close_loss + output.controller_loss, 1e-12)
    names = [name for name, _ in model.named_parameters()]

    def reached(loss):
        grads = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True, allow_unused=True)
        return {name for name, grad in zip(names, grads) if grad is not None and grad.abs().max() > 1e-14}

    heads, controller = ({name for name in names if part in name} for part in ("close_head", "controller"))
    assert reached(output.close_loss) == heads and reached(output.controller_loss) == controller
    shift_free = {name for name in names if name.endswith("weight_head.down.bias")}  # a softmax ignores these
    assert reached(output.lm_loss) == set(names) - heads - controller - shift_free


@pytest.mark.parametrize(("design", "hard"), [("model", [3, 7]), ("light", [2, 3, 6])])
def test_a_pool_is_taught_to_close_where_its_first_reader_finds_prediction_turning_hard(design, hard, request):
    entropy, heads = torch.zeros(1, 9), torch.zeros(1, 9, requires_grad=True)
    entropy[0, hard] = 5
    scored = Scored(None, torch.tensor([9]), torch.arange(9)[None], heads, None)
    hardness = request.getfixturevalue(design).decoder.hardness(entropy, 0)
    loss = pooling_losses([hardness], [scored], [0.25], None)["close_loss"]
    assert (torch.autograd.grad(loss, heads)[0][0] < 0).nonzero().flatten().tolist() == [2, 6]


@pytest.mark.slow
def test_the_eval_loss_is_the_cross_entropy_of_real_bytes(model):
    ids, mask = text(1), torch.arange(130)[None] >= 30
    expected = torch.nn.functional.cross_entropy(model(ids[:, 30:]).logits[0, :-1], ids[0, 31:])
    close(model(ids, mask, labels=ids).loss, expected, 1e-9)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_gives_the_same_gradients(each_design, reentrant):
    model = each_design
    ids = text()
    plain = torch.autograd.grad(model.train()(ids, labels=ids).loss, list(model.parameters()))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    close(torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters())), plain, 1e-10)


@torch.no_grad()
def test_the_cache_does_not_grow(each_design, monkeypatch):
    model = each_design
    monkeypatch.setattr(modeling_byte_mamba, "PIECE_BYTES", 64)

    def size(length):
        sizes = []
        map_tensors(lambda tensor: sizes.append(tensor.numel()), model(text(1, length)).cache.state)
        return sum(sizes)

    assert size(1) == size(150)


@pytest.mark.parametrize(("length", "chunk"), [(5, 8), (12, 4), (11, 4)])
def test_the_scans_own_gradients_are_those_of_the_recurrence(length, chunk):
    torch.manual_seed(0)
    shapes = [(2, length, 3, 4), (2, length, 3), (3,), (2, length, 5), (2, length, 5), (3,), (2, 3, 4, 5)]
    x, steps, rates, B, C, D, first = inputs = [
        torch.randn(one, dtype=torch.float64).requires_grad_() for one in shapes
    ]
    dt, A = steps.exp() * (torch.arange(length) < length - 2)[:, None], -rates.exp()
    state, outputs = first, []
    for at in map(slice, range(length), range(1, length + 1)):
        y, state = step(x[:, at], dt[:, at], A, B[:, at], C[:, at], state)
        outputs.append(y + D[:, None] * x[:, at])
    results = [(torch.cat(outputs, 1), state), chunked(x, dt, A, B, C, D, first, chunk)]
    close(*results, 1e-10)
    losses = [y.sin().sum() + last.cos().sum() for y, last in results]
    close(*(torch.autograd.grad(loss, inputs, retain_graph=True) for loss in losses), 1e-9)
