# One causal transformer block, 48 wide, for use as a backbone with `scope: true`.

layers:
  - {name: x, type: input}
  - {name: norm1, type: layer_normalization, axis: 3}
  - name: attend
    type: multi_head_attention
    input_layers: [norm1, norm1, norm1]
    num_heads: 4
    causal_mask: true
  - {name: mixed, type: addition, input_layers: [x, attend]}
  - {name: norm2, type: layer_normalization, axis: 3}
  - {name: widen, type: fully_connected, unit: 128, activation: gelu}
  - {name: narrow, type: fully_connected, unit: 48}
  - {name: sum, type: addition, input_layers: [mixed, narrow]}
