# Groups of small images, found without labels. The views are IIC's for digits: crops, turns and light, and no flips.
model: flat_cnn
image_size: 24
steps: 2000
method: tmi
batch_size: 32
unlabeled_ratio: 4
optimizer: muon
lr: 0.05
adam_lr: 0.001
schedule: linear
ema_decay: 0.98
augment:
  style: crop
  whole: true
  flip: false
  crop_share: 0.75
  min_area: 0.33
  ops: [rotate, brightness, contrast]
  ranges: {rotate: [-25, 25], brightness: [0.6, 1.4], contrast: [0.6, 1.4]}
  count: 2
  cutout: 0
for_methods:
  # At a balance of 1 a cluster often dies early, and two classes then share another.
  tmi, iic: {method.heads: 10, method.repeats: 2, method.balance: 1.5}
