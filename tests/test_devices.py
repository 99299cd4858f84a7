import torch

from torchtitan_tst.devices import MAX_SPARE_BYTES, SPARE_BLOCKS, large_empty


def buffer(rows=1000):
    return large_empty(rows, 1024, torch.float32, torch.device("cpu"))


def test_memory_is_reused_only_once_no_view_of_it_is_left():
    SPARE_BLOCKS.clear()
    view = buffer()[0].detach()
    address = view.data_ptr()
    other = buffer()
    assert other.data_ptr() != address
    del view
    assert buffer().data_ptr() == address


def test_memory_is_reused_for_a_similar_size_only():
    SPARE_BLOCKS.clear()
    address = buffer().data_ptr()
    assert [buffer(rows).data_ptr() == address for rows in (1050, 950, 400, 2000)] == [
        True,
        True,
        False,
        False,
    ]


def test_little_is_kept():
    buffers = [buffer(200_000) for _ in range(5)]  # never touched, so they take no memory
    del buffers
    assert MAX_SPARE_BYTES < sum(block.size for block in SPARE_BLOCKS.values()) <= 2 * MAX_SPARE_BYTES
    SPARE_BLOCKS.clear()
