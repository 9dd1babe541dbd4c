# CIFAR-10 for about a thousandth of the arithmetic of the papers' schedule.
base: sprint
image_size: 32
petaflops: 1
keep_duplicates: true
