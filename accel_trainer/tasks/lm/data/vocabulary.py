"""The tokenizer that a run trains with: the one that it names, or one made from its corpus."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from accel_trainer import built_once
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.data.corpus import Corpus
from accel_trainer.tasks.lm.tokenizers.subwords import END, SubwordTokenizer, train_bpe
from accel_trainer.tasks.lm.tokenizers.tokenizer import ByteTokenizer, CharTokenizer, Tokenizer

BPE_CHARACTERS = 2**25  # A BPE is learnt from up to so much of the start of the training data.


def new_tokenizer(config: LanguageModelConfig, corpus: Corpus, models_own: str | None) -> Tokenizer:
    """The one that --data.tokenizer asks for. `models_own` names the model's tokenizer, if it comes with one."""
    name = config.data.tokenizer
    if name == "auto" and models_own is not None:
        name = models_own
    elif name == "auto":
        name = "byte" if config.data.stream else "char"

    if name == "char":
        return CharTokenizer()
    if name == "byte":
        return ByteTokenizer()
    if name == "bpe":
        return _bpe(corpus)
    flag = "--model.name" if name == config.model.name else "--data.tokenizer"
    return SubwordTokenizer.named(name, flag, config.trust_code)


def fitted_to(corpus: Corpus, tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer with what it lacks for this corpus: new characters, or a chat template."""
    if isinstance(tokenizer, CharTokenizer) and not corpus.config.stream:
        # Test text has no say in the vocabulary, as it has none in anything else that is trained.
        texts = [corpus.characters(split) for split in corpus.sources if split != "test"]
        if corpus.kind != "text":
            texts.append("\n" + corpus.config.separator)  # What the encoder adds to rows.
        return tokenizer.extended(texts)
    if isinstance(tokenizer, SubwordTokenizer) and corpus.kind == "chats":
        tokenizer.require_template()
    return tokenizer


def _bpe(corpus: Corpus) -> SubwordTokenizer:
    config = corpus.config
    source = corpus.sources["train"]
    fields = corpus.fields["train"]
    training_share = 1 if "val" in corpus.sources else 1 - corpus.val_fraction

    def build(folder: Path) -> None:
        held_out = len(corpus.stream_head) if config.stream else 0
        rows = itertools.islice(source.rows(), held_out, None)
        texts = _first_texts(fields.texts(rows), BPE_CHARACTERS)
        texts = _first_share(texts, training_share)  # If that was all of the source, its end is validation.
        (folder / "tokenizer.json").write_text(train_bpe(texts, config.vocab_size), "utf-8")

    folder = built_once("bpe", (source.key, fields, config.vocab_size, training_share, config.stream), build)
    return SubwordTokenizer.from_json((folder / "tokenizer.json").read_text("utf-8"), eos_token=END)


def _first_texts(texts: Iterable[str], characters: int) -> list[str]:
    """Whole texts, until they have that many characters."""
    taken = []
    for text in texts:
        taken.append(text)
        characters -= len(text)
        if characters <= 0:
            break
    return taken


def _first_share(texts: list[str], share: float) -> list[str]:
    """The texts, cut off after that share of all their characters."""
    left = int(share * sum(len(text) for text in texts))
    kept = []
    for text in texts:
        kept.append(text[: max(0, left)])
        left -= len(text)
    return kept
