"""The parts of tiny diffusers pipelines."""

import json

import tokenizers
import transformers

TEXT = {"vocab_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def tokenizer():
    words = {word: index for index, word in enumerate(["<pad>", "<unk>", "a", "red", "fox"])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", model_max_length=6
    )


def save_pipeline(folder, **parts):
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    index = {n: [type(p).__module__.partition(".")[0], type(p).__name__] for n, p in parts.items()}
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder
