# All of Fashion-MNIST, as Debian's package installs it: apt-get install dataset-fashion-mnist

model: {loss: cross, batch_size: 64, epochs: 8}
optimizer: {type: adamw, learning_rate: 2e-3, decay_rate: 0.1, decay_steps: 6000, weight_decay: 0.05}

train_set:
  path: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
  label_path: /usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz
  scale: 0.00392157
  mean: 0.286
  std: 0.353
test_set:
  path: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
  label_path: /usr/share/datasets/fashion-mnist/t10k-labels-idx1-ubyte.gz

layers:
  - {name: picture, type: input, input_shape: 1:28:28}

  - &narrow {type: conv2d, filters: 32, kernel_size: 3, padding: same, disable_bias: true}
  - &norm {type: batch_normalization, activation: relu}
  - *narrow
  - *norm
  - &pool {type: pooling2d, pooling: max, pool_size: 2}

  - &wide {<<: *narrow, filters: 64}
  - *norm
  - *wide
  - *norm
  - {<<: *pool, flatten: true}

  - {type: dropout, dropout_rate: 0.3}
  - {name: hidden, type: fully_connected, unit: 128, disable_bias: true}
  - *norm
  - {type: dropout, dropout_rate: 0.3}
  - {name: classes, type: fully_connected, unit: 10, activation: softmax}
