"""Audio, listings as people save them, the index, the hold-out and the batch plan. No torch here."""

import gzip
import itertools
import os
import random
import subprocess
import sys
import threading
import unicodedata
from unittest.mock import patch

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from asr_support import encoded, read_lines, record, write_manifest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.console import UserError
from data import audio, builtin_speech, clip_batches, listings, speech
from data.audio import BadClip, Sound
from data.clip_batches import Plan, Workers
from data.clips import Clips, Reading
from data.listings import Columns
from data.vocabulary import Normaliser, Vocabulary, characters, train_sentencepiece
from support import ROOT

TEXTS = ['He said "no', "Їжак, а не п’ять; two", "null"]
CLEAN = ["he said no", "їжак а не п'ять two", "null"]


def sine(seconds=0.5, pitch=440):
    return (0.3 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * 16000)) / 16000)).astype(np.float32)


def pitch(samples):
    return np.abs(np.fft.rfft(samples, 32000)).argmax() / 2


def index(tmp_path, *names, **options):
    (tmp_path / ".cache").mkdir(exist_ok=True)
    return Clips(list(map(str, names)), Reading(**options), tmp_path / ".cache")


def heard(clips):
    return [(clips[i].text, round(pitch(audio.read(clips[i].sound)), -1)) for i in range(len(clips))]


EXPECTED = list(zip(CLEAN, (300, 400, 500), strict=True))


@pytest.fixture
def home(tmp_path):
    folder = tmp_path / "мої записи [1]"
    (folder / "clips").mkdir(parents=True)
    for i in range(3):
        (folder / f"clips/{i}.wav").write_bytes(encoded(sine(pitch=300 + 100 * i)))
    return folder


# ---- Audio ----


@pytest.mark.parametrize(
    ("rate", "channels", "format"),
    [
        (8000, 1, {}),
        (44100, 2, {"subtype": "PCM_24"}),
        (96000, 6, {"format": "FLAC"}),
        (32000, 1, {"format": "MP3"}),
        (22050, 2, {"format": "OGG"}),
        (48000, 1, {"format": "OGG", "subtype": "OPUS"}),
    ],
)
def test_any_codec_rate_and_channel_count_gives_the_same_sound_whatever_the_name(tmp_path, rate, channels, format):
    (path := tmp_path / "a.raw").write_bytes(encoded(sine(), rate, channels, **format))
    samples = audio.read(Sound(str(path)))
    assert samples.dtype == np.float32 and len(samples) == 8000 and audio.header_seconds(Sound(str(path))) == 0.5
    assert np.abs(samples - sine())[800:-800].max() < 0.04


def test_blocks_join_into_what_one_read_gives():
    sound = Sound(encoded(sine(), 44100, 2))
    whole = audio.read(sound)
    with patch.object(audio, "BLOCK_SAMPLES", 3000):
        np.testing.assert_allclose(audio.read(sound), whole, atol=1e-6)


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"", "empty"),
        (encoded(sine(0)), "empty"),
        (b"not audio at all", "corrupt"),
        (b"\0\0\0\x20ftypM4A ", "ffmpeg"),
        (encoded(sine() * np.nan, subtype="FLOAT"), "not finite"),
        (encoded(sine() * 0, 8000), "silent"),
        (encoded(sine() * 0 + 0.5, 8000), "silent"),
        (encoded(sine(2)), "overlong"),
    ],
    ids=range(8),
)
def test_a_bad_clip_says_what_is_wrong(content, fault):
    with pytest.raises(BadClip, match=fault):
        audio.read(Sound(content), max_seconds=1)


def test_clips_that_are_mostly_silence_have_different_fingerprints():
    sounds = [Sound(encoded(np.append(sine(pitch=p), np.zeros(64000)))) for p in (300, 400, 300)]
    first, second, copy = map(audio.fingerprint, sounds)
    assert first == copy != second


def test_a_missing_remote_clip_keeps_no_secret_and_voids_the_index_only_once_it_is_there(tmp_path):
    urls = [f"memory://{tmp_path.name}/a.wav", f"memory://{tmp_path.name}/b.wav?Signature=secret"]
    path = write_manifest(tmp_path / "a.jsonl", [{"path": url, "text": "a"} for url in urls])
    assert index(tmp_path, path).is_faulty.all()
    assert not any(b"secret" in file.read_bytes() for file in (tmp_path / ".cache").iterdir())
    with patch.object(listings, "rows", side_effect=AssertionError):
        index(tmp_path, path)
    fsspec.filesystem("memory").pipe(urls[0], encoded(sine()))
    assert index(tmp_path, path).is_faulty.tolist() == [False, True]


def test_mangled_audio_is_a_bad_clip_or_finite():
    draw = random.Random(0)
    for format in ({}, {"format": "FLAC"}, {"format": "OGG", "subtype": "OPUS"}, {"format": "MP3"}):
        whole = encoded(sine(0.2), **format)
        for _ in range(40):
            content = bytearray(whole[: draw.choice([len(whole), draw.randrange(len(whole))])] or b"x")
            for _ in range(3):
                content[draw.randrange(min(len(content), 80))] = draw.randrange(256)
            try:
                assert np.isfinite(audio.read(Sound(bytes(content)))).all()
            except BadClip as error:
                assert error.kind in ("corrupt", "empty", "silent", "overlong")


# ---- Listings ----

MANIFEST = "".join(
    f'{{"audio_filepath": "clips/{i}.wav", "text": "{text}", "duration": 0.5}}\n'
    for i, text in enumerate(text.replace('"', '\\"') for text in TEXTS)
)
TSV = "client_id\tpath\tsentence\n" + "".join(f"s\t{i}.wav\t{text}\n" for i, text in enumerate(TEXTS))
CSV = 'file_name,transcription\nclips/0.wav,"He said ""no"\nclips/1.wav,"Їжак, а не п’ять; two"\nclips/2.wav,null\n'
LISTINGS = {"a.jsonl": MANIFEST, "a.json": MANIFEST, "train.tsv": TSV, "metadata.csv": CSV}
LISTINGS["metadata.jsonl"] = MANIFEST.replace("audio_filepath", "file_name")
LISTINGS["clips/1-2.trans.txt"] = "".join(f"{i} {text}\n" for i, text in enumerate(TEXTS))
SAVED = {
    "plain": str.encode,
    "mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "NFD": lambda text: unicodedata.normalize("NFD", text).encode(),
}


@pytest.mark.parametrize("name", LISTINGS)
def test_every_layout_reads_the_same_however_it_is_saved(home, name):
    for stray in (".DS_Store", "._a.jsonl", "README.md", "dataset_info.json"):
        (home / stray).write_bytes(b"\0{")
    for how, save in SAVED.items():
        (home / name).write_bytes(save(LISTINGS[name]))
        assert heard(index(home.parent, home)) == heard(index(home.parent, home / name)) == EXPECTED, how


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("metadata.csv", CSV.replace("wav,", "wav;").replace("name,", "name;").encode(), {}),
        ("metadata.csv", ("My recordings\n\n" + CSV.replace("file_name,tr", " File_Name,TR")).encode(), {}),
        ("metadata.csv", CSV.replace("clips/", "clips\\").encode("cp1251"), {"encoding": "cp1251"}),
        ("metadata.csv", CSV.replace("file_name,transcription", "a,b").encode(), {"audio": "a", "text": "b"}),
        ("metadata.csv", "".join(f"clips/{i}|1|{text}\n" for i, text in enumerate(TEXTS)).encode(), {}),
        ("a.tsv", TSV.replace('He said "no', '"He said no').encode(), {}),
        ("a.tsv", TSV.replace('He said "no', '"He said ""no"').encode(), {}),
        ("a.jsonl", MANIFEST.replace("0.5", "null").encode(), {}),
        ("a.jsonl", MANIFEST.replace("0.5", '"0,5"').encode(), {}),
        ("a.json", f"[{MANIFEST.strip().replace(chr(10), ',')}]".encode(), {}),
        ("metadata.csv", f'My voice\n"clips/0" |"He said ""no"|\n||\nclips/1|{TEXTS[1]}\nclips/2|null'.encode(), {}),
        ("a.jsonl", MANIFEST.replace("0.5", 'NaN, "offset": 0').encode(), {}),
        ("a.jsonl.gz", gzip.compress(MANIFEST.encode()), {}),
    ],
    ids=range(13),
)
def test_other_habits_give_the_clean_result(home, name, content, columns):
    (home / name).write_bytes(content)
    (home / "speakers.csv").write_text("id,age\n1,30\n")
    clips = index(home.parent, home, columns=Columns(**columns), prevalidate=False)
    assert heard(clips) == EXPECTED and clips.seconds.tolist() == [0.5] * 3


@pytest.mark.parametrize("remote", [False, True])
def test_parquet_holds_opus_or_names_a_file_and_is_read_once(home, remote):
    cells = [
        {"bytes": encoded(sine(pitch=p), 48000, format="OGG", subtype="OPUS"), "path": "x.wav"} for p in (300, 400)
    ]
    table = pa.table(
        {"audio": [*cells, {"bytes": None, "path": "clips/2.wav"}], "Sentence": TEXTS, "speaker_id": [1] * 3}
    )
    pq.write_table(table.slice(0, 1), home / "train-0.parquet")
    pq.write_table(table.slice(1), home / "train-1.parquet")
    name = home
    if remote:
        name = f"memory://{home.parent.name}"
        fsspec.filesystem("memory").pipe({f"{name}/{p.relative_to(home)}": p.read_bytes() for p in home.rglob("*.*")})
    assert heard(index(home.parent, name)) == EXPECTED
    with patch.object(listings, "rows", side_effect=AssertionError):
        clips = index(home.parent, name)
    assert heard(clips) == EXPECTED and len(set(clips.speaker_hash)) == 1 and clips.speaker_hash[0]


def test_segments_and_common_voices_durations(home):
    (home / "long.wav").write_bytes(encoded(np.concatenate([sine(pitch=p) for p in (300, 400, 500)]), 44100))
    rows = [{"audio_filepath": "long.wav", "text": t, "offset": i / 2, "duration": 0.5} for i, t in enumerate(TEXTS)]
    del rows[2]["duration"]
    clips = index(home.parent, write_manifest(home / "a.jsonl", rows))
    assert heard(clips) == EXPECTED and len(set(clips.audio_hash)) == 3 and clips.seconds.tolist() == [0.5] * 3
    (home / "a.tsv").write_text(TSV, encoding="utf-8")
    (home / "clip_durations.tsv").write_text("clip\tduration[ms]\n0.wav\t480\n")
    assert index(home.parent, home / "a.tsv", prevalidate=False).seconds.tolist() == [0.48, 0.5, 0.5]
    assert index(home.parent, home / "a.tsv", prevalidate=False, probe_durations=True).seconds[0] == 0.5


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.tsv": TSV, "dev.tsv": TSV}, r"several splits \(dev.tsv, train.tsv\)"),
        ({"train-other-5/1/a.trans.txt": "1 A", "test-clean/2/b.trans.txt": "1 A"}, "test-clean, train-other-5"),
        ({"a.csv": "file_name,words\n0.wav,a\n"}, "it has 'file_name', 'words'.*--text_column"),
        ({"a.jsonl": '{"sound": "a", "text": "b"}'}, "it has 'sound', 'text'.*--audio_column"),
        ({"a.jsonl": MANIFEST + "7\n"}, "line 4 is no JSON object"),
        ({"a.jsonl": MANIFEST + MANIFEST[:30]}, "line 4"),
        ({"a.jsonl": '{"path": "a", "text": ["b"]}'}, "line 1 has a list as its transcript"),
        ({"a.jsonl": '{"path": "a", "text": "\\ud800"}'}, "line 1 has half a surrogate"),
        ({"a.jsonl": '{"path": "a", "text": "b", "offset": "0:07"}'}, "give them in seconds"),
        ({"a.jsonl": '{"path": "a", "text": "%s"}' % ("b" * 100_001)}, "over 100,000 characters"),
        ({"a.csv": "1|a|b|c"}, "line 1 has 4 cells"),
        ({"a.jsonl": "\n"}, "lists no recordings"),
        ({}, "holds no list of recordings"),
    ],
)
def test_a_listing_that_cannot_be_read_names_the_cause(home, files, message):
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=message):
        index(home.parent, home)


@pytest.mark.parametrize("name", [*LISTINGS, "a.parquet"])
def test_a_mangled_listing_is_read_or_refused_and_never_crashes(home, name):
    draw, path, outcomes = random.Random(0), home / name, set()
    if name in LISTINGS:
        whole = LISTINGS[name].encode()
    else:
        pq.write_table(pa.table({"audio": [{"bytes": b"abc", "path": "a"}] * 3, "text": TEXTS}), path)
        whole = path.read_bytes()
    bits = [
        b'"',
        b"\t",
        b",",
        b"|",
        b"\n",
        b"\0",
        b"\xff",
        b"{",
        b"[",
        b"\\u0000",
        b"1e999",
        b"-",
        b"null",
        b"~/",
        b"/",
    ]
    for _ in range(60):
        content = bytearray(whole)
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(content))
            content[at : at + draw.choice([0, 1, 1, 6])] = draw.choice(bits)
        path.write_bytes(content)
        try:
            clips = index(home.parent, path)
            assert np.isfinite(clips.seconds).all() and all(clips[i].text or clips[i].fault for i in range(len(clips)))
            outcomes.add("read")
        except UserError as error:
            assert path.name in str(error)
            outcomes.add("refused")
    assert "refused" in outcomes and (name not in LISTINGS or "read" in outcomes)


# ---- The index and the splits ----


def test_the_index_follows_its_listing_and_mended_clips_and_survives_damage(home):
    (path := home / "a.jsonl").write_text(
        MANIFEST.replace('"null"', "null").replace('"text"', '"note"', 1), encoding="utf-8"
    )
    (home / "clips/0.wav").rename(home / "away")
    clips = index(home.parent, path)
    assert [clips.fault(i).partition(":")[0] for i in range(3)] == ["missing", "", "no transcript"]
    (home / "away").rename(home / "clips/0.wav")
    assert index(home.parent, path).is_faulty.tolist() == [True, False, True]
    assert index(home.parent, path).fault(0) == "no transcript"
    path.write_text(MANIFEST, encoding="utf-8")
    identity = index(home.parent, path).identity(np.arange(3))
    for cached in (home.parent / ".cache").glob("*.arrow"):
        cached.unlink(), cached.write_bytes(b"ARROW1")
    assert heard(index(home.parent, path)) == EXPECTED
    assert index(home.parent, home.rename(home.with_name("moved"))).identity(np.arange(3)) == identity


@pytest.mark.parametrize(("speakers", "by_speaker"), [(40, True), (3, False), (0, False)])
def test_the_hold_out_is_stable_and_takes_whole_speakers_if_there_are_enough(tmp_path, speakers, by_speaker):
    (tmp_path / "a.wav").write_bytes(encoded(sine()))
    rows = [
        dict(path="a.wav", text="a", offset=i, duration=1, speaker=i % speakers if speakers else None)
        for i in range(400)
    ]
    clips = index(tmp_path, write_manifest(tmp_path / "a.jsonl", rows), prevalidate=False)
    train, val = speech.hold_out(clips, 0.2, 1)
    assert sorted([*train.kept, *val.kept]) == list(range(400)) and 30 < len(val.kept) < 150
    shared = speech.audit(train, val, Vocabulary.of_characters("a"))["shared"]
    assert shared["speakers"] == (0 if by_speaker else speakers or "unknown") and shared["audio"] == 0
    assert set(speech.hold_out(clips, 0.2, 2)[1].kept) != set(val.kept)
    fewer = index(tmp_path, write_manifest(tmp_path / "b.jsonl", rows[:360]), prevalidate=False)
    assert speech.hold_out(fewer, 0.2, 1)[1].kept.tolist() == [i for i in val.kept if i < 360]
    assert all(len(part.kept) for fraction in (1e-9, 1 - 1e-9) for part in speech.hold_out(clips, fraction, 1))


def test_the_audit_finds_copies_and_characters_that_the_vocabulary_lacks(tmp_path, capsys):
    first, second = record(tmp_path / "a", 6), record(tmp_path / "b", 2)  # the same seed, so two copies
    write_manifest(second, [row | {"text": "caffè ж"} for row in read_lines(second)])
    train, val = (
        speech.Split(n, c := index(tmp_path, p), np.arange(len(c)))
        for n, p in zip(("training", "validation"), (first, second), strict=True)
    )
    report = speech.audit(train, val, Vocabulary.of_characters("abcdef"))
    speech.show(report, train, val)
    assert report["shared"]["audio"] == 2 and report["shared"]["texts"] == 0
    assert report["validation"]["unknown_characters"] == {"è": 2, "ж": 2}
    assert report["training"]["hours"] == pytest.approx(sum(row["duration"] for row in read_lines(first)) / 3600)
    assert "2 VALIDATION CLIPS ARE ALSO TRAINED ON" in capsys.readouterr().err


def test_asterisks_prompts_are_filtered_and_split_by_text(tmp_path, monkeypatch):
    monkeypatch.setattr(builtin_speech, "SOUNDS", tmp_path)
    monkeypatch.setattr(builtin_speech, "TRANSCRIPTS", tmp_path / "texts.gz")
    with pytest.raises(UserError, match=r"audio_filepath.*apt-get install asterisk"):
        builtin_speech.prompt_manifests()
    texts = {f"p{i}": "Press " + "a" * (1 + i // 2) + "." * (i % 2) for i in range(60)} | {"beep": "[a tone]"}
    for name in texts:
        (tmp_path / f"{name}.wav").write_bytes(encoded(sine(0.1)))
    lines = "; note: a comment\nabsent: No audio.\n" + "".join(f"{name}: {text}\n" for name, text in texts.items())
    (tmp_path / "texts.gz").write_bytes(gzip.compress(lines.encode()))
    train, val = ([row["text"].strip(".") for row in read_lines(path)] for path in builtin_speech.prompt_manifests())
    assert len(train + val) == 60 and val and not set(train) & set(val)


# ---- Text ----


def test_normalising():
    text = "  «Don’t» — 'Tis  rock`n`roll, пʼять… e\u0301 a|b\u00a0C'"
    assert Normaliser()(text) == "don't tis rock'n'roll п'ять é a b c"
    assert Normaliser(keep_case=True, keep_punctuation=True)("A,  b’s") == "A, b’s"


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.text("' aЇİß-|▁’\u0301\0\u2028😀<", max_size=12))
def test_a_character_vocabulary_spells_any_normalised_text_back(raw):
    text = Normaliser()(raw)
    vocabulary = Vocabulary.of_characters(characters([text]))
    assert vocabulary.spell(ids := vocabulary.encode(text)) == text and not {0, 1} & set(ids)


def test_sentencepiece_spells_its_text_back_and_refuses_too_few_pieces():
    texts = ["п'ять їжаків", "ﬁve ½ hedgehogs", "three"] * 3
    vocabulary = Vocabulary.of_sentencepiece(train_sentencepiece(texts, 512))
    assert vocabulary.pieces[:2] == ["<pad>", "<unk>"] and len(vocabulary) < 512
    assert [vocabulary.spell(vocabulary.encode(text)) for text in texts] == texts
    with pytest.raises(UserError, match="--vocab_size 5"):
        train_sentencepiece(texts, 5)


# ---- Batches ----


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.integers(1, 300),
    st.floats(0.5, 200),
    st.none() | st.integers(1, 9),
    st.sampled_from([0, 0.3]),
    st.integers(0, 99),
)
def test_each_epoch_has_every_clip_once_within_the_budget_and_resumes_at_any_batch(n, budget, cap, speed, seed):
    seconds, numbers = np.random.default_rng(seed).lognormal(1, 0.8, n), np.arange(n) * 2
    with patch.object(clip_batches, "POOL", 64):
        batches = list(
            itertools.takewhile(lambda b: b.epoch < 2, Plan(numbers, seconds, seed, budget, cap, speed).batches())
        )
        at = seed % (len(batches) - 1)
        assert next(Plan(numbers, seconds, seed, budget, cap, speed).batches(*batches[at].next)) == batches[at + 1]
    orders = [[clip for batch in batches if batch.epoch == epoch for clip in batch.clips] for epoch in (0, 1)]
    assert sorted(orders[0]) == sorted(orders[1]) == numbers.tolist() and (n < 70 or orders[0] != orders[1])
    for batch in batches:
        lengths = seconds[np.array(batch.clips) // 2] / batch.speeds
        assert len(lengths) == 1 or len(lengths) * lengths.max() <= budget * (1 + 1e-9)
        assert len(lengths) <= (cap or n) and lengths.mean() > 0.9 * lengths.max()


def test_a_large_corpus_fills_its_batches_with_little_padding():
    seconds = np.random.default_rng(0).lognormal(1.8, 0.5, 50_000).clip(0.5, 30)
    batches, padding, alone = Plan(np.arange(50_000), seconds, 0, 120).survey()
    assert padding < 0.01 and alone == 0 and seconds.sum() / batches > 110


def test_workers_keep_the_order_and_explain_a_stall_or_a_death(capsys, monkeypatch):
    def work(job):
        return threading.Event().wait() if job == "stall" else os._exit(1) if job == "die" else job * 2

    with Workers(work, 2, 60, str) as workers:
        assert list(workers.map(range(30))) == list(range(0, 60, 2))
        with pytest.raises(UserError, match="worker died"):
            list(workers.map(["die"]))
    monkeypatch.setattr(clip_batches, "PATIENCE_S", 0.05)
    monkeypatch.setattr(clip_batches, "GRACE_S", 0.2)
    with Workers(work, 1, 0.2, str) as workers, pytest.raises(UserError, match=r"stall did not arrive.*--data_timeout"):
        list(workers.map(["stall"]))
    assert "waiting for stall" in capsys.readouterr().err


def test_workers_with_results_under_way_leave_nothing_to_hang_or_fail_at_exit():
    program = """if True:
        import threading
        from data.clip_batches import Workers
        for _ in range(10):
            with Workers(bytes, 2, 60, str) as workers:
                next(workers.map([1] + [1 << 23] * 9))
            print(threading.active_count(), end="", flush=True)
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr, done.returncode) == ("1" * 10, "", 0)


def test_workers_outlast_a_signal_to_the_group_but_not_their_parent():
    program = """if True:
        import os, signal
        from data.clip_batches import Workers
        with Workers(lambda job: os.getpid(), 1, 60, str) as workers:
            (pid,) = workers.map([1])
            os.kill(pid, signal.SIGTERM), os.kill(pid, signal.SIGINT)
            print(list(workers.map([1])) == [pid], flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.stdout == "True\n"  # the pipe closes only when the worker has gone too
