import copy

import pytest
import torch

from triptych.byte_lm import optimizer
from triptych.byte_lm.optimizer import ADAMW_UPDATE_SIZE, Muon


def nearest_orthogonal(matrix):
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    return left @ right


def test_several_steps_follow_torchs_muon_and_adamw_and_survive_a_reload(monkeypatch):
    """torch's Muon orthogonalises in bfloat16, which sets the tolerance. A momentum of 0.9 is well outside it."""
    monkeypatch.setattr(optimizer, "NEWTON_SCHULZ", [(3.4445, -4.7750, 2.0315)] * 5)  # as torch has them
    monkeypatch.setattr(optimizer, "_by_inverses", optimizer._by_iteration)
    torch.manual_seed(0)
    start, rates = [torch.randn(64, 16), torch.randn(16)], {"lr": 0.1, "weight_decay": 0.1}
    gradients = [[torch.randn_like(tensor) for tensor in start] for _ in range(12)]

    def moved(make):
        matrix, vector = parameters = [torch.nn.Parameter(tensor.clone()) for tensor in start]
        optimisers = make(matrix, vector)
        for step, (matrix.grad, vector.grad) in enumerate(copy.deepcopy(gradients)):
            if step == 6:
                saved, optimisers = [one.state_dict() for one in optimisers], make(matrix, vector)
                for optimiser, state in zip(optimisers, saved):
                    optimiser.load_state_dict(state)
            for optimiser in optimisers:
                optimiser.step()
        return [parameter.detach() for parameter in parameters]

    def theirs(momentum):
        settings = {"momentum": momentum, "adjust_lr_fn": "match_rms_adamw", **rates}
        return moved(lambda m, v: [torch.optim.Muon([m], **settings), torch.optim.AdamW([v], **rates)])

    ours = moved(lambda m, v: [Muon([{"params": [m], "orthogonal": True}, {"params": [v]}], torch.float32, **rates)])
    same, other = theirs(0.95), theirs(0.9)
    assert (ours[0] - same[0]).abs().mean() < 0.003 < (ours[0] - other[0]).abs().mean() / 3
    assert torch.equal(ours[1], same[1])


def test_each_matrix_and_each_part_gets_its_own_orthogonal_update():
    torch.manual_seed(0)
    first, second, joined = (torch.nn.Parameter(torch.zeros(64, columns)) for columns in (16, 16, 48))
    first.grad, second.grad = torch.randn(64, 16), 1000 * torch.randn(64, 16)
    joined.grad = torch.randn(64, 48) * torch.tensor([1, 1e3, 1e-3]).repeat_interleave(16)
    gradients = [first.grad, second.grad, *joined.grad.chunk(3, dim=1)]
    groups = [{"params": [first, second], "orthogonal": True}, {"params": [joined], "orthogonal": True, "parts": 3}]
    Muon(groups, torch.float32, lr=1 / ADAMW_UPDATE_SIZE / 64**0.5).step()
    for weight, gradient in zip([first, second, *joined.chunk(3, dim=1)], gradients, strict=True):
        assert torch.linalg.matrix_norm(weight + nearest_orthogonal(gradient), ord=2) < 0.27


@pytest.mark.parametrize(("dtype", "least"), [(torch.float32, 0.002), (torch.float64, 0.004)])
def test_both_ways_even_out_widely_spread_singular_values_and_pass_on_zero_and_nan(dtype, least):
    torch.manual_seed(0)
    values = torch.logspace(0, -3, 48, dtype=dtype)
    values /= values.norm()
    left, right = (torch.linalg.qr(torch.randn(rows, 48, dtype=dtype)).Q for rows in (48, 96))
    matrix = left * values @ right.T
    even, zero, broken = optimizer.orthogonalised(torch.stack([matrix, 0 * matrix, torch.nan * matrix])) / 96**0.5
    after = (left.T @ even @ right).diagonal()
    assert after[values >= least].min() > 0.73 and after.max() < 1.13
    assert not zero.any() and broken.isnan().all()
