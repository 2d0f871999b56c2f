"""Tiny models and a batch for them."""

import transformers

from tests.support import DEVICE, tensor

GPT = {"vocab_size": 50, "n_positions": 12, "n_embd": 32, "n_layer": 2, "n_head": 4, "eos_token_id": 2}
BERT = {
    "vocab_size": 50,
    "max_position_embeddings": 12,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TINY = {
    "GPT2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**GPT)),
    "GPTJ": lambda: transformers.GPTJForCausalLM(transformers.GPTJConfig(**GPT, rotary_dim=4)),
    "CodeGen": lambda: transformers.CodeGenForCausalLM(transformers.CodeGenConfig(**GPT, rotary_dim=4)),
    "OPT": lambda: transformers.OPTForCausalLM(transformers.OPTConfig(**BERT, ffn_dim=32, word_embed_proj_dim=32)),
    "Bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**BERT, intermediate_size=32)),
    "Roberta": lambda: transformers.RobertaForMaskedLM(transformers.RobertaConfig(**BERT, intermediate_size=32)),
}
IDS, MASK = tensor([[5, 6, 7, 8], [3, 3, 9, 4]]), tensor([[1, 1, 1, 1], [0, 0, 1, 1]])


def llama():
    config = transformers.LlamaConfig(**BERT, intermediate_size=32, pad_token_id=0)
    return transformers.LlamaForCausalLM(config).to(DEVICE)
