"""TorchTitan's own trainer and train specs, with a tiny flavor and just enough of a shim to run on a CPU."""

import os
import sys
from dataclasses import replace

from torchtitan.models import llama3, qwen3
from torchtitan.train import Trainer, main

from torchtitan_tst.hosts.titan_toml.fixes import cpu

for flavors in (llama3.llama3_args, qwen3.qwen3_args):
    flavors["tiny"] = replace(flavors["debugmodel"], dim=32, n_layers=2, vocab_size=300)


class OnCpu(Trainer):
    def train(self):
        assert "torchtitan_tst.plugin" not in sys.modules
        cpu.adapt_model(self.model_parts[0], self.parallel_dims)
        if "RESAVE_AS" not in os.environ:
            return super().train()
        self.checkpointer.load()
        self.checkpointer.save(int(os.environ["RESAVE_AS"]), last_step=True)


if __name__ == "__main__":
    cpu.install()
    main(OnCpu)
