"""Tables under the row-wise optimizer, against its formula applied to every row at every step."""

import pytest
import torch

from tests.stem.test_tables import every_row, make_tables, run_step


@pytest.mark.parametrize(("host", "positions"), [(False, 4), (True, 4), (False, 150)])
def test_matches_the_dense_formula(host, positions, device):
    vocab, width, beta2 = 60, 9, 0.95
    tables = make_tables(vocab, width, device=device, host=host, optimizer="rowwise")
    assert sum(tensor.numel() for tensor in tables.store.tables[1]) == vocab * (width + 1)
    weight, square = every_row(tables).requires_grad_(), torch.zeros(vocab, 1, dtype=torch.float64)
    random = torch.Generator().manual_seed(0)
    for step in range(1, 41):
        lr, count = (
            0.02 * min(1, step / 10),
            positions if step % 5 else 4,
        )  # a CPU goes in and out of whole tables
        ids = torch.randint(vocab - 2, (2, count, 1), generator=random)
        upstream = torch.randn(count, width, generator=random) * torch.logspace(0, -3, width)
        run_step(tables, ids, upstream, lr, 0.1, max_norm=2.0)

        weight.grad = None
        (weight[ids].mean(-2) * upstream).sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(weight, 2.0)
        assert tables.last_norm.item() == pytest.approx(norm.item(), rel=1e-5)
        square = beta2 * square + (1 - beta2) * weight.grad.square().mean(1, keepdim=True)
        weight.data = weight.data * (1 - lr * 0.1) - lr * weight.grad / (
            (square / (1 - beta2**step)).sqrt() + 1e-8
        )

    torch.testing.assert_close(every_row(tables), weight.data, rtol=1e-4, atol=1e-5)
    tables.store.settle()
    for stored, expected in zip(tables.store.tables[1], (weight.data, square), strict=True):
        torch.testing.assert_close(stored.cpu().double(), expected, rtol=1e-4, atol=1e-5)
