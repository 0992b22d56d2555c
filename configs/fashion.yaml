# A small convolutional network for the Fashion-MNIST subset. fashion.ini is the same model.

model: {loss: cross, batch_size: 32, epochs: 8}
optimizer: {type: adam, learning_rate: 2e-3, decay_rate: 0.1, decay_steps: 1500}

# The other two sets are scaled like the training set.
train_set: {path: ../datasets/fashion-mnist/train.npz, scale: 0.00392157, mean: 0.286, std: 0.353}
valid_set: {path: ../datasets/fashion-mnist/valid.npz}
test_set: {path: ../datasets/fashion-mnist/test.npz}

layers:
  - {name: picture, type: input, input_shape: 1:28:28}

  - {name: conv1, type: conv2d, filters: 32, kernel_size: 3, padding: same, disable_bias: true}
  - {name: norm1, type: batch_normalization, activation: relu}
  - {name: pool1, type: pooling2d, pooling: max, pool_size: 2}

  - {name: conv2, type: conv2d, filters: 64, kernel_size: 3, padding: same, disable_bias: true}
  - {name: norm2, type: batch_normalization, activation: relu}
  - {name: pool2, type: pooling2d, pooling: max, pool_size: 2, flatten: true}

  - {name: drop, type: dropout, dropout_rate: 0.3}
  - {name: hidden, type: fully_connected, unit: 128, activation: relu}
  - {name: classes, type: fully_connected, unit: 10, activation: softmax}
