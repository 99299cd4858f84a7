import torch

from torchtitan_tst.devices import SPARE_BLOCKS, large_empty


def buffer(rows=7):
    return large_empty(rows, 9, torch.float32, torch.device("cpu"))


def test_memory_is_reused_only_once_no_view_of_it_is_left():
    view = buffer()[0].detach()
    address = view.data_ptr()
    other = buffer()
    assert other.data_ptr() != address
    del view
    assert buffer().data_ptr() == address


def test_little_is_kept():
    for rows in range(1, 20):
        buffer(rows)
    assert len(SPARE_BLOCKS) == 2
