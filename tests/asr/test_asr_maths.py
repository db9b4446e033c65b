"""Lengths, loss, gradients, decoding and scores, each against an independent oracle."""

import collections
import copy
import functools
import io
import itertools
import math
import random
from types import SimpleNamespace

import jiwer
import numpy as np
import pytest
import threadpoolctl
import torch
import transformers
from asr_support import save_model

import train_asr_finetune as asr
from common.console import Diverged, UserError
from common.devices import LossScale, Machine
from common.pretrained import Pretrained
from data import ngrams
from data.clips import frames_needed
from data.vocabulary import Normaliser, Vocabulary
from support import hub_model

ABC = Vocabulary.of_characters("abc")


def build(folder, vocabulary=ABC, weights=True, **flags):
    config, base = asr.Config(model=str(folder), **flags), asr.find_base(str(folder))
    return asr.assemble(config, base, asr.Ears(base.folder, asr.read_shape(base, config)), vocabulary, weights)


def noise(n, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, n).astype(np.float32)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: save_model(tmp_path_factory.mktemp("model"), family) for family in asr.FAMILIES}


def test_features_are_made_on_one_thread_of_numpy(models):
    def threads():
        return {pool["num_threads"] for pool in asr.BLAS.info()}

    ears, seen = build(models["wav2vec2-bert"]).ears, []
    if not threads():
        pytest.skip("this numpy's BLAS has no threads to set")
    extractor = ears.extractor
    ears.extractor = lambda *args, **options: seen.append(threads()) or extractor(*args, **options)
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threads()
        ears(noise(4000))
        assert seen == [{1}] and threads() == before


def test_a_model_can_be_copied_as_for_an_average_of_its_weights(models):
    model = build(models["wav2vec2-bert"])
    assert np.array_equal(copy.deepcopy(model).ears(noise(4000)).values, model.ears(noise(4000)).values)


def test_w2v_bert_has_the_references_parameters_at_512_pieces():
    vocabulary = Vocabulary.of_characters("".join(map(chr, range(300, 809))))
    model = build(hub_model("facebook/w2v-bert-2.0", ["*.json"]), vocabulary, weights=False)
    assert len(vocabulary) == 512 and sum(p.numel() for p in model.parameters()) == 606_203_200


@pytest.mark.parametrize(
    ("family", "adapter"), [*((family, False) for family in asr.FAMILIES), ("wav2vec2-bert", True), ("wav2vec2", True)]
)
def test_frames_are_counted_as_the_model_makes_them_even_under_layerdrop(models, family, adapter):
    model = build(models[family], adapter=adapter, layerdrop=0.7)
    for n in (560, 719, 720, 880, 1040, 1200, 4321, 8000):
        features = model.ears(noise(n))
        T = model.net._get_feat_extract_output_lengths(torch.tensor(features.valid))
        assert model.ears.frames(n) == model.ears.outputs(features.valid) == T
        log_probs = model(*asr.pad([features], torch.device("cpu")))
        assert log_probs.size(1) == model.ears.outputs(len(features.values)) and log_probs.isfinite().all()
    assert model.ears.frames(np.array([0, 1, 399])).tolist() == [0, 0, 0] and not model.ears(noise(399)).valid


@pytest.mark.parametrize("taps", [128, 15])
@pytest.mark.parametrize("T", [1, 7, 20, 64, 65, 150])
def test_the_shortened_positional_convolution_equals_transformers_own(taps, T):
    config = transformers.Wav2Vec2Config(hidden_size=8, num_conv_pos_embedding_groups=2, num_conv_pos_embeddings=taps)
    plain = transformers.models.wav2vec2.modeling_wav2vec2.Wav2Vec2PositionalConvEmbedding(config).double()
    x, probe = torch.randn(2, 2, T, 8, dtype=torch.double)
    results = []
    for module in (plain, asr.ReachingConv(plain)):
        y = module(x.requires_grad_())
        results.append([y, *torch.autograd.grad((y * probe).sum(), [x, *module.parameters()])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("target", [[1, 2, 3, 4, 4], [1], [2, 2, 2]])
def test_uniform_logits_give_the_closed_form_and_one_frame_too_few_gives_no_alignment(target):
    L, V = len(target), 6
    r = frames_needed(target) - L
    for T in (L + r, L + r + 4):
        nll = asr.ctc_nll(torch.full((1, T, V), -math.log(V)), [T], [target], 0)
        assert nll.item() == pytest.approx(T * math.log(V) - math.log(math.comb(T + L - r, 2 * L)), rel=1e-5)
    assert asr.ctc_nll(torch.full((1, 9, V), -math.log(V)), [L + r - 1], [target], 0).item() == 0


@pytest.mark.parametrize("family", asr.FAMILIES)
def test_a_steps_gradient_is_that_of_the_summed_nll_over_all_its_tokens(models, family, tmp_path):
    """The oracle is transformers' own loss on the export, with no recomputation."""
    model = build(models[family], dropout=0.0, grad_checkpoint=True)
    machine = Machine(asr.Config(device="cpu", precision="fp32"))
    batches = [[(4000, [3, 3, 4]), (3000, [5])], [(6100, [4, 2, 5, 3])]]
    heard = [[asr.Heard(0, [(model.ears(noise(n)), slice(None))], ids) for n, ids in batch] for batch in batches]
    nll, unaligned = asr.backward(model, heard, 1 / 8, machine).tolist()
    assert asr.backward(model, [], 1.0, machine).tolist() == [0, 0]  # an idle rank's filler adds nothing
    asr.export(model, ABC, tmp_path / "export")
    oracle, total = transformers.AutoModelForCTC.from_pretrained(tmp_path / "export", ctc_loss_reduction="sum"), 0
    for batch in heard:
        inputs, mask = asr.pad([clip.parts[0][0] for clip in batch], machine.device)
        logits = oracle(inputs, mask.long() if model.ears.extractor.return_attention_mask else None).logits
        labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(clip.ids) for clip in batch], True)
        frames, lengths = oracle._get_feat_extract_output_lengths(mask.sum(1)), (labels > 0).sum(1)
        total += torch.nn.functional.ctc_loss(
            logits.log_softmax(-1).transpose(0, 1), labels, frames, lengths, reduction="sum"
        )
    (total / 8).backward()
    assert nll == pytest.approx(total.item(), rel=1e-5) and unaligned == 0
    for name, p in model.net.named_parameters():
        assert p.requires_grad == ("feature_extractor" not in name and "masked_spec" not in name)
        if p.requires_grad:
            torch.testing.assert_close(p.grad, oracle.get_parameter(name).grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("family", asr.FAMILIES)
def test_bf16_gives_nearly_the_fp32_gradient_of_every_weight(models, family):
    model, found = build(models[family], dropout=0.0, freeze_front_end=False), []
    heard = [asr.Heard(0, [(model.ears(noise(n)), slice(None))], ids) for n, ids in [(9000, [3, 3, 4]), (7000, [5])]]
    for precision in ("fp32", "bf16"):
        model.zero_grad()
        nll, _ = asr.backward(model, [heard], 1.0, Machine(asr.Config(device="cpu", precision=precision))).tolist()
        found.append((nll, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}))
    (exact, wanted), (rounded, grads) = found
    assert rounded != exact and rounded == pytest.approx(exact, rel=1e-2)
    floor = 1e-4 * max(grad.norm() for grad in wanted.values())  # a key's bias has no gradient but rounding
    for name, grad in wanted.items():
        assert (grads[name] - grad).norm() < 0.2 * grad.norm() + floor, name


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(p):
    torch.manual_seed(0)
    x = (1 + torch.rand(1001, 999, dtype=torch.float64)).T.requires_grad_()
    factors = (y := asr.QuickDropout(p)(x)).detach() / x.detach()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], factors)
    torch.testing.assert_close(factors, (factors > 0).double() / (1 - p), rtol=1e-4, atol=0)
    lanes = (factors == 0).flatten()[:999_992].view(-1, 8).T.double()  # four entries share a random number
    assert (lanes.mean(1) - p).abs().max() < 4 * math.sqrt(p * (1 - p) / lanes.size(1))
    assert (lanes.corrcoef() - torch.eye(8)).abs().max() < 0.02
    assert not torch.equal(asr.drop(x, p), y) and torch.equal(asr.QuickDropout(p).eval()(x), x)
    assert torch.equal(asr.drop(x, 0.0), x) and not asr.drop(x, 1.0).any()


@pytest.mark.parametrize("lengths", [(7000, 7000), (9000, 5000)])
@pytest.mark.parametrize("family", asr.FAMILIES)
def test_quick_dropout_recomputed_gives_the_gradient_of_transformers_plain_attention(
    models, family, lengths, monkeypatch
):
    """The oracle is the model as transformers has it, drawing the same masks and recomputing nothing."""
    found, machine = [], Machine(asr.Config(device="cpu", precision="fp32"))
    for ours in (True, False):
        torch.manual_seed(0)  # for the weights, and then the masks
        model = build(models[family], dropout=0.2, grad_checkpoint=ours)
        for p in model.parameters():  # as initialised, attention is nearly even whatever its scores
            p.detach().add_(0.2 * torch.randn_like(p))
        if ours:
            asr.use_quick_dropout(model.net)
        else:
            model.net.set_attn_implementation("eager")
            quick = SimpleNamespace(**vars(torch.nn.functional))  # a copy, so that WavLM's attention keeps torch's
            quick.dropout = lambda x, p, training, inplace=False: asr.drop(x, p) if training else x
            monkeypatch.setattr("torch.nn.modules.dropout.F", quick)
            monkeypatch.setattr("torch.nn.functional", quick)
        heard = [asr.Heard(0, [(model.ears(noise(n)), slice(None))], [3, 4]) for n in lengths]
        nll, _ = asr.backward(model, [heard], 1 / 4, machine)
        found.append({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
        found[-1] |= {"nll": nll, "eval": model.eval()(*asr.pad([clip.parts[0][0] for clip in heard], machine.device))}
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-3)


def test_a_new_vocabulary_gets_a_new_head_even_at_the_old_size_and_only_new_parts_a_higher_rate(tmp_path):
    folder = save_model(tmp_path, "wav2vec2-bert", letters="A")
    old = Pretrained(folder).read("lm_head.weight")
    assert torch.equal(build(folder, Vocabulary.load(tmp_path)).net.lm_head.weight, old)
    assert not torch.equal(build(folder, tokenizer="char").net.lm_head.weight, old) and len(ABC) == len(old)
    model = build(folder, tokenizer="char", adapter=True, freeze_layers=1)
    groups = {p: group for group in asr.build_optimizer(model, asr.Config()).param_groups for p in group["params"]}
    for name, p in model.net.named_parameters():
        assert (p not in groups) == any(part in name for part in ("encoder.layers.0", "projection", "masked_spec"))
        if p in groups:
            assert groups[p]["lr_mult"] == (10 if "lm_head" in name or "adapter" in name else 1)
            assert groups[p]["weight_decay"] == (5e-4 if p.ndim > 1 else 0)


def test_spec_augment_masks_whole_bands_and_spans_within_its_limits():
    features, widths = asr.Features(np.ones((101, 160), np.float32), 100), []
    for seed in range(40):
        values = asr.spec_augment(features, np.random.default_rng(seed)).values
        zero = values[:100].reshape(200, 80) == 0
        bands, spans = zero.all(0), zero.all(1)
        assert (zero == bands | spans[:, None]).all() and values[100].all() and features.values.all()
        widths.append((bands.sum(), spans.sum()))
    assert (np.max(widths, 0) <= (54, 50)).all() and (np.mean(widths, 0) > 18).all()
    assert 0 < (asr.spec_augment(asr.Features(np.ones(900), 900), np.random.default_rng(0)).values == 0).sum() <= 225


@pytest.mark.parametrize("seconds", [0.01, 30, 30.01, 50, 71.3])
def test_windows_tile_a_recording(models, seconds):
    """Each sample holds its own time, so a frame's first sample tells which frame it is."""

    class Clock:
        hop = 320
        __call__ = staticmethod(lambda samples: samples[: max(0, len(samples) - 399) : 320])

    samples = np.arange(round(seconds * 16000), dtype=np.float32)
    parts = list(asr.windows(np.array_split(samples, 3), Clock()))
    assert np.concatenate([frames[kept] for frames, kept in parts]).tolist() == Clock()(samples).tolist()
    assert all(len(frames) <= 1499 and kept.start == 250 * (i > 0) for i, (frames, kept) in enumerate(parts))


def test_a_step_that_is_not_finite_is_skipped_and_ten_in_a_row_end_the_run():
    notes, scale = {}, LossScale("fp32")
    assert [asr.accepts(1, loss, 1.0, scale, notes) for loss in [math.nan] * 9 + [1.0]] == [False] * 9 + [True]
    assert not any(asr.accepts(1, 1.0, math.inf, scale, notes) for _ in range(9)) and notes["nonfinite"] == 18
    with pytest.raises(Diverged, match="10 steps in a row"):
        asr.accepts(1, 1.0, math.inf, scale, notes)
    assert not asr.accepts(1, 1.0, math.inf, half := LossScale("fp16"), {}) and half.factor == 2**15


# ---- Decoding ----

SENTENCES = ["a b", "a b ab", "b", "ab a b", "ba"]


def trigram(sentences):
    ngrams.write_trigram(sentences, file := io.BytesIO())
    return ngrams.Arpa(iter(file.getvalue().decode().splitlines()), "lm")


def probability(word, history):
    """The formula, straight from the counts of SENTENCES."""
    padded = [("<s>", *sentence.split(), "</s>") for sentence in SENTENCES]
    after = collections.Counter(s[i] for s in padded for i in range(1, len(s)) if s[:i][i - len(history) :] == history)
    lower = probability(word, history[1:]) if history else 1 / (len(after) + 1)
    return (max(after[word] - 0.75, 0) + 0.75 * len(after) * lower) / after.total() if after else lower


def sentence_score(words):
    padded = ("<s>", *words, "</s>")
    return sum(math.log(probability(padded[i], padded[max(0, i - 2) : i])) for i in range(1, len(padded)))


def test_the_arpa_trigram_gives_the_formula_and_sums_to_one():
    lm, words = trigram(SENTENCES), ["a", "b", "ab", "ba", "unseen"]
    for history in itertools.chain.from_iterable(itertools.product(words, repeat=n) for n in range(4)):
        state = functools.reduce(lambda state, word: lm.score(state, word)[1], history, lm.start)
        found = [math.exp(lm.score(state, word)[0]) for word in [*words, "</s>"]]
        assert found == pytest.approx([probability(w, ("<s>", *history)[-2:]) for w in [*words, "</s>"]], rel=1e-5)
        assert sum(found) == pytest.approx(1, rel=1e-5)


def test_a_mangled_arpa_file_is_read_or_refused(tmp_path):
    ngrams.write_trigram(SENTENCES, file := io.BytesIO())
    draw, refused = random.Random(0), 0
    for _ in range(100):
        content, at = bytearray(file.getvalue()), draw.randrange(file.tell())
        content[at : at + draw.choice([1, 9, 999])] = draw.choice([b"\n", b" ", b"nan", b"\xff", b"\\", b"9"])
        (tmp_path / "lm").write_bytes(content)
        try:
            lm = asr.load_lm(str(tmp_path / "lm"))
            assert all(math.isfinite(lm.score(lm.start, word)[0]) for word in ("a", "z"))
        except UserError:
            refused += 1
    assert 20 < refused < 100


@pytest.mark.parametrize("pieces", [["<pad>", "a", "|"], ["<pad>", "b", " a"]])
@pytest.mark.parametrize("with_lm", [False, True])
def test_the_search_ranks_as_the_sum_over_all_paths_does(pieces, with_lm):
    vocabulary = Vocabulary(pieces, 0, 1)
    decoder = asr.Decoder(vocabulary, Normaliser(), 1000, trigram(SENTENCES) if with_lm else None, 0.7, 0.3)
    for T in range(7):
        log_probs, sums = (
            torch.randn(T, 3, generator=torch.manual_seed(T)).log_softmax(-1).numpy(),
            collections.Counter(),
        )
        for path in itertools.product(range(3), repeat=T):
            sums[tuple(k for k, _ in itertools.groupby(path) if k)] += math.exp(log_probs[range(T), path].sum())
        words = {ids: vocabulary.spell(ids).split() for ids in sums}
        ranks = {
            ids: math.log(p) + with_lm * (0.7 * sentence_score(words[ids]) + 0.3 * len(words[ids]))
            for ids, p in sums.items()
        }
        found = {tuple(ids): rank for ids, rank in decoder.search(log_probs) if rank > -math.inf}
        assert found == pytest.approx(ranks, abs=1e-4) and next(iter(found)) == max(ranks, key=ranks.get)


def test_the_language_model_lowers_the_wer_where_the_sounds_mislead():
    vocabulary, references = Vocabulary.of_characters("ACEHST"), ["the cat sat", "the cat"]
    lm, texts = trigram(references * 5), {"greedy": [], "search": [], "lm": []}
    for reference in references:
        ids = [i for token in vocabulary.encode(reference) for i in (token, 0)]
        p = np.eye(len(vocabulary))[ids] + 1e-3
        p[:, vocabulary.pieces.index("E")] += 1.3 * p[:, vocabulary.pieces.index("A")]
        for name, options in (("greedy", ()), ("search", (16,)), ("lm", (16, lm))):
            texts[name].append(
                asr.Decoder(vocabulary, Normaliser(), *options)(np.log(p / p.sum(1, keepdims=True))).lower()
            )
    assert {name: jiwer.wer(references, found) for name, found in texts.items()} == {
        "greedy": 0.6,
        "search": 0.6,
        "lm": 0,
    }


def test_errors_are_the_edit_distance():
    @functools.cache
    def distance(a, b):
        if not (a and b):
            return len(a) + len(b)
        return min(distance(a[1:], b) + 1, distance(a, b[1:]) + 1, distance(a[1:], b[1:]) + (a[0] != b[0]))

    draw = random.Random(0)
    for _ in range(50):
        a, b = (tuple(draw.choices(["a", "ab", "їж"], k=draw.randint(least, 5))) for least in (1, 0))
        counts = dict(word_errors=distance(a, b), words=len(a), char_errors=distance(" ".join(a), " ".join(b)))
        assert asr.count_errors(" ".join(a), " ".join(b)) == counts | {"chars": len(" ".join(a))}


@pytest.mark.parametrize("length", [130, 137, 160])
@pytest.mark.parametrize(
    "shape",
    [
        dict(kernel_size=128, padding=64, groups=2),
        dict(kernel_size=33, padding=3, stride=2, groups=2, bias=False),
        dict(kernel_size=10, stride=5),
        dict(kernel_size=3, stride=2, padding=1),
        dict(kernel_size=1),
    ],
)
def test_a_convolution_by_matmul_is_torchs(shape, length):
    conv = torch.nn.Conv1d(6, 4, **shape).double()
    x = torch.randn(3, 6, length, dtype=torch.float64, requires_grad=True)
    wanted = conv(x)
    asr.use_matmul_convs(conv)
    found, probe = conv(x), torch.randn_like(wanted)
    assert "Convolution" in wanted.grad_fn.name() and "Convolution" not in found.grad_fn.name()
    ours, theirs = ([y, *torch.autograd.grad(y, [x, *conv.parameters()], probe)] for y in (found, wanted))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("shape", [dict(dilation=2), dict(padding=2, padding_mode="reflect"), dict(padding="same")])
def test_a_convolution_that_is_no_plain_matmul_stays_torchs(shape):
    conv, x = torch.nn.Conv1d(2, 2, 3, **shape), torch.randn(1, 2, 9)
    wanted = conv(x)
    asr.use_matmul_convs(conv)
    assert conv(x).equal(wanted)


def test_convolutions_by_matmul_pass_their_trial_and_wrong_ones_are_left_out(monkeypatch):
    conv, machine = torch.nn.Conv1d(2, 2, 3), Machine(asr.Config(device="cpu", precision="bf16"))
    asr.use_matmul_convs(conv)
    asr.check_matmul_convs(conv, machine)
    assert "Convolution" not in conv(torch.ones(1, 2, 5)).grad_fn.name()
    monkeypatch.setattr(asr, "conv_by_matmul", lambda *args, real=asr.conv_by_matmul: real(*args).flip(2))
    asr.check_matmul_convs(conv, machine)
    assert "Convolution" in conv(torch.ones(1, 2, 5)).grad_fn.name()
