"""Tiny transformers models with a tokenizer of their own, and synthetic rows for them."""

import json
from pathlib import Path

import torch
import transformers

from accel_trainer.tasks.lm.tokenizers.subwords import END, SubwordTokenizer, train_bpe

VOCABULARY = 2100  # Past the size from which the loss is chunked.
CHATML = (
    "{% for m in messages %}{{ '<' + m.role + '>\\n' + m.content + eos_token + '\\n' }}{% endfor %}"
    "{{ '<assistant>\\n' if add_generation_prompt }}"
)
COMMON = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
COMMON |= {"num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": 96, "pad_token_id": None}
SETTINGS = {
    "gpt2": {
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 2,
        "n_positions": 96,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
    },
    "llama": COMMON | {"tie_word_embeddings": True},
    "qwen2": COMMON,
    "qwen3": COMMON,
    "mistral": COMMON | {"sliding_window": 6},
    "gemma2": COMMON | {"final_logit_softcapping": 2.0, "sliding_window": 6},
    "gemma3_text": COMMON,
    "cohere": COMMON | {"logit_scale": 0.25},
    "granite": COMMON | {"logits_scaling": 4.0},
    "phi": COMMON,  # Its head has a bias.
    "mixtral": COMMON | {"num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "bloom": {"hidden_size": 16, "n_layer": 2, "n_head": 2},
}


def pairs(count):
    return [
        {
            "question": f"What is {n} and {n % 7}?" + " Say." * (n % 4),
            "answer": f"It is {n + n % 7}." + " Yes." * (n % 5),
        }
        for n in range(count)
    ]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tokenizer(template=CHATML):
    texts = [text for row in pairs(50) for text in row.values()]
    found = SubwordTokenizer.from_json(train_bpe(texts, 300), eos_token=END)
    found.inner.chat_template = template
    return found


def save(kind, folder=None, seed=0, **sizes):
    settings = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": 0, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, **settings | SETTINGS[kind] | sizes)
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder or kind)
    tokenizer().inner.save_pretrained(folder or kind)
    return Path(folder or kind)


def name_the_base(adapter, base):
    """As an adapter's config does if its base is on the hub."""
    config = Path(adapter, "adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": base}))


def plain_loss(folder, rows):
    """What transformers computes for the answers, one row at a time."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for row in rows:
        prompt, answer = words(row["question"] + "\n").input_ids, [*words(row["answer"]).input_ids, words.eos_token_id]
        output = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer]))
        total, count = total + output.loss * len(answer), count + len(answer)
    return model, total / count


def save_chronos(folder="chronos"):
    """A Chronos-2 forecaster with random weights."""
    from chronos.chronos2.config import Chronos2CoreConfig
    from chronos.chronos2.model import Chronos2Model

    patches = {"input_patch_size": 4, "input_patch_stride": 4, "output_patch_size": 4, "max_output_patches": 8}
    own = patches | {"context_length": 64, "quantiles": [tenths / 10 for tenths in range(1, 10)]}
    own |= {"use_arcsinh": True, "use_reg_token": True}
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = Chronos2CoreConfig(
        **sizes, dropout_rate=0.0, chronos_config=own, chronos_pipeline_class="Chronos2Pipeline"
    )
    torch.manual_seed(0)
    Chronos2Model(config).save_pretrained(folder)
