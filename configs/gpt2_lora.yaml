# The shape of GPT-2 small, frozen but for LoRA adapters of rank 8 in attention and the MLPs.
# It has no data or pretrained weights of its own. To see what a training step needs:
#     nntcli plan configs/gpt2_lora.yaml

model: {loss: cross, batch_size: 4}
optimizer: {type: adam, learning_rate: 1e-4}

layers:
  - {name: tokens, type: input, input_shape: 512}
  - {name: embed, type: embedding, in_dim: 50257, out_dim: 768, trainable: false}
  - {name: positions, type: weight, dim: "1:512:768", trainable: false}
  - {name: start, type: addition, input_layers: [embed, positions]}
  - {name: block1, backbone: blocks/gpt2.yaml, scope: true}
  - {name: block2, backbone: blocks/gpt2.yaml, scope: true}
  - {name: block3, backbone: blocks/gpt2.yaml, scope: true}
  - {name: block4, backbone: blocks/gpt2.yaml, scope: true}
  - {name: block5, backbone: blocks/gpt2.yaml, scope: true}
  - {name: block6, backbone: blocks/gpt2.yaml, scope: true}
  - {name: block7, backbone: blocks/gpt2.yaml, scope: true}
  - {name: block8, backbone: blocks/gpt2.yaml, scope: true}
  - {name: block9, backbone: blocks/gpt2.yaml, scope: true}
  - {name: block10, backbone: blocks/gpt2.yaml, scope: true}
  - {name: block11, backbone: blocks/gpt2.yaml, scope: true}
  - {name: block12, backbone: blocks/gpt2.yaml, scope: true}
  - {name: norm, type: layer_normalization, axis: 3, epsilon: 1e-5, trainable: false}
  - name: next
    type: fully_connected
    unit: 50257
    tied_to: embed
    disable_bias: true
    activation: softmax
