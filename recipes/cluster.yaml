# Groups of small images, found without labels. The views are IIC's for digits: crops, turns and light, and no flips.
model: flat_cnn
image_size: 24
steps: 10000
method: tmi
batch_size: 32
unlabeled_ratio: 4
optimizer: muon
lr: 0.02
adam_lr: 0.001
schedule: linear
ema_decay: 0.98
augment:
  whole: true
  flip: false
  ops: [rotate, rescale, shear_x, contrast]
  ranges: {rotate: [-25, 25], rescale: [-0.05, 0.2], contrast: [0.6, 1.4]}
  count: 3
  cutout: 0
for_methods:
  tmi, iic: {method.heads: 5, method.repeats: 2}
