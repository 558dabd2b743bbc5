//! Generated models of the families with experts, in any size and with every storage format.

use std::collections::HashMap;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tenon::{BuiltModel, Dtype, ModelFlow, Tensor};

pub const VOCAB: usize = 90;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Family {
    Kimi,
    Glm,
    Deepseek,
}

/// A two-layer model: delta attention (for DeepSeek, latent) and a dense block, then latent attention and experts.
pub struct Generated {
    pub config: Value,
    tensors: HashMap<String, Tensor>,
    random: ChaCha8Rng,
    quantised: bool,
}

impl Generated {
    /// Draws every size from `seed`. If `quantised`, each linear layer also draws its format.
    pub fn new(family: Family, seed: u64, quantised: bool) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut pick = |sizes: &[usize]| sizes[random.random_range(0..sizes.len())];
        let (groups, pool) = (pick(&[1, 3]), pick(&[1, 3, 4, 16]));
        let (routed, chosen, shared) = (groups * pick(&[3, 5]), pick(&[1, 2, 3]), pick(&[0, 1, 2]));
        let mut config = json!({
            "vocab_size": VOCAB, "num_hidden_layers": 2, "max_position_embeddings": 1 << 16, "first_k_dense_replace": 1,
            "hidden_size": pick(&[64, 100, 288]), "intermediate_size": pick(&[40, 416]),
            "moe_intermediate_size": pick(&[24, 96, 320]), "num_attention_heads": pick(&[1, 5, 33]),
            "q_lora_rank": pick(&[20, 96]), "kv_lora_rank": pick(&[21, 64, 80]), "qk_nope_head_dim": pick(&[7, 32]),
            "qk_rope_head_dim": pick(&[2, 24]), "v_head_dim": pick(&[9, 32, 70]), "mla_use_nope": true,
            "linear_attn_config": {
                "num_heads": pick(&[1, 3]), "head_dim": pick(&[10, 32, 72]), "short_conv_kernel_size": pick(&[1, 2, 4]),
                "gate_lower_bound": (pick(&[0, 1]) == 1).then_some(-5.0), "safe_gate": false,
                "kda_layers": [1], "full_attn_layers": [2],
            },
            "n_routed_experts": routed, "num_experts_per_tok": chosen, "n_shared_experts": shared, "n_group": groups,
            "topk_group": groups.min(2), "routed_scaling_factor": 1.0,
        });
        let own = match family {
            Family::Kimi => json!({
                "model_type": "kimi_linear", "attn_res_block_size": pick(&[1, 2]), "mla_use_output_gate": true,
                "hidden_act": "situ", "activation_situ_linear_beta": 2.0, "routed_expert_hidden_size": pick(&[50, 96]),
                "num_experts": routed, "num_experts_per_token": chosen, "num_shared_experts": shared,
                "num_expert_group": groups, "latent_moe_use_norm": true,
            }),
            Family::Glm => json!({
                "model_type": "glm5_next", "qk_rope_head_dim": 0, "hc_mult": pick(&[1, 3, 4]), "swiglu_limit": 1.5,
                "layer_types": ["linear_attention", "indexed_attention"], "mlp_layer_types": ["dense", "sparse"],
                "index_n_heads": pick(&[17, 40]), "index_head_dim": pick(&[10, 32]), "index_kpool": pool,
                "index_topk": pool * pick(&[2, 11, 50]),
            }),
            Family::Deepseek => json!({"model_type": "deepseek_v3", "rope_interleave": pick(&[0, 1]) == 1}),
        };
        config.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
        let mut model = Self { config, tensors: HashMap::new(), random, quantised };
        model.fill(family);
        model
    }

    pub fn build(&self) -> BuiltModel {
        ModelFlow::from_json(&self.config).unwrap().build(&mut self.tensors.clone()).unwrap()
    }

    fn size(&self, key: &str) -> usize {
        self.config.pointer(&format!("/{key}")).unwrap().as_u64().unwrap() as usize
    }

    fn add(&mut self, name: &str, dtype: Dtype, shape: &[usize], mut element: impl FnMut(&mut ChaCha8Rng) -> Vec<u8>) {
        let bytes = (0..shape.iter().product()).flat_map(|_| element(&mut self.random)).collect();
        self.tensors.insert(name.into(), Tensor::from_bytes(name, dtype, shape, bytes).unwrap());
    }

    fn floats(&mut self, name: &str, shape: &[usize], mean: f32, spread: f32) {
        let value = |r: &mut ChaCha8Rng| half::bf16::from_f32(mean + spread * r.random_range(-1.7f32..1.7));
        self.add(name, Dtype::Bf16, shape, |random| value(random).to_le_bytes().into());
    }

    fn norm(&mut self, module: &str, width: usize) {
        self.floats(&format!("{module}.weight"), &[width], 1.0, 0.2);
    }

    /// Layers that a flow stacks are given one format.
    fn linears(&mut self, prefix: &str, names: &[&str], rows: usize, columns: usize) {
        let format = if self.quantised {
            self.random.random_range(0..if columns.is_multiple_of(32) { 8 } else { 4 })
        } else {
            0
        };
        let spread = (columns as f32).sqrt().recip();
        for name in names {
            let [weight, packed, scale, global] =
                ["", "_packed", "_scale", "_scale_2"].map(|end| format!("{prefix}.{name}.weight{end}"));
            match format {
                0 => self.floats(&weight, &[rows, columns], 0.0, spread),
                1..4 => {
                    self.add(&weight, Dtype::E4M3, &[rows, columns], |r| {
                        vec![r.random_range(0..0x7f) | r.random::<u8>() & 0x80]
                    });
                    let shapes = [vec![], vec![rows, 1], vec![rows.div_ceil(128), columns.div_ceil(128)]];
                    self.floats(&scale, &shapes[format - 1], spread / 100.0, spread / 400.0);
                }
                4..6 => {
                    // Subnormal scales and the smallest normal ones.
                    self.add(&weight, Dtype::U8, &[rows, columns / 2], |r| vec![r.random()]);
                    self.add(&scale, Dtype::E4M3, &[rows, columns / 16], |r| vec![r.random_range(0..24)]);
                    self.floats(&global, &[], spread * 8.0, spread);
                }
                _ => {
                    let exponent = (127.0 + (spread / 4.0).log2()) as u8;
                    self.add(&packed, Dtype::U8, &[rows, columns / 2], |r| vec![r.random()]);
                    self.add(&scale, Dtype::U8, &[rows, columns / 32], |r| vec![exponent + r.random_range(0..3)]);
                }
            }
        }
    }

    fn mlp(&mut self, prefix: &str, inputs: usize, width: usize) {
        self.linears(prefix, &["gate_proj", "up_proj"], width, inputs);
        self.linears(prefix, &["down_proj"], inputs, width);
    }

    fn blend(&mut self, name: &str, d: usize) {
        self.norm(&format!("{name}_res_norm"), d);
        self.floats(&format!("{name}_res_proj.weight"), &[1, d], 0.0, 0.1);
    }

    fn fill(&mut self, family: Family) {
        let d = self.size("hidden_size");
        self.floats("model.embed_tokens.weight", &[VOCAB, d], 0.0, 1.0);
        self.floats("lm_head.weight", &[VOCAB, d], 0.0, 0.1);
        self.norm("model.norm", d);
        self.blend("model.output_attn", d);
        for layer in ["model.layers.0", "model.layers.1"] {
            for (norm, blend, site) in [("input", "self_attention", "attn"), ("post_attention", "mlp", "ffn")] {
                self.norm(&format!("{layer}.{norm}_layernorm"), d);
                self.blend(&format!("{layer}.{blend}"), d);
                let n = self.config["hc_mult"].as_u64().unwrap_or(1) as usize;
                self.floats(&format!("{layer}.hc_{site}_fn"), &[n * (n + 2), n * d], 0.0, 0.03);
                self.floats(&format!("{layer}.hc_{site}_base"), &[n * (n + 2)], 0.0, 0.5);
                self.floats(&format!("{layer}.hc_{site}_scale"), &[3], 1.0, 0.2);
            }
        }
        match family {
            Family::Deepseek => self.latent("model.layers.0.self_attn", d),
            Family::Kimi | Family::Glm => self.delta("model.layers.0.self_attn", d),
        }
        self.mlp("model.layers.0.mlp", d, self.size("intermediate_size"));
        self.latent("model.layers.1.self_attn", d);
        self.experts(if family == Family::Kimi { "model.layers.1.block_sparse_moe" } else { "model.layers.1.mlp" }, d);
    }

    fn delta(&mut self, prefix: &str, d: usize) {
        let keys = ["num_heads", "head_dim", "short_conv_kernel_size"];
        let [heads, dim, taps] = keys.map(|key| self.size(&format!("linear_attn_config/{key}")));
        self.linears(prefix, &["q_proj", "k_proj", "v_proj"], heads * dim, d);
        self.linears(prefix, &["f_a_proj", "g_a_proj"], dim, d);
        self.linears(prefix, &["f_b_proj", "g_b_proj"], heads * dim, dim);
        self.linears(prefix, &["b_proj"], heads, d);
        self.linears(prefix, &["o_proj"], d, heads * dim);
        for part in ["q", "k", "v"] {
            self.floats(&format!("{prefix}.{part}_conv1d.weight"), &[heads * dim, 1, taps], 0.0, 0.7);
        }
        self.floats(&format!("{prefix}.dt_bias"), &[heads * dim], -2.0, 3.0);
        self.floats(&format!("{prefix}.A_log"), &[heads], 0.0, 0.5);
        self.norm(&format!("{prefix}.o_norm"), dim);
    }

    fn latent(&mut self, prefix: &str, d: usize) {
        let [heads, q_rank, rank] = ["num_attention_heads", "q_lora_rank", "kv_lora_rank"].map(|key| self.size(key));
        let [own, shared, value] = ["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"].map(|key| self.size(key));
        self.linears(prefix, &["q_a_proj"], q_rank, d);
        self.linears(prefix, &["q_b_proj"], heads * (own + shared), q_rank);
        self.linears(prefix, &["kv_a_proj_with_mqa"], rank + shared, d);
        self.linears(prefix, &["kv_b_proj"], heads * (own + value), rank);
        self.linears(prefix, &["g_proj"], heads * value, d);
        self.linears(prefix, &["o_proj"], d, heads * value);
        self.norm(&format!("{prefix}.q_a_layernorm"), q_rank);
        self.norm(&format!("{prefix}.kv_a_layernorm"), rank);
        if !self.config["index_topk"].is_null() {
            let [heads, dim, pool] = ["index_n_heads", "index_head_dim", "index_kpool"].map(|key| self.size(key));
            let prefix = &format!("{prefix}.indexer");
            self.linears(prefix, &["wq_b"], heads * dim, q_rank);
            self.linears(prefix, &["wk"], dim, d);
            self.linears(prefix, &["weights_proj"], heads, d);
            self.norm(&format!("{prefix}.k_norm"), dim);
            self.floats(&format!("{prefix}.k_norm.bias"), &[dim], 0.0, 0.2);
            self.floats(&format!("{prefix}.index_kpool_compress_gate"), &[dim, d], 0.0, 0.1);
            self.floats(&format!("{prefix}.index_kpool_compress_ape"), &[pool, dim], 0.0, 0.5);
        }
    }

    fn experts(&mut self, prefix: &str, d: usize) {
        let [routed, shared, width] =
            ["n_routed_experts", "n_shared_experts", "moe_intermediate_size"].map(|key| self.size(key));
        let inputs = self.config["routed_expert_hidden_size"].as_u64().map_or(d, |inputs| inputs as usize);
        self.linears(prefix, &["gate"], routed, d);
        self.floats(&format!("{prefix}.gate.e_score_correction_bias"), &[routed], 0.0, 0.1);
        self.linears(prefix, &["routed_expert_down_proj"], inputs, d);
        self.linears(prefix, &["routed_expert_up_proj"], d, inputs);
        self.norm(&format!("{prefix}.routed_expert_norm"), inputs);
        self.mlp(&format!("{prefix}.shared_experts"), d, shared.max(1) * width);
        (0..routed).for_each(|expert| self.mlp(&format!("{prefix}.experts.{expert}"), inputs, width));
    }
}
