"""`[data]` through TorchTitan's own parser."""

from dataclasses import dataclass, field

from torchtitan.config import ConfigManager, JobConfig

from torchtitan_tst.data.config import Data


@dataclass
class WithData(JobConfig):
    data: Data = field(default_factory=Data)


def test_the_file_and_the_flags_agree(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text(
        '[data]\ntrain = ["a", "b"]\nweights = [3, 0.5]\ndtype = "uint16"\nskip_steps = ["4-6", "9"]'
    )
    flags = "--data.train a,b --data.weights 3 0.5 --data.dtype uint16 --data.skip_steps 4-6,9"
    expected = Data(train=["a", "b"], weights=[3, 0.5], dtype="uint16", skip_steps=["4-6", "9"])
    for arguments in (["--job.config_file", str(path)], flags.split()):
        assert ConfigManager(WithData).parse_args(arguments).data == expected
