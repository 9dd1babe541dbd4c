# From scratch, on images of 28 to 128 px, for as little arithmetic as we know how.
model: auto
image_size: auto
minutes: 10
method: sprintmatch
image_start: 0.7
batch_size: 32
unlabeled_ratio: auto
optimizer: muon
lr: 0.06
lr_steps: 2000
schedule: linear
momentum: 0.8
weight_decay: 0.1
ema_decay: 0.98
augment: {count: 2, probability: 0.5, whole: true}
for_methods:
  sprintmatch:
    method.labeled_view: strong  # it pays where strong views are as mild as these
    method.crop: 0.78
    method.temperature: 0.3
    method.weight: 6
    method.ramp_rows: 200
    method.rotated: 0.3
    lr_steps: 800
    ema_decay: 0.99
    image_start: 1
    augment.shift_weak: false
    augment.cutout: 0.25
    augment.grey: 0.3
  usadtm: {unlabeled_ratio: 4}  # it has three views
