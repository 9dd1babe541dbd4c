# ImageNet with 1% of its labels. Set labeled_list to a file that names the labeled images, one a line.
base: imagenet
labels_per_class: null
labeled_list: 1percent.txt
