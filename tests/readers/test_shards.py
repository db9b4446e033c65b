import os
import pickle
import random
import resource

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import all_ids, ids_of, llmc, load, megatron

from common.console import UserError

IDS = np.random.default_rng(0).integers(0, 50257, 600).tolist()


def bare(dtype):
    return lambda path, ids: np.array(ids, dtype).tofile(path)


def npy(arrange):
    def write(path, ids):
        with path.open("wb") as file:
            np.save(file, arrange(np.array(ids)))

    return write


def parquet(column, kind):
    rows = lambda ids: pa.array([ids[i : i + 20] for i in range(0, len(ids), 20)], kind)  # noqa: E731
    return lambda path, ids: pq.write_table(pa.table({column: rows(ids)}), path, row_group_size=7)


WRITERS = {
    "llm.c v1": llmc,
    "llm.c v7": lambda path, ids: llmc(path, ids, 20240801, 7, "<u4"),
    "uint16": bare("<u2"),
    "int32": bare("<i4"),
    "int64": bare("<i8"),
    "Megatron uint16": megatron,
    "Megatron int32": lambda path, ids: megatron(path, ids, 4, "<i4"),
    "npy": npy(lambda ids: ids.astype("u2")),
    "npy big-endian": npy(lambda ids: ids.astype(">i4")),
    "npy rows": npy(lambda ids: ids.reshape(-1, 20)),
    "npy by column": npy(lambda ids: np.asfortranarray(ids.reshape(-1, 20))),
    "parquet list": parquet("tokens", pa.list_(pa.int32())),
    "parquet large list": parquet("input_ids", pa.large_list(pa.uint16())),
    "parquet fixed list": parquet("Tokens", pa.list_(pa.int64(), 20)),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_is_told_by_content(tmp_path, kind):
    WRITERS[kind](tmp_path / "a.bin", IDS)
    assert all_ids(tmp_path / "a.bin") == all_ids(tmp_path) == IDS


@pytest.mark.parametrize("kind", WRITERS)
def test_a_truncated_file_is_refused(tmp_path, kind):
    WRITERS[kind](path := tmp_path / "a.bin", IDS)
    os.truncate(path, path.stat().st_size - 3)
    with pytest.raises(UserError, match=r"a\.bin is (a )?truncated"):
        load(path)


@pytest.mark.parametrize("cut", [2, 4])
def test_wide_ids_cut_in_half_are_not_read_as_narrow_ones(tmp_path, cut):
    bare(f"<i{2 * cut}")(path := tmp_path / "a.bin", IDS)
    os.truncate(path, path.stat().st_size - cut)
    with pytest.raises(UserError, match="truncated"):
        load(path)


@pytest.mark.parametrize("kind", WRITERS)
def test_an_id_past_the_vocabulary_is_named_with_its_file(tmp_path, kind):
    WRITERS[kind](tmp_path / "a.bin", [*IDS[:300], 60000, *IDS[301:]])
    with pytest.raises(UserError, match=r"a\.bin.* token id 60000, outside the vocabulary of 50257"):
        load(tmp_path, vocab_size=50257)


def test_one_wild_id_does_not_change_the_guessed_width(tmp_path):
    bare("<i4")(tmp_path / "a.bin", [*IDS, -1])
    with pytest.raises(UserError, match="token id -1"):
        load(tmp_path)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_mangled_header_gives_tokens_or_one_error(tmp_path, kind):
    WRITERS[kind](path := tmp_path / "a.bin", IDS)
    victim = path.with_suffix(".idx") if "Megatron" in kind else path
    content, draw, refused = victim.read_bytes(), random.Random(0), 0
    for _ in range(40):
        mangled = bytearray(content[: draw.choice([len(content), draw.randrange(1, 80)])])
        mangled[draw.randrange(min(40, len(mangled)))] = draw.randrange(256)
        victim.write_bytes(mangled)
        try:
            assert max(all_ids(path)) < 128256
        except UserError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (np.array([20240326] + [0] * 300, "<i4").tobytes(), "weights of llm.c"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (bytes(4000), "--token_dtype"),
    ],
)
def test_files_that_are_not_tokens_are_refused(tmp_path, content, cause):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        load(tmp_path)


def test_a_typed_width_wins(tmp_path):
    bare("<u2")(tmp_path / "a.bin", [1, 0, 2, 3] * 50)
    assert all_ids(tmp_path, token_dtype="uint16") == [1, 0, 2, 3] * 50


def test_megatron_by_prefix_and_not_floats(tmp_path):
    megatron(tmp_path / "corpus_text.bin", IDS)
    assert all_ids(tmp_path / "corpus_text") == IDS
    megatron(tmp_path / "corpus_text.bin", IDS, 7, "<f4")
    with pytest.raises(UserError, match="dtype code 7"):
        load(tmp_path)


def test_parquet_padding_is_dropped_and_a_null_id_refused(tmp_path):
    pq.write_table(
        pa.table({"input_ids": [[5, 6, 0]] * 20, "attention_mask": [[1, 1, 0]] * 20}), tmp_path / "a.parquet"
    )
    assert all_ids(tmp_path) == [5, 6] * 20
    pq.write_table(pa.table({"input_ids": [[5, None]] * 20}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="null"):
        load(tmp_path)


def test_a_nanogpt_folder_brings_its_split_and_characters(tmp_path):
    bare("<u2")(tmp_path / "train.bin", [0, 1, 2] * 40)
    bare("<u2")(tmp_path / "val.bin", [2, 1] * 8)
    (tmp_path / "input.txt").write_text("the text that they were made from")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 3, "itos": dict(enumerate("aбc")), "stoi": {}}))
    loaded = load(tmp_path)
    assert (len(loaded.train), loaded.vocab_size) == (120, 3) and loaded.tokenizer.decode(
        ids_of(loaded.val)
    ) == "cб" * 8
    assert loaded.exact_bytes and loaded.tokenizer.token_bytes.tolist() == [1, 2, 1]


def test_pickles_are_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.save(tmp_path / "objects.npy", np.array([Payload()]), allow_pickle=True)
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UserError, match="asks for the code"):
        load(llmc(tmp_path / "a.bin", IDS))
    (tmp_path / "meta.pkl").unlink()
    with pytest.raises(UserError, match="pickled"):
        load(tmp_path / "objects.npy")
    assert not (tmp_path / "ran").exists()


def test_more_shards_than_file_descriptors(tmp_path):
    for i in range(600):
        llmc(tmp_path / f"part_{i:03d}.bin", [IDS[i]])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert all_ids(tmp_path) == IDS
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_identity_follows_the_content_not_the_path(tmp_path):
    same = [load(llmc(tmp_path / name, IDS)).identity for name in ("a.bin", "b.bin")]
    assert same[0] == same[1] != load(llmc(tmp_path / "a.bin", IDS[::-1])).identity


@pytest.mark.parametrize(("dtype", "vocab_size"), [("<u4", 100277), ("<u4", 50257), ("<u2", 50257), ("<u2", 4)])
def test_meta_pkl_helps_to_tell_the_width(tmp_path, dtype, vocab_size):
    bare(dtype)(tmp_path / "train.bin", ids := [2 * i % vocab_size for i in IDS])
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": vocab_size}))
    assert all_ids(tmp_path) == ids


def test_a_file_counts_once_however_a_shells_glob_names_it(tmp_path):
    megatron(tmp_path / "a.bin", IDS)
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 50257}))
    assert all_ids(sorted(tmp_path.iterdir())) == all_ids([tmp_path, tmp_path / "a.bin"]) == IDS
