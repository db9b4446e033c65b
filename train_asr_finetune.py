"""Fine-tune a pretrained speech encoder (w2v-BERT 2.0, wav2vec2, HuBERT, WavLM) into a recogniser, with CTC.

    python train_asr_finetune.py --data train.jsonl --val_data validation.jsonl
    torchrun --nproc_per_node=2 train_asr_finetune.py --data 'voices/train-*.parquet' cv/train.tsv \\
        --val_data cv/dev.tsv --tokenizer sentencepiece

The run folder's export/ loads in transformers' speech-recognition pipeline. docs/asr.md is the manual.

CTC: Graves et al., ICML 2006. wav2vec 2.0: arXiv 2006.11477. w2v-BERT 2.0: arXiv 2312.05187. SpecAugment: arXiv
1904.08779. Prefix search: arXiv 1408.2873.

Shapes: B clips, S input positions (samples, or pairs of mel frames), T output frames, d width, V vocabulary.
"""

import collections
import contextlib
import gc
import itertools
import math
import os
import random
import shutil
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from common import flags
from common.console import Diverged, UserError, begin_log, launch, reason, say, warn

# ---- Config and presets ----


@dataclass(kw_only=True)
class Config(flags.RunFlags):
    ALIASES: ClassVar = {"activation_checkpointing": "grad_checkpoint", "grad_clip": "clip"}
    # -- Run
    preset: Literal["smoke", "cpu", "gpu"] | None = None
    """A set of defaults, which replace those shown here; typed flags win. Default: gpu on CUDA, else cpu."""
    steps: int = None  # type: ignore[assignment]
    """Optimizer steps: the length of the run, and so of the schedule. 0 only evaluates. Default: from --epochs."""
    epochs: float = 10
    """The length of the run in passes over the data, in place of --steps."""
    init_from: str | None = None
    """Start from the weights and vocabulary of another run, checkpoint or export, with a fresh optimizer."""
    # -- Data
    data: tuple[str, ...] = ()
    """Files, folders, globs or URLs: parquet with audio, NeMo manifests, Common Voice TSV, LibriSpeech trees, folders
    with a metadata.csv. Default: Asterisk's prompts, where they are installed."""
    val_data: tuple[str, ...] = ()
    """The same for validation. Default: --val_fraction of the data."""
    val_fraction: float = 0.1
    """The share that is held out without --val_data: whole speakers, or clips if there are under ten speakers.
    Untyped, it is lowered to about 5,000 clips."""
    audio_column: str | None = None
    """Default: the first of audio, audio_filepath, file_name, path, audio_path, wav_filename, filename, file."""
    text_column: str | None = None
    """Default: the first of text, sentence, transcription, transcript, normalized_text."""
    speaker_column: str | None = None
    """Default: the first of speaker, speaker_id, client_id."""
    encoding: str | None = None
    """Of listings without a byte-order mark, such as cp1251. Default: UTF-8."""
    min_seconds: float = 0.1
    """Shorter clips are not trained on."""
    max_seconds: float = 30.0
    """Longer clips are not trained on. At most 300."""
    probe_durations: bool = False
    """Take every duration from its file's header, whatever the listing says."""
    prevalidate_audio: bool | None = None
    """Decode every clip while indexing. auto: in sources of up to 2,000 clips."""
    audio_previews: int = 10
    """Training clips to write to audio_previews/, as the model hears them."""
    cache_dir: str | None = None
    """Where indexes and features are kept. Default: speech/ in Trainsheet's cache."""
    feature_cache: bool = False
    """Keep each clip's features, in fp16, in place of decoding it every epoch."""
    # -- Batches
    batch_seconds: float = 120.0
    """A batch's clips times its longest clip. One rank holds one batch at a time."""
    batch_size: int | None = None
    """At most this many clips in a batch. Default: no cap."""
    batches_per_step: int = 8
    """Batches in a step, over all ranks."""
    workers: int | None = None
    """Processes that decode audio, for each rank; 0 for none. Default: the rank's cores less one, from 1 to 8."""
    data_timeout: float = 300.0
    """Give up after waiting this many seconds for a batch."""
    # -- Vocabulary
    tokenizer: Literal["pretrained", "char", "sentencepiece"] | None = None
    """Keep the model's head, or make a new one over characters or pieces. auto: pretrained if it has one, else char."""
    vocab_size: int = 512
    """At most this many SentencePiece pieces."""
    tokenizer_path: str | None = None
    """A SentencePiece model or a vocab.json, in place of training one."""
    keep_case: bool = False
    """Do not lower the transcripts' case."""
    keep_punctuation: bool = False
    """Do not turn punctuation into spaces."""
    # -- Model
    model: str = "facebook/w2v-bert-2.0"
    """A Hugging Face name or folder: w2v-BERT, wav2vec2, HuBERT or WavLM. tiny-random is made on the spot."""
    adapter: bool | None = None
    """End in a strided adapter, which gives fewer frames. auto: for w2v-BERT without a head, else as the model has."""
    dropout: float | None = None
    """Every dropout of the model. Above 0, results depend on the number of ranks. Default: the model's."""
    layerdrop: float = 0.0
    """The chance that an encoder layer is skipped in training."""
    freeze_front_end: bool = True
    """Do not train the convolutions that read the waveform."""
    freeze_layers: int = 0
    """Do not train this many of the lowest encoder layers, nor anything below them."""
    # -- Augmentation
    augment: bool = True
    """SpecAugment: zero five spans of time, and two bands of a spectrogram."""
    speed_perturb: float = 0.0
    """Play each clip faster or slower, by up to this share."""
    # -- Optimizer
    lr: float = 5e-5
    """AdamW's peak rate, from which a line leads to 0."""
    new_lr_mult: float = 10.0
    """The rate's multiple for a new head and a new adapter."""
    warmup_frac: float = 0.1
    """The share of the steps over which the rate rises."""
    weight_decay: float = 5e-4
    """Of matrices."""
    clip: float = 1.0
    """The gradient's largest global norm; 0 for no clipping."""
    # -- Decoding
    beam: int = 1
    """Prefixes that validation's search keeps; 1 is greedy. With --lm the default is 16."""
    lm: str | None = None
    """A word language model: an ARPA file, a KenLM binary, or train for a trigram of the training text."""
    lm_weight: float = 0.5
    """Of the language model's log-probability."""
    word_bonus: float = 1.0
    """Added for each word, against the language model's taste for few."""
    # -- Logs and checkpoints
    val_every: int = 1000
    save_every: int = 1000
    keep_best: int = 2
    """Also keep this many checkpoints with the lowest WER. export/ holds the best; with 0, the last."""
    trackio: str | None = None
    """Mirror the metrics to this trackio project, in trackio/ in the run folder."""
    hub_repo: str | None = None
    """Upload each new best export to this Hugging Face repository, which is created private."""
    hub_path: str = ""
    """The folder in that repository. Default: its root."""
    # -- Hardware
    compile: bool | None = False
    """Compile the encoder's layers."""
    grad_checkpoint: bool = False
    """Recompute each layer in the backward pass: less memory, a third more work."""

    def settle(self, **values: Any) -> None:
        """`fill`, also where `auto` was typed."""
        self.fill(**values)
        self.__dict__.update(values)


TINY = "tiny-random"
PRESETS: dict[str, dict[str, Any]] = {
    "smoke": dict(model=TINY, steps=20, batch_seconds=3.0, batches_per_step=2, lr=3e-3, new_lr_mult=3.0, log_every=1)
    | dict(audio_previews=2),
    "cpu": dict(model="facebook/wav2vec2-base-960h", steps=300, batch_seconds=5.0, batches_per_step=1, lr=1e-4)
    | dict(warmup_frac=0.07, speed_perturb=0.15, augment=False, save_every=100),
    "gpu": {},
}  # fmt: skip
TINY_SHAPE: dict[str, Any] = dict(
    hidden_size=32, output_hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2,
    conv_depthwise_kernel_size=7, conformer_conv_dropout=0.0, final_dropout=0.0,
)  # fmt: skip
FAMILIES = ("wav2vec2-bert", "wav2vec2", "hubert", "wavlm")
WINDOW_S, CONTEXT_S = 30, 5  # a longer recording is heard in windows, whose ends are context only
MAX_BAD_STEPS = 10
MAX_HELD_OUT = 5000  # clips, unless --val_fraction is typed

if __name__ == "__main__":
    typed_config = flags.parse(Config, __doc__)  # answers --help and a mistyped flag before the slow imports
    gc.disable()  # until `launch`

import jiwer
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from common import checkpoints, guard, schedules
from common.allocator import keep_freed_memory
from common.devices import LossScale, Machine, pick_device, prefer_fp32_on_cpu
from common.files import cache_dir, digest, lock, replacing, sync, write_json, writing
from common.hub import Uploads
from common.pretrained import Pretrained
from common.run import Run, show_flags
from common.state import TorchState, load_weights
from common.weights import Weights
from data import audio, builtin_speech, ngrams, sources, speech
from data.audio import RATE, BadClip
from data.clip_batches import Batch, Plan, Workers
from data.clips import Clip, Clips, Reading, cached, frames_needed
from data.files import File, is_url
from data.listings import Columns
from data.speech import Split
from data.vocabulary import MODEL_FILE, Normaliser, Vocabulary, characters, train_sentencepiece


def resolve(config: Config) -> Config:
    """A copy with the untyped flags settled, but for those that depend on the data or the model."""
    c = replace(config)
    if c.preset is None:
        c.settle(preset="gpu" if pick_device(c.device).type == "cuda" else "cpu")
    if c.preset not in PRESETS:
        raise UserError(f"--preset {c.preset} is unknown; use one of {', '.join(PRESETS)}")
    c.fill(**PRESETS[c.preset] | (dict(steps=None) if c.typed("epochs") else {}))
    if (c.preset, c.model) == ("smoke", TINY):
        prefer_fp32_on_cpu(c)
    c.fill(beam=16 if c.lm else 1)
    if c.workers is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        c.settle(workers=max(1, min(8, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1)))
    c.data, c.val_data = ((str(x),) if isinstance(x, str | Path) else tuple(map(str, x)) for x in (c.data, c.val_data))
    c.require("batch_size batches_per_step beam", lambda n: n >= 1, "1 or more")
    c.require("vocab_size", lambda n: 4 <= n < 2**31, "4 or more")
    c.require("epochs batch_seconds data_timeout", lambda x: x > 0, "above 0")
    c.require("lr new_lr_mult weight_decay clip lm_weight min_seconds", lambda x: x >= 0, "0 or more")
    c.require("workers audio_previews freeze_layers keep_best", lambda n: n >= 0, "0 or more")
    c.require("dropout layerdrop warmup_frac", lambda x: 0 <= x < 1, "at least 0 and below 1")
    c.require("speed_perturb", lambda x: 0 <= x <= 0.5, "from 0 to 0.5")
    c.require("val_fraction", lambda x: 0 < x < 1, "between 0 and 1")
    c.require("max_seconds", lambda x: c.min_seconds < x <= audio.MAX_CLIP_SECONDS, "over --min_seconds, up to 300")
    c.require("hub_path", lambda path: ".." not in path.split("/"), "a folder in the repository")
    if c.tokenizer == "pretrained" and c.tokenizer_path:
        raise UserError("--tokenizer pretrained keeps the model's vocabulary, and --tokenizer_path names another")
    if c.lm and c.beam == 1:
        raise UserError("--lm needs a search, and --beam 1 is greedy; drop one of them")
    replace(c, steps=sys.maxsize if c.steps is None else c.steps).check_run_flags()
    for names, is_idle, why in (
        ("epochs", c.steps is not None, "with --steps"),
        ("val_fraction", c.val_data or not c.data, "when the validation set is given"),
        ("lm_weight word_bonus", not c.lm, "without --lm"),
        ("hub_path", not c.hub_repo, "without --hub_repo"),
        ("data_timeout", not c.workers, "with --workers 0"),
        ("feature_cache", c.speed_perturb, "on training with --speed_perturb, which changes every clip"),
        ("vocab_size", c.tokenizer != "sentencepiece" or c.tokenizer_path, "unless SentencePiece is trained"),
        ("tokenizer tokenizer_path", c.init_from, "with --init_from, which brings its vocabulary"),
        ("peak_tflops", True, "here: this script reports audio seconds per second, not MFU"),
    ):
        if is_idle:
            c.idle(names, why)
    return c


# ---- Features and augmentation ----

BLAS = ThreadpoolController().select(user_api="blas")


class Features(NamedTuple):
    values: np.ndarray  # (S,) samples or (S, 160) pairs of mel frames
    valid: int  # an odd mel frame is paired with padding, which makes a last position that is masked


class Ears:
    """A model's feature extractor, and the arithmetic of its lengths."""

    def __init__(self, folder: Path, shape: Any) -> None:
        self.shape, self.is_mel = shape, shape.model_type == "wav2vec2-bert"
        kind = transformers.SeamlessM4TFeatureExtractor if self.is_mel else transformers.Wav2Vec2FeatureExtractor
        try:
            self.extractor = kind.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise UserError(f"{folder} has no readable preprocessor_config.json; save its feature extractor") from error
        if self.extractor.sampling_rate != RATE:
            raise UserError(f"the model in {folder} hears {self.extractor.sampling_rate} Hz; name one for 16 kHz")
        self.strides = [shape.adapter_stride] * shape.num_adapter_layers if getattr(shape, "add_adapter", 0) else []
        self.hop = (320 if self.is_mel else math.prod(shape.conv_stride)) * math.prod(self.strides)  # samples a frame

    def outputs(self, valid: Any) -> Any:
        """The frames T for so many input positions, as a number or an array."""
        for kernel, stride in () if self.is_mel else zip(self.shape.conv_kernel, self.shape.conv_stride, strict=True):
            valid = (valid - kernel) // stride + 1
        for stride in self.strides:
            valid = (valid - 1) // stride + 1
        return np.maximum(valid, 0)

    def frames(self, samples: Any) -> Any:
        return self.outputs((1 + (samples - 400) // 160) // 2 if self.is_mel else samples)

    def __call__(self, samples: np.ndarray) -> Features:
        if not self.frames(len(samples)):
            return Features(samples[:0], 0)
        with BLAS.limit(limits=1):  # numpy's idle threads would spin on the cores that torch needs next
            found = self.extractor(samples, sampling_rate=RATE, return_attention_mask=True, return_tensors="np")
        values = found["input_features" if self.is_mel else "input_values"][0]
        return Features(values.astype(np.float32), int(found["attention_mask"].sum()))


def spec_augment(features: Features, draw: np.random.Generator) -> Features:
    """Zero 5 spans of up to 5% of the time each, and in a spectrogram 2 bands of up to 27 bins."""
    values = features.values.copy()
    view = values[: features.valid] if values.ndim == 1 else values[: features.valid].reshape(2 * features.valid, -1)
    masks = [(view, len(view) // 20)] * 5 + [(view.T, 27)] * (2 if values.ndim == 2 else 0)
    for axis, widest in masks:
        width = draw.integers(widest + 1)
        start = draw.integers(len(axis) - width + 1)
        axis[start : start + width] = 0
    return Features(values, features.valid)


def windows(blocks: Iterable[np.ndarray], ears: Ears) -> Iterator[tuple[Features, slice]]:
    """A recording's overlapping windows, each with the output frames that count. Together they tile it."""
    context = CONTEXT_S * RATE // ears.hop
    stride, first = WINDOW_S * RATE // ears.hop - 2 * context, 0
    held = np.zeros(0, np.float32)
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) > WINDOW_S * RATE:
            yield ears(held[: WINDOW_S * RATE]), slice(first, context + stride)
            held, first = held[stride * ears.hop :], context
    yield ears(held), slice(first, None)


class Heard(NamedTuple):
    """A clip, ready for the model, or why it is not."""

    number: int
    parts: Sequence[tuple[Features, slice]] = ()  # one, unless it is a long validation clip
    ids: Sequence[int] = ()
    seconds: float = 0.0
    fault: str = ""
    was_cached: bool = False


@dataclass
class Data:
    config: Config
    ears: Ears
    vocabulary: Vocabulary
    train: Split
    val: Split
    plan: Plan
    audit: dict[str, Any]
    cache: Path

    def samples(self, clip: Clip, speed: float, ids: Sequence[int]) -> np.ndarray:
        """A training clip's. Listings can be wrong about durations, so the filters apply again."""
        samples = audio.read(clip.sound, self.config.max_seconds)
        for heard in (audio.change_speed(samples, speed), samples):
            if self.ears.frames(len(heard)) >= frames_needed(ids):
                return heard
        raise BadClip(speech.UNALIGNABLE)

    def hear(self, number: int, speed: float, epoch: int | None) -> Heard:
        """Without an epoch, a validation clip."""
        c, clip = self.config, (self.val if epoch is None else self.train).clips[number]
        ids, path, stored = self.vocabulary.encode(clip.text), None, None
        if c.feature_cache and speed == 1:
            key = digest(
                [clip.name, clip.audio_hash, clip.seconds, epoch is None, self.ears.extractor.to_json_string()]
            )
            path = self.cache / "features" / key[:2] / f"{key[:32]}.npz"
            with contextlib.suppress(Exception), np.load(path) as file:  # absent or damaged: made again
                stored = Features(file["values"].astype(np.float32), int(file["valid"])), float(file["seconds"])
        if stored and (epoch is None or self.ears.outputs(stored[0].valid) >= frames_needed(ids)):
            features, seconds = stored
        else:
            try:
                samples = audio.read(clip.sound) if epoch is None else self.samples(clip, speed, ids)
            except BadClip as error:
                return Heard(number, fault=str(error))
            if (seconds := len(samples) / RATE) > WINDOW_S and epoch is None:
                return Heard(number, list(windows([samples], self.ears)), ids, seconds)
            features = self.ears(samples)
            if path:
                values = features.values.astype(np.float16)
                with writing(path, "free some space, or drop --feature_cache"):
                    path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as file:
                    np.savez(file, values=values, valid=features.valid, seconds=seconds)
                features = Features(values.astype(np.float32), features.valid)  # as a later epoch will find them
        if c.augment and epoch is not None:
            features = spec_augment(features, np.random.default_rng([c.seed, epoch, number]))
        return Heard(number, [(features, slice(None))], ids, seconds, "", bool(stored))

    def load(self, job: Batch | list[int]) -> list[Heard]:
        """A worker's job: a training batch, or some validation clips."""
        if isinstance(job, Batch):
            return [self.hear(number, speed, job.epoch) for number, speed in zip(job.clips, job.speeds, strict=True)]
        return [self.hear(number, 1.0, None) for number in job]

    def describe(self, job: Batch | list[int]) -> str:
        split, numbers = (self.train, job.clips) if isinstance(job, Batch) else (self.val, job)
        return f"a {split.name} batch of {len(numbers)} clips ({split.clips[numbers[0]].name}, ...)"


def pad(clips: Sequence[Features], device: torch.device) -> tuple[Tensor, Tensor]:
    """The inputs, (B, S) or (B, S, 160), and their (B, S) mask."""
    longest = max((clip.values for clip in clips), key=len)
    values = np.zeros((len(clips), *longest.shape), longest.dtype)  # torch would wake all its threads for each clip
    for row, clip in zip(values, clips, strict=True):
        row[: len(clip.values)] = clip.values
    valid = torch.tensor([clip.valid for clip in clips], device=device)
    return torch.from_numpy(values).to(device), torch.arange(len(longest), device=device) < valid[:, None]


# ---- Model and loss ----


class ReachingConv(nn.Module):
    """The positional convolution, less the taps that reach only padding: it has 128, and a word is 20 frames long."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.conv, self.activation = plain.conv, plain.activation

    def forward(self, x: Tensor) -> Tensor:  # (B, T, d)
        T, centre = x.size(1), self.conv.padding[0]
        reach = min(centre, T - 1)
        weight = self.conv.weight[:, :, centre - reach : centre + reach + 1]
        y = F.conv1d(x.transpose(1, 2), weight, self.conv.bias, padding=reach, groups=self.conv.groups)
        return self.activation(y[:, :, :T]).transpose(1, 2)


def conv_by_matmul(conv: nn.Conv1d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(B, C, T) in and out. A row of the product holds the inputs of P frames, so a long filter's are copied less."""
    G, K, stride, padding = conv.groups, weight.size(2), conv.stride[0], int(conv.padding[0])
    if torch.is_autocast_enabled(x.device.type):  # before the copies
        x, weight = (y.to(torch.get_autocast_dtype(x.device.type)) for y in (x, weight))
    P, frames = 8 if K > 32 else 1, (x.size(2) + 2 * padding - K) // stride + 1
    shifts, after = (P - 1) * stride, padding + -frames % P * stride
    x = F.pad(x.mT, (0, 0, padding, after)) if after else x.mT
    rows = x.unflatten(2, (G, -1)).unfold(1, K + shifts, P * stride)  # (B, frames / P, G, inputs, taps)
    filters = F.pad(weight, (shifts, shifts)).unfold(2, K + shifts, stride).flip(2)  # (C, inputs, P, taps)
    y = rows.permute(2, 0, 1, 4, 3).flatten(3).flatten(1, 2) @ (
        filters.unflatten(0, (G, -1)).permute(0, 4, 2, 3, 1).flatten(3).flatten(1, 2)
    )
    y = y.view(G, len(x), -1, len(weight) // G).permute(1, 2, 0, 3).flatten(2)[:, :frames]
    return (y if bias is None else y + bias.to(y.dtype)).mT


def use_matmul_convs(net: nn.Module) -> None:
    """For CUDA. cuDNN plans each new length anew, and takes half of a step over the positional convolution."""
    for conv in net.modules():
        if not isinstance(conv, nn.Conv1d) or 1 < conv.groups == conv.in_channels:  # torch has its own for those
            continue
        if conv.dilation == (1,) and conv.padding_mode == "zeros" and not isinstance(conv.padding, str):
            conv._conv_forward = partial(conv_by_matmul, conv)  # type: ignore[method-assign]


def check_matmul_convs(net: nn.Module, machine: Machine) -> None:
    """On a long filter and a short one. If they disagree with torch's, all go back to that."""
    convs = [nn.Conv1d(16, 16, taps, 2, 20, groups=2, device="meta") for taps in (40, 3)]
    draw = torch.Generator().manual_seed(0)
    inputs = [torch.randn(size, generator=draw).to(machine.device) for size in [(2, 16, 99), (16, 8, 40), (16, 8, 3)]]

    def path(convolve: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x, *ws: torch.cat([convolve(conv, x, w, None) for conv, w in zip(convs, ws, strict=True)], 2)

    if not machine.fast_path_agrees(
        "convolutions as matmuls", path(conv_by_matmul), path(nn.Conv1d._conv_forward), inputs
    ):
        for layer in net.modules():
            vars(layer).pop("_conv_forward", None)


def drop(x: Tensor, p: float) -> Tensor:
    """Dropout from 16 random bits an entry, which round `p` to a multiple of 1/65,536. The compiler has its own."""
    if torch.compiler.is_compiling() or not 0 < (dropped := round(p * 65536)) < 65536:
        return F.dropout(x, p)
    bits = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(1 << 63), None).view(torch.int16)
    keeps = torch.ge(bits[: x.numel()].view(x.shape), dropped - 32768, out=x.new_empty(x.shape))
    return x * keeps.div_(1 - dropped / 65536)


class QuickDropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return drop(x, self.p) if self.training else x


def attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, *,
    dropout: float, scaling: float, position_bias: Tensor | None = None, **more: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """transformers' "sdpa" with `drop` as its dropout. As there, it is worked out in fp32."""
    if torch.compiler.is_compiling() or not dropout:
        more |= dict(dropout=dropout, scaling=scaling, position_bias=position_bias)
        return sdpa_attention_forward(module, q, k, v, attention_mask, **more)
    with torch.autocast("cpu", enabled=False):
        scores = (q.float() * scaling) @ k.float().mT  # (B, H, T, T)
        if position_bias is not None:
            scores += position_bias
        if attention_mask is not None:
            scores += torch.where(attention_mask, 0, -1e30)
        return (drop(scores.softmax(-1), dropout) @ v.float()).to(v.dtype).transpose(1, 2), None


def use_quick_dropout(net: Any) -> None:
    """For a CPU, where torch's masks can take a quarter of a step. WavLM's attention keeps them."""
    for name, layer in list(net.named_modules()):
        if type(layer) is nn.Dropout:
            net.set_submodule(name, QuickDropout(layer.p).train(layer.training))
    if net.config._attn_implementation == "sdpa":
        transformers.AttentionInterface.register("quick_dropout", attention)
        transformers.AttentionMaskInterface.register("quick_dropout", transformers.AttentionMaskInterface()["sdpa"])
        net.set_attn_implementation("quick_dropout")


class Recogniser(nn.Module):
    """An encoder and a linear head. Both live in `net`, a transformers CTC model, so that it exports as it is."""

    def __init__(self, net: Any, ears: Ears) -> None:
        super().__init__()
        self.net, self.ears = net, ears
        self.fresh: set[str] = set()  # the parameters that were not pretrained

    def forward(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """(B, T, V) log-probabilities. Models that were pretrained without a mask get none."""
        mask_or_none = mask.long() if self.ears.extractor.return_attention_mask else None
        hidden = self.net.base_model(inputs, attention_mask=mask_or_none).last_hidden_state  # (B, T, d)
        return self.net.lm_head(self.net.dropout(hidden)).float().log_softmax(-1)


def ctc_nll(log_probs: Tensor, frames: Sequence[int], targets: Sequence[Sequence[int]], blank: int) -> Tensor:
    """(B,) negative log-likelihoods of the targets, each summed over its alignments; 0 where there is none."""
    if log_probs.is_mps or torch.are_deterministic_algorithms_enabled():  # only the CPU's kernel serves there
        log_probs = log_probs.cpu()
    ids = torch.tensor([i for target in targets for i in target], dtype=torch.long, device=log_probs.device)
    lengths = tuple(map(int, frames)), tuple(map(len, targets))
    return F.ctc_loss(log_probs.transpose(0, 1), ids, *lengths, blank, "none", True)  # type: ignore[arg-type]


def find_base(name: str) -> Pretrained:
    transformers.logging.set_verbosity_error()  # its report of a new head is no news; `build_model` checks the rest
    transformers.logging.disable_progress_bar()
    if name == TINY:
        folder = cache_dir("builtin", f"tiny-speech-{digest(TINY_SHAPE)[:8]}")
        with lock(folder / ".lock", wait=True), writing(folder), torch.random.fork_rng([]):  # type: ignore[union-attr]
            if not (folder / "preprocessor_config.json").exists():
                torch.default_generator.manual_seed(0)
                transformers.Wav2Vec2BertModel(transformers.Wav2Vec2BertConfig(**TINY_SHAPE)).save_pretrained(folder)
                write_json(folder / "preprocessor_config.json", transformers.SeamlessM4TFeatureExtractor().to_dict())
        name = str(folder)
    base = Pretrained(name)
    if (kind := base.config.get("model_type")) not in FAMILIES:
        raise UserError(f"--model {name} is of type {kind}; name one of these types: {', '.join(FAMILIES)}")
    return base


def read_shape(base: Pretrained, c: Config) -> Any:
    """The model's configuration under the flags. Settles --tokenizer and --adapter."""
    try:
        shape = transformers.AutoConfig.from_pretrained(base.folder)
    except Exception as error:  # its checks raise several kinds
        raise UserError(f"--model {c.model} has a config.json that transformers refuses: {reason(error)}") from error
    has_head = any(name.endswith("ForCTC") for name in shape.architectures or ())
    had_adapter, is_mel = getattr(shape, "add_adapter", False), shape.model_type == "wav2vec2-bert"
    if c.tokenizer is None:
        given = c.tokenizer_path and ("char" if c.tokenizer_path.endswith(".json") else "sentencepiece")
        c.settle(tokenizer=given or ("pretrained" if has_head else "char"))
    if c.adapter is None:
        c.settle(adapter=had_adapter or (is_mel and not has_head))
    if c.tokenizer == "pretrained" and not (has_head and c.adapter == had_adapter):
        why = "has no CTC head" if not has_head else "has a head that does not fit a changed --adapter"
        raise UserError(f"--model {c.model} {why}; use --tokenizer char or sentencepiece")
    if c.adapter and shape.model_type == "hubert":
        raise UserError("--adapter: HuBERT has none; drop the flag")
    if c.freeze_layers > shape.num_hidden_layers:
        raise UserError(f"--freeze_layers {c.freeze_layers} is more than the model's {shape.num_hidden_layers} layers")
    if is_mel or c.freeze_layers:
        c.idle("freeze_front_end", "on w2v-BERT, which has none" if is_mel else "with --freeze_layers")
    if c.tokenizer == "pretrained":
        c.idle("new_lr_mult", "with --tokenizer pretrained, as nothing is new")
    # The built-in masking raises on a batch of under 10 frames, so `spec_augment` takes its place.
    shape.update(dict(add_adapter=c.adapter, layerdrop=c.layerdrop, apply_spec_augment=False))
    if c.dropout is not None:
        shape.update({name: c.dropout for name in shape.to_dict() if name.endswith("dropout")})
    return shape


def assemble(c: Config, base: Pretrained, ears: Ears, vocabulary: Vocabulary, weights: bool = True) -> Recogniser:
    """Without `weights`, on the meta device."""
    shape = ears.shape
    shape.update(dict(vocab_size=len(vocabulary), pad_token_id=vocabulary.blank, bos_token_id=None, eos_token_id=None))
    fresh: set[str] = set()
    if weights:
        options = dict(config=shape, dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True)
        options["use_kernels"] = False  # on a GPU it would fetch code from the Hub in mid-run, and fail without it
        try:
            net, found = transformers.AutoModelForCTC.from_pretrained(base.folder, **options)
        except Exception as error:  # a damaged file, or a pickle that holds more than tensors
            raise UserError(f"--model {c.model} cannot be loaded ({reason(error)}); fetch it again") from error
        fresh = {*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])}
        may_lack = ("masked_spec_embed", *(() if c.tokenizer == "pretrained" else ("lm_head.", ".adapter.")))
        if odd := sorted(name for name in fresh if not any(part in name for part in may_lack)):
            raise UserError(f"--model {c.model} lacks {odd[0]}, or has it in another size than its config.json says")
        for parameter in net.parameters():  # they are views of the file, which someone may replace
            parameter.data = parameter.data.clone()
    else:
        with torch.device("meta"):
            net = transformers.AutoModelForCTC.from_config(shape)
    if c.tokenizer != "pretrained":  # a new vocabulary gets a new head, even at the old one's size
        nn.init.normal_(net.lm_head.weight, std=0.02)
        nn.init.zeros_(net.lm_head.bias)
        fresh |= {"lm_head.weight", "lm_head.bias"}

    net.config.architectures = [type(net).__name__]
    body, encoder = net.base_model, net.base_model.encoder
    if getattr(body, "adapter", None):
        body.adapter.layerdrop = 0.0  # skipping it would double the frames
    if hasattr(body, "masked_spec_embed"):
        body.masked_spec_embed.requires_grad_(False)
    if not ears.is_mel:
        if pick_device(c.device).type == "cpu" and getattr(encoder.pos_conv_embed, "batch_norm", None) is None:
            encoder.pos_conv_embed = ReachingConv(encoder.pos_conv_embed)
        if c.freeze_front_end or c.freeze_layers:
            net.freeze_feature_encoder()
    if pick_device(c.device).type == "cuda":
        use_matmul_convs(net)
    if c.freeze_layers:
        below = [body.feature_projection, *encoder.layers[: c.freeze_layers]]
        if not ears.is_mel:  # the encoder's own norm comes before its layers, unless it is the "stable" kind
            below += [encoder.pos_conv_embed] + [encoder.layer_norm] * (not shape.do_stable_layer_norm)
        nn.ModuleList(below).requires_grad_(False)
    if c.grad_checkpoint:
        net.activation_checkpointing_enable({"use_reentrant": False})  # the other kind crashes DDP under layerdrop
    model = Recogniser(net, ears)
    model.fresh = fresh
    return model.train()


def build_model(config: Config) -> Recogniser:
    """The model that a run with these flags starts from. A new vocabulary is made from the data."""
    c = resolve(config)
    start = find_start(c)
    base = find_base(c.model)
    ears = Ears(base.folder, read_shape(base, c))
    vocabulary = given_vocabulary(c, base, ears, start) or load_data(c, base, ears, start).vocabulary
    base.fetch_for_transformers()
    torch.manual_seed(c.seed)
    model = assemble(c, base, ears, vocabulary)
    if start:
        start.load_into(model.net)
    return model


# ---- Optimizer ----


def build_optimizer(model: Recogniser, c: Config) -> torch.optim.Optimizer:
    groups = collections.defaultdict(list)
    for name, parameter in model.net.named_parameters():
        if parameter.requires_grad:
            groups[name in model.fresh and not c.init_from, parameter.ndim >= 2].append(parameter)
    settings = [
        dict(params=params, lr_mult=c.new_lr_mult if is_new else 1.0, weight_decay=c.weight_decay * is_matrix)
        for (is_new, is_matrix), params in groups.items()
    ]
    return torch.optim.AdamW(settings, c.lr, (0.9, 0.98), fused=True)


def learning_rate(c: Config, done: int) -> float:
    warmup = round(c.warmup_frac * c.steps)
    return c.lr * schedules.wsd(done, c.steps, warmup, c.steps - warmup)


def filler(ears: Ears, *seconds: float) -> list[Heard]:
    """A batch of tones of these lengths, with no text."""
    return [Heard(0, [(ears(np.sin(np.arange(s * RATE, dtype=np.float32))), slice(None))]) for s in seconds]


def backward(model: Any, batches: list[list[Heard]], weight: float, machine: Machine) -> Tensor:
    """Add to `.grad` the gradient of `weight` times this rank's summed nll, which DDP averages over the ranks.

    Returns that sum, and the number of clips that had no alignment, which the filters should leave at 0.
    """
    bare = getattr(model, "module", model)
    ears, blank, totals = bare.ears, bare.net.config.pad_token_id, torch.zeros(2, device=machine.device)
    if not batches:  # the other ranks wait for this one's gradients
        batches, weight = [filler(ears, 0.5)], 0.0
    for batch in batches:
        inputs = [clip.parts[0][0] for clip in batch]
        frames, targets = [ears.outputs(x.valid) for x in inputs], [clip.ids for clip in batch]
        with model.no_sync() if model is not bare and batch is not batches[-1] else contextlib.nullcontext():
            with machine.autocast():
                log_probs = model(*pad(inputs, machine.device))
            nll = ctc_nll(log_probs, frames, targets, blank).sum()
            (nll * weight).backward()
        if weight:
            totals[0] += nll.detach().to(machine.device)
            totals[1] += sum(int(T < frames_needed(ids)) for T, ids in zip(frames, targets, strict=True))
    return totals


# ---- Decoding ----


def greedy(log_probs: np.ndarray, blank: int) -> list[int]:
    return [token for token, _ in itertools.groupby(log_probs.argmax(-1).tolist()) if token != blank]


def log_add(a: float, b: float) -> float:
    return max(a, b) + math.log1p(math.exp(-abs(a - b))) if min(a, b) > -math.inf else max(a, b)


@dataclass(eq=False)
class Prefix:
    parent: "Prefix | None"
    token: int
    word: str  # still open
    state: Any  # the language model's, after the closed words...
    bonus: float  # ...and what they add to the rank


@dataclass
class Decoder:
    vocabulary: Vocabulary
    normalise: Normaliser
    beam: int = 1
    lm: ngrams.LanguageModel | None = None
    lm_weight: float = 0.5
    word_bonus: float = 1.0

    def __call__(self, log_probs: np.ndarray) -> str:
        """(T, V) to text, as the vocabulary spells it."""
        ids = greedy(log_probs, self.vocabulary.blank) if self.beam == 1 else self.search(log_probs)[0][0]
        return self.vocabulary.spell(ids)

    def extend(self, prefix: Prefix, token: int, spelling: str) -> Prefix:
        closed, _, word = (prefix.word + spelling).rpartition(" ")
        state, bonus = prefix.state, prefix.bonus
        if self.lm and closed:
            for whole in self.normalise(closed).split():
                log_p, state = self.lm.score(state, whole)
                bonus += self.lm_weight * log_p + self.word_bonus
        return Prefix(prefix, token, word, state, bonus)

    def search(self, log_probs: np.ndarray) -> list[tuple[list[int], float]]:
        """Prefix search: the surviving token sequences and their ranks, best first.

        A prefix has two log-probabilities: of its alignments that end in a blank (b), and of the others (nb).
        """
        blank, spellings = self.vocabulary.blank, self.vocabulary.spellings
        beams = {Prefix(None, blank, "", self.lm.start if self.lm else None, 0.0): [0.0, -math.inf]}
        known: Any = weakref.WeakValueDictionary()  # one object for each sequence, so that its alignments merge
        for row in log_probs:
            likely = np.flatnonzero(row > row.max() - 15)  # the rest are under 3e-7 of the best
            tokens = [token for token in likely[np.argsort(-row[likely])][: self.beam + 1].tolist() if token != blank]
            p, grown = row.tolist(), collections.defaultdict[Prefix, list[float]](lambda: [-math.inf, -math.inf])
            for prefix, (b, nb) in beams.items():
                either, own = log_add(b, nb), grown[prefix]
                own[:] = either + p[blank], log_add(own[1], nb + p[prefix.token])
                for token in tokens:
                    if (longer := known.get((id(prefix), token))) is None:
                        longer = known[id(prefix), token] = self.extend(prefix, token, spellings[token])
                    grown[longer][1] = log_add(grown[longer][1], (b if token == prefix.token else either) + p[token])
            beams = dict(sorted(grown.items(), key=lambda item: -log_add(*item[1]) - item[0].bonus)[: self.beam])
        results = []
        for prefix, (b, nb) in beams.items():
            end, ids = self.extend(prefix, blank, " "), []
            ending = self.lm_weight * self.lm.score(end.state, ngrams.END)[0] if self.lm else 0.0
            while prefix.parent:
                ids.append(prefix.token)
                prefix = prefix.parent
            results.append((ids[::-1], log_add(b, nb) + end.bonus + ending))
        return sorted(results, key=lambda result: -result[1])


def load_lm(name: str, encoding: str | None = None) -> ngrams.LanguageModel:
    if not (is_url(name) or Path(name).expanduser().is_file()) or not isinstance(file := sources.listing(name), File):
        raise UserError(f"--lm {name} is no file; name an ARPA model or a KenLM binary")
    return ngrams.load(file, encoding)


# ---- Evaluation ----


@torch.no_grad()
def listen(model: Recogniser, clips: Sequence[Features], machine: Machine) -> list[np.ndarray]:
    """Each clip's (T, V) log-probabilities. Padding would change them, so only inputs of equal length go together."""
    results = [np.zeros((0, model.net.config.vocab_size), np.float32)] * len(clips)
    for length in {len(clip.values) for clip in clips if clip.valid}:
        members = [i for i, clip in enumerate(clips) if clip.valid and len(clip.values) == length]
        with machine.autocast():
            log_probs = model(*pad([clips[i] for i in members], machine.device))
        for i, rows in zip(members, log_probs.cpu().numpy(), strict=True):
            results[i] = rows
    return results


def count_errors(reference: str, text: str) -> dict[str, int]:
    counts = {}
    for unit, found in (("word", jiwer.process_words), ("char", jiwer.process_characters)):
        edits = found(reference, text)
        counts[f"{unit}_errors"] = edits.substitutions + edits.deletions + edits.insertions
        counts[f"{unit}s"] = edits.substitutions + edits.deletions + edits.hits
    return counts


def score(
    model: Recogniser, data: Data, workers: Workers, decoder: Decoder, machine: Machine
) -> Iterator[dict[str, Any]]:
    """This rank's share of the validation clips, a row for each."""
    ordered = data.val.kept[np.argsort(-data.val.seconds, kind="stable")].tolist()
    jobs, at = [], 0
    while at < len(ordered):
        size = max(1, int(data.config.batch_seconds / max(data.val.clips.seconds[ordered[at]], 0.1)))
        jobs.append(ordered[at : (at := at + size)])
    for batch in workers.map(jobs[machine.rank :: machine.size]):
        heard = iter(listen(model, [features for clip in batch for features, _ in clip.parts], machine))
        for clip in batch:
            if clip.fault:
                yield dict(number=clip.number, fault=clip.fault)
                continue
            log_probs = np.concatenate([next(heard)[kept] for _, kept in clip.parts])
            is_finite, blank = bool(np.isfinite(log_probs).all()), data.vocabulary.blank
            text = decoder.normalise(decoder(log_probs)) if is_finite else ""
            counts: dict[str, float] = dict(frames=len(log_probs), blanks=int((log_probs.argmax(-1) == blank).sum()))
            if len(log_probs) >= frames_needed(clip.ids):
                nll = ctc_nll(torch.from_numpy(log_probs)[None], [len(log_probs)], [clip.ids], blank).item()
                counts |= dict(nll=nll if is_finite else math.nan, tokens=len(clip.ids))
            counts |= count_errors(data.val.clips[clip.number].text, text)
            yield dict(number=clip.number, text=text, counts=counts)


class Skips:
    """The clips that fail when they are decoded. Every rank is told of all, so that all stop together."""

    def __init__(self, run: Run, data: Data) -> None:
        self.run, self.data, self.named, self.warned = run, data, set[tuple[str, int]](), False

    def name(self, split: Split, faults: Sequence[tuple[int, str]]) -> None:
        for number, fault in faults:
            if (split.name, number) not in self.named:
                self.named.add((split.name, number))
                row = {"split": split.name, "path": split.clips[number].name, "reason": fault}
                say(f"skipping {row['path']} ({fault})")
                self.run.world.first(partial(self.append, row))

    def append(self, row: dict[str, str]) -> None:
        with writing(path := self.run.dir / "skipped.jsonl"), path.open("ab") as file:
            file.write(speech.json_line(row))

    def check(self, split: Split, counts: dict[str, int], tried: int, example: tuple[int, str]) -> None:
        """`counts` are of `tried` clips. What the index has dropped counts too."""
        share, total = tried / len(split.kept), collections.Counter(counts)
        total.update({why: round(n * share) for why, n in split.failed(chosen_filters(self.data.config)).items()})
        if total.total() > speech.MAX_FAILED * (listed := round(len(split.listed) * share)):
            raise speech.too_many_failed(split.name, total, listed, f"{split.clips[example[0]].name} ({example[1]})")
        if sum(counts.values()) > 0.01 * tried and not self.warned:
            self.warned = True
            warn(f"over 1% of the {split.name} clips fail; --prevalidate_audio finds them all before training")

    def in_training(self, faults: Sequence[tuple[int, str]], clips: int) -> None:
        notes, split = self.run.notes, self.data.train
        kinds = collections.Counter(fault.partition(":")[0] for _, fault in faults)
        skipped = dict(kinds + collections.Counter(notes.get("skipped", {})))
        seen, unit = notes.get("clips", 0) + clips, min(len(split.kept), 1000)
        if kinds["missing"] > speech.MAX_FAILED * clips:  # late in a run, the share below would be slow to rise
            self.run.world.each(split.check_still_there)
        self.name(split, faults)
        if faults:  # a few clips prove nothing, so they count as a whole epoch, or as a thousand
            self.check(split, skipped, math.ceil(seen / unit) * unit, faults[0])
        notes |= {"skipped": skipped, "clips": seen}


def evaluate(
    model: Recogniser, data: Data, workers: Workers, decoder: Decoder, skips: Skips, machine: Machine,
    must_leave: Callable[[], bool],
) -> tuple[dict[str, float], list[dict[str, str]]] | None:  # fmt: skip
    """A row of metrics, and each clip's transcript. None if a rank had to leave first."""
    model.eval()
    scored = itertools.takewhile(lambda _: not must_leave(), score(model, data, workers, decoder, machine))
    rows = [row for part in machine.each(lambda: list(scored)) for row in part]
    model.train()
    if len(rows) < len(data.val.kept):
        return None
    rows.sort(key=lambda row: row["number"])
    if faults := [(row["number"], row["fault"]) for row in rows if "fault" in row]:
        skips.name(data.val, faults)
        skips.check(data.val, collections.Counter(why.partition(":")[0] for _, why in faults), len(rows), faults[0])
    sums, transcripts = collections.defaultdict[str, Any](collections.Counter), []
    for row in (row for row in rows if "text" in row):
        clip = data.val.clips[row["number"]]
        transcripts.append({"path": clip.name, "reference": clip.text, "text": row["text"]})
        for scope in ("", f"/{clip.source}"):
            sums[scope].update(row["counts"])
    if not sums[""]["tokens"]:
        raise UserError(f"every validation clip has a {speech.UNALIGNABLE}; {speech.ADVICE[speech.UNALIGNABLE]}")
    metrics = {"val_blank_share": sums[""]["blanks"] / sums[""]["frames"], "val_skipped_clips": len(faults)}
    for scope, n in sums.items():
        metrics[f"val_loss{scope}"] = n["nll"] / n["tokens"] if n["tokens"] else math.nan
        metrics |= {f"val_wer{scope}": n["word_errors"] / n["words"], f"val_cer{scope}": n["char_errors"] / n["chars"]}
    return metrics, transcripts


def show_validation(metrics: dict[str, float], transcripts: list[dict[str, str]], sources: list[str]) -> None:
    for name in (name for name in sources if len(sources) > 1 and f"val_wer/{name}" in metrics):
        say("  {}: loss {:.4f} | WER {:.4f} | CER {:.4f}".format(
            name, *(metrics[f"val_{key}/{name}"] for key in ("loss", "wer", "cer"))
        ))  # fmt: skip
    for row in random.Random(0).sample(transcripts, min(5, len(transcripts))):
        say(f"  {row['reference'][:200]!r} -> {row['text'][:200]!r}")
    if not any(row["text"] for row in transcripts):
        say("  all blank: that is how CTC opens with a new head, often for some hundred steps")


# ---- Data ----


def find_start(c: Config) -> Weights | None:
    """What --init_from names. Its run's model is the default."""
    if not c.init_from:
        return None
    start = Weights(c.init_from)
    own = {"model": str(start.path)} if start.hugging_face_config else {}
    c.fill(
        **own
        | {
            name: start.flags[name]
            for name in ("model", "adapter", "keep_case", "keep_punctuation")
            if name in start.flags
        }
    )
    c.settle(tokenizer="char")  # any new head will do, as it is overwritten
    return start


def given_vocabulary(c: Config, base: Pretrained, ears: Ears, start: Weights | None) -> Vocabulary | None:
    """One that need not be made from the data."""
    if start:
        return Vocabulary.load(Path(start.tokenizer or start.path))
    if c.tokenizer == "pretrained":
        return Vocabulary.load(base.folder, ears.shape.vocab_size, ears.shape.pad_token_id)
    if c.tokenizer_path:
        return Vocabulary.load(Path(c.tokenizer_path).expanduser())
    kept = Path(c.out_dir or "").expanduser() / "tokenizer" / MODEL_FILE  # a resume never trains it again
    return Vocabulary.load(kept) if c.out_dir and c.tokenizer == "sentencepiece" and kept.exists() else None


def new_vocabulary(c: Config, train: Split, cache: Path) -> Vocabulary:
    key, texts = train.clips.identity(train.kept), train.clips.texts(train.kept)
    if c.tokenizer == "char":
        path = cached(cache / f"{key}.chars", lambda file: file.write(characters(texts).encode()))
        return Vocabulary.of_characters(path.read_bytes().decode())
    path = cached(cache / f"{key}-{c.vocab_size}.model", lambda f: f.write(train_sentencepiece(texts, c.vocab_size)))
    return Vocabulary.load(path)


def chosen_filters(c: Config) -> list[str]:
    """Clips that a typed limit drops have not failed."""
    return ["too short"] * c.typed("min_seconds") + ["overlong"] * c.typed("max_seconds")


def load_data(c: Config, base: Pretrained, ears: Ears, start: Weights | None) -> Data:
    """Index, split, filter, audit and plan. Settles --steps."""
    cache = Path(c.cache_dir).expanduser().absolute() if c.cache_dir else cache_dir("speech")
    with writing(cache, "choose another --cache_dir"):
        cache.mkdir(parents=True, exist_ok=True)
    names, val_names = c.data, c.val_data
    if not names:
        built_in = builtin_speech.tone_manifests() if c.preset == "smoke" else builtin_speech.prompt_manifests()
        names, val_names = built_in[:1], val_names or built_in[1:]
    columns = Columns(c.audio_column, c.text_column, c.speaker_column, c.encoding)
    reading = Reading(columns, Normaliser(c.keep_case, c.keep_punctuation), c.probe_durations, c.prevalidate_audio)
    clips = Clips(names, reading, cache)
    if val_names:
        val_clips = Clips(val_names, reading, cache)
        train = Split("training", clips, np.arange(len(clips)))
        val = Split("validation", val_clips, np.arange(len(val_clips)))
    else:
        c.fill(val_fraction=min(c.val_fraction, MAX_HELD_OUT / len(clips)))
        train, val = speech.hold_out(clips, c.val_fraction, c.seed)
    train.drop("too short", train.seconds < max(c.min_seconds, 1 / RATE))
    train.drop("overlong", train.seconds > c.max_seconds)
    for split in (train, val):
        split.check(chosen_filters(c))
        split.try_each_source()
    vocabulary = given_vocabulary(c, base, ears, start) or new_vocabulary(c, train, cache)
    if not vocabulary.model and any(len(piece) > 1 and piece[0] == " " for piece in vocabulary.pieces):
        raise UserError(f"the vocabulary is SentencePiece's, but has no {MODEL_FILE} beside it; copy that there too")
    if c.keep_case and any(vocabulary.case(text) != text for text in train.clips.texts(train.kept[:1000])):
        raise UserError("--keep_case cannot work, as the vocabulary has one case only; add --tokenizer char")
    lacking, share = speech.unknown_characters(train, vocabulary)
    if share > 0.01:
        raise UserError(
            f"{share:.1%} of the training tokens are not in the vocabulary ({speech.quote_characters(lacking)}); "
            "make a new one with --tokenizer char"
        )
    speech.drop_unalignable(train, vocabulary, ears.frames)
    train.check(chosen_filters(c))
    audit = speech.audit(train, val, vocabulary)
    speech.show(audit, train, val)
    say(f"vocabulary: {len(vocabulary):,} pieces, {'from --init_from' if start else c.tokenizer}")

    plan = Plan(train.kept, train.seconds, c.seed, c.batch_seconds, c.batch_size, c.speed_perturb)
    batches, padding, alone = plan.survey()
    if c.steps is None:
        c.settle(steps=math.ceil(c.epochs * batches / c.batches_per_step))
        c.check_run_flags()
    say(
        f"plan: {c.steps:,} steps of {c.batches_per_step} batch(es) are {c.steps * c.batches_per_step / batches:.3g} "
        f"passes over {batches:,} batches, with {padding:.1%} padding"
    )
    if alone > 0.5:
        warn(f"{alone:.0%} of the batches have room for one clip only; raise --batch_seconds if memory allows")
    return Data(c, ears, vocabulary, train, val, plan, audit, cache)


def build_decoder(c: Config, data: Data) -> Decoder:
    decoder = Decoder(data.vocabulary, Normaliser(c.keep_case, c.keep_punctuation), c.beam)
    decoder.lm_weight, decoder.word_bonus = c.lm_weight, c.word_bonus
    if c.lm and c.lm != "train":
        decoder.lm = load_lm(c.lm, c.encoding)
        words = " ".join(data.train.clips.texts(data.train.kept[:: len(data.train.kept) // 1000 + 1])).split()
        if (share := sum(word in decoder.lm for word in words) / len(words)) < 0.5:
            warn(f"--lm {c.lm} knows only {share:.0%} of the training words, such as {words[0]!r}; check its case")
    return decoder


def write_audit(data: Data, folder: Path) -> None:
    """The audit, the clips that are left out, and some that are not."""
    write_json(folder / "split_audit.json", data.audit)
    if not (folder / "skipped.jsonl").exists():  # else it also names those that failed in training
        speech.write_lines(folder / "skipped.jsonl", speech.dropped_rows(data.train, data.val))
    if not (wanted := data.config.audio_previews):
        return
    previews, rows = folder / "audio_previews", list[dict[str, Any]]()
    with writing(previews):
        previews.mkdir(exist_ok=True)
    speeds = data.plan.epoch(0)[1]
    for i in np.random.default_rng(data.config.seed).permutation(len(speeds))[: 2 * wanted]:
        clip, name = data.train.clips[data.train.kept[i]], f"{len(rows):03d}.wav"
        ids = data.vocabulary.encode(clip.text)
        with contextlib.suppress(BadClip):  # training will name it
            samples = data.samples(clip, speeds[i], ids)
            with replacing(previews / name) as file:
                file.write(audio.wav_bytes(samples))
            row = dict(audio_filepath=name, source=clip.source, original=clip.name, duration=len(samples) / RATE)
            rows.append(row | dict(raw_text=clip.raw, text=clip.text, pieces=[data.vocabulary.pieces[i] for i in ids]))
        if len(rows) == wanted:
            break
    speech.write_lines(previews / "manifest.jsonl", rows)


# ---- Export ----


def export(model: Recogniser, vocabulary: Vocabulary, folder: Path, weights: bool = True) -> None:
    """A transformers folder, which appears whole. Without `weights`, all that a checkpoint lacks to be a model."""
    draft, old = (folder.with_name(f".{folder.name}.{ending}") for ending in ("partial", "old"))
    with writing(folder):
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir()
        write_json(draft / "vocab.json", {piece: i for i, piece in enumerate(vocabulary.pieces)})
        transformers.Wav2Vec2CTCTokenizer(
            draft / "vocab.json", bos_token=None, eos_token=None, unk_token=vocabulary.pieces[vocabulary.unknown],
            pad_token=vocabulary.pieces[vocabulary.blank], word_delimiter_token=vocabulary.delimiter,
            clean_up_tokenization_spaces=False,
        ).save_pretrained(draft)  # fmt: skip
        model.ears.extractor.save_pretrained(draft)
        if vocabulary.model:
            (draft / MODEL_FILE).write_bytes(vocabulary.model)
        try:
            (model.net if weights else model.net.config).save_pretrained(draft)
        except Exception as error:  # safetensors has its own kind, on a full disk too
            raise OSError(str(error)) from error
        for path in draft.iterdir():
            shutil.copymode(draft / "vocab.json", path)  # safetensors leaves its file to the owner alone
            sync(path)
        if folder.exists():
            folder.rename(old)
        draft.rename(folder)
        shutil.rmtree(old, ignore_errors=True)


def export_best(model: Recogniser, data: Data, run: Run, uploads: Uploads | None) -> None:
    step, detail = run.step, ""
    for wer, _, best in run.notes.get("best", []):
        if best == run.step or not checkpoints.damage(run.checkpoints.path(best)):
            step, detail = best, f", which has the lowest WER, {wer:.4f}"
            if wer > run.notes.get("first_wer", math.inf):
                warn(f"the WER was lower before training, {run.notes['first_wer']:.4f}; lower --lr, or add data")
            break
        warn(f"the checkpoint of step {best}, with WER {wer:.4f}, is damaged or gone, and cannot be exported")
    if step != run.step:
        load_weights(model.net, run.checkpoints.path(step))
    if run.may_export(step, folder := run.dir / "export"):
        export(model, data.vocabulary, folder)
        run.note_export(step)
        say(f"export: {folder} holds step {step}{detail}")
    if uploads:
        uploads.send(folder, f"step {step}")
        uploads.wait()


# ---- Training ----


def identify(c: Config, data: Data, weights: str) -> dict[str, Any]:
    """What must not change within a run folder."""
    fixed = "tokenizer adapter freeze_front_end freeze_layers keep_case keep_punctuation seed speed_perturb"
    fixed += " batch_seconds batch_size batches_per_step"
    return {f"--{name}": getattr(c, name) for name in fixed.split()} | {
        "--vocab_size": c.vocab_size if c.tokenizer == "sentencepiece" else None,
        "--model (hash of weights)": weights,
        "vocabulary (hash)": data.vocabulary.identity,
        "training data (hash of clips and texts)": data.train.clips.identity(data.train.kept),
        "validation data (hash of clips and texts)": data.val.clips.identity(data.val.kept),
    }


def main(config: Config) -> Path | None:
    """Train, and return the run folder."""
    begin_log()
    c = resolve(config)
    if not c.typed("preset"):
        say(f"preset: {c.preset}, as there is {'no' if c.preset == 'cpu' else 'a'} CUDA device (--preset changes it)")
    threads = 1 if (c.preset, c.model) == ("smoke", TINY) else None  # so small a model is slower on two
    machine, start = Machine(c, threads), find_start(c)
    if not c.data and c.preset != "smoke":
        builtin_speech.check_prompts()  # before any download
    base = find_base(c.model)
    ears = Ears(base.folder, read_shape(base, c))
    data = load_data(c, base, ears, start)
    decoder = build_decoder(c, data)
    with Workers(data.load, 0 if c.dry_run else c.workers or 0, c.data_timeout, data.describe) as workers, machine:
        if machine.size > c.batches_per_step:
            warn(f"only {c.batches_per_step} of {machine.size} ranks get a batch; raise --batches_per_step")
        show_flags(c)
        if c.dry_run:
            describe_model(assemble(c, base, ears, data.vocabulary, weights=False))
            return None
        uploads: list[Uploads] = []  # on rank 0
        machine.first(lambda: uploads.append(Uploads(c.hub_repo, c.hub_path)) if c.hub_repo else None)
        identities = machine.each(lambda: identify(c, data, base.fetch_for_transformers()))
        if odd := [name for other in identities for name, value in other.items() if value != identities[0][name]]:
            raise UserError(f"the ranks disagree about the {odd[0]}; give every machine the same files")
        with Run(c, machine, __file__, identities[0]) as run:
            if machine.device.type == "cpu":
                keep_freed_memory()
            model = assemble(c, base, ears, data.vocabulary)
            if start and not run.checkpoint:
                start.load_into(model.net)
            describe_model(model.to(machine.device))
            machine.expect_varied_lengths(model)
            run.with_record(lambda: export(model, data.vocabulary, run.dir / "tokenizer", weights=False))
            machine.first(lambda: write_audit(data, run.dir))
            train(c, machine, run, model, data, workers, decoder, next(iter(uploads), None))
            with machine.patiently():
                machine.first(lambda: export_best(model, data, run, next(iter(uploads), None)))
        return run.dir


def describe_model(model: Recogniser) -> None:
    total, trained = (sum(p.numel() for p in model.parameters() if p.requires_grad or frozen) for frozen in (1, 0))
    say(
        f"model: {model.net.config.model_type}, {total:,} parameters ({trained:,} trained), {RATE / model.ears.hop:g} "
        f"frames a second; weights, gradients and Adam take {(4 * total + 12 * trained) / 1e9:.2f} GB a device"
    )


def train(
    c: Config, machine: Machine, run: Run, model: Recogniser, data: Data, workers: Workers, decoder: Decoder,
    uploads: Uploads | None,
) -> None:  # fmt: skip
    optimizer, scale, skips = build_optimizer(model, c), LossScale(machine.precision), Skips(run, data)
    trained = [p for p in model.parameters() if p.requires_grad]
    if machine.device.type == "cpu":
        use_quick_dropout(model.net)
    if machine.device.type == "cuda":
        check_matmul_convs(model.net, machine)
    if compiled := machine.should_compile(run_flops=0):  # on a CPU the compiled layers are no faster, so no run gains
        for layer in model.net.base_model.encoder.layers:
            # Inductor ties w2v-BERT's convolutions and attention to one length, so each batch would be compiled anew.
            for part in (layer.ffn1, layer.ffn2) if model.ears.is_mel else (layer,):
                part.compile(dynamic=True)
    parallel: nn.Module = model
    if machine.size > 1:
        options: dict[str, Any] = dict(find_unused_parameters=c.layerdrop > 0, gradient_as_bucket_view=True)
        parallel = nn.parallel.DistributedDataParallel(model, forward_sync_buffers=False, **options)
    if machine.size > 1 or compiled:  # DDP regroups its sums after its first pass, which must not be a real step's
        kinds = [(1,), (1.01,), (1, 1), (1, 0.5)]  # one clip or several, with padding or none: each is compiled apart
        backward(parallel, [filler(model.ears, *lengths) for lengths in kinds if compiled], 0.0, machine)
        optimizer.zero_grad()
    machine.seed_ranks_apart()
    run.resume(TorchState(machine, model.net, [optimizer], {"loss_scale": scale.state}))

    def validate() -> None:
        if c.lm == "train" and not decoder.lm:
            texts, key = data.train.clips.texts(data.train.kept), data.train.clips.identity(data.train.kept)
            path = cached(data.cache / f"{key}.arpa", lambda file: ngrams.write_trigram(texts, file))
            machine.first(lambda: copy_file(path, run.dir / "lm.arpa"))
            decoder.lm = load_lm(str(path))
        run.notes["owes_validation"] = True  # if the run ends before the scores are in, a resume makes up for it
        eager = torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext()
        with saving_on_error(run, run.step), eager:  # its graphs would not repay their compiling
            result = evaluate(
                model, data, workers, decoder, skips, machine, lambda: run.signalled and run.step < run.last_step
            )
        if not result:
            return
        (metrics, transcripts), run.notes["owes_validation"] = result, False
        is_logged = machine.first(lambda: run.metrics and run.metrics.last_validation.get("step") == run.step)
        if not is_logged:
            run.log_validation(**metrics)
        show_validation(metrics, transcripts, data.val.clips.sources)
        machine.first(lambda: speech.write_lines(run.dir / "hypotheses.jsonl", transcripts))
        if run.step == 0:
            run.notes["first_wer"] = metrics["val_wer"]
            return
        best = sorted([*run.notes.get("best", []), [metrics["val_wer"], metrics["val_loss"], run.step]])[: c.keep_best]
        run.notes |= {"best": best, "keep_steps": [step for *_, step in best]}
        if run.step in run.notes["keep_steps"]:
            run.save()
        if best and best[0][2] == run.step < run.last_step and c.hub_repo:
            machine.first(lambda: export(model, data.vocabulary, run.dir / "export"))
            machine.first(lambda: run.note_export(run.step))
            if uploads:
                uploads.send(run.dir / "export", f"step {run.step}")

    cursor = run.notes.get("cursor", (0, 0))  # of the batches that were trained on, not of those fetched ahead
    planned, ahead = itertools.tee(data.plan.steps(c.batches_per_step, *cursor))
    jobs = (batch for step in ahead for batch in step[machine.rank :: machine.size])
    loaded = workers.map(jobs, ahead=math.ceil(c.batches_per_step / machine.size))

    def fetch(step: list[Batch]) -> tuple[list[list[Heard]], collections.Counter[str]]:
        """This rank's batches without the clips that failed, and the sums over all ranks."""
        batches: list[list[Heard]] = []

        def receive() -> tuple[dict[str, float], list[tuple[int, str]]]:
            waited, mine = workers.waited_s, [next(loaded) for _ in step[machine.rank :: machine.size]]
            batches.extend(filter(None, ([clip for clip in batch if not clip.fault] for batch in mine)))
            clips = [clip for batch in batches for clip in batch]
            counts = dict(
                tokens=sum(len(clip.ids) for clip in clips), seconds=sum(clip.seconds for clip in clips),
                padded=sum(len(batch) * max(clip.seconds for clip in batch) for batch in batches),
                misses=sum(not clip.was_cached for clip in clips), waited=(workers.waited_s - waited) / machine.size,
            )  # fmt: skip
            return counts, [(clip.number, clip.fault) for batch in mine for clip in batch if clip.fault]

        reports, sums = machine.each(receive), collections.Counter[str]()
        for counts, _ in reports:
            sums.update(counts)
        skips.in_training(sorted(f for _, faults in reports for f in faults), sum(len(batch.clips) for batch in step))
        return batches, sums

    if run.validation_due() or run.notes.get("owes_validation"):
        validate()
    recent, since = collections.Counter[str](), run.train_time_s  # since the last logged row
    for step in run.steps():
        with run.clock():
            plan = next(planned)
            with saving_on_error(run, step - 1):
                batches, sums = fetch(plan)
            lr, factor, row = learning_rate(c, step - 1), scale.factor, dict[str, Any]()
            if sums["tokens"]:  # else all its clips have failed
                totals = backward(parallel, batches, factor * machine.size / sums["tokens"], machine)
                nll, sums["unaligned"] = machine.sum(totals).tolist()
                loss = nll / sums["tokens"]
                grads = [p.grad for p in trained if p.grad is not None]
                norm = guard.total_norm(grads) / factor
                grad_norm = norm.item()
                row |= dict(loss=loss, grad_norm=grad_norm)
                if accepts(step, loss, grad_norm, scale, run.notes):
                    guard.clip(grads, norm, c.clip, factor)
                    for group in optimizer.param_groups:
                        group["lr"] = lr * group["lr_mult"]
                    optimizer.step()
                optimizer.zero_grad()
                del grads  # the list would keep them in memory through the next step
            machine.synchronize()
        run.notes["cursor"] = epoch, position = plan[-1].next
        recent.update(sums)
        row |= dict(
            lr=lr, epoch=epoch + position / plan[-1].of, audio_s=sums["seconds"],
            audio_s_per_s=recent["seconds"] / (run.train_time_s - since), data_wait_s=recent["waited"],
            padding=1 - recent["seconds"] / recent["padded"] if recent["padded"] else 0.0,
            skipped_clips=sum(run.notes["skipped"].values()), nonfinite_steps=run.notes.get("nonfinite", 0),
            unaligned_clips=int(recent["unaligned"]),
        )  # fmt: skip
        run.log(sums["tokens"], **row, **scale.metrics, **{"cache_misses": recent["misses"]} if c.feature_cache else {})
        if run.due(c.log_every):
            recent, since = collections.Counter(), run.train_time_s
        if run.validation_due():
            validate()


@contextlib.contextmanager
def saving_on_error(run: Run, done: int) -> Iterator[None]:
    """Data that fails leaves the weights sound, so no step need be lost. All ranks get such an error together."""
    try:
        yield
    except UserError:
        run.step = done
        if done:
            run.save()
        raise


def accepts(step: int, loss: float, grad_norm: float, scale: LossScale, notes: dict[str, Any]) -> bool:
    """Is the step to be applied? All ranks have the same figures, so they skip one together."""
    if math.isfinite(loss) and (math.isfinite(grad_norm) or scale.factor > 1):
        notes["nonfinite_in_a_row"] = 0
        return scale.accepts(step, loss, grad_norm)
    for key in ("nonfinite", "nonfinite_in_a_row"):
        notes[key] = notes.get(key, 0) + 1
    if notes["nonfinite_in_a_row"] >= MAX_BAD_STEPS:
        raise Diverged(f"{MAX_BAD_STEPS} steps in a row, up to step {step}, were not finite; lower the learning rate")
    warn(f"step {step} has loss {loss:.4g} and gradient norm {grad_norm:.4g}, and is skipped")
    return False


def copy_file(source: Path, target: Path) -> None:
    with replacing(target) as copy, source.open("rb") as file:
        shutil.copyfileobj(file, copy)


if __name__ == "__main__":
    launch(lambda: main(typed_config))
