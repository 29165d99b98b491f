"""Small seeded T5 and Qwen models from transformers, and a way to run Impasto's encoders without a pipeline."""

import gzip
from functools import cache
from importlib.resources import files

import transformers

from impasto.families.text import Lookup
from support.oracles import seeded_module
from support.running import run_graph

QWEN_SIZES = {
    "hidden_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 80,
    "num_hidden_layers": 4,
    "vocab_size": 151669,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "tie_word_embeddings": False,
}
T5_SIZES = {"d_model": 48, "num_heads": 4, "d_kv": 16, "d_ff": 80, "num_layers": 2, "vocab_size": 32128}


def seeded_qwen(kind="Qwen3", **changes):
    config = getattr(transformers, f"{kind}Config")(**QWEN_SIZES | changes)
    return seeded_module(getattr(transformers, f"{kind}Model")(config), "qwen")


def seeded_t5(feed_forward="gated-gelu", **changes):
    config = transformers.T5Config(**T5_SIZES | changes, feed_forward_proj=feed_forward)
    model = seeded_module(transformers.T5EncoderModel(config), "t5")
    model.encoder.embed_tokens.weight = model.shared.weight
    for block in model.encoder.block:  # T5 folds attention's usual scale into its weights
        block.layer[0].SelfAttention.q.weight *= 0.25
    return model


@cache
def qwen_tokenizer():
    """transformers' tokenizer over the packaged merges, with the marks that the chat template needs at their ids."""
    lines = gzip.decompress(files("impasto.text").joinpath("qwen_merges.txt.gz").read_bytes()).decode().split("\n")
    merges = [tuple(line.split(" ")) for line in lines if line]
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    words = [*(chr(code) for code in (*printable, *range(256, 512 - len(printable)))), *map("".join, merges)]
    tokenizer = transformers.Qwen2Tokenizer({word: index for index, word in enumerate(words)}, merges)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", *(f"<|unused {n}|>" for n in range(21)), "<think>", "</think>"])
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if not enable_thinking %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)


def encoded(backend, encoder, tensors, prompt, precision="f32"):
    """The Encoding of a TokenizedPrompt."""
    (piece,), length = prompt.pieces[encoder.vocabulary], encoder.length(prompt.rows)
    given = encoder.inputs(tensors, piece, length)
    inputs = {name: each.spread() if isinstance(each, Lookup) else each for name, each in given.items()}
    outputs = run_graph(backend, encoder.graph(length), tensors, inputs, precision)
    return encoder.encoding(outputs, piece)
