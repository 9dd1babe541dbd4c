# FlexMatch's ImageNet setting.
model: resnet50
keep_duplicates: true
image_size: 224
labels_per_class: 100
batch_size: 128
unlabeled_ratio: 1
weight_decay: 0.0003
augment: {style: crop}
for_methods:
  fixmatch, flexmatch, pseudo-label, flex-pl, uda, flex-uda: {method.threshold: 0.7}
