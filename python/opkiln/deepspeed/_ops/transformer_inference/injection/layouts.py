"""The layers of transformers that opkiln knows, and where each keeps its parts."""

from typing import NamedTuple


class Layout(NamedTuple):
    """Each part is named by its path from the layer."""

    # The classes of the modules that only hold other parts. Older releases of transformers have a
    # class for each implementation of attention.
    holders: str
    attention: str  # The module that has the attention's options.
    qkv: str  # The three projections, or one that computes them all.
    attention_output: str
    mlp_input: str  # In a gated MLP, the up projection and then the gate.
    activation: str
    mlp_output: str
    norms: str  # In the order in which they run.
    injected_class: str = "DeepSpeedGPTInference"
    is_post_norm: bool = False
    is_parallel: bool = False  # The attention and the MLP both read the layer's input.
    is_qkv_by_head: bool = False  # Each head's query, key and value are next to each other.
    rope: str | None = None  # How a head's columns pair up: "halves" or "neighbours".


def _in(holder: str, *names: str) -> str:
    return " ".join(f"{holder}.{name}" for name in names)


def _bert(name: str) -> Layout:
    holders = "Attention SelfAttention SdpaSelfAttention SelfOutput Intermediate Output"
    return Layout(
        holders=" ".join(name + each for each in holders.split()),
        attention="attention.self",
        qkv=_in("attention.self", "query", "key", "value"),
        attention_output="attention.output.dense",
        mlp_input="intermediate.dense",
        activation="intermediate.intermediate_act_fn",
        mlp_output="output.dense",
        norms="attention.output.LayerNorm output.LayerNorm",
        injected_class="DeepSpeedBERTInference",
        is_post_norm=True,
    )


_QKV = "q_proj", "k_proj", "v_proj"

_BY_CLASS = {
    ("bert", "BertLayer"): _bert("Bert"),
    ("roberta", "RobertaLayer"): _bert("Roberta"),
    ("clip", "CLIPEncoderLayer"): Layout(
        holders="CLIPAttention CLIPSdpaAttention CLIPMLP",
        attention="self_attn",
        qkv=_in("self_attn", *_QKV),
        attention_output="self_attn.out_proj",
        mlp_input="mlp.fc1",
        activation="mlp.activation_fn",
        mlp_output="mlp.fc2",
        norms="layer_norm1 layer_norm2",
    ),
    ("distilbert", "TransformerBlock"): Layout(
        holders="DistilBertSelfAttention MultiHeadSelfAttention DistilBertSdpaAttention FFN",
        attention="attention",
        qkv=_in("attention", "q_lin", "k_lin", "v_lin"),
        attention_output="attention.out_lin",
        mlp_input="ffn.lin1",
        activation="ffn.activation",
        mlp_output="ffn.lin2",
        norms="sa_layer_norm output_layer_norm",
        injected_class="DeepSpeedBERTInference",
        is_post_norm=True,
    ),
    ("gpt2", "GPT2Block"): Layout(
        holders="GPT2Attention GPT2SdpaAttention GPT2MLP",
        attention="attn",
        qkv="attn.c_attn",
        attention_output="attn.c_proj",
        mlp_input="mlp.c_fc",
        activation="mlp.act",
        mlp_output="mlp.c_proj",
        norms="ln_1 ln_2",
    ),
    ("gpt_neo", "GPTNeoBlock"): Layout(
        holders="GPTNeoAttention GPTNeoSelfAttention GPTNeoMLP",
        attention="attn.attention",
        qkv=_in("attn.attention", *_QKV),
        attention_output="attn.attention.out_proj",
        mlp_input="mlp.c_fc",
        activation="mlp.act",
        mlp_output="mlp.c_proj",
        norms="ln_1 ln_2",
    ),
    ("gpt_neox", "GPTNeoXLayer"): Layout(
        holders="GPTNeoXAttention GPTNeoXSdpaAttention GPTNeoXRotaryEmbedding GPTNeoXMLP",
        attention="attention",
        qkv="attention.query_key_value",
        attention_output="attention.dense",
        mlp_input="mlp.dense_h_to_4h",
        activation="mlp.act",
        mlp_output="mlp.dense_4h_to_h",
        norms="input_layernorm post_attention_layernorm",
        is_qkv_by_head=True,
        rope="halves",
    ),
    ("gptj", "GPTJBlock"): Layout(
        holders="GPTJAttention GPTJMLP",
        attention="attn",
        qkv=_in("attn", *_QKV),
        attention_output="attn.out_proj",
        mlp_input="mlp.fc_in",
        activation="mlp.act",
        mlp_output="mlp.fc_out",
        norms="ln_1",
        is_parallel=True,
        rope="neighbours",
    ),
    ("llama", "LlamaDecoderLayer"): Layout(
        holders="LlamaAttention LlamaSdpaAttention LlamaRotaryEmbedding LlamaMLP",
        attention="self_attn",
        qkv=_in("self_attn", *_QKV),
        attention_output="self_attn.o_proj",
        mlp_input="mlp.up_proj mlp.gate_proj",
        activation="mlp.act_fn",
        mlp_output="mlp.down_proj",
        norms="input_layernorm post_attention_layernorm",
        rope="halves",
    ),
    ("opt", "OPTDecoderLayer"): Layout(
        holders="OPTAttention OPTSdpaAttention",
        attention="self_attn",
        qkv=_in("self_attn", *_QKV),
        attention_output="self_attn.out_proj",
        mlp_input="fc1",
        activation="activation_fn",
        mlp_output="fc2",
        norms="self_attn_layer_norm final_layer_norm",
        injected_class="DeepSpeedOPTInference",
    ),
}

LAYOUTS = {
    f"transformers.models.{model}.modeling_{model}.{name}": layout
    for (model, name), layout in _BY_CLASS.items()
}
