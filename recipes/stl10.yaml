# The papers' STL-10 setting. They use 4, 25 or 100 labels a class.
model: wrn_37_2
keep_duplicates: true
image_size: 96
mean: [0.4408, 0.4279, 0.3867]
std: [0.2682, 0.2610, 0.2686]
