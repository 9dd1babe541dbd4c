# About 0.7 of the paper's arithmetic: the images grow from 128 px. This changes the algorithm.
base: imagenet
image_start: 0.57
