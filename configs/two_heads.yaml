# Two inputs and two heads: where a point is after turning by an angle, and in which quadrant.
# The data's arrays are named after the input and loss layers.

model: {batch_size: 32, epochs: 60}
optimizer: {type: adam, learning_rate: 1e-2, decay_rate: 0.05, decay_steps: 3800}

train_set: {path: ../datasets/toy/turning_train.npz}
test_set: {path: ../datasets/toy/turning_test.npz}

layers:
  - {name: point, type: input, input_shape: 2}
  - {name: angle, type: input, input_shape: 1}
  - {name: both, type: concat, input_layers: [point, angle]}
  - {type: fully_connected, unit: 48, activation: swish}
  - {name: trunk, type: fully_connected, unit: 48, activation: swish}

  - {type: fully_connected, input_layers: trunk, unit: 2}
  - {name: place, type: mse}

  - {type: fully_connected, input_layers: trunk, unit: 4}
  - {name: quadrant, type: cross_softmax}
