"""The tokenizer that a run trains with: the one that it names, or one made from its corpus."""

from collections.abc import Iterable
from pathlib import Path

from accel_trainer import UsageError, built_once, read_json, read_text
from accel_trainer.common.splits import as_keys, lots
from accel_trainer.tasks.lm.chat.template import plain_template
from accel_trainer.tasks.lm.config import LanguageModelConfig, TextConfig
from accel_trainer.tasks.lm.data.corpus import Corpus
from accel_trainer.tasks.lm.data.token_cache import CACHE_VERSION
from accel_trainer.tasks.lm.tokenizers.subwords import END, SubwordTokenizer, pretrained_tokenizer, train_bpe
from accel_trainer.tasks.lm.tokenizers.tokenizer import ByteTokenizer, CharTokenizer, Tokenizer

BPE_CHARACTERS = 2**25  # A BPE is learnt from up to so much of the start of the training data.
MAX_TEMPLATE_BYTES = 2**20
TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")


def new_tokenizer(config: LanguageModelConfig, corpora: list[Corpus], models_own: str | None) -> Tokenizer:
    """The tokenizer that --data.tokenizer asks for. `models_own` names the model's, if it comes with one."""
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
        return _bpe(corpora, config.data)
    if name == config.model.name:
        return SubwordTokenizer.named(name, "--model.name", config.trust_code, config.model.revision)
    return SubwordTokenizer.named(name, "--data.tokenizer", config.trust_code)


def with_flags(tokenizer: Tokenizer, config: LanguageModelConfig, keep_template: bool) -> Tokenizer:
    """The tokenizer with --data.new-tokens and --data.chat-template.

    A stored run that had the same template needs no file for it.
    """
    data = config.data
    wants_template = data.chat_template not in ("auto", "none")
    if not isinstance(tokenizer, SubwordTokenizer):
        if data.new_tokens or wants_template:
            flag = "--data.new-tokens" if data.new_tokens else "--data.chat-template"
            raise UsageError(f"{flag} needs subwords. Use a transformers model, or --data.tokenizer bpe.")
        return tokenizer
    if data.new_tokens:
        tokenizer = tokenizer.with_tokens(data.new_tokens)
    if wants_template and not keep_template:
        tokenizer.use_template(_template_named(data.chat_template, tokenizer, config.trust_code))
    return tokenizer


def _template_named(name: str, tokenizer: Tokenizer, trust_code: bool) -> str | dict[str, str]:
    if name == "plain":
        return plain_template(with_start_token=bool(tokenizer.start))
    path = Path(name)
    if path.suffix.lower() == ".json":
        template = read_json(path).get("chat_template")
    elif path.is_file() or path.suffix.lower() in TEMPLATE_SUFFIXES:
        template = read_text(path, limit=MAX_TEMPLATE_BYTES)
    else:
        template = pretrained_tokenizer(name, "--data.chat-template", trust_code).chat_template
    if not template or not isinstance(template, str | dict):
        raise UsageError(f"--data.chat-template {name} holds no chat template.")
    return template


def with_characters_of(corpora: list[Corpus], tokenizer: Tokenizer, config: TextConfig) -> Tokenizer:
    if not isinstance(tokenizer, CharTokenizer) or config.stream:
        return tokenizer
    texts = []
    for corpus in corpora:
        # Test text has no say in the vocabulary, as it has none in anything else that is trained.
        texts += [corpus.characters(split) for split in corpus.sources if split != "test"]
        if corpus.kind != "text":
            texts.append("\n" + config.separator)  # What the encoder adds to rows.
    return tokenizer.extended(texts)


def _bpe(corpora: list[Corpus], config: TextConfig) -> SubwordTokenizer:
    training = [corpus for corpus in corpora if "train" in corpus.sources]

    def build(folder: Path) -> None:
        texts = []
        for corpus in training:
            texts += _training_texts(corpus, BPE_CHARACTERS // len(training), config.stream)
        (folder / "tokenizer.json").write_text(train_bpe(texts, config.vocab_size), "utf-8")

    data = [(corpus.sources["train"].key, corpus.row_formats["train"], _training_share(corpus)) for corpus in training]
    folder = built_once(
        "bpe", (CACHE_VERSION, data, config.vocab_size, config.stream, training[0].splits_by_content), build
    )
    return SubwordTokenizer.from_json((folder / "tokenizer.json").read_text("utf-8"), eos_token=END)


def _training_texts(corpus: Corpus, characters: int, stream: bool) -> list[str]:
    source = corpus.sources["train"]
    rows = corpus.rows_after_the_head() if stream else source.rows()
    if source.is_text or not corpus.splits_by_content:
        texts = _first_texts(corpus.row_formats["train"].texts(rows), characters)
        return _first_share(texts, _training_share(corpus))  # If that was all of the source, its end is validation.
    trained = (row for row in rows if lots(as_keys(corpus.keys_of(row))).min() >= 1 - _training_share(corpus))
    return _first_texts(corpus.row_formats["train"].texts(trained), characters)


def _training_share(corpus: Corpus) -> float:
    return 1 if "val" in corpus.sources else 1 - corpus.val_fraction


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
