# A recurrent classifier that reads each picture as a sequence of 28 rows.

model: {loss: cross, batch_size: 32, epochs: 12, clip_grad_by_norm: 1}
optimizer: {type: adam}
learning_rate_scheduler: {type: cosine, max_learning_rate: 6e-3, min_learning_rate: 0, decay_steps: 3000}

train_set: {path: ../datasets/fashion-mnist/train.npz, scale: 0.00392157, mean: 0.286, std: 0.353}
valid_set: {path: ../datasets/fashion-mnist/valid.npz}
test_set: {path: ../datasets/fashion-mnist/test.npz}

layers:
  - {name: rows, type: input, input_shape: 1:28:28}
  - {name: reader, type: lstm, unit: 96}
  - {name: classes, type: fully_connected, unit: 10, activation: softmax}
