"""A config module under which `tst rollback` is given after the launch has read its config."""

from torchtitan_tst.cli import rollback
from torchtitan_tst.plugin import JobConfig  # noqa: F401
from torchtitan_tst.runs.lifecycle import Lifecycle

claim = Lifecycle.claim


def claim_too_late(lifecycle, make_record):
    rollback.main([str(lifecycle.folder.path), "--to", "4"])
    claim(lifecycle, make_record)


Lifecycle.claim = claim_too_late
