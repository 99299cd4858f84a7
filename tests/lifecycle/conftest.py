import shutil

import pytest

from tests.titan.test_formats import STORED


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The working folder holds what the first release wrote: shards, a sweep, and a run that has lost step 6.

    Never make that archive again. A new format gets a new one.
    """
    shutil.unpack_archive(STORED / "folders.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path
