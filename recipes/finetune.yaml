# Start where `quick` ends, and tune its backbone for a time that suits the data and the device.
base: quick
frozen: false
steps: auto
batch_size: 16
unlabeled_ratio: 2
optimizer: adamw
lr: 0.00005
weight_decay: 0.05
layer_decay: 0.8
warmup: 0.1
clip_norm: 1
freeze_batchnorm: true  # the head starts from features with the pretrained statistics
holdout: 0.2
augment: {min_area: 0.5, count: 2}
for_methods:
  # A pretrained network needs no warm-up, and a rare class's threshold would sink to zero.
  flexmatch, flex-uda, flex-pl: {method.warmup: false, method.floor: 0.6}
  # Or a class with unlucky labels is absorbed by its neighbours.
  fixmatch, flexmatch, uda, flex-uda: {method.debias: 0.75}
  # A ViT's cosines stay far below the threshold on templates. T-MI gets too few rows to deserve more weight.
  usadtm, fixmatch, flexmatch: {method.relative: true}
  usadtm: {method.tmi_weight: 0.1}
