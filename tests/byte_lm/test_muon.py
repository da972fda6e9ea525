import torch

from triptych.byte_lm.muon import ADAMW_UPDATE_SIZE, Muon


def test_each_matrix_and_each_part_gets_its_own_orthogonal_update():
    torch.manual_seed(0)
    first, second, joined = (torch.nn.Parameter(torch.zeros(64, columns)) for columns in (16, 16, 48))
    first.grad, second.grad = torch.randn(64, 16), 1000 * torch.randn(64, 16)
    joined.grad = torch.randn(64, 48) * torch.tensor([1, 1e3, 1e-3]).repeat_interleave(16)
    gradients = [first.grad, second.grad, *joined.grad.chunk(3, dim=1)]
    groups = [{"params": [first, second], "orthogonal": True}, {"params": [joined], "orthogonal": True, "parts": 3}]
    Muon(groups, torch.float32, lr=1 / ADAMW_UPDATE_SIZE / 64**0.5).step()
    for weight, gradient in zip([first, second, *joined.chunk(3, dim=1)], gradients, strict=True):
        left, _, right = torch.linalg.svd(gradient, full_matrices=False)
        assert torch.linalg.matrix_norm(weight + left @ right, ord=2) < 0.35  # five steps are only that close
