"""Open a run folder, an export or a hub model as a transformers model and its tokenizer."""

import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PretrainedConfig
from transformers.utils import logging

from torchtitan_tst.data.downloads import download, missing_everywhere, refuse_missing_folder
from torchtitan_tst.data.text.tokenizer_folder import TOKENIZER_FILES
from torchtitan_tst.errors import UsageError, refuse_newer_format
from torchtitan_tst.hub.convert import MARKERS_VERSION, write_model
from torchtitan_tst.hub.edit import Edit
from torchtitan_tst.hub.loaded import Loaded
from torchtitan_tst.hub.options import Loading
from torchtitan_tst.hub.remote.modeling_balanced_moe import BalancedQwen3MoeForCausalLM
from torchtitan_tst.hub.remote.modeling_stem import StemLlamaForCausalLM, StemQwen3ForCausalLM, StemTables
from torchtitan_tst.hub.saved_model import SavedModel
from torchtitan_tst.runs.folder import is_run
from torchtitan_tst.runs.hf_weights import weight_files
from torchtitan_tst.stem.serving.tables import ServedTables

OWN_CLASSES: dict[str, Any] = {
    cls.config_class.model_type: cls
    for cls in (StemLlamaForCausalLM, StemQwen3ForCausalLM, BalancedQwen3MoeForCausalLM)
}
TABLES = "model.stem_tables."


def load(model: str | Path, how: Loading | None = None) -> Loaded:
    """Our own classes come from this package, so no code in the folder runs unless `how` trusts it."""
    how, name, path = how or Loading(), str(model), Path(model).expanduser()
    how.check()
    logging.disable_progress_bar()
    if not is_run(path):
        if how.step is not None:
            raise UsageError(f"--step chooses a checkpoint of a run folder, which {name} is not.")
        if not path.exists():
            refuse_missing_folder(name, f"The model {name!r}")
        return _open(str(path) if path.exists() else name, name, how)

    saved = SavedModel.open(path, how.step)
    scratch = tempfile.TemporaryDirectory(prefix="tst-export-")
    write_model(saved, Path(scratch.name))
    loaded = _open(scratch.name, name, how)
    weakref.finalize(loaded.model, scratch.cleanup)
    loaded.run, loaded.step, loaded.saved = path, saved.step, saved
    return loaded


def _open(source: str, name: str, how: Loading) -> Loaded:
    device = _device(how.device)
    trust = {"trust_remote_code": how.trust_remote_code}
    try:
        found = PretrainedConfig.get_config_dict(source)[0]
        refuse_newer_format("It", found.get("document_markers", {}).get("version", 0), MARKERS_VERSION)
        if own := OWN_CLASSES.get(found.get("model_type", "")):
            if not Path(source).is_dir():
                source = str(download(source, ["*.json", "*.safetensors", *TOKENIZER_FILES], "It"))
            config = own.config_class.from_dict(found)
        else:
            config = AutoConfig.from_pretrained(source, **trust)
        served = how.tables != "device"
        if served and not (own and "stem" in found):
            raise UsageError(f"It has no STEM tables to serve from {how.tables}.")
        cls: Any = _without_tables(own) if served else own or AutoModelForCausalLM
        model, report = cls.from_pretrained(
            source, config=config, dtype=how.dtype, output_loading_info=True, **({} if own else trust)
        )
        if report["missing_keys"]:
            raise UsageError(f"Its files lack {min(report['missing_keys'])}, which would be left random.")
        bos = {} if how.bos is None else {"add_bos_token": how.bos}
        tokenizer = AutoTokenizer.from_pretrained(source, config=config, **trust, **bos)
        if how.bos and tokenizer.bos_token is None:
            raise UsageError("--bos True needs a tokenizer with a BOS, and it has none.")
    except (OSError, ValueError, SafetensorError) as error:
        if not Path(source).exists() and isinstance(error, OSError):
            raise missing_everywhere(name, f"The model {name!r}", error) from error
        raise UsageError(f"Cannot load {name}: {error}") from error
    model.to(device).eval()
    loaded = Loaded(model, tokenizer, name, Path(source) if Path(source).is_dir() else None)
    if served:
        tables = read_tables(Path(source), config, model.dtype, in_memory=how.tables == "host")
        by_layer = {int(layer): table for layer, table in tables.items()}
        row_bytes = len(by_layer) * config.intermediate_size * model.dtype.itemsize
        size = config.stem["rows"] // 10 * row_bytes if how.cache_bytes is None else how.cache_bytes
        model.model.stem_tables = ServedTables(
            by_layer, tables.row_of_token, config.stem["rows"], device, size, how.cache_policy
        )
    if how.edits:
        loaded.edits = [Edit.read(path).apply(loaded) for path in how.edits]
    return loaded


def read_tables(folder: Path, config: Any, dtype: torch.dtype, *, in_memory: bool) -> StemTables:
    """The tables on the host. Otherwise they map the files, and only rows that are read take memory."""
    with torch.device("meta"):
        tables = StemTables(config)
    state: dict[str, torch.Tensor] = {}
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            keys = [key for key in file.keys() if key.startswith(TABLES)]  # noqa: SIM118
            state |= {key.removeprefix(TABLES): file.get_tensor(key) for key in keys}
    if lacking := tables.state_dict().keys() - state.keys():
        raise UsageError(f"The files in {folder} lack {TABLES}{min(lacking)}.")
    for key, tensor in state.items():
        cast = tensor.is_floating_point() and (in_memory or key.endswith("scale"))
        state[key] = tensor.to(dtype if cast else tensor.dtype, copy=in_memory)
    tables.load_state_dict(state, assign=True)
    for table in tables.values():
        if table.weight.dtype not in (torch.int8, dtype):
            table.register_forward_hook(lambda table, index, rows: rows.to(dtype))
    return tables.requires_grad_(False)


def _without_tables(cls: Any) -> Any:
    class WithoutTables(cls):
        _keys_to_ignore_on_load_unexpected = [TABLES]  # noqa: RUF012

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.model.stem_tables = nn.Identity()

    return WithoutTables


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"Cannot use the device {name!r}: {error}") from error
