"""Reads outlast the passing failures of a file server."""

import errno
import os
import threading
import time
from itertools import count

import numpy as np
import pytest

from tests.data.support import folder_tokens, job, open_sequences, run, same, stock_tokens
from torchtitan_tst.data import retry
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.data.spread import map_files
from torchtitan_tst.data.tokenize import tokenize
from torchtitan_tst.errors import UsageError

PLAN = ReadPlan(15, 2, 4)


@pytest.fixture
def fail_reads(monkeypatch):
    """Every so many reads, a handle goes bad, and stays bad until it is closed."""
    pread, close, numbers, bad = os.pread, os.close, count(1), set()

    def install(code, every):
        def failing(descriptor, *args):
            if next(numbers) % every == 0 or descriptor in bad:
                if not os.readlink(f"/proc/self/fd/{descriptor}").endswith(
                    ".idx"
                ):  # a file object closes those
                    bad.add(descriptor)
                raise OSError(code, os.strerror(code))
            return pread(descriptor, *args)

        monkeypatch.setattr(os, "pread", failing)
        monkeypatch.setattr(os, "close", lambda descriptor: bad.discard(descriptor) or close(descriptor))

    return install


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
def test_tokenizing_and_training_open_the_file_again(
    text_folder, bpe_folder, stock_tokenizer, documents, tmp_path, monkeypatch, fail_reads, code
):
    tokenize([text_folder], bpe_folder, tmp_path / "calm")
    expected, _ = run(job(train=[tmp_path / "calm"]), stock_tokenizer, PLAN, 4)
    monkeypatch.setattr(retry, "WAIT_SECONDS", 0)
    fail_reads(code, every=5)
    tokenize([text_folder], bpe_folder, tmp_path / "shaky")
    assert folder_tokens(tmp_path / "shaky") == stock_tokens(stock_tokenizer, documents)
    assert same(run(job(train=[tmp_path / "shaky"]), stock_tokenizer, PLAN, 4)[0], expected)


def test_a_lasting_error_is_not_retried_and_closing_ends_a_wait(
    tmp_path, stock_tokenizer, fail_reads, monkeypatch
):
    np.save(tmp_path / "tokens.npy", np.arange(999))
    waiting, denied = (open_sequences(job(train=[tmp_path]), stock_tokenizer, PLAN) for _ in range(2))
    monkeypatch.setattr(retry, "WAIT_SECONDS", 100)
    start = time.monotonic()
    fail_reads(errno.EIO, every=1)
    assert not waiting.has_next_step(0.05)
    waiting.close()
    fail_reads(errno.EACCES, every=1)
    with pytest.raises(UsageError, match="Permission denied"):
        denied.has_next_step(100)
    assert time.monotonic() - start < 100


def test_files_that_are_slow_to_answer_are_asked_on_several_threads_and_stay_in_order():
    def slow(number):
        time.sleep(0.001)
        return number, threading.get_ident()

    numbers, threads = zip(*map_files(slow, range(200)), strict=True)
    assert numbers == tuple(range(200)) and len(set(threads)) > 1
