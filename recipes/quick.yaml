# Your own photos, with no training: each image is embedded once, and the labels spread to their neighbours.
model: auto
image_size: auto
pretrained: true
propagate: true
frozen: true
augment: {style: crop, whole: true, interpolation: bicubic}
