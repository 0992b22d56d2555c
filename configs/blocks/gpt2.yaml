# One block of GPT-2 small with LoRA adapters, for use as a backbone with `scope: true`.

layers:
  - {name: x, type: input}
  - {name: norm1, type: layer_normalization, axis: 3, epsilon: 1e-5, trainable: false}
  - name: attend
    type: multi_head_attention
    input_layers: [norm1, norm1, norm1]
    num_heads: 12
    causal_mask: true
    lora_rank: 8
  - {name: mixed, type: addition, input_layers: [x, attend]}
  - {name: norm2, type: layer_normalization, axis: 3, epsilon: 1e-5, trainable: false}
  - {name: widen, type: fully_connected, unit: 3072, lora_rank: 8, activation: tanh_gelu}
  - {name: narrow, type: fully_connected, unit: 768, lora_rank: 8}
  - {name: sum, type: addition, input_layers: [mixed, narrow]}
