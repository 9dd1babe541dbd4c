# Less work than the paper's schedule: a short run whose unlabeled batch grows. This changes the algorithm.
base: cifar10
steps: 65536
unlabeled_start: 0.15
