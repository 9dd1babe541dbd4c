# Any small images, grey or colour, in minutes on a CPU. No flips, so that digits and letters keep their meaning.
model: tiny_cnn
image_size: auto
steps: 1500
batch_size: 16
unlabeled_ratio: 4
lr: 0.06
augment: {whole: true, flip: false, count: 2}
for_methods:
  tmi, iic: {lr: 0.003}
  pseudo-label, flex-pl, pi-model, mean-teacher, vat, mixmatch, remixmatch: {unlabeled_ratio: 1}
