"""What the readers' tests share: loading as a script does, and token files written from the formats' descriptions."""

import struct

import numpy as np

from data import corpus
from data.flags import TextFlags


def load(data, default_tokenizer="bytes", **flags):
    return corpus.load(TextFlags(data=data, **flags), default_tokenizer)


def ids_of(tokens):
    return tokens.read(0, len(tokens)).tolist()


def all_ids(data, **flags):
    loaded = load(data, **flags)
    return ids_of(loaded.train) + ids_of(loaded.val)


def as_bytes(*documents):
    return [i for text in documents for i in (1, *(byte + 5 for byte in text.encode()), 2)]


def llmc(path, ids, magic=20240520, version=1, dtype="<u2"):
    path.write_bytes(np.array([magic, version, len(ids)] + [0] * 253, "<i4").tobytes() + np.array(ids, dtype).tobytes())
    return path


def megatron(path, ids, code=8, dtype="<u2"):
    lengths = [len(ids) // 3, len(ids) - len(ids) // 3]
    path.write_bytes(np.array(ids, dtype).tobytes())
    offsets = [0, lengths[0] * np.dtype(dtype).itemsize]
    path.with_suffix(".idx").write_bytes(
        b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, code, 2, 3, *lengths, *offsets, 0, 1, 2)
    )
    return path
