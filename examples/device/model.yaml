# Tells a penguin's species from four measurements. The C program passes them in this order.
model: {loss: cross, batch_size: 8, epochs: 10, validation_split: 0.2}
optimizer: {type: adam, learning_rate: 1e-2}
train_set:
  path: ../../datasets/penguins/penguins.csv
  label: species
  columns: [bill_length_mm, bill_depth_mm, flipper_length_mm, body_mass_g]
  missing: drop
  standardize: true
layers:
  - {name: penguin, type: input, input_shape: 1:1:4}
  - {name: hidden, type: fully_connected, unit: 16, activation: relu}
  - {name: species, type: fully_connected, unit: 3, activation: softmax}
