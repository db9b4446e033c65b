"""Word n-gram language models in the ARPA format: fitting a trigram, and scoring with any."""

import collections
import itertools
import math
import re
import sys
from collections.abc import Iterable, Iterator
from typing import IO, Any, Protocol

from common.console import UserError, reason
from data import records
from data.files import File, decode, decompressed, reading

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
DISCOUNT = 0.75
NO_UNKNOWN = -100.0  # log10 of an unseen word, in a model without <unk>
Words = tuple[str, ...]


class LanguageModel(Protocol):
    start: Any

    def score(self, state: Any, word: str) -> tuple[float, Any]:
        """ln P(word | state), and the state after the word."""

    def __contains__(self, word: str) -> bool: ...


def write_trigram(sentences: Iterable[str], file: IO[bytes]) -> None:
    """Absolute discounting, interpolated down to a uniform base:
    P(w|h) = [max(c(hw) - D, 0) + D distinct(h.) P(w|h')] / c(h).
    """
    counts = [collections.Counter[Words]() for _ in range(3)]
    for sentence in sentences:
        words = [START, *(UNKNOWN if w in (START, END) else sys.intern(w) for w in sentence.split()), END]
        counts[0].update(zip(words[1:]))
        counts[1].update(itertools.pairwise(words))
        counts[2].update(zip(words, words[1:], words[2:], strict=False))
    counts[0][(UNKNOWN,)] += 0
    totals, distinct = collections.Counter[Words](), collections.Counter[Words]()
    for gram, count in itertools.chain.from_iterable(table.items() for table in counts):
        totals[gram[:-1]] += count
        distinct[gram[:-1]] += count > 0

    def line(gram: Words, log_p: float) -> bytes:
        backoff = f"\t{math.log10(DISCOUNT * distinct[gram] / totals[gram]):.7f}" if gram in totals else ""
        return f"{log_p:.7f}\t{' '.join(gram)}{backoff}\n".encode()

    file.write(b"\\data\\\n" + b"".join(b"ngram %d=%d\n" % (n, len(c) + (n == 1)) for n, c in enumerate(counts, 1)))
    lower: dict[Words, float] = {(): 1 / len(counts[0])}
    for n, table in enumerate(counts, 1):
        file.write(b"\n\\%d-grams:\n" % n + line((START,), -99) * (n == 1))
        lower = {
            gram: (max(count - DISCOUNT, 0) + DISCOUNT * distinct[gram[:-1]] * lower[gram[1:]]) / totals[gram[:-1]]
            for gram, count in table.items()
        }
        file.writelines(line(gram, math.log10(p)) for gram, p in lower.items())
    file.write(b"\n\\end\\\n")


class Arpa:
    start: Words = (START,)

    def __init__(self, lines: Iterator[str], name: str) -> None:
        self.grams: dict[Words, tuple[float, float]] = {}  # log10 of the probability, and of the back-off weight
        self.order, begun = 0, False
        for number, line in enumerate(lines, 1):
            cells = re.findall(r"[^ \t\n]+", line)
            if not begun or not cells:
                begun = begun or cells == ["\\data\\"]
            elif cells == ["\\end\\"] and self.grams:
                return
            elif cells == [f"\\{self.order + 1}-grams:"]:
                self.order += 1
            elif self.order:
                try:
                    log_p, backoff = map(float, [cells[0], *(cells[self.order + 1 :] or ["0"])])
                    if len(cells) <= self.order or not log_p <= 0 or not backoff < math.inf:
                        raise ValueError
                except ValueError:
                    raise UserError(f"{name}, line {number} is no ARPA {self.order}-gram; mend it") from None
                self.grams[tuple(map(sys.intern, cells[1 : self.order + 1]))] = max(log_p, -99), max(backoff, -99)
        fault = "is cut short: it has no \\end\\" if begun else "is no ARPA file: it has no \\data\\"
        raise UserError(f"{name} {fault}; name a whole ARPA model, or use --lm train")

    def __contains__(self, word: str) -> bool:
        return (word,) in self.grams

    def score(self, state: Words, word: str) -> tuple[float, Words]:
        words, total = (*state, word if word in self else UNKNOWN)[-self.order :], 0.0
        gram = words
        while gram and gram not in self.grams:
            total += self.grams.get(gram[:-1], (0.0, 0.0))[1]
            gram = gram[1:]
        return (total + (self.grams[gram][0] if gram else NO_UNKNOWN)) * math.log(10), words


class KenLM:
    def __init__(self, path: str) -> None:
        try:
            import kenlm

            self.model, self.State = kenlm.Model(path), kenlm.State
        except ImportError:
            raise UserError(f"{path} is a KenLM binary; run `pip install kenlm`, or name its ARPA file") from None
        except OSError as error:
            raise UserError(f"KenLM cannot read {path}: {reason(error)}") from error
        self.start = self.State()
        self.model.BeginSentenceWrite(self.start)

    def __contains__(self, word: str) -> bool:
        return word in self.model

    def score(self, state: Any, word: str) -> tuple[float, Any]:
        after = self.State()
        return self.model.BaseScore(state, word, after) * math.log(10), after


def load(file: File, encoding: str | None = None) -> LanguageModel:
    """ARPA text, which may be compressed, or a KenLM binary."""
    if file.head().startswith(b"mmap lm "):
        return KenLM(str(file.local()))
    with reading(file.url), file.open() as raw:
        return Arpa(records.lines(decode(decompressed(raw), file.url, encoding), file.url), file.url)
