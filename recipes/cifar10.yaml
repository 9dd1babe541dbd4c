# The papers' CIFAR-10 setting. They use 4, 25 or 400 labels a class.
model: wrn_28_2
keep_duplicates: true
image_size: 32
mean: [0.4914, 0.4822, 0.4465]
std: [0.2470, 0.2435, 0.2616]
