# A causal transformer that learns to go on counting, modulo 24, by the step that it is shown:
#     nntcli infer configs/counting.yaml --prompt 2,7 --generate 8

model: {loss: cross, batch_size: 32, epochs: 12}
optimizer: {type: adamw, learning_rate: 3e-3, decay_rate: 0.1, decay_steps: 750}

train_set: {path: ../datasets/toy/counting_train.npz}
test_set: {path: ../datasets/toy/counting_test.npz}

layers:
  - {name: tokens, type: input, input_shape: 16}
  - {name: embed, type: embedding, in_dim: 24, out_dim: 48, weight_initializer: he_normal}
  - {name: place, type: positional_encoding, max_timestep: 16}
  - {name: block1, backbone: blocks/transformer.yaml, scope: true}
  - {name: block2, backbone: blocks/transformer.yaml, scope: true}
  - {name: norm, type: layer_normalization, axis: 3}
  - {name: next, type: fully_connected, unit: 24, activation: softmax}
