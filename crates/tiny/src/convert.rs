//! Lays a model out as llama.cpp's converter does, but with FP8 as F32 so that nothing is lost.

use rorqual_ops::{Bytes, Format, Matrix, Stored};
use serde_json::{Map, Value, json};

use crate::Tensor;
use crate::gguf::{Gguf, GgufTensor};

const F32: u32 = 0;
const I32: u32 = 26;
const MXFP4: u32 = 39;

/// A GGUF key, and where its value is in the config. Those that a config lacks are left out.
const KEYS: &str = "block_count=num_hidden_layers context_length=max_position_embeddings
    embedding_length=hidden_size feed_forward_length=intermediate_size
    attention.head_count=num_attention_heads attention.head_count_kv=num_key_value_heads
    attention.key_length=head_dim attention.value_length=head_dim
    attention.layer_norm_rms_epsilon=rms_norm_eps attention.q_lora_rank=q_lora_rank
    attention.sliding_window=sliding_window attention.compress_ratios=compress_ratios
    attention.output_group_count=o_groups attention.output_lora_rank=o_lora_rank
    attention.compress_rope_freq_base=compress_rope_theta attention.indexer.top_k=index_topk
    attention.indexer.head_count=index_n_heads attention.indexer.key_length=index_head_dim
    rope.dimension_count=qk_rope_head_dim rope.freq_base=rope_theta
    rope.freq_base=rope_parameters/rope_theta expert_count=n_routed_experts
    expert_count=num_local_experts expert_used_count=num_experts_per_tok
    expert_shared_count=n_shared_experts expert_feed_forward_length=moe_intermediate_size
    expert_weights_scale=routed_scaling_factor expert_weights_norm=norm_topk_prob
    hash_layer_count=num_hash_layers hyper_connection.count=hc_mult
    hyper_connection.sinkhorn_iterations=hc_sinkhorn_iters hyper_connection.epsilon=hc_eps
    embedding_scale=embedding_multiplier attention.scale=attention_multiplier
    residual_scale=residual_multiplier logit_scale=logits_scaling";

const YARN_KEYS: &str =
    "rope.scaling.type=rope_scaling/type rope.scaling.factor=rope_scaling/factor
    rope.scaling.original_context_length=rope_scaling/original_max_position_embeddings
    rope.scaling.yarn_beta_fast=rope_scaling/beta_fast
    rope.scaling.yarn_beta_slow=rope_scaling/beta_slow";

/// Parts of names and what they become, applied in this order.
const RENAMES: &str = "model.layers.=blk. layers.=blk. model.embed_tokens=token_embd
    embed.=token_embd. hc_head=output_hc lm_head=output head.=output. model.norm=output_norm
    input_layernorm=attn_norm post_attention_layernorm=ffn_norm self_attn.o_proj=attn_output
    self_attn.=attn_ mlp.=ffn_ attn.indexer.weights_proj=indexer.proj _proj.=.
    block_sparse_moe.router.layer=ffn_gate_inp block_sparse_moe.output_linear=ffn_down_exps
    attn.indexer.wq_b=indexer.attn_q_b attn.indexer.compressor.=indexer_compressor_
    attn.compressor.=attn_compressor_ _wkv=_kv _wgate=_gate attn.attn_sink=attn_sinks
    attn.wq_=attn_q_ attn.q_norm=attn_q_a_norm attn.wkv=attn_kv attn.kv_norm=attn_kv_a_norm
    attn.wo_=attn_output_ ffn.gate.bias=exp_probs_b.bias ffn.gate.tid2eid=ffn_gate_tid2eid
    ffn.gate=ffn_gate_inp .w1=.gate .w2=.down .w3=.up";

fn pairs(table: &str) -> impl Iterator<Item = (&str, &str)> {
    table
        .split_whitespace()
        .map(|pair| pair.split_once('=').unwrap())
}

pub fn to_gguf(config: &Value, tensors: &[Tensor]) -> Gguf {
    let divisors = (config["model_type"] == "llama").then(|| rope_divisors(config));
    let mut converted: Vec<GgufTensor> = Vec::new();
    for source in tensors
        .iter()
        .chain(&divisors)
        .filter(|t| !t.name.ends_with(".scale"))
    {
        let scales = source
            .name
            .strip_suffix(".weight")
            .map(|stem| format!("{stem}.scale"));
        let scales = tensors
            .iter()
            .find(|other| Some(&other.name) == scales.as_ref());
        let mut tensor = recode(source, scales);
        let name = tensor.name.clone();
        match name.split('.').collect::<Vec<_>>()[..] {
            ["blk", layer, "ffn", "shared_experts", matrix, _] => {
                tensor.name = format!("blk.{layer}.ffn_{matrix}_shexp.weight");
            }
            ["blk", layer, "ffn", "experts", "0", matrix, _] => {
                tensor.name = format!("blk.{layer}.ffn_{matrix}_exps.weight");
                tensor.shape.insert(0, 1);
            }
            ["blk", _, "ffn", "experts", ..] => {
                let stack = converted.last_mut().unwrap();
                stack.shape[0] += 1;
                stack.data.extend(tensor.data);
                continue;
            }
            ["blk", layer, "block_sparse_moe", "input_linear", _] => {
                converted.push(half_of_experts(&tensor, layer, "gate", 0));
                tensor = half_of_experts(&tensor, layer, "up", 1);
            }
            [_, _, "attn_q", _] => interleave(&mut tensor, &config["num_attention_heads"]),
            [_, _, "attn_k", _] => interleave(&mut tensor, &config["num_key_value_heads"]),
            _ => {}
        }
        converted.push(tensor);
    }
    Gguf {
        metadata: metadata(config),
        integer_type: 4,
        tensors: converted,
    }
}

fn metadata(config: &Value) -> Map<String, Value> {
    let v4 = config["model_type"] == "deepseek_v4";
    let architecture = if v4 {
        "deepseek4"
    } else {
        config["model_type"].as_str().unwrap()
    };
    let mut own: Vec<_> = pairs(KEYS)
        .chain(pairs(if v4 { YARN_KEYS } else { "" }))
        .filter_map(|(key, place)| Some((key, config.pointer(&format!("/{place}"))?.clone())))
        .collect();
    if v4 {
        let layers = config["num_hidden_layers"].as_u64().unwrap() as usize;
        let limits = json!(vec![&config["swiglu_limit"]; layers]);
        own.extend(["swiglu_clamp_exp", "swiglu_clamp_shexp"].map(|key| (key, limits.clone())));
        own.push(("expert_gating_func", json!(4)));
    }
    let own = own
        .into_iter()
        .map(|(key, value)| (format!("{architecture}.{key}"), value));
    let general = [("general.architecture".into(), json!(architecture))];
    general.into_iter().chain(own).collect()
}

fn recode(tensor: &Tensor, scales: Option<&Tensor>) -> GgufTensor {
    let mut name = match &*tensor.name {
        "norm.weight" => "output_norm".into(),
        name => pairs(RENAMES).fold(name.to_owned(), |name, (from, to)| name.replace(from, to)),
    };
    if !name.ends_with(".weight") && !name.ends_with(".bias") {
        name += ".weight";
    }
    let mut shape = tensor.shape.clone();
    let (type_code, data) = match (&*tensor.dtype, scales) {
        ("I8", Some(scales)) => {
            shape[1] *= 2;
            (MXFP4, mxfp4(&tensor.data, &scales.data))
        }
        (_, Some(scales)) => (F32, widen_fp8(tensor, scales)),
        ("I64", _) => (
            I32,
            tensor
                .data
                .chunks(8)
                .flat_map(|id| &id[..4])
                .copied()
                .collect(),
        ),
        ("BF16", _) => (30, tensor.data.clone()),
        ("F16", _) => (1, tensor.data.clone()),
        _ => (F32, tensor.data.clone()),
    };
    GgufTensor {
        name,
        type_code,
        shape,
        data,
    }
}

/// The official files pair values `2j` and `2j + 1` in a byte; GGUF pairs `j` and `j + 16`.
fn mxfp4(codes: &[u8], scales: &[u8]) -> Vec<u8> {
    let blocks = codes.chunks(16).zip(scales).flat_map(|(block, &scale)| {
        let code = move |i: usize| block[i / 2] >> (i % 2 * 4) & 15;
        [scale]
            .into_iter()
            .chain((0..16).map(move |j| code(j) | code(j + 16) << 4))
    });
    blocks.collect()
}

fn widen_fp8(tensor: &Tensor, scales: &Tensor) -> Vec<u8> {
    let matrix = Matrix {
        name: String::new(),
        format: if scales.dtype == "F32" {
            Format::Fp8F32Scales
        } else {
            Format::Fp8
        },
        rows: tensor.shape[0],
        columns: tensor.shape[1],
        stack: vec![Stored {
            values: Bytes::new(tensor.data.clone()),
            scales: Bytes::new(scales.data.clone()),
        }],
    };
    let mut values = vec![0.0; tensor.data.len()];
    for (row, values) in values.chunks_mut(matrix.columns).enumerate() {
        matrix.decode_row(0, row, values);
    }
    Tensor::f32("", &[], &values).data
}

fn half_of_experts(fused: &GgufTensor, layer: &str, matrix: &str, half: usize) -> GgufTensor {
    let halves = fused.data.chunks(fused.data.len() / fused.shape[0] / 2);
    GgufTensor {
        name: format!("blk.{layer}.ffn_{matrix}_exps.weight"),
        type_code: fused.type_code,
        shape: vec![fused.shape[0], fused.shape[1] / 2, fused.shape[2]],
        data: halves.skip(half).step_by(2).flatten().copied().collect(),
    }
}

/// Puts the rows that turn together next to each other.
fn interleave(tensor: &mut GgufTensor, heads: &Value) {
    let rows: Vec<_> = tensor
        .data
        .chunks(tensor.data.len() / tensor.shape[0])
        .collect();
    let width = rows.len() / heads.as_u64().unwrap() as usize;
    let heads = rows.chunks(width);
    let rows = heads.flat_map(|head| (0..width).map(move |i| head[i / 2 + i % 2 * width / 2]));
    tensor.data = rows.flatten().copied().collect();
}

/// Llama 3's scaling, as what each frequency is divided by.
fn rope_divisors(config: &Value) -> Tensor {
    let number = |key: &str| config["rope_scaling"][key].as_f64().unwrap();
    let (low, high) = (number("low_freq_factor"), number("high_freq_factor"));
    let pairs = config["head_dim"].as_u64().unwrap() as usize / 2;
    let divisor = |pair: usize| {
        let period = config["rope_theta"]
            .as_f64()
            .unwrap()
            .powf(pair as f64 / pairs as f64);
        let turns = number("original_max_position_embeddings") / (std::f64::consts::TAU * period);
        let smooth = ((turns - low) / (high - low)).clamp(0.0, 1.0);
        (1.0 / ((1.0 - smooth) / number("factor") + smooth)) as f32
    };
    Tensor::f32(
        "rope_freqs",
        &[pairs],
        &(0..pairs).map(divisor).collect::<Vec<_>>(),
    )
}
