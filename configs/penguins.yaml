# Tells three species of penguin apart, from a table with text columns and a few missing values.

model: {loss: cross, batch_size: 16, epochs: 20, validation_split: 0.2}
optimizer: {type: adam, learning_rate: 1e-2}

train_set:
  path: ../datasets/penguins/penguins.csv
  label: species
  ignore: year
  missing: median
  standardize: true

layers:
  # Four measurements, three islands and two sexes.
  - {name: penguin, type: input, input_shape: 1:1:9}
  - {name: hidden, type: fully_connected, unit: 16, activation: relu}
  - {name: species, type: fully_connected, unit: 3, activation: softmax}
