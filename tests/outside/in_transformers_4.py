"""A script for transformers 4.57: it makes small chat models with files like those on the hub, and reads exports.

The byte-level vocabularies and most templates are the real ones, from llama.cpp's own test files.
"""

import json
import sys
from pathlib import Path

import gguf
import sentencepiece
import tokenizers
import torch
import transformers
from tokenizers import pre_tokenizers

from outside import LLAMA_CPP, answers, questions

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 2048, "tie_word_embeddings": True}
LLAMA_3_ROPE = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3_ROPE |= {"original_max_position_embeddings": 64}
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
INSTRUCTIONS = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}{% endfor %}"
)
TURNS = (
    "{% for m in messages %}{{ m.role + ':\\n' + m.content + eos_token }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt }}"
)


def template(name):
    return (LLAMA_CPP / f"models/templates/{name}.jinja").read_text()


def byte_level(name, pattern=None):
    fields = gguf.GGUFReader(LLAMA_CPP / f"models/ggml-vocab-{name}.gguf").fields
    tokens, merges, types = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "merges", "token_type"))
    ordinary = {token: index for index, token in enumerate(tokens) if types[index] == gguf.TokenType.NORMAL}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(ordinary, [tuple(merge.split(" ")) for merge in merges]))
    steps = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")] if pattern else []
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)]
    )
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(
        [token for token, kind in zip(tokens, types, strict=True) if kind == gguf.TokenType.CONTROL]
    )
    return inner


def pieces(folder, **settings):
    lines = [message["content"] for chat in questions(0) for message in chat] + ["user model [INST] [/INST]"]
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=file,
            model_type="bpe",
            vocab_size=320,
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            **settings,
        )
    return str(folder / "tokenizer.model")


def llama3(folder):
    """Its template has one date, whichever a server gives it."""
    inner = byte_level("llama-bpe", WORDS % "{1,3}")
    inner.model.ignore_merges = True
    start = "<|begin_of_text|>"
    adds_start = tokenizers.processors.TemplateProcessing(f"{start} $A", None, [(start, inner.token_to_id(start))])
    inner.post_processor = tokenizers.processors.Sequence([tokenizers.processors.ByteLevel(), adds_start])
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token=start, eos_token="<|eot_id|>")
    words.chat_template = template("meta-llama-Llama-3.1-8B-Instruct").replace("not date_string is defined", "true")
    return words, transformers.LlamaConfig(**SIZES, rope_theta=5e5, rope_scaling=LLAMA_3_ROPE)


def qwen(folder):
    words = transformers.Qwen2TokenizerFast(tokenizer_object=byte_level("qwen2", WORDS % ""), eos_token="<|im_end|>")
    words.chat_template = template("Qwen-Qwen2.5-7B-Instruct")
    return words, transformers.Qwen2Config(**SIZES, rope_theta=1e6)


def gemma(folder):
    markers = ["<start_of_turn>", "<end_of_turn>"]
    names = {"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
    file = pieces(folder, add_dummy_prefix=False, user_defined_symbols=markers, **names)
    slow = transformers.GemmaTokenizer(file, additional_special_tokens=markers)
    slow.save_pretrained(folder)
    words = transformers.GemmaTokenizerFast.from_pretrained(folder)
    words.chat_template = template("google-gemma-2-2b-it")
    ends = [1, words.convert_tokens_to_ids(markers[1])]
    sizes = SIZES | {"num_hidden_layers": 6, "query_pre_attn_scalar": 32, "sliding_window": 512}
    return words, transformers.Gemma3TextConfig(**sizes, rope_theta=1e6, rope_local_base_freq=1e4, eos_token_id=ends)


def mistral(folder):
    words = transformers.LlamaTokenizerFast(pieces(folder), legacy=True, chat_template=INSTRUCTIONS)
    return words, transformers.MistralConfig(**SIZES, rope_theta=1e6, sliding_window=None, is_own_config=True)


def gpt2(folder):
    words = transformers.GPT2TokenizerFast(tokenizer_object=byte_level("gpt-2"), chat_template=TURNS)
    return words, transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2, n_ctx=1024)


def make(family, folder):
    """It is trained until it answers and stops, as a chat model does."""
    Path(folder).mkdir()
    words, config = globals()[family](Path(folder))
    config.vocab_size, config.bos_token_id = len(words), words.bos_token_id
    if not isinstance(config.eos_token_id, list):
        config.eos_token_id = words.eos_token_id
    config.initializer_range = 0.1
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    chats = torch.tensor(words.apply_chat_template(questions(0)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    for _ in range(500):
        logits = model(chats[:, :-1], logits_to_keep=9).logits
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), chats[:, -9:].flatten(), reduction="none")
        if losses.max() < 0.1:
            break
        losses.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    model.bfloat16().save_pretrained(folder)
    words.save_pretrained(folder, save_jinja_files=False)


def read(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return answers(model, transformers.AutoTokenizer.from_pretrained(folder))


def fields(*files):
    """Of each GGUF file: all that is not a weight."""
    return [{name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()} for file in files]


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.")
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
