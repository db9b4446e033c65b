"""Generated recordings, tiny models of each family, and runs in this process."""

import io
import json
from pathlib import Path

import numpy as np
import soundfile
import soxr

from data.builtin_speech import WORDS, tones

QUICK = dict(preset="smoke", precision="fp32", workers=0, batch_seconds=2.5, steps=6, val_every=0, audio_previews=0)


def encoded(samples, rate=16000, channels=1, **format):
    """16 kHz samples as a file's bytes."""
    buffer, samples = io.BytesIO(), soxr.resample(samples, 16000, rate) if rate != 16000 and len(samples) else samples
    soundfile.write(buffer, np.tile(samples[:, None], channels), rate, **{"format": "WAV"} | format)
    return buffer.getvalue()


def write_manifest(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def record(folder, count, seed=0):
    """A manifest of `count` tone clips of one or two words."""
    folder.mkdir(parents=True, exist_ok=True)
    draw, rows = np.random.default_rng(seed), []
    for i in range(count):
        text = " ".join(draw.choice(WORDS, draw.integers(1, 3)))
        (folder / f"{i}.wav").write_bytes(encoded(samples := tones(text, draw)))
        rows.append({"audio_filepath": f"{i}.wav", "text": text, "duration": len(samples) / 16000})
    return write_manifest(folder / "clips.jsonl", rows)


def save_model(folder, family, letters=None, **changes):
    """With `letters`, it has a head over them."""
    import torch
    import transformers

    settings = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
    if family == "wav2vec2-bert":
        settings |= dict(output_hidden_size=16, conv_depthwise_kernel_size=7)
        extractor = transformers.SeamlessM4TFeatureExtractor()
    else:
        settings |= dict(conv_dim=[8] * 7, num_conv_pos_embedding_groups=2)
        extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=family == "wavlm")
    pieces = ["<pad>", "<s>", "</s>", "<unk>", "|", *(letters or "")]
    config = transformers.AutoConfig.for_model(family, vocab_size=len(pieces), **settings | changes)
    torch.manual_seed(0)
    (transformers.AutoModelForCTC if letters else transformers.AutoModel).from_config(config).save_pretrained(folder)
    extractor.save_pretrained(folder)
    if letters:
        (folder / "vocab.json").write_text(json.dumps({piece: i for i, piece in enumerate(pieces)}))
    return str(folder)


def train(out_dir, **flags):
    import train_asr_finetune as asr

    return asr.main(asr.Config(**QUICK | dict(out_dir=str(out_dir)) | flags))
