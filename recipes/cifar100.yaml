# The papers' CIFAR-100 setting. They use 4, 25 or 100 labels a class.
model: wrn_28_8
keep_duplicates: true
image_size: 32
weight_decay: 0.001
mean: [0.5071, 0.4865, 0.4409]
std: [0.2673, 0.2564, 0.2762]
for_methods:
  mixmatch: {method.weight: 150}
