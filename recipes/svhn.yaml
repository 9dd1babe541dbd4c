# The papers' SVHN setting, with the extra split in the pool. They use 4, 25 or 100 labels a class.
model: wrn_28_2
keep_duplicates: true
image_size: 32
mean: [0.4380, 0.4440, 0.4730]
std: [0.1751, 0.1771, 0.1744]
augment: {flip: false}
