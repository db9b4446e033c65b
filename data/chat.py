"""A model's tokenizer and chat template: from turns to token ids, with the answers marked by position."""

import datetime
import functools
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import pretrained
from common.console import UserError, reason
from common.files import digest
from data.files import File, decode, reading
from data.layouts import Completion, Ids, Turn

PROMPT = -1  # the label of a token of text that is not part of an answer
PLAIN_TEMPLATE = (
    r"{% for message in messages %}"
    r"{{ '### ' + message['role'] | capitalize + ':\n' + message['content'] }}"
    r"{{ eos_token if message['role'] == 'assistant' else '\n\n' }}"
    r"{% endfor %}"
    r"{% if add_generation_prompt %}{{ '### Assistant:\n' }}{% endif %}"
)
TODAY = datetime.date(2024, 7, 26)  # for templates that print the date: a resume tomorrow must see the same tokens
END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")  # of base models, whose chat models may have another EOS
DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Marked(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # ranges of characters
    is_templated: bool
    end_token: str | None  # of the last answer
    altered: tuple[str, ...] = ()  # the roles of the turns whose text the template did not write in full
    spelled: Mapping[int, str] = {}  # special tokens that the record's own text spells, by where they start


def byte_tokenizer() -> Any:
    """A token for each byte, and <bos> and <eos>."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    pieces = ["<bos>", "<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>")


def load_tokenizer(name: str) -> Any:
    """transformers' tokenizer, as that is what the tuned model will be used with. No code of the model's is run."""
    try:
        import transformers
    except ImportError:
        raise UserError(
            "tokenizers and chat templates are read by transformers; run: pip install transformers"
        ) from None
    transformers.logging.set_verbosity_error()
    if name == "bytes":
        return byte_tokenizer()
    path = Path(name).expanduser()
    if not path.is_file():
        path = pretrained.locate("--tokenizer", "openai-community/gpt2" if name == "gpt2" else name)
    try:
        if path.is_file() and path.name not in pretrained.TOKENIZER_FILES and path.suffix == ".json":
            return transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
        if path.is_file() and path.suffix == ".model" and not path.with_name("tokenizer_config.json").exists():
            with tempfile.TemporaryDirectory() as folder:
                shutil.copyfile(path, Path(folder, "tokenizer.model"))
                return transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
        return transformers.AutoTokenizer.from_pretrained(
            path.parent if path.is_file() else path, trust_remote_code=False
        )
    except Exception as error:  # tokenizers raises bare Exception
        raise UserError(f"cannot load the tokenizer of {name}: {reason(error)}; name one with --tokenizer") from error


def shared_vocabulary(tokenizer: Any, name: str) -> float:
    """The share of the named tokenizer's pieces that have the same id in this one; 1 if it cannot be loaded."""
    try:
        theirs = load_tokenizer(name).get_vocab()
    except UserError:
        return 1.0
    return len(theirs.items() & tokenizer.get_vocab().items()) / len(theirs)


class Chat:
    """`template` is a Jinja file, `plain`, or None for the tokenizer's own if it has one."""

    def __init__(self, tokenizer: Any, template: str | None = None, encoding: str | None = None) -> None:
        self.tokenizer = tokenizer
        if not tokenizer.is_fast or tokenizer.eos_token is None:
            raise UserError(
                "the tokenizer needs a tokenizer.json, and an eos_token in tokenizer_config.json to end answers with; "
                "name another with --tokenizer"
            )
        adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        self.origin = "the tokenizer's"
        if template == "plain" or not (template or tokenizer.chat_template):
            self.origin, tokenizer.chat_template = "the plain one", "{{ bos_token }}" * adds_bos + PLAIN_TEMPLATE
        elif template:
            with reading(f"--chat_template {template}"), File.at(Path(template).expanduser()).open() as file:
                self.origin, tokenizer.chat_template = template, "".join(decode(file, template, encoding))
        self._template = DATE_CALL.sub(lambda call: repr(TODAY.strftime(call[2])), tokenizer.get_chat_template())
        specials = {token.content: i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        specials[tokenizer.eos_token] = tokenizer.eos_token_id
        self.special_ids = set(specials.values())
        self._special = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))))
        self.identity = digest([tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.eos_token])

    def _render(self, place: str, turns: Sequence[Turn], prompting: bool = False) -> str:
        messages = [{"role": turn.role, "content": turn.content} for turn in turns]
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self._template, tokenize=False, add_generation_prompt=prompting
            )
        except Exception as error:  # a template raises what it likes
            raise UserError(
                f"{place}: the chat template ({self.origin}) fails: {reason(error)}; mend the record, or pass "
                "--chat_template FILE or plain"
            ) from error

    def mark(self, place: str, record: list[Turn] | Completion) -> Marked:
        """An answer runs from the end of the generation prompt to the end of the first special token after its text."""
        if isinstance(record, Completion):
            eos = self.tokenizer.eos_token
            text = record.prompt + record.completion.removesuffix(eos) + eos
            inner = self._special.finditer(text, 1, len(text) - len(eos))
            return Marked(text, [(len(record.prompt), len(text))], False, eos, (), {m.start(): m[0] for m in inner})
        text, closing = self._render(place, record), None
        answers: list[tuple[int, int]] = []
        altered = {turn.role for turn in record if turn.content.strip() not in text}
        for i, turn in enumerate(record):
            if not turn.is_answer:
                continue
            before = self._render(place, record[:i], prompting=True)
            through = text if i == len(record) - 1 else self._render(place, record[: i + 1])
            end = len(through if text.startswith(through) else os.path.commonprefix([through, text]))  # noqa: RUF071
            if not text.startswith(before) or end <= len(before):
                raise UserError(
                    f"{place}: the chat template ({self.origin}) writes the turns before answer {len(answers) + 1} in "
                    "another way once the answer follows, so it cannot be found; pass --chat_template FILE or plain"
                )
            found = text.find(turn.content.strip(), len(before), end)  # a template may rewrite the text
            altered |= {turn.role} if found < 0 else set()
            after = len(before) if found < 0 else found + len(turn.content.strip())
            closing = self._special.search(text, after, end)
            answers.append((len(before), closing.end() if closing else end))
        spelled = self._spelled(place, record, text)
        return Marked(text, answers, True, closing[0] if closing else None, tuple(sorted(altered)), spelled)

    def _spelled(self, place: str, turns: list[Turn], text: str) -> dict[int, str]:
        """Where the turns' own words would start or end a turn or a text. Other special tokens may be meant."""
        if not any(self._special.search(turn.content) for turn in turns):
            return {}

        def hide(turn: Turn) -> Turn:
            words = turn.content.rstrip().removesuffix(self.tokenizer.eos_token * turn.is_answer)  # a last EOS is meant
            hidden = self._special.sub(lambda found: "?" * len(found[0]), words)
            return turn._replace(content=hidden + turn.content[len(words) :])

        frame = self._render(place, list(map(hide, turns)))
        if len(frame) != len(text):  # the template itself acts on them
            return {}
        bounds = {*self._special.findall(frame), *END_OF_TEXT, self.tokenizer.bos_token, self.tokenizer.eos_token}
        return {
            m.start(): m[0]
            for m in self._special.finditer(text)
            if m[0] in bounds and m[0] != frame[m.start() : m.end()]
        }

    @functools.cached_property
    def _aliased(self) -> tuple[Any, dict[str, str], dict[int, int]]:
        """A tokenizer to which special tokens' spellings are text, the equally long aliases that it knows them by
        instead, and the true id of each alias."""
        from tokenizers import AddedToken, Tokenizer

        twin = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        twin.no_truncation()
        twin.no_padding()
        twin.encode_special_tokens = True
        specials = {i: token for i, token in self.tokenizer.added_tokens_decoder.items() if i in self.special_ids}
        aliases = {token.content: chr(0x100000 + n) * len(token.content) for n, token in enumerate(specials.values())}
        twin.add_tokens(
            [
                AddedToken(aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
                for t in specials.values()
            ]
        )
        true_ids: dict[Any, int] = {twin.token_to_id(aliases[token.content]): i for i, token in specials.items()}
        return twin, aliases, true_ids

    def _encode_spelled(self, marked: Marked) -> tuple[list[int], list[tuple[int, int]]]:
        twin, aliases, true_ids = self._aliased
        text = self._special.sub(
            lambda m: m[0] if m.start() in marked.spelled else aliases.get(m[0], m[0]), marked.text
        )
        found = twin.encode(text, add_special_tokens=False)
        return [true_ids.get(i, i) for i in found.ids], found.offsets

    def encode(self, batch: Sequence[Marked]) -> list[Ids]:
        """Each text is tokenized whole. A token that holds any character of an answer is a target."""
        encoded = []
        for is_templated, same in itertools.groupby(batch, lambda marked: marked.is_templated):
            group = list(same)
            found = self.tokenizer(
                [marked.text for marked in group], add_special_tokens=not is_templated, return_offsets_mapping=True
            )
            for marked, tokens, offsets in zip(group, found["input_ids"], found["offset_mapping"], strict=True):
                if marked.spelled and is_templated:
                    tokens, offsets = self._encode_spelled(marked)
                twice = tokens[:2] == [self.tokenizer.bos_token_id] * 2 and not is_templated
                ids, (starts, ends) = np.array(tokens[twice:]), np.array(offsets[twice:]).T
                inside = np.any([(ends > start) & (starts < end) for start, end in marked.answers], axis=0)
                encoded.append(Ids(ids, np.where(inside, ids, PROMPT)))
        return encoded

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return self.tokenizer.decode([int(i) for i in ids], clean_up_tokenization_spaces=False)
