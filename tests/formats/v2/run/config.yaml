data: packed
labels: null
path_column: null
label_column: null
classes: null
minutes: null
petaflops: null
method: {name: usadtm, threshold: 0.85, curriculum: false, mapping: convex, warmup: true,
  floor: 0.0, queue_length: 5, queue_megabytes: 1024.0, weight: 1.0, tmi_weight: 0.1,
  bank_size: 2.0, labeled_view: weak, matching_start: 0.001953125, tmi_start: 0.01953125,
  bank_start: 0.0205078125, round_steps: null}
model: tiny_cnn
model_args: {}
pretrained: false
weights: null
template_head: 0.0
augment:
  style: shift
  whole: true
  flip: false
  shift: 0.125
  crop_share: 0.875
  min_area: 0.08
  ops: [identity, autocontrast, equalize, brightness, color, contrast, sharpness,
    posterize, solarize, rotate, shear_x, shear_y, translate_x, translate_y]
  ranges: {}
  count: 2
  probability: 1.0
  cutout: 0.5
trackers: []
seed: 0
labels_per_class: 2
labeled_list: null
holdout: 0.0
keep_duplicates: false
batch_size: 6
unlabeled_ratio: 2
shuffle_window: 0
read_threads: 4
unlabeled_start: 1.0
image_start: 1.0
optimizer: sgd
lr: 0.06
lr_steps: null
adam_lr: 0.005
schedule: cosine
momentum: 0.9
weight_decay: 0.0005
layer_decay: 1.0
warmup: 0.0
clip_norm: null
ema_decay: 0.999
accumulate: 1
sync_batchnorm: false
log_every: 10
eval_every: 20
checkpoint_every: 20
checkpoint_minutes: 10.0
keep_checkpoints: 2
device: auto
precision: fp32
compile: auto
cuda_graph: true
engine: auto
steps: 40
image_size: 16
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
