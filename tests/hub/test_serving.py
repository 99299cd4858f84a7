import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from threading import Event

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.nn.functional import embedding

from tests.hub.support import export_of, logits_of
from torchtitan_tst.cli import generate as command
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hub.export import export
from torchtitan_tst.hub.generate import generate
from torchtitan_tst.hub.load import load, read_tables
from torchtitan_tst.hub.options import Loading
from torchtitan_tst.stem.serving import compress
from torchtitan_tst.stem.serving.cache import LeastFrequentlyUsed, LeastRecentlyUsed
from torchtitan_tst.stem.serving.tables import ServedTables

TABLES = {layer: torch.randn(200, 4, generator=torch.Generator().manual_seed(layer)) for layer in (1, 3)}
ROW_BYTES = 2 * 4 * 4
uses = st.lists(st.integers(0, 9), max_size=80)


def served(rows, policy="lfu", device="cpu", read=embedding):
    tables = {layer: partial(read, weight=table) for layer, table in TABLES.items()}
    return ServedTables(tables, None, 200, torch.device(device), rows * ROW_BYTES, policy)


@given(uses, st.integers(0, 5))
def test_lru_hits_as_pythons_own_cache_does(rows, capacity):
    policy, reference, hits = LeastRecentlyUsed(capacity), lru_cache(capacity)(str), 0
    for row in rows:
        reference(row)
        if policy.find(row) is None:
            policy.admit(row)
        else:
            hits += 1
    assert hits == reference.cache_info().hits


@given(uses, st.integers(0, 5))
def test_lfu_always_holds_the_most_used_rows(rows, capacity):
    policy, seen = LeastFrequentlyUsed(capacity), Counter()
    for row in rows:
        seen[row] += 1
        if policy.find(row) is None:
            policy.admit(row)
        assert sorted(seen[held] for held in policy.slots) == sorted(n for _, n in seen.most_common(capacity))
        assert sorted(policy.slots.values()) == list(range(len(policy.slots)))


calls = st.lists(
    st.tuples(st.sampled_from([1, 2, 9, 300]), st.sampled_from([5, 200]), st.booleans()), max_size=12
)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(calls=calls, rows=st.sampled_from([0, 1, 3, 70, 999]), policy=st.sampled_from(["lfu", "lru"]))
def test_served_rows_are_the_tables_rows_even_after_abandoned_calls(device, calls, rows, policy):
    tables, generator = served(rows, policy, device), torch.Generator().manual_seed(len(calls))
    assert tables.cache.nbytes <= rows * ROW_BYTES
    for length, vocab, abandoned in calls:
        ids = torch.randint(vocab, (1, length), generator=generator)
        with torch.inference_mode():
            rows_of = tables(ids.to(device))
            for layer in (1,) if abandoned else (1, 3):
                assert torch.equal(rows_of(layer).cpu(), TABLES[layer][ids])


def test_a_row_is_read_once_and_then_hits():
    reads = []
    tables = served(10, read=lambda index, weight: reads.append(index.tolist()) or weight[index])
    reads.clear()
    for ids in ([7, 7, 8, 7], [8, 9, 7, 9]):
        list(map(tables(torch.tensor([ids])), TABLES))
    assert reads == [[7, 8], [7, 8], [9], [9]] and tables.hit_rate == 2 / 5


def test_a_layer_does_not_wait_for_later_layers_rows():
    release = Event()

    def slow_in_layer_3(index, weight):
        assert len(index) == 1 or weight is TABLES[1] or release.wait(20)
        return weight[index]

    rows_of = served(0, read=slow_in_layer_3)(torch.arange(100)[None])
    assert torch.equal(rows_of(1)[0], TABLES[1][:100])
    release.set()
    assert torch.equal(rows_of(3)[0], TABLES[3][:100])


@pytest.fixture(scope="module")
def small_export(stem_run, tmp_path_factory):
    export(stem_run, out := tmp_path_factory.mktemp("small"), table_bits=8, table_rows=150)
    return out


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("tables", "policy"), [("host", "lfu"), ("disk", "lru")])
@pytest.mark.parametrize("which", ["stem_export", "small_export"])
def test_placement_changes_no_output(request, device, which, tables, policy, dtype):
    folder, common = request.getfixturevalue(which), {"device": str(device), "dtype": dtype}
    resident, away = (
        load(folder, Loading(**common)),
        load(folder, Loading(**common, tables=tables, cache_policy=policy)),
    )
    assert not any("stem_tables" in name for name in away.model.state_dict())
    assert torch.equal(logits_of(away.model), logits_of(resident.model))
    sample = partial(generate, prompt="def f(", max_new_tokens=20, temperature=1.0)
    assert sample(away) == sample(resident)
    assert away.model.model.stem_tables.policy.capacity == away.stem["rows"] // 10


def test_threads_can_share_a_served_model(stem, stem_export):
    model = load(stem_export, Loading(tables="host", cache_policy="lru")).model
    texts = torch.randint(300, (24, 1, 12), generator=torch.Generator().manual_seed(1))
    with ThreadPoolExecutor(4) as pool:
        for ids, logits in zip(texts, pool.map(partial(logits_of, model), texts), strict=True):
            torch.testing.assert_close(logits, logits_of(stem.model, ids))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mappings")
@pytest.mark.parametrize("in_memory", [False, True])
def test_only_disk_tables_map_the_file(stem, stem_export, in_memory):
    table = read_tables(stem_export, stem.model.config, torch.float32, in_memory=in_memory)["1"].weight
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(stem_export) in line]
    spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
    assert any(low <= table.data_ptr() < high for low, high in spans) != in_memory


@given(st.integers(0, 999), st.sampled_from([0.0, 1e-6, 1.0, 1e4]))
def test_8_bits_are_within_half_a_step(seed, size):
    table = size * torch.randn(5, 33, generator=torch.Generator().manual_seed(seed))
    values, scale = compress.quantize(table)
    assert ((values * scale - table).abs() <= table.abs().amax(1, keepdim=True) / 250).all()
    assert torch.equal(scale, scale.bfloat16().float())


def test_rare_tokens_share_their_mean():
    table, counts = torch.tensor([[1.0], [2.0], [7.0], [4.0]]), torch.tensor([1, 9, 0, 5])
    rows = compress.rows_by_frequency(counts, 3)
    assert compress.share_rows(table, rows, counts)[rows].flatten().tolist() == pytest.approx([3, 2, 3, 4])


def test_generate_follows_its_seed_and_prints_plain_text(stem, stem_run, capsys):
    first, again, other = (
        generate(stem, "[bold]x", temperature=1.0, seed=seed, max_new_tokens=12) for seed in (1, 1, 2)
    )
    assert first == again != other
    command.main(
        [str(stem_run), "[bold]x", "--temperature=1", "--seed=1", "--max-new-tokens=12", "--tables=disk"]
    )
    printed = capsys.readouterr()
    assert printed.out == f"[bold]x{first}\n" and "Hit rate" in printed.err


def test_bad_input_is_named(train, stem, stem_export, tmp_path):
    with pytest.raises(UsageError, match="from 1 to 128"):
        generate(stem, "x y " * 200)
    with pytest.raises(UsageError, match="no STEM tables"):
        load(export_of(train, "dense"), Loading(tables="host"))
    with pytest.raises(UsageError, match="Cannot load"):
        load(tmp_path)
    for path in shutil.copytree(stem_export, tmp_path / "cut").glob("*.safetensors"):
        save_file({key: value for key, value in load_file(path).items() if "tables.3" not in key}, path)
    for tables in ("device", "disk"):
        with pytest.raises(UsageError, match=r"lack model\.stem_tables\.3"):
            load(tmp_path / "cut", Loading(tables=tables))


def test_code_in_a_folder_is_not_run_unasked(stem_export, tmp_path):
    folder = shutil.copytree(stem_export, tmp_path / "theirs")
    (folder / "modeling_stem.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert load(folder).stem["layers"] == [1, 3]
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("stem_llama", "other"))
    with pytest.raises(UsageError, match="trust_remote_code"):
        load(folder)
    assert not (tmp_path / "ran").exists()
