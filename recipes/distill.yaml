# A small, fast network that learns another run's guesses over the pool. Add teacher=RUN.
model: mobilenetv4_conv_small.e2400_r224_in1k
pretrained: true
method: supervised
image_size: auto
steps: auto
batch_size: 64
unlabeled_ratio: 1
optimizer: adamw
lr: 0.00001
schedule: linear
weight_decay: 0.05
warmup: 0.1
clip_norm: 1
freeze_batchnorm: true  # the head starts from features with the pretrained statistics
precision: fp32  # on a CPU, depthwise convolutions are slower in bf16
augment: {style: crop, whole: true, interpolation: bicubic}
