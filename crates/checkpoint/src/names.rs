//! Where each kind of file keeps the tensors that models ask for.

use crate::Family;
use crate::settings::keys::Dialect;

/// Stands for the expert's number where each expert has a tensor of its own.
pub const EXPERT: &str = "{expert}";

const FUSED_EXPERTS: &str = "block_sparse_moe.input_linear.weight";

#[rustfmt::skip]
const DEEPSEEK_V4: &[(&str, &str)] = &[
    ("token_embd",              "embed.weight"),
    ("output",                  "head.weight"),
    ("output_norm",             "norm.weight"),
    ("output_hc_fn",            "hc_head_fn"),
    ("output_hc_base",          "hc_head_base"),
    ("output_hc_scale",         "hc_head_scale"),
    ("hc_attn_fn",              "hc_attn_fn"),
    ("hc_attn_base",            "hc_attn_base"),
    ("hc_attn_scale",           "hc_attn_scale"),
    ("hc_ffn_fn",               "hc_ffn_fn"),
    ("hc_ffn_base",             "hc_ffn_base"),
    ("hc_ffn_scale",            "hc_ffn_scale"),
    ("attn_sinks",              "attn.attn_sink"),
    ("attn_q_a",                "attn.wq_a.weight"),
    ("attn_q_a_norm",           "attn.q_norm.weight"),
    ("attn_q_b",                "attn.wq_b.weight"),
    ("attn_kv",                 "attn.wkv.weight"),
    ("attn_kv_a_norm",          "attn.kv_norm.weight"),
    ("attn_output_a",           "attn.wo_a.weight"),
    ("attn_output_b",           "attn.wo_b.weight"),
    ("attn_compressor_kv",      "attn.compressor.wkv.weight"),
    ("attn_compressor_gate",    "attn.compressor.wgate.weight"),
    ("attn_compressor_ape",     "attn.compressor.ape"),
    ("attn_compressor_norm",    "attn.compressor.norm.weight"),
    ("indexer.attn_q_b",        "attn.indexer.wq_b.weight"),
    ("indexer.proj",            "attn.indexer.weights_proj.weight"),
    ("indexer_compressor_kv",   "attn.indexer.compressor.wkv.weight"),
    ("indexer_compressor_gate", "attn.indexer.compressor.wgate.weight"),
    ("indexer_compressor_ape",  "attn.indexer.compressor.ape"),
    ("indexer_compressor_norm", "attn.indexer.compressor.norm.weight"),
    ("ffn_gate_inp",            "ffn.gate.weight"),
    ("ffn_gate_tid2eid",        "ffn.gate.tid2eid"),
    ("exp_probs_b.bias",        "ffn.gate.bias"),
    ("ffn_gate_exps",           "ffn.experts.{expert}.w1.weight"),
    ("ffn_up_exps",             "ffn.experts.{expert}.w3.weight"),
    ("ffn_down_exps",           "ffn.experts.{expert}.w2.weight"),
    ("ffn_gate_shexp",          "ffn.shared_experts.w1.weight"),
    ("ffn_up_shexp",            "ffn.shared_experts.w3.weight"),
    ("ffn_down_shexp",          "ffn.shared_experts.w2.weight"),
];

#[rustfmt::skip]
const DECODER: &[(&str, &str)] = &[
    ("token_embd",    "model.embed_tokens.weight"),
    ("output",        "lm_head.weight"),
    ("output_norm",   "model.norm.weight"),
    ("attn_norm",     "input_layernorm.weight"),
    ("attn_q",        "self_attn.q_proj.weight"),
    ("attn_k",        "self_attn.k_proj.weight"),
    ("attn_v",        "self_attn.v_proj.weight"),
    ("attn_output",   "self_attn.o_proj.weight"),
    ("ffn_norm",      "post_attention_layernorm.weight"),
    ("ffn_gate",      "mlp.gate_proj.weight"),
    ("ffn_up",        "mlp.up_proj.weight"),
    ("ffn_down",      "mlp.down_proj.weight"),
    ("ffn_gate_inp",  "block_sparse_moe.router.layer.weight"),
    ("ffn_gate_exps", FUSED_EXPERTS),
    ("ffn_up_exps",   FUSED_EXPERTS),
    ("ffn_down_exps", "block_sparse_moe.output_linear.weight"),
];

/// Parts of the names of tensors that a layer may hold and that text never needs: a stored
/// rope table, and the router biases of the vision release.
const SPARE: [&str; 3] = ["rotary_emb.", "ffn.gate.bias", "exp_probs_b"];

#[derive(Clone, Copy)]
pub struct Names {
    layer_prefix: &'static str,
    renamed: &'static [(&'static str, &'static str)],
}

/// Where a tensor is.
pub struct Place {
    pub name: String,
    /// Which of how many matrices it is, where an expert's rows hold several.
    pub part: usize,
    pub parts: usize,
}

impl Names {
    pub fn new(dialect: Dialect, family: Family) -> Self {
        let (layer_prefix, renamed) = match (dialect, family) {
            (Dialect::Gguf, _) => ("blk.", &[][..]),
            (Dialect::Config, Family::DeepseekV4) => ("layers.", DEEPSEEK_V4),
            (Dialect::Config, Family::Llama | Family::Granite) => ("model.layers.", DECODER),
        };
        Self {
            layer_prefix,
            renamed,
        }
    }

    pub fn place(&self, layer: Option<usize>, name: &str) -> Place {
        let local = match self.renamed.iter().find(|pair| pair.0 == name) {
            Some(pair) => pair.1.to_owned(),
            None if name.ends_with(".bias") => name.to_owned(),
            None => format!("{name}.weight"),
        };
        let fused = local == FUSED_EXPERTS;
        Place {
            part: usize::from(fused && name == "ffn_up_exps"),
            parts: if fused { 2 } else { 1 },
            name: match layer {
                Some(layer) => format!("{}{layer}.{local}", self.layer_prefix),
                None => local,
            },
        }
    }

    /// Whether leaving this tensor out would change what the first `layers` layers compute.
    pub fn matters(&self, name: &str, layers: usize) -> bool {
        let layer = name.strip_prefix(self.layer_prefix);
        let layer = layer.and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
        layer.is_some_and(|layer| layer < layers) && !SPARE.iter().any(|part| name.contains(part))
    }
}
