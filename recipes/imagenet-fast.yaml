# Less work than the paper's schedule: a shorter run whose images grow from 128 px. This changes the algorithm.
base: imagenet
steps: 262144
image_start: 0.57
